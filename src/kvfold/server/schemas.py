"""The bodies of OpenAI's requests.

A field that is not declared here is ignored: it is not OpenAI's, or it cannot change the answer. `null` means unset.
"""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from kvfold.server import limits
from kvfold.server.errors import ApiError


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal"):
            raise ValueError(f"only text parts are supported, not {kind!r:.40}")
        if not isinstance(part.get(kind), str):
            raise ValueError(f"a {kind} part needs a string in {kind!r}")
        texts.append(part[kind])
    return "\n".join(texts)


def _decoded_arguments(arguments: Any) -> Any:
    """Templates write arguments as JSON themselves, so a string would come out encoded twice."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return limits.parse_object(arguments.strip() or "{}", "arguments")
    except ApiError:
        return arguments  # a call that was cut short, sent back so that the model can try again


def _prompts(prompt: Any) -> Any:
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    for one in prompts:
        if not isinstance(one, str) and not (isinstance(one, list) and set(map(type, one)) <= {int}):
            raise ValueError("must be a string, a list of token ids, or a list of either")
    return prompts


class _Model(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        return {name: value for name, value in fields.items() if value is not None}


class StreamOptions(_Model):
    include_usage: bool = False


class GenerationRequest(_Model):
    """What both routes share."""

    # OpenAI's fields that would change the answer and are not implemented, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]]

    n: int = Field(1, ge=1, le=limits.MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=limits.MAX_LOGIT_BIASES
    )
    stop: Annotated[
        list[Annotated[str, Field(max_length=limits.MAX_STOP_CHARACTERS)]],
        Field(max_length=limits.MAX_STOPS),
        BeforeValidator(_listed),
    ] = []
    # Not OpenAI's, but vLLM's spelling of options that `LLM` has.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    ignore_eos: bool = False
    cache_salt: str = Field("", max_length=limits.MAX_SALT_CHARACTERS)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        fields = limits.parse_object(body, "the body")
        for name, neutral in cls.unsupported.items():
            if fields.get(name) is not None and fields[name] not in neutral:
                raise ApiError(f"{name} is not supported", param=name, code="unsupported_parameter")
        try:
            request = cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.40}" for key in first["loc"])[1:]
            raise ApiError(f"{param}: {first['msg'].removeprefix('Value error, ')}", param=param) from None
        request._check()
        return request

    def _check(self) -> None:
        """Refuse fields that are valid alone but not together."""
        raise NotImplementedError

    @property
    def choices(self) -> int:
        return self.n

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class CompletionRequest(GenerationRequest):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"suffix": ("",)}

    prompt: Annotated[list[Any], Field(max_length=limits.MAX_CHOICES), BeforeValidator(_prompts)]  # texts or id lists
    max_tokens: int | None = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=limits.MAX_TOP_LOGPROBS)
    best_of: int | None = None

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)

    def _check(self) -> None:
        if self.best_of not in (None, 1, self.n):
            raise ApiError("best_of is not supported", param="best_of", code="unsupported_parameter")
        if self.choices > limits.MAX_CHOICES:
            raise ApiError(f"prompts times n is {self.choices}; the limit is {limits.MAX_CHOICES}", param="n")


class FunctionCall(_Model):
    name: str
    arguments: Annotated[Any, BeforeValidator(_decoded_arguments)] = {}


class ToolCall(_Model):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(_Model):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_joined_parts)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    function_call: None = None  # the form that `tool_calls` replaced; ignoring it would drop a turn


class Function(_Model):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(False, exclude=True)


class Tool(_Model):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(_Model):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(min_length=1, max_length=limits.MAX_TOOLS)


def _choice_object(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


class ToolChoice(_Model):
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


class JsonSchema(_Model):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Model):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class ChatRequest(GenerationRequest):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "audio": (),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "reasoning_effort": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.MAX_TOP_LOGPROBS)
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(_choice_object)] = ToolChoice()
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def shown_tools(self) -> list[Tool]:
        """The tools that the prompt describes."""
        return [] if self.tool_choice.type == "none" else self.tools

    @property
    def callable_functions(self) -> list[Function]:
        names = self.tool_choice.names
        return [tool.function for tool in self.shown_tools if not names or tool.function.name in names]

    @property
    def reply_schema(self) -> dict[str, Any] | None:
        """The JSON schema that the reply's content must follow."""
        if self.response_format.type == "json_schema" and self.response_format.json_schema:
            return self.response_format.json_schema.definition
        return {"type": "object"} if self.response_format.type == "json_object" else None

    def _check(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", param="top_logprobs")
        if self.response_format.type != "text" and self.reply_schema is None:
            raise ApiError("response_format: the field 'json_schema' is missing", param="response_format")
        names = {tool.function.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise ApiError("two tools have the same name", param="tools")
        if unknown := self.tool_choice.names - names:
            raise ApiError(f"tool_choice names {min(unknown)!r}, which is not in tools", param="tool_choice")
        if self.tool_choice.required and not self.tools:
            raise ApiError("tool_choice requires a tool call, but tools is empty", param="tool_choice")
        size = len(json.dumps([self.reply_schema, *(tool.function.parameters for tool in self.tools)]))
        if size > limits.MAX_SCHEMA_BYTES:
            raise ApiError(
                f"the JSON schemas take {size} bytes; the limit is {limits.MAX_SCHEMA_BYTES}",
                param="tools" if self.tools else "response_format",
            )
