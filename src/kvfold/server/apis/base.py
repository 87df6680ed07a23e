"""What the APIs share.

A field that a request does not declare is ignored: it is not that API's, or it cannot change the answer. `null` means
unset.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError, model_validator

from kvfold.chat.request import Chat, Json, Tool
from kvfold.errors import KvfoldError
from kvfold.images import Image
from kvfold.server import limits
from kvfold.server.errors import ApiError, Failure
from kvfold.server.json_text import encode, mend_surrogates
from kvfold.server.options import ServerOptions
from kvfold.server.service import Accepted, Delta, Job

_Value = TypeVar("_Value")

_RESERVED = {"self", "messages", "tools", "chat_template", "add_generation_prompt"}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def joined_text(content: Any, kinds: Sequence[str] = ("text",)) -> Any:
    """A list of parts as one text."""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in (*kinds, "refusal"):
            raise ValueError(f"a part of type {kind!r:.40} is not supported here")
        if not isinstance(text := part.get(field := kind if kind in ("refusal", "encrypted_content") else "text"), str):
            raise ValueError(f"a {kind} part needs a string in {field!r}")
        texts.append(text)
    return "\n".join(texts)


def image_part(data: object) -> Json:
    """From base64. Whatever else a client may send, no path or URL gets past this."""
    if not isinstance(data, str):
        raise ValueError("an image must be given as base64 data")
    try:
        return {"type": "image", "image": Image.from_base64(data)}
    except KvfoldError as error:
        raise ValueError(str(error)) from None


def content_of(parts: Iterable[str | Json]) -> str | list[Json]:
    """Texts and images. Neighbouring texts are joined, and with no image that is all."""
    content: list[Json] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        listed: list[Any] = list(run)
        content += [{"type": "text", "text": "\n".join(listed)}] if is_text else listed
    return content if any("image" in part for part in content) else "".join(part["text"] for part in content)


def text_and_images(content: Any, kinds: Sequence[str] = ("text",), image: str = "image_url") -> str | list[Json]:
    """The content of one of OpenAI's messages."""

    def read(part: Any) -> Any:
        if not isinstance(part, dict) or part.get("type") != image:
            return joined_text([part], kinds)
        return image_part(url.get("url") if isinstance(url := part.get("image_url"), dict) else url)

    if not isinstance(content, str | list):
        raise ValueError("must be a string or a list of parts")
    return content if isinstance(content, str) else content_of(map(read, content))


Content = Annotated[Any, PlainValidator(lambda content: text_and_images(content))]
Budget = Annotated[int, Field(ge=0, lt=2**63)]  # of a thought, in tokens
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Stops = Annotated[
    list[Annotated[str, Field(max_length=limits.MAX_STOP_CHARACTERS)]],
    Field(max_length=limits.MAX_STOPS),
    BeforeValidator(_listed),
]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("must be a JSON object")
        return {name: value for name, value in fields.items() if value is not None}


class ApiRequest(Body):
    # The API's fields that would change the answer and are not implemented, each with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    model: str = ""
    stream: bool = False
    cache_salt: str = Field("", max_length=limits.MAX_SALT_CHARACTERS)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        fields = limits.parse_object(body, "the body")
        for name, neutral in cls.unsupported.items():
            if fields.get(name) is not None and fields[name] not in neutral:
                raise ApiError(cls._refusal(name), param=name, code="unsupported_parameter")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.40}" for key in first["loc"])[1:]
            raise ApiError(f"{param}: {first['msg'].removeprefix('Value error, ')}", param=param) from None

    @abstractmethod
    def job(self, server: ServerOptions) -> Job:
        """`server` has the defaults. Also refuses fields that are valid alone but not together."""

    @abstractmethod
    def answer(self, accepted: Accepted) -> "Answer": ...

    @classmethod
    def _refusal(cls, field: str) -> str:
        return f"{field} is not supported"


