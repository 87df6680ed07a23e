"""Anthropic's Messages API."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json

from kvfold.chat.parser import new_id
from kvfold.chat.request import Chat, Json, Tool
from kvfold.server import limits
from kvfold.server.apis import base
from kvfold.server.apis.base import ApiRequest, Body, Budget, Stops, ToolName
from kvfold.server.apis.blocks import Block, BlocksAnswer
from kvfold.server.apis.messages_input import Message, System, instructions_of
from kvfold.server.errors import ApiError, Failure
from kvfold.server.json_text import Encoded, mend_surrogates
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


class MessagesRequest(ApiRequest):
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


class MessagesAnswer(BlocksAnswer):
    def __init__(self, accepted: Accepted, max_tokens: int | None = None) -> None:
        super().__init__(accepted)
        self._max_tokens = max_tokens
        self._id = new_id("msg_")

    def opening(self) -> bytes:
        return self._send([{"type": "message_start", "message": self._body()}])

    def keep_alive(self) -> bytes:
        return self._send([{"type": "ping"}])

    def closing(self) -> bytes:
        last = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return self._send([last, {"type": "message_stop"}])

    def failed(self, failure: Failure) -> bytes:
        return self._send([failure.anthropic_body()])

    def _opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, signature="")}

    def _added(self, block: Block, text: str) -> Iterator[Json]:
        kind, field = {"reasoning": ("thinking",) * 2, "content": ("text",) * 2}.get(
            block.kind, ("input_json", "partial_json")
        )
        yield _delta(block, kind, field, text)

    def _closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, "signature", "signature", block.id)
        yield {"type": "content_block_stop", "index": block.index}

    def _body(self) -> Json:
        content = [_content(block, signature=block.id) for block in self._blocks]
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._model}
        return head | {"content": content, **self._ending(), "usage": self._usage()}

    def _ending(self) -> Json:
        reason = _STOP_REASONS.get(self._finish_reason or "")
        if reason == "max_tokens" and (self._max_tokens is None or self.completion_tokens < self._max_tokens):
            reason = "model_context_window_exceeded"
        if self._stop is not None and reason == "end_turn":
            return {"stop_reason": "stop_sequence", "stop_sequence": self._stop}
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


def _content(block: Block, signature: str) -> Json:
    """Nothing checks a signature, but some clients send a thought back only if it has one."""
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": _input(block)}


def _input(call: Block) -> Json | Encoded:
    """A whole call's arguments go out as the model wrote them, so a number that no float holds stays what it was."""
    text = mend_surrogates(call.text.encode())
    with suppress(ValueError):
        if text and isinstance(from_json(text, allow_inf_nan=False), dict):
            return Encoded(text)
    return call.arguments()


def _delta(block: Block, kind: str, field: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": f"{kind}_delta", field: text}}
