"""Text to tokens. Tokenizing megabytes takes seconds and gigabytes, so a text that cannot fit is refused first."""

from collections.abc import Collection

from kvfold.chat.request import Chat
from kvfold.engine.infill import infill_prompt
from kvfold.errors import ContextLengthError, KvfoldError
from kvfold.models import Tokenizer
from kvfold.models.text.control import Rendered

_SLICE = 1 << 16  # bytes
_CONTEXTS = 4  # a text is tokenized whole only once it is known to fill no more than this many
_TOKENS_A_CUT = 64  # more than cutting a text in two can add
_SIGN = "KVFOLD_WAS_HERE"  # shows where a template has put a message, whose own text it may trim


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, max_context: int) -> None:
        self.tokenizer, self._max_context = tokenizer, max_context

    def text(self, text: str) -> list[int]:
        self._refuse_hopeless(text)
        return self.tokenizer.encode(text)

    def infill(self, prefix: str, suffix: str) -> tuple[list[int], list[str]]:
        """With the stop strings that end the reply."""
        self._refuse_hopeless(prefix + suffix)
        return infill_prompt(self.tokenizer, prefix, suffix)

    def chat(self, chat: Chat, own_tags: Collection[str]) -> list[int]:
        """For a chat that has been fitted to the template. `own_tags` are as in `Tokenizer.render_masked`."""
        messages, tools = chat.messages, [tool.shown for tool in chat.tools] or None
        if self.tokenizer.chat_template is None:  # a format that is made of ids, as Baichuan's is
            self._refuse_hopeless("".join(text for each in messages if isinstance(text := each.get("content"), str)))
            ids = self.tokenizer.encode_chat(messages, tools, **chat.variables)
            return ids[:-1] if chat.continued else ids
        return self.tokenizer.encode_masked(self.rendered(chat, own_tags))

    def rendered(self, chat: Chat, own_tags: Collection[str]) -> Rendered:
        messages, tools = chat.messages, [tool.shown for tool in chat.tools] or None
        variables = {**chat.variables, "add_generation_prompt": False} if chat.continued else chat.variables

        def render(changed: int | None, content: str) -> Rendered:
            given = [{**each, "content": content} if index == changed else each for index, each in enumerate(messages)]
            return self.tokenizer.render_masked(given, tools, variables, own_tags=own_tags, now=chat.now)

        # Only the rendered text counts: a template adds tools and past calls, and may drop past reasoning.
        if chat.continued:
            rendered = render(len(messages) - 1, messages[-1]["content"] + _SIGN)
            if (end := rendered.text.rfind(_SIGN)) < 0:
                raise KvfoldError("the model's chat template leaves out the message that is to be continued")
            rendered = Rendered(rendered.text[:end], rendered.masked[:end])
        else:
            rendered = render(None, "")
        last = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=None)
        asked = None if last is None else messages[last].get("content")
        # A template may quote or change the text, so one that seems to have lost it is tried again with a plain word.
        if isinstance(asked, str) and asked.strip() not in rendered.text and _SIGN not in render(last, _SIGN).text:
            raise KvfoldError("the model's chat template leaves out the user's last message, so it cannot be used")
        self._refuse_hopeless(rendered.text)
        return rendered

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
