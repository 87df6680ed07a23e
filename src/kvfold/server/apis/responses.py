"""OpenAI's Responses API, without stored state: each request brings the whole conversation."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from kvfold.chat.request import Chat, Json
from kvfold.server import limits
from kvfold.server.apis import base
from kvfold.server.apis.base import ApiRequest, Body
from kvfold.server.apis.chat import choice_object
from kvfold.server.apis.responses_input import STATELESS, Item, conversation
from kvfold.server.apis.responses_output import Callee, ResponsesAnswer
from kvfold.server.apis.responses_tools import ToolDefinition, flat, full_name
from kvfold.server.errors import ApiError
from kvfold.server.service import Accepted, Job

_STATEFUL = ("previous_response_id", "conversation", "prompt")


class ToolChoice(Body):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"] = "auto"
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolDefinition] = Field(default=[], max_length=limits.MAX_TOOLS)


class Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Json | None = Field(default=None, alias="schema")
    strict: bool = False


class TextOptions(Body):
    format: Format = Format()


class Reasoning(Body):
    effort: str | None = None


def _items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesRequest(ApiRequest):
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
    include: list[str] = Field([])
    metadata: Json = Field({})
    chat_template_kwargs: Json = Field({})

    def job(self) -> Job:
        choice, shape = self.tool_choice, self.text.format
        if shape.type == "json_schema" and shape.definition is None:
            raise ApiError("text.format: the field 'schema' is missing", param="text.format")
        if "message.output_text.logprobs" in self.include:
            raise ApiError("include: logprobs come only with chat completions", param="include")
        named = choice.type in ("function", "custom")
        chosen = [full_name(choice.namespace, choice.name)] if named else [name for name, _, _ in flat(choice.tools)]
        offered = list(flat(self.tools))
        shown = choice.type != "none"
        chat = Chat(
            messages=conversation(self.instructions, self.input),
            tools=[tool.plain(name, space.description if space else None) for name, tool, space in offered if shown],
            chosen=frozenset(chosen),
            must_call=named or "required" in (choice.type, choice.mode),
            parallel=self.parallel_tool_calls and not named,
            schema={"json_schema": shape.definition, "json_object": {"type": "object"}}.get(shape.type),
            strict=shape.strict,
            variables=base.template_variables(self.chat_template_kwargs, self.reasoning.effort, None),
        )
        return Job([base.checked(chat)], self._options(self.max_output_tokens), self.stream)

    def answer(self, accepted: Accepted) -> ResponsesAnswer:
        echoed = self.model_dump(
            include={"temperature", "top_p", "max_output_tokens", "parallel_tool_calls", "metadata"}
        )
        choice = self.tool_choice.model_dump(exclude_unset=True)
        echoed |= {
            "store": False,
            "tools": [tool.model_dump(exclude_unset=True) for tool in self.tools],
            "tool_choice": choice if len(choice) > 1 else self.tool_choice.type,
        }
        callees = {
            name: Callee(tool.name or name, space.name if space else None, tool.type == "custom")
            for name, tool, space in flat(self.tools)
        }
        return ResponsesAnswer(accepted, echoed, callees)

    @classmethod
    def _refusal(cls, field: str) -> str:
        return super()._refusal(field) + (f": {STATELESS}" if field in _STATEFUL else "")
