"""OpenAI's Responses API, without stored state: each request brings the whole conversation."""

from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from kvfold.chat.request import Chat, Json
from kvfold.server import limits
from kvfold.server.apis import base
from kvfold.server.apis.base import Body, Budget, SamplingRequest, first_given
from kvfold.server.apis.chat import choice_object
from kvfold.server.apis.responses_input import STATELESS, Item, Reasoning, TextOptions, conversation
from kvfold.server.apis.responses_output import Callee, ResponsesAnswer
from kvfold.server.apis.responses_tools import Named, ToolDefinition, Toolset, flat, full_name
from kvfold.server.errors import ApiError
from kvfold.server.options import ServerOptions
from kvfold.server.service import Accepted, Job

_STATEFUL = ("previous_response_id", "conversation", "prompt")


class ToolChoice(Body):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"] = "auto"
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolDefinition] = Field(default=[], max_length=limits.MAX_TOOLS)

    def echoed(self) -> Json | str:
        if self.type == "allowed_tools":
            return {"type": self.type, "mode": self.mode, "tools": [tool.echoed() for tool in self.tools]}
        return self.model_dump(exclude_unset=True) if self.type in ("function", "custom") else self.type


def _items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesRequest(SamplingRequest):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys(_STATEFUL, ()),
        "background": (False,),
        "top_logprobs": (0,),
    }

    input: Annotated[list[Item], Field(max_length=limits.MAX_MESSAGES, fail_fast=True), BeforeValidator(_items)]
    instructions: str = ""
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[ToolDefinition] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(choice_object)] = ToolChoice()
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    thinking_budget: Budget | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = Field([])
    metadata: Json = Field({})
    chat_template_kwargs: Json = Field({})

    def job(self, server: ServerOptions) -> Job:
        choice, updates = self.tool_choice, [item for item in self.input if item.type == "configuration_update"]
        shape = next((item.text for item in reversed(updates) if item.text), self.text).format
        efforts = [item.reasoning.effort for item in reversed(updates) if item.reasoning]
        if shape.type == "json_schema" and shape.definition is None:
            raise ApiError("text.format: the field 'schema' is missing", param="text.format")
        if "message.output_text.logprobs" in self.include:
            raise ApiError("include: logprobs come only with chat completions", param="include")
        named = choice.type in ("function", "custom")
        chosen = [full_name(choice.namespace, choice.name)] if named else [name for name, _, _ in flat(choice.tools)]
        offered = [] if choice.type == "none" else self._toolset
        chat = Chat(
            messages=conversation(self.instructions, self.input),
            tools=[tool.plain(name, space.description if space else None) for name, tool, space in offered],
            chosen=frozenset(chosen),
            must_call=named or "required" in (choice.type, choice.mode),
            parallel=self.parallel_tool_calls and not named,
            schema={"json_schema": shape.definition, "json_object": {"type": "object"}}.get(shape.type),
            strict=shape.strict,
            variables=base.template_variables(self.chat_template_kwargs),
            think=base.how_to_think(None, first_given(*efforts, self.reasoning.effort), server.think),
            thinking_budget=first_given(self.thinking_budget, server.thinking_budget),
        )
        options = self._options(self.max_output_tokens)
        return Job([base.checked(chat)], options, self.stream, truncate=self.truncation == "auto")

    def answer(self, accepted: Accepted) -> ResponsesAnswer:
        echoed = self.model_dump(
            include={"temperature", "top_p", "max_output_tokens", "parallel_tool_calls", "metadata", "truncation"}
        )
        echoed |= {
            "store": False,
            "tools": [tool.echoed() for tool in self.tools if not tool.is_hosted],
            "tool_choice": self.tool_choice.echoed(),
        }
        callees = {
            name: Callee(tool.name or name, space.name if space else None, tool.type == "custom")
            for name, tool, space in self._toolset
        }
        return ResponsesAnswer(accepted, echoed, callees)

    @cached_property
    def _toolset(self) -> list[Named]:
        tools = Toolset(self.tools)
        for item in self.input:
            if item.tools:
                tools.update(item.tools)
        return list(tools)

    @classmethod
    def _refusal(cls, field: str) -> str:
        return super()._refusal(field) + (f": {STATELESS}" if field in _STATEFUL else "")
