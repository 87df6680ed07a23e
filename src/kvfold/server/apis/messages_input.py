"""The conversation in a Messages request, from its blocks to the messages that a template reads."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kvfold.chat.request import Json
from kvfold.server.apis import base
from kvfold.server.apis.base import Body, Text


def _blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _textual(kind: Any) -> Any:
    if isinstance(kind, str) and any(word in kind for word in ("image", "audio", "video", "document")):
        raise ValueError(f"only text is supported, not {kind!r}")
    return kind


class Content(Body):
    """One block of any type."""

    type: Annotated[
        Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"], BeforeValidator(_textual)
    ]
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    content: Text = ""
    is_error: bool = False


Contents = Annotated[list[Content], Field(fail_fast=True), BeforeValidator(_blocks)]


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Contents

    def plain(self) -> Iterator[Json]:
        """A result is a block of the user's message here, and a message of its own to a template."""
        blocks = self.content
        results = [block for block in blocks if block.type == "tool_result"]
        for block in results:
            text = f"Error: {block.content}" if block.is_error else block.content
            yield {"role": "tool", "content": text, "tool_call_id": block.tool_use_id}
        calls = [base.call_message(each.id, each.name, each.input) for each in blocks if each.type == "tool_use"]
        thought = "\n".join(block.thinking for block in blocks if block.thinking) or None
        if (text := text_of(blocks)) or not results:
            yield {"role": self.role, "content": text, "reasoning_content": thought, "tool_calls": calls}


def text_of(blocks: list[Content]) -> str:
    return "\n".join(block.text for block in blocks if block.type == "text")
