"""The conversation in a Responses request, from its items to the messages that a template reads."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from kvfold.chat.request import Json
from kvfold.server.apis import base
from kvfold.server.apis.base import Body
from kvfold.server.apis.responses_tools import ToolUpdate, flat, full_name
from kvfold.server.errors import ApiError

# Only OpenAI encrypts what one agent writes to another. With any other server, Codex puts the plain text in that part.
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "encrypted_content")
STATELESS = "this server stores nothing, so send the whole conversation in `input`"

Text = Annotated[str, BeforeValidator(lambda content: base.joined_text(content, _TEXT_PARTS))]
Content = Annotated[Any, PlainValidator(lambda content: base.text_and_images(content, _TEXT_PARTS, "input_image"))]


def _stateless(kind: Any) -> Any:
    if kind == "item_reference":
        raise ValueError(f"item_reference is not supported: {STATELESS}")
    return kind


class Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Json | None = Field(default=None, alias="schema")
    strict: bool = False


class TextOptions(Body):
    format: Format = Format()


class Reasoning(Body):
    effort: str | None = None


def _settings(value: Any) -> Any:
    """Some clients put a string in a field of the same name on other items."""
    return value if isinstance(value, dict) else None


def _tool_update(tools: Any) -> Any:
    return {"add": [{"definition": tool} for tool in tools]} if isinstance(tools, list) else tools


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
            "agent_message",
            "additional_tools",
            "configuration_update",
            "tool_search_call",
            "tool_search_output",
        ],
        BeforeValidator(_stateless),
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = ""
    summary: Text = ""
    call_id: str | None = None
    namespace: str = ""
    name: str = ""
    arguments: Any = None
    input: str = ""
    output: Content = ""
    author: str = ""
    recipient: str = ""
    tools: Annotated[ToolUpdate | None, BeforeValidator(_tool_update)] = None
    reasoning: Annotated[Reasoning | None, BeforeValidator(_settings)] = None
    text: Annotated[TextOptions | None, BeforeValidator(_settings)] = None

    def call(self) -> Json:
        name = "tool_search" if self.type == "tool_search_call" else full_name(self.namespace, self.name)
        arguments = {"input": self.input} if self.type == "custom_tool_call" else self.arguments
        return base.call_message(self.call_id, name, arguments)

    def result(self) -> Any:
        if self.type != "tool_search_output":
            return self.output
        found = flat(entry.definition for entry in (self.tools.add if self.tools else ()) if entry.definition)
        return "\n".join(f"The tool {name} is available." for name, _, _ in found) or "No tools were found."


def conversation(instructions: str, items: Iterable[Item]) -> list[Json]:
    """The items of one reply (its thought, its text and its calls) become one message again."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    replies: list[Json] = []

    def reply(*unless_it_has: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unless_it_has)):
            replies.append({"role": "assistant", "content": [], "tool_calls": []})
            messages.append(replies[-1])
        return messages[-1]

    for index, item in enumerate(items):
        if not isinstance(item.content, str) and (item.type, item.role) != ("message", "user"):
            raise ApiError("an image can be only in a user's message or a tool's result", param=f"input[{index}]")
        if item.type == "reasoning":
            if thought := item.content or item.summary:
                reply("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
        elif item.type.endswith("_output"):
            messages.append({"role": "tool", "content": item.result(), "tool_call_id": item.call_id})
        elif item.type in ("function_call", "custom_tool_call", "tool_search_call"):
            reply()["tool_calls"].append(item.call())
        elif item.type == "agent_message":
            head = f"Message from {item.author or 'another agent'} to {item.recipient or 'you'}:"
            messages.append({"role": "user", "content": f"{head}\n{item.content}"})
        elif item.type != "message":
            continue  # it changes the settings, or is a cloud's own search
        elif item.role == "assistant":
            reply()["content"] += [item.content] if item.content else []
        elif item.role is not None:
            messages.append({"role": "user" if item.role == "user" else "system", "content": item.content})
        else:
            raise ApiError(f"input[{index}] needs a role or a type", param=f"input[{index}]")
    if not messages:
        raise ApiError("input is empty", param="input")
    for message in replies:  # joined once, since joining at each item would take quadratic time
        message["content"] = "\n".join(message["content"])
    return messages