class SamplingRequest(ApiRequest):
    """A request that has its sampling options at the top of its body."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    # Options of `LLM` that not every API has, in vLLM's spelling.
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    ignore_eos: bool = False

    def _options(self, max_tokens: int | None, stops: Iterable[str] = ()) -> Json:
        """`GenerateOptions`."""
        shared = self.model_dump(include=SamplingRequest.model_fields.keys() - {"model", "stream"})
        return shared | {"max_tokens": max_tokens, "stop": [stop for stop in stops if stop] or None}


class Answer(ABC):
    """One request's response. Give it each delta once: through `keep`, or through `chunks` if it is streamed."""

    def __init__(self, accepted: Accepted) -> None:
        self.prompt_tokens, self.cached_tokens, self.completion_tokens = accepted.prompt_tokens, 0, 0

    def count(self, delta: Delta) -> None:
        self.cached_tokens += delta.cached_tokens
        self.completion_tokens += delta.new_tokens

    @abstractmethod
    def keep(self, delta: Delta) -> None: ...

    @abstractmethod
    def whole(self) -> Json:
        """The response to all that was kept, for `json_text.encode_body`."""


class StreamableAnswer(Answer):
    media_type = "text/event-stream; charset=utf-8"

    @abstractmethod
    def opening(self) -> bytes:
        """This and the rest give parts of a stream."""

    def progress(self, tokens: int) -> bytes:
        """For a job that asks for it."""
        return b""

    @abstractmethod
    def chunks(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def keep_alive(self) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failed(self, failure: Failure) -> bytes: ...


def event(data: Json, *, named: bool = False) -> bytes:
    name = f"event: {data['type']}\n".encode() if named else b""
    # Escaped to ASCII, because some clients split lines at U+2028 and its kin.
    return name + b"data: " + encode(data, only_ascii=True) + b"\n\n"


def function_tool(name: str, description: str | None, parameters: Json | None, *, strict: bool) -> Tool:
    fields = {"name": name, "description": description, "parameters": parameters}
    function = {field: value for field, value in fields.items() if value is not None}
    return Tool(name, parameters, {"type": "function", "function": function}, strict)


def call_message(id: str | None, name: str, arguments: Any) -> Json:
    if isinstance(arguments, str):  # JSON inside JSON, with escapes of its own
        arguments = mend_surrogates(arguments.encode()).decode()
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def template_variables(given: Json) -> Json:
    if reserved := _RESERVED & given.keys():
        raise ApiError(f"chat_template_kwargs cannot set {min(reserved)!r}", param="chat_template_kwargs")
    return given


def how_to_think(switch: bool | None, effort: str | None, default: bool | None) -> bool | str | None:
    """`Chat.think`, from a request's switch, which wins, its effort, and the server's default."""
    if switch is None:
        return effort or default
    return effort if switch and effort and effort != "none" else switch


def first_given(*values: _Value | None) -> _Value | None:
    return next((value for value in values if value is not None), None)


def checked(chat: Chat) -> Chat:
    """Refuses what is wrong with a chat in any API."""
    names = {tool.name for tool in chat.tools}
    if len(chat.tools) > limits.MAX_TOOLS:
        raise ApiError(f"there are {len(chat.tools)} tools; the limit is {limits.MAX_TOOLS}", param="tools")
    if len(names) < len(chat.tools):
        raise ApiError("two tools have the same name", param="tools")
    if unknown := chat.chosen - names:
        raise ApiError(f"tool_choice names {min(unknown)!r:.200}, which is not in tools", param="tool_choice")
    if chat.must_call and not chat.tools:
        raise ApiError("tool_choice requires a tool call, but there is no tool to call", param="tool_choice")
    size = len(json.dumps([chat.schema, *(tool.parameters for tool in chat.tools)]))
    if size > limits.MAX_SCHEMA_BYTES:
        raise ApiError(
            f"the JSON schemas take {size} bytes; the limit is {limits.MAX_SCHEMA_BYTES}",
            param="tools" if chat.tools else "response_format",
        )
    return chat
