"""The conversation in a Messages request, from its blocks to the messages that a template reads."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from kvfold.chat.request import Json
from kvfold.server.apis import base
from kvfold.server.apis.base import Body
from kvfold.server.errors import ApiError

# Claude Code's instructions start with a line for Anthropic's billing, which changes with each request. A proxy may
# have joined the next block to it with no line break, so the line ends with its last `name=value;` if it has any.
_BILLING = re.compile(
    r"^[ \t]*x-anthropic-billing-header(?::(?:[ \t]*\w+=[^;\s]*;?)+[ \t]*|[^\r\n]*)[\r\n]*",
    re.IGNORECASE | re.MULTILINE,
)
_TEXTS = ("text", "image", "document", "search_result", "tool_reference")


def _blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _supported(kind: Any) -> Any:
    if isinstance(kind, str) and any(word in kind for word in ("audio", "video", "file")):
        raise ValueError(f"only text and images are supported, not {kind!r:.80}")
    return kind


def _source(source: Any) -> Any:
    if isinstance(source, dict) and (kind := source.get("type")) not in ("text", "content"):
        raise ValueError(f"only text is supported, not a document whose source is {kind!r:.80}")
    return {"data": source} if isinstance(source, str) else source


_Inner = Annotated[list["TextBlock"], Field(fail_fast=True), BeforeValidator(_blocks)]


class Source(Body):
    """A document's text, or the place that a search result came from."""

    data: str = ""
    content: _Inner = Field(default_factory=list)


class TextBlock(Body):
    """A block that the model reads. These are the ones that can be inside another."""

    type: Annotated[
        Literal["text", "image", "document", "search_result", "tool_reference"], BeforeValidator(_supported)
    ]
    text: str = ""
    title: str = ""
    context: str = ""
    source: Annotated[Source | None, BeforeValidator(_source)] = None
    content: _Inner = Field(default_factory=list)
    tool_name: str = ""
    image: Any = None

    @model_validator(mode="before")
    @classmethod
    def _read_image(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or fields.get("type") != "image":
            return fields
        source = fields.get("source")
        return {"type": "image", "image": base.image_part(source.get("data") if isinstance(source, dict) else None)}

    def as_text(self) -> str:
        if self.type == "image":
            raise ApiError("an image can be only in a user's message or a tool's result")
        if self.type == "text":
            return self.text
        if self.type == "tool_reference":
            return f"The tool {self.tool_name} is available."
        source = self.source or Source()
        if self.type == "document":
            head, text = {"Title": self.title, "Context": self.context}, source.data or text_of(source.content)
        else:
            head, text = {"Title": self.title, "Source": source.data}, text_of(self.content)
        lines = [f"{name}: {value}" for name, value in head.items() if value]
        return "\n".join([f"<{self.type}>", *lines, text, f"</{self.type}>"])


System = Annotated[list[TextBlock], Field(fail_fast=True), BeforeValidator(_blocks)]


class Content(TextBlock):
    """One block of any type."""

    type: Annotated[  # type: ignore[assignment]
        Literal[
            "text",
            "image",
            "document",
            "search_result",
            "tool_reference",
            "thinking",
            "redacted_thinking",
            "tool_use",
            "tool_result",
        ],
        BeforeValidator(_supported),
    ]
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    is_error: bool = False


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Content], Field(fail_fast=True), BeforeValidator(_blocks)]

    def plain(self) -> Iterator[Json]:
        """A result is a block of the user's message here, and a message of its own to a template."""
        blocks = self.content
        results = [block for block in blocks if block.type == "tool_result"]
        for block in results:
            result = content_of(block.content)
            if block.is_error:
                result = (
                    f"Error: {result}" if isinstance(result, str) else [{"type": "text", "text": "Error:"}, *result]
                )
            yield {"role": "tool", "content": result, "tool_call_id": block.tool_use_id}
        calls = [base.call_message(each.id, each.name, each.input) for each in blocks if each.type == "tool_use"]
        thought = "\n".join(block.thinking for block in blocks if block.thinking) or None
        text = instructions_of(blocks) if self.role == "system" else content_of(blocks)
        if text or calls or not results:
            yield {"role": self.role, "content": text, "reasoning_content": thought, "tool_calls": calls}


def content_of(blocks: Iterable[TextBlock]) -> str | list[Json]:
    return base.content_of(
        each.image if each.type == "image" else each.as_text() for each in blocks if each.type in _TEXTS
    )


def text_of(blocks: Iterable[TextBlock]) -> str:
    return "\n".join(block.as_text() for block in blocks if block.type in _TEXTS)


def instructions_of(blocks: Iterable[TextBlock]) -> str:
    """The text of system blocks, without the billing line."""
    return "\n".join(filter(None, (_BILLING.sub("", text_of([block])) for block in blocks)))
