"""Text to tokens. Tokenizing megabytes takes seconds and gigabytes, so a text that cannot fit is refused first."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvfold.errors import ContextLengthError
from kvfold.models import Tokenizer
from kvfold.models.chat import check_messages

_QUICK_CHARACTERS = 1 << 20
_SLICE = 1 << 16
_TOKENS_A_CUT = 64  # more than cutting a text in two can add


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, max_context: int) -> None:
        self.tokenizer, self._max_context = tokenizer, max_context

    def text(self, text: str) -> list[int]:
        self._refuse_hopeless(text)
        return self.tokenizer.encode(text)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any],
    ) -> list[int]:
        if self.tokenizer.chat_template is None:  # a format that is made of ids, as Baichuan's is
            check_messages(messages)
            self._refuse_hopeless("".join(text for each in messages if isinstance(text := each.get("content"), str)))
            return self.tokenizer.encode_chat(messages, tools, **variables)
        # Only the rendered text counts: a template adds tools and past calls, and may drop past reasoning.
        text = self.tokenizer.render_chat(messages, tools, **variables)
        self._refuse_hopeless(text)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _refuse_hopeless(self, text: str) -> None:
        """Count a huge text slice by slice, and stop once it cannot fit."""
        if len(text) <= max(_QUICK_CHARACTERS, 8 * self._max_context):
            return
        least = 0
        for start in range(0, len(text), _SLICE):
            least += len(self.tokenizer.encode(text[start : start + _SLICE])) - _TOKENS_A_CUT
            if least > self._max_context:
                raise ContextLengthError(
                    f"the prompt has at least {least} tokens, and the context is {self._max_context}"
                )
