"""Text to tokens. Tokenizing megabytes takes seconds and gigabytes, so a text that cannot fit is refused first."""

from collections.abc import Mapping, Sequence
from typing import Any

from kvfold.errors import ContextLengthError, KvfoldError
from kvfold.models import Tokenizer

_SLICE = 1 << 16  # bytes
_CONTEXTS = 4  # a text is tokenized whole only once it is known to fill no more than this many
_TOKENS_A_CUT = 64  # more than cutting a text in two can add
_GOES_ON = "KVFOLD_GOES_ON_HERE"  # marks the end of a message, since a template may trim it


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
        *,
        continued: bool = False,
    ) -> list[int]:
        """With `continued`, the prompt ends where the last message's text does."""
        if self.tokenizer.chat_template is None:  # a format that is made of ids, as Baichuan's is
            self._refuse_hopeless("".join(text for each in messages if isinstance(text := each.get("content"), str)))
            ids = self.tokenizer.encode_chat(messages, tools, **variables)
            return ids[:-1] if continued else ids
        if continued:
            messages = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + _GOES_ON}]
            variables = {**variables, "add_generation_prompt": False}
        # Only the rendered text counts: a template adds tools and past calls, and may drop past reasoning.
        text = self.tokenizer.render_marked(messages, tools, variables)
        if continued:
            text, found, _ = text.rpartition(_GOES_ON)
            if not found:
                raise KvfoldError("the model's chat template leaves out the message that is to be continued")
        self._refuse_hopeless(text)
        return self.tokenizer.encode_marked(text, tools)

    def _refuse_hopeless(self, text: str) -> None:
        """Count a long text slice by slice, until it either cannot fit or is cheap enough to tokenize whole.

        The cost goes by tokens, of which a character can be several, but a byte is at most one.
        """
        data, least = text.encode(errors="replace"), 0
        for start in range(0, len(data), _SLICE):
            if least + len(data) - start <= max(_SLICE, _CONTEXTS * self._max_context):
                return
            least += len(self.tokenizer.encode(data[start : start + _SLICE].decode(errors="ignore"))) - _TOKENS_A_CUT
            if least > self._max_context:
                message = f"the prompt has at least {least} tokens, and the context is {self._max_context}"
                raise ContextLengthError(message, lengths=(least, self._max_context - 1))
