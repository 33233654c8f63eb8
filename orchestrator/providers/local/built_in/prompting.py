"""A prompt as tokens, in which only the chat template can write control tokens."""

import re
import secrets
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from orchestrator.domain.request import Message

# Each message's role and text.
Chat = list[tuple[str, str]]


class Prompter:
    def __init__(self, tokenizer: Any, *, thinking: bool) -> None:
        self._tokenizer = tokenizer
        self._thinking = thinking
        self._template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        # Not all are marked as special: Qwen's <think> and DeepSeek's roles are not.
        controls = {
            number: token.content
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.strip() and token.content in self._template)
        }
        self._control_ids = controls.keys() - {tokenizer.unk_token_id}
        self._control_start = re.compile(f"(?=(?:{'|'.join(map(re.escape, controls.values()))})).")
        # The text is tokenized in parts that end at this mark, so no token can span it.
        self._cut = secrets.token_hex(16)
        self._has_system_role = bool(self._template) and self._keeps_system_message()

    def encode(self, prompt: str, system: str | None, history: Sequence[Message] = ()) -> list[int]:
        if history and not self._template:
            raise ValueError("the model has no chat template, and so takes no history")
        chat: Chat = [*((each["role"], each["content"]) for each in history), ("user", prompt)]
        if system and self._has_system_role:
            chat.insert(0, ("system", system))
        elif system:
            chat[0] = chat[0][0], f"{system}\n\n{chat[0][1]}"
        chat = [(role, self._disarm(text)) for role, text in chat]
        if not self._template:
            return self._framed(self._tokens(chat[0][1]))
        try:
            return self._tokens(self._render(chat))
        except TemplateError as error:  # Some demand that the roles take turns.
            raise ValueError(f"the model's chat template refuses the messages: {error}") from None

    def _disarm(self, text: str) -> str:
        """Cut whatever spells a control token after its first character."""
        if self._control_ids:
            text = self._control_start.sub(rf"\g<0>{self._cut}", text)
        # Normalizing can turn look-alike characters into the real thing.
        if not self._control_ids.isdisjoint(self._tokens(text)):
            raise ValueError("the text holds what the model would read as a control token")
        return text

    def _tokens(self, text: str) -> list[int]:
        parts = self._tokenizer(text.split(self._cut), add_special_tokens=False).input_ids
        return [token for part in parts for token in part]

    def _framed(self, tokens: list[int]) -> list[int]:
        """Between the tokens that the tokenizer puts around any text."""
        sample = self._tokenizer("a", return_special_tokens_mask=True)
        start = sample.special_tokens_mask.index(0)
        end = start + sample.special_tokens_mask.count(0)
        return [*sample.input_ids[:start], *tokens, *sample.input_ids[end:]]

    def _render(self, chat: Chat) -> str:
        text: str = self._tokenizer.apply_chat_template(
            [{"role": role, "content": text} for role, text in chat],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=self._thinking,
        )
        return text

    def _keeps_system_message(self) -> bool:
        try:
            return self._cut in self._render([("system", self._cut), ("user", "Hello")])
        except TemplateError:
            return False
