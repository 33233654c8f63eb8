"""`transformers:ID`: a causal or an encoder-decoder language model."""

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import Annotated, Any

import torch
import transformers
from pydantic import Field

from orchestrator.providers.local.built_in.common import DType, Table, answer, locate_folder
from orchestrator.providers.local.built_in.prompting import Prompter
from orchestrator.providers.local.built_in.writing import Params, Sampler, Writing
from orchestrator.providers.local.model import LocalModel, ModelRequest, Result

_MAX_TOKENS = 1024
# Some models allow ten times this, which no single GPU has the memory for.
_LONGEST_CONTEXT = 32768


class Options(Table):
    dtype: DType | None = None
    revision: str | None = None
    context: Annotated[int, Field(ge=2)] | None = None
    thinking: bool = False
    trust_remote_code: bool = False


class Transformers(LocalModel):
    per_request = ("seed", "system", "history", "max_tokens", "temperature", "top_p", "top_k")

    def __init__(self, source: str) -> None:
        self._source = source

    def load(self, device: str, **options: Any) -> None:
        chosen = Options.read(options, "option")
        source = locate_folder(self._source)
        hub = {"revision": chosen.revision, "trust_remote_code": chosen.trust_remote_code}
        transformers.logging.disable_progress_bar()
        config = transformers.AutoConfig.from_pretrained(source, **hub)
        self._has_encoder = config.is_encoder_decoder
        kind = transformers.AutoModelForCausalLM
        if self._has_encoder:
            kind = transformers.AutoModelForSeq2SeqLM
        dtype = chosen.dtype or ("float32" if device == "cpu" else "auto")
        self.model = kind.from_pretrained(source, dtype=dtype, device_map=device, **hub)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(source, **hub)
        self._prompter = Prompter(self._tokenizer, thinking=chosen.thinking)
        own = _own_context(config, self._tokenizer)
        self._context = min(own, chosen.context or _LONGEST_CONTEXT)
        ending = self.model.generation_config.eos_token_id
        endings = ending if isinstance(ending, list) else [ending]
        self._endings = {*endings, self._tokenizer.eos_token_id} - {None}
        self._padding = self._tokenizer.pad_token_id or min(self._endings, default=0)
        transformers.logging.set_verbosity_error()  # It would call Sampler's settings unused.

    def generate(self, batch: list[ModelRequest]) -> Sequence[Result]:
        return answer(batch, self._prepare, self._fits, self._write)

    def _prepare(self, request: ModelRequest) -> Writing:
        if request.inputs:
            raise ValueError("the model takes no input images")
        params = Params.read(request.params, "param")
        prompt = self._prompter.encode(request.prompt, params.system, request.history)
        if not prompt:
            raise ValueError("the prompt is empty")
        if len(prompt) >= self._context:
            raise ValueError(
                f"the prompt has {len(prompt)} tokens, and the context holds {self._context}"
            )
        config = self.model.generation_config
        limit = min(params.max_tokens or config.max_new_tokens or _MAX_TOKENS, self._room(prompt))
        generator = torch.Generator(self.model.device).manual_seed(request.seed)
        sampler = Sampler(params, config, generator)
        return Writing(request, prompt, limit, sampler, self._tokenizer, self._endings)

    def _room(self, prompt: list[int]) -> int:
        return self._context - (1 if self._has_encoder else len(prompt))

    def _fits(self, group: list[Writing], writing: Writing) -> bool:
        """A finished row is fed padding until all are done, and must stay within the context."""
        rows = [*group, writing]
        return max(row.limit for row in rows) <= min(self._room(row.prompt) for row in rows)

    def _write(self, group: list[Writing]) -> Sequence[Result]:
        self.model.generate(
            input_ids=self._padded([row.prompt for row in group], self._padding),
            attention_mask=self._padded([[1] * len(row.prompt) for row in group], 0),
            logits_processor=[partial(self._choose, group)],
            stopping_criteria=[partial(_done, group)],
            max_new_tokens=max(row.limit for row in group),
            pad_token_id=self._padding,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            forced_eos_token_id=None,  # It would come at the batch's limit rather than the row's.
        )
        return [row.finish() for row in group]

    def _padded(self, rows: list[list[int]], padding: int) -> Any:
        return torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(row) for row in rows],
            batch_first=True,
            padding_value=padding,
            padding_side="right" if self._has_encoder else "left",
        ).to(self.model.device)

    def _choose(self, group: list[Writing], tokens: Any, scores: Any) -> Any:
        """Scores that leave each row only the token that it picked."""
        forced = torch.full_like(scores, -inf)
        for number, row in enumerate(group):
            forced[number, self._padding if row.done else row.advance(scores[number])] = 0
        return forced


def _done(group: list[Writing], tokens: Any, scores: Any) -> Any:
    return torch.tensor([row.done for row in group], device=tokens.device)


def _own_context(config: Any, tokenizer: Any) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    return int(positions or tokenizer.model_max_length)
