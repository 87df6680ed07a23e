"""The conversation in a Responses request, from its items to the messages that a template reads."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from kvfold.chat.request import Json
from kvfold.server.apis import base
from kvfold.server.apis.base import Body
from kvfold.server.apis.responses_tools import full_name
from kvfold.server.errors import ApiError

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
STATELESS = "this server stores nothing, so send the whole conversation in `input`"

Text = Annotated[str, BeforeValidator(lambda content: base.joined_text(content, _TEXT_PARTS))]


def _stateless(kind: Any) -> Any:
    if kind == "item_reference":
        raise ValueError(f"item_reference is not supported: {STATELESS}")
    return kind


class Item(Body):
    """One item of any type."""

    type: Annotated[
        Literal[
            "message",
            "reasoning",
            "function_call",
            "function_call_output",
            "custom_tool_call",
            "custom_tool_call_output",
            "web_search_call",
        ],
        BeforeValidator(_stateless),
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Text = ""
    summary: Text = ""
    call_id: str | None = None
    namespace: str = ""
    name: str = ""
    arguments: str = ""
    input: str = ""
    output: Text = ""


def conversation(instructions: str, items: Iterable[Item]) -> list[Json]:
    """The items of one reply (its thought, its text and its calls) become one message again."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []

    def reply(*unless_it_has: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unless_it_has)):
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    for index, item in enumerate(items):
        if item.type == "reasoning":
            if thought := item.content or item.summary:
                reply("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
        elif item.type.endswith("_output"):
            messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            name = full_name(item.namespace, item.name)
            reply()["tool_calls"].append(base.call_message(item.call_id, name, arguments))
        elif item.role == "assistant":
            message = reply()
            message["content"] = "\n".join(filter(None, (message["content"], item.content)))
        elif item.role is not None:
            messages.append({"role": "user" if item.role == "user" else "system", "content": item.content})
        elif item.type == "message":
            raise ApiError(f"input[{index}] needs a role or a type", param=f"input[{index}]")
    if not messages:
        raise ApiError("input is empty", param="input")
    return messages
