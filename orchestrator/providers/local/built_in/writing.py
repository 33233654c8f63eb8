"""One text as it is written, token by token."""

from collections.abc import Collection
from typing import Annotated, Any

import torch
import transformers
from pydantic import Field

from orchestrator.domain.generation import CUT_OFF
from orchestrator.providers.local.built_in.common import Table
from orchestrator.providers.local.model import ModelRequest

# Dividing by less than this could overflow, and would pick the likeliest token anyway.
_COLDEST = 1e-5
_HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Params(Table):
    n: int | None = None
    seed: int | None = None
    system: str | None = None
    history: list[Any] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None


class Sampler:
    """Picks one request's tokens. `generate` would share one seed and temperature in a batch."""

    def __init__(self, params: Params, config: Any, generator: Any) -> None:
        self._generator = generator
        samples = config.do_sample or params.top_p or params.top_k
        usual = _first_set(config.temperature, 1) if samples else 0
        self._temperature = _first_set(params.temperature, usual)
        self._filters = transformers.LogitsProcessorList()
        if top_k := _first_set(params.top_k, config.top_k, 50):
            self._filters.append(transformers.TopKLogitsWarper(top_k))
        if (top_p := _first_set(params.top_p, config.top_p, 1)) < 1:
            self._filters.append(transformers.TopPLogitsWarper(top_p))
        if config.min_p:
            self._filters.append(transformers.MinPLogitsWarper(config.min_p))

    def pick(self, scores: Any) -> int:
        if not scores.max().isfinite():
            raise RuntimeError("the model's scores are NaN or infinite; try a wider dtype")
        if self._temperature < _COLDEST:
            return int(scores.argmax())
        chances = self._filters(None, scores[None] / self._temperature).softmax(dim=-1)
        return int(torch.multinomial(chances, 1, generator=self._generator))


class Writing:
    def __init__(
        self,
        request: ModelRequest,
        prompt: list[int],
        limit: int,
        sampler: Sampler,
        tokenizer: Any,
        endings: Collection[int],
    ) -> None:
        self.request = request
        self.prompt = prompt
        self.limit = limit
        self._sampler = sampler
        self._tokenizer = tokenizer
        self._endings = endings
        self._ended = False
        self._count = 0
        self._pieces: list[str] = []
        # The tokens of the last piece, and those since. A token's spacing depends on the one
        # before it, and decoding from the start at every step would take quadratic time.
        self._told: list[int] = []
        self._untold: list[int] = []

    @property
    def done(self) -> bool:
        return self._ended or self._count >= self.limit or self.request.cancelled

    def advance(self, scores: Any) -> int:
        token = self._sampler.pick(scores)
        self._count += 1
        self._ended = token in self._endings
        if not self._ended:
            self._untold.append(token)
        piece = self._untold_text()
        if piece and not piece.endswith(_HALF_A_CHARACTER):
            self._tell(piece)
        else:
            self.request.report_progress(self._count / self.limit)
        return token

    def finish(self) -> str:
        if rest := self._untold_text().rstrip(_HALF_A_CHARACTER):
            self._tell(rest)
        if not self._ended:
            self.request.warn(CUT_OFF)
        self.request.report_usage(input_tokens=len(self.prompt), output_tokens=self._count)
        return "".join(self._pieces)

    def _untold_text(self) -> str:
        told, both = self._tokenizer.decode(
            [self._told, self._told + self._untold],
            skip_special_tokens=True,
            clean_up_tokenization_spaces=False,
        )
        return str(both[len(told) :])

    def _tell(self, piece: str) -> None:
        self._pieces.append(piece)
        self._told, self._untold = self._untold, []
        self.request.report_text(piece)


def _first_set(*values: Any) -> Any:
    return next(value for value in values if value is not None)
