"""OpenAI's chat completions."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from kvfold.chat.events import Added, Item, ItemKind, Opened, added_text, whole_text
from kvfold.chat.request import Chat, Json
from kvfold.server import limits
from kvfold.server.apis import base
from kvfold.server.apis.base import Body, Budget, Content, ToolName, checked, event, first_given, function_tool
from kvfold.server.apis.choices import ChoicesAnswer, ChoicesRequest, token_text
from kvfold.server.errors import ApiError
from kvfold.server.options import ServerOptions
from kvfold.server.service import Accepted, Delta, Job

_TEXTS: dict[str, ItemKind] = {"content": "content", "reasoning_content": "reasoning"}


class FunctionCall(Body):
    name: str
    arguments: Any = None


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Annotated[str | None, BeforeValidator(lambda value: value if isinstance(value, str) else None)] = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    function_call: None = None  # the form that `tool_calls` replaced; ignoring it would drop a turn

    def plain(self) -> Json:
        calls = [base.call_message(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True, exclude={"tool_calls", "content"}) | {
            "role": role,
            "content": self.content,
            "tool_calls": calls,
        }


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(min_length=1, max_length=limits.MAX_TOOLS)


def choice_object(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


class ToolChoice(Body):
    type: Literal["none", "auto", "required", "function", "allowed_tools"] = "auto"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        if self.type in ("function", "allowed_tools") and getattr(self, self.type) is None:
            raise ValueError(f"the field {self.type!r} is missing")
        return self

    @property
    def required(self) -> bool:
        return self.allowed_tools.mode == "required" if self.allowed_tools else self.type in ("required", "function")

    @property
    def names(self) -> set[str]:
        """The tools that it narrows the choice to, if any."""
        if self.allowed_tools:
            return {tool.function.name for tool in self.allowed_tools.tools}
        return {self.function.name} if self.function else set()


class JsonSchema(Body):
    definition: Json = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("the field 'json_schema' is missing")
        return self

    @property
    def definition(self) -> Json | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


def switch_or_effort(think: Any) -> Any:
    if not isinstance(think, bool | str):
        raise ValueError('must be true, false or an effort such as "low"')
    return think


class ChatRequest(ChoicesRequest):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "audio": (),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "web_search_options": (),
    }

    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.MAX_TOP_LOGPROBS)
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(choice_object)] = ToolChoice()
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    think: Annotated[Any, AfterValidator(switch_or_effort)] = None
    thinking_budget: Budget | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json = Field({})

    def job(self, server: ServerOptions) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        choice, shape = self.tool_choice, self.response_format
        functions = [] if choice.type == "none" else [tool.function for tool in self.tools]
        switch, effort = first_given(self.think, self.enable_thinking), self.reasoning_effort
        if isinstance(switch, str):
            switch, effort = None, switch
        chat = Chat(
            messages=[message.plain() for message in self.messages],
            tools=[function_tool(f.name, f.description, f.parameters, strict=f.strict) for f in functions],
            chosen=frozenset(choice.names),
            must_call=choice.required,
            parallel=self.parallel_tool_calls and choice.type != "function",
            schema=shape.definition,
            strict=shape.json_schema is not None and shape.json_schema.strict,
            variables=base.template_variables(self.chat_template_kwargs),
            think=base.how_to_think(switch, effort, server.think),
            thinking_budget=first_given(self.thinking_budget, server.thinking_budget),
            continued=self.continue_final_message,
        )
        options = self._sampling() | {"logprobs": self.top_logprobs if self.logprobs else None}
        return Job([checked(chat)], options, self.stream, self.n)

    def answer(self, accepted: Accepted) -> "ChatAnswer":
        return ChatAnswer(self, accepted)


class ChatAnswer(ChoicesAnswer):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest, accepted: Accepted) -> None:
        super().__init__(request, accepted, scored=request.logprobs)

    def opening(self) -> bytes:
        choice = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(event(self._chunk([{"index": index} | choice])) for index in range(self._request.n))

    def _new_text(self, delta: Delta) -> Json:
        message: Json = {field: text for field, kind in _TEXTS.items() if (text := added_text(delta.events, kind))}
        calls: dict[int, Json] = {}
        for each in delta.events:
            if isinstance(each, Opened) and each.item.kind == "call":
                calls[each.item.call_index] = _call(each.item)
            elif isinstance(each, Added) and each.item.kind == "call":
                call = calls.setdefault(each.item.call_index, {"function": {"arguments": ""}})
                call["function"]["arguments"] += each.text
        indexed = [{"index": index} | call for index, call in calls.items()]
        return {"delta": message | {"tool_calls": indexed} if calls else message}

    def _whole_text(self, echo: str, items: list[Item]) -> Json:
        message: Json = {field: text for field, kind in _TEXTS.items() if (text := whole_text(items, kind))}
        if calls := [_call(item) for item in items if item.kind == "call"]:
            message["tool_calls"] = calls
        return {"message": {"role": "assistant", "content": None if calls else ""} | message}

    def _logprobs(self, delta: Delta) -> Json:
        def entry(token: bytes, logprob: float | None) -> Json:
            return {"token": token_text(token), "logprob": logprob, "bytes": list(token)}

        content = [
            entry(scored.token, scored.logprob) | {"top_logprobs": [entry(*other) for other in scored.top]}
            for scored in delta.logprobs
        ]
        return {"content": content, "refusal": None}


def _call(item: Item) -> Json:
    return {"id": f"call_{item.id}", "type": "function", "function": {"name": item.name, "arguments": item.text}}
