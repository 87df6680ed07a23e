"""Anthropic's Messages API."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from kvfold.chat.events import Item, new_id
from kvfold.chat.request import Chat, Json, Tool
from kvfold.server import limits
from kvfold.server.apis import base
from kvfold.server.apis.base import Body, Budget, SamplingRequest, Stops, ToolName
from kvfold.server.apis.items import ItemsAnswer
from kvfold.server.apis.messages_input import Message, System, instructions_of
from kvfold.server.errors import ApiError, Failure
from kvfold.server.json_text import arguments_object
from kvfold.server.options import ServerOptions
from kvfold.server.service import Accepted, Job

# Only a cloud can run these, so the model is not told of them.
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "mcp_toolset", "advisor")
# This API does not think unless it is asked to. `Chat.think` of False would also cut short a model that has no switch.
_UNASKED = {"enable_thinking": False, "thinking": False}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class ToolDefinition(Body):
    type: str = "custom"
    name: ToolName | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False

    def plain(self) -> Tool:
        if self.name is None or (self.type != "custom" and self.input_schema is None):
            raise ApiError(f"a tool of type {self.type!r:.80} needs a name and an input_schema", param="tools")
        return base.function_tool(self.name, self.description, self.input_schema, strict=self.strict)


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"] | None = None
    budget_tokens: Budget | None = None

    @property
    def switch(self) -> bool | None:
        """`between_tools` is Anthropic's name for no thinking, with only short notes between calls."""
        return None if self.type is None else self.type in ("enabled", "adaptive")


class Format(Body):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: Format | None = None


class MessagesRequest(SamplingRequest):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"container": ()}

    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    system: System = Field([])
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Stops = Field([])
    tools: list[ToolDefinition] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the older place of `output_config.format`
    chat_template_kwargs: Json = Field({})

    def job(self, server: ServerOptions) -> Job:
        choice, shape = self.tool_choice, self.output_config.format or self.output_format
        system = instructions_of(self.system)
        messages = [{"role": "system", "content": system}] if system else []
        messages += [plain for message in self.messages for plain in message.plain()]
        offered = [] if choice.type == "none" else self.tools
        thinks = base.first_given(self.thinking.switch, server.think)
        chat = Chat(
            messages=messages,
            tools=[tool.plain() for tool in offered if not tool.type.startswith(_HOSTED)],
            chosen=frozenset([choice.name] if choice.type == "tool" else ()),
            must_call=choice.type in ("any", "tool"),
            parallel=not choice.disable_parallel_tool_use and choice.type != "tool",
            schema=shape.definition if shape else None,
            strict=True,
            variables=(_UNASKED if thinks is None else {}) | base.template_variables(self.chat_template_kwargs),
            think=base.how_to_think(thinks, self.output_config.effort, None),
            thinking_budget=base.first_given(self.thinking.budget_tokens, server.thinking_budget),
            continued=messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"],
        )
        return Job([base.checked(chat)], self._options(self.max_tokens, self.stop_sequences), self.stream)

    def answer(self, accepted: Accepted) -> "MessagesAnswer":
        return MessagesAnswer(accepted, self.max_tokens)


class CountRequest(MessagesRequest):
    def job(self, server: ServerOptions) -> Job:
        return replace(super().job(server), stream=False, count_only=True)

    def answer(self, accepted: Accepted) -> "CountAnswer":
        return CountAnswer(accepted)


class MessagesAnswer(ItemsAnswer):
    def __init__(self, accepted: Accepted, max_tokens: int | None = None) -> None:
        super().__init__(accepted)
        self._max_tokens = max_tokens
        self._id = new_id("msg_")

    def opening(self) -> bytes:
        return self._send([{"type": "message_start", "message": self.whole()}])

    def keep_alive(self) -> bytes:
        return self._send([{"type": "ping"}])

    def closing(self) -> bytes:
        last = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return self._send([last, {"type": "message_stop"}])

    def failed(self, failure: Failure) -> bytes:
        return self._send([failure.anthropic_body()])

    def _opened(self, item: Item) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": item.index, "content_block": _content(item, signature="")}

    def _added(self, item: Item, text: str) -> Iterator[Json]:
        kind, field = {"reasoning": ("thinking",) * 2, "content": ("text",) * 2}.get(
            item.kind, ("input_json", "partial_json")
        )
        yield _delta(item, kind, field, text)

    def _closed(self, item: Item) -> Iterator[Json]:
        if item.kind == "reasoning":
            yield _delta(item, "signature", "signature", item.id)
        yield {"type": "content_block_stop", "index": item.index}

    def whole(self) -> Json:
        content = [_content(item, signature=item.id) for item in self._items]
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._model}
        return head | {"content": content, **self._ending(), "usage": self._usage()}

    def _ending(self) -> Json:
        finished = self._finished
        reason = finished and _STOP_REASONS[finished.reason]
        if reason == "max_tokens" and (self._max_tokens is None or self.completion_tokens < self._max_tokens):
            reason = "model_context_window_exceeded"
        if finished and finished.stop is not None and reason == "end_turn":
            return {"stop_reason": "stop_sequence", "stop_sequence": finished.stop}
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,  # this API counts the two apart
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.completion_tokens,
        }


class CountAnswer(MessagesAnswer):
    def __init__(self, accepted: Accepted) -> None:
        super().__init__(replace(accepted, prompt_tokens=0))  # the metrics sum only tokens that were computed
        self._counted = accepted.prompt_tokens

    def whole(self) -> Json:
        return {"input_tokens": self._counted}


def _content(item: Item, signature: str) -> Json:
    """Nothing checks a signature, but some clients send a thought back only if it has one."""
    if item.kind == "reasoning":
        return {"type": "thinking", "thinking": item.text, "signature": signature}
    if item.kind == "content":
        return {"type": "text", "text": item.text}
    return {"type": "tool_use", "id": f"toolu_{item.id}", "name": item.name, "input": arguments_object(item.text)}


def _delta(item: Item, kind: str, field: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": item.index, "delta": {"type": f"{kind}_delta", field: text}}
