"""A model's tokenizer and its chat format."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from kvfold.errors import KvfoldError
from kvfold.models.text.control import ControlTokens, Rendered
from kvfold.models.text.sandbox import literal_text
from kvfold.models.text.template import Message, check_messages, in_parts, render, template_data
from kvfold.models.text.vocabulary import TokenBytes, Vocabulary, in_the_middle

Tools = Sequence[Mapping[str, Any]] | None


class Tokenizer:
    """Safe to use from many threads."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        named_tokens: Mapping[str, str],
        templates: Mapping[str, str],
        role_ids: Mapping[str, int] | None = None,
        *,
        wants_bos: bool = False,
        control_tokens: Collection[str] = (),
    ) -> None:
        """`named_tokens` is like {"eos_token": "</s>"}. `role_ids` start the turns, for want of a template.

        `wants_bos` starts each text with BOS even if the vocabulary does not: DeepSeek asks for it only in the config.
        `control_tokens` are tokens that a message cannot write, beside those that `ControlTokens` finds itself.
        """
        self._vocabulary, self._named, self.templates, self._role_ids = vocabulary, named_tokens, templates, role_ids
        self.vocab_size = vocabulary.size  # ids from this one on have no text
        self.special_ids = vocabulary.special_ids  # left out of decoded text
        self.adds_prefix_space = vocabulary.adds_prefix_space  # so a space that starts a whole text is not part of it
        self.bos_id, self.eos_id = (
            vocabulary.find(named_tokens[name]) if name in named_tokens else None for name in ("bos_token", "eos_token")
        )
        self.chat_template = templates.get("default")
        self._wants_bos, self._control_tokens = wants_bos, control_tokens

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Token ids, with the BOS that the tokenizer adds unless the text already starts with one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise KvfoldError(f"the text is not valid Unicode: a lone surrogate at character {error.start}") from error
        ids = self._vocabulary.encode(text, add_special_tokens)
        if not add_special_tokens or self.bos_id is None:
            return ids
        if self._wants_bos and ids[:1] != [self.bos_id]:
            return [self.bos_id, *ids]
        return ids[1:] if self._adds_bos and ids[:2] == [self.bos_id] * 2 else ids

    def encode_piece(self, text: str) -> list[int]:
        """Text from the middle of another, which gets neither a BOS nor SentencePiece's space before it."""
        return in_the_middle(text, self._encode_plain) if self.adds_prefix_space else self._encode_plain(text)

    def encode_literal(self, text: str) -> list[int]:
        """As `encode_piece`, but a control token that the text spells out stays text."""

        def encode(text: str) -> list[int]:
            return self.encode_masked(Rendered(text, "\0" * len(text)))

        return in_the_middle(text, encode) if self.adds_prefix_space else encode(text)

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """A whole text. To continue one, join `token_bytes`, which keeps a leading space."""
        skipped = self.special_ids if skip_special_tokens else ()
        kept = (token for token in map(int, token_ids) if token not in skipped and 0 <= token < self.vocab_size)
        text = b"".join(map(self.token_bytes.__getitem__, kept)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_prefix_space else text

    def find(self, token: str) -> int | None:
        """The id of a token, given as the vocabulary spells it."""
        return self._vocabulary.find(token)

    @cached_property
    def token_bytes(self) -> Sequence[bytes]:
        """What each id stands for, which may be part of a character. Special tokens have their names."""
        return TokenBytes(self._vocabulary)

    def render_chat(self, messages: Sequence[Message], tools: Tools = None, **variables: Any) -> str:
        """The template's text, ending with the prompt for a reply unless `add_generation_prompt` is false."""
        return self._render(self._template(tools), None, _data(messages, tools, variables))

    def render_masked(
        self,
        messages: Sequence[Message],
        tools: Tools,
        variables: Mapping[str, Any],
        *,
        own_tags: Collection[str] = (),
        now: datetime | None = None,
    ) -> Rendered:
        """As `render_chat`, for `encode_masked`. `own_tags` are control tokens that the assistant may have written."""
        run = partial(self._render, self._template(tools), now)
        return self._controls.render(_data(messages, tools, variables), run, own_tags)

    def encode_masked(self, rendered: Rendered) -> list[int]:
        return self._controls.encode(rendered, self._encode_plain)

    def encode_chat(self, messages: Sequence[Message], tools: Tools = None, **variables: Any) -> list[int]:
        """A conversation's ids. The template alone decides on BOS, so there is never a second one."""
        if self.chat_template is None and self._role_ids:
            if tools:
                raise KvfoldError("this model's chat format has no place for tools")
            return self._encode_turns(messages, self._role_ids)
        return self.encode_masked(self.render_masked(messages, tools, variables))

    @cached_property
    def _controls(self) -> ControlTokens:
        roles = (self._vocabulary.token_bytes(id).decode(errors="ignore") for id in (self._role_ids or {}).values())
        listed = [*self._control_tokens, *(role for role in roles if len(role) > 1)]
        return ControlTokens(self._vocabulary, "\0".join(map(literal_text, self.templates.values())), listed)

    def _render(self, template: str, now: datetime | None, data: Mapping[str, Any]) -> str:
        return render(template, self._named, now, in_parts(data) if self._needs_parts else data)

    @cached_property
    def _needs_parts(self) -> bool:
        """SmolVLM's template writes nothing for a message that is a string."""
        template, data = self.chat_template or "", _data([{"role": "user", "content": "the_text"}], None, {})
        with suppress(KvfoldError):
            shows = ("the_text" in render(template, self._named, None, each) for each in (data, in_parts(data)))
            return "type" in template and not next(shows) and next(shows)
        return False

    def _template(self, tools: Tools) -> str:
        template = self.templates.get("tool_use", self.chat_template) if tools else self.chat_template
        if template is None:
            raise KvfoldError("this model has no chat template: give it plain text (`generate`, or `kvfold run --raw`)")
        return template

    def _encode_turns(self, messages: Sequence[Message], role_ids: Mapping[str, int]) -> list[int]:
        """The system text, then each turn after its role's id, then the assistant's id."""
        check_messages(messages)
        ids = []
        for index, message in enumerate(messages):
            role, text = message["role"], message.get("content") or ""
            if role in role_ids:
                ids.append(role_ids[role])
            elif role != "system" or index:
                raise KvfoldError(f"this model's chat format has no place for message {index}, whose role is {role!r}")
            if not isinstance(text, str):
                raise KvfoldError(f"the content of message {index} must be a string")
            ids += self.encode_masked(Rendered(text, "\0" * len(text)))  # all of it is input
        return [*ids, role_ids["assistant"]]

    def _encode_plain(self, text: str) -> list[int]:
        return self.encode(text, add_special_tokens=False)

    @cached_property
    def _adds_bos(self) -> bool:
        return self._vocabulary.encode("", True)[:1] == [self.bos_id]


def _data(messages: Sequence[Message], tools: Tools, variables: Mapping[str, Any]) -> dict[str, Any]:
    return template_data(messages, {"add_generation_prompt": True, **variables, "tools": tools})
