"""Ollama's two routes that generate."""

import json
import time
from abc import abstractmethod
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, PrivateAttr

from kvfold import ollama_options
from kvfold.chat.events import Item, added_text, closed_items, whole_calls, whole_text
from kvfold.chat.request import Chat, Json
from kvfold.server import limits
from kvfold.server.apis import base
from kvfold.server.apis.base import ApiRequest, Body, StreamableAnswer
from kvfold.server.apis.chat import Tool, ToolCall, switch_or_effort
from kvfold.server.errors import ApiError, Failure
from kvfold.server.json_text import Encoded, arguments_object, encode, encode_body
from kvfold.server.options import ServerOptions, duration
from kvfold.server.service import Accepted, Delta, Infill, Job, Prompt

NDJSON = "application/x-ndjson"
_NO_TEMPLATE = "{{ .Prompt }}"
_PENALTIES = ("repeat_penalty", "presence_penalty", "frequency_penalty")


def _schema(format: Any) -> Any:
    if isinstance(format, str) and format not in ("", "json"):
        raise ValueError('must be "json" or a JSON schema')
    return {"": None, "json": {"type": "object"}}[format] if isinstance(format, str) else format


def _with_images(images: list[Json], text: str) -> str | list[Json]:
    return base.content_of([*images, text] if text else images)


Images = Annotated[list[Annotated[Any, PlainValidator(base.image_part)]], Field(fail_fast=True)]
Role = Literal["system", "user", "assistant", "tool"]


class Message(Body):
    role: Annotated[Role, BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role)]
    content: str = ""
    thinking: str | None = None
    images: Images = Field([])
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_name: str | None = None
    tool_call_id: str | None = None

    def plain(self) -> Json:
        calls = [base.call_message(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        others = {"reasoning_content": self.thinking, "name": self.tool_name, "tool_call_id": self.tool_call_id}
        given = {field: value for field, value in others.items() if value}
        return {"role": self.role, "content": _with_images(self.images, self.content), "tool_calls": calls} | given


class OllamaRequest(ApiRequest):
    stream: bool = True
    format: Annotated[Json | None, BeforeValidator(_schema)] = None
    options: Json = Field({})
    keep_alive: Annotated[float | None, BeforeValidator(duration)] = None
    think: Annotated[Any, AfterValidator(switch_or_effort)] = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.MAX_TOP_LOGPROBS)
    _received: float = PrivateAttr(default_factory=time.monotonic)

    def job(self, server: ServerOptions) -> Job:
        """With nothing to answer, it only loads or unloads its model."""
        penalized = any(self.options.get(name) is not None for name in _PENALTIES)
        options = ollama_options.generate_options(self.options)
        options |= {"cache_salt": self.cache_salt, "logprobs": self.top_logprobs if self.logprobs else None}
        prompt = self._prompt(server)
        return Job(
            [] if prompt is None else [prompt],
            options,
            self.stream and prompt is not None,
            defaults={"penalty_window": ollama_options.DEFAULTS["repeat_last_n"]} if penalized else {},
            truncate=self.truncate,
            context=ollama_options.context_length(self.options),
            keep_alive=self.keep_alive,
        )

    @abstractmethod
    def _prompt(self, server: ServerOptions) -> Prompt | None: ...

    def _chat(self, messages: list[Json], server: ServerOptions) -> Chat:
        return Chat(
            messages=messages,
            schema=self.format,
            think=base.first_given(self.think, server.think),
            thinking_budget=server.thinking_budget,
            continued=messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"),
        )


class OllamaChatRequest(OllamaRequest):
    messages: list[Message] = Field([], max_length=limits.MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS)

    def answer(self, accepted: Accepted) -> "OllamaAnswer":
        return OllamaChatAnswer(self, accepted, self._received)

    def _prompt(self, server: ServerOptions) -> Chat | None:
        if not self.messages:
            return None
        functions = (tool.function for tool in self.tools)
        tools = [base.function_tool(f.name, f.description, f.parameters, strict=False) for f in functions]
        return base.checked(replace(self._chat([message.plain() for message in self.messages], server), tools=tools))


class OllamaGenerateRequest(OllamaRequest):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"template": ("", _NO_TEMPLATE)}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: Images = Field([])
    context: list[int] = Field([], fail_fast=True)

    def answer(self, accepted: Accepted) -> "OllamaAnswer":
        return OllamaGenerateAnswer(self, accepted, self._received)

    @property
    def is_chat(self) -> bool:
        return not (self.raw or self.template or self.suffix)

    def turns(self) -> list[Json]:
        """Clients only pass `context` back, so it holds the turns so far, as the bytes of their JSON."""
        try:
            past = json.loads(bytes(self.context) or b"[]")[: limits.MAX_MESSAGES]
            turns = [Message.model_validate({"role": role, "content": text}).plain() for role, text in past]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise ApiError("context must be one that this server gave", param="context") from None
        if self.system:
            turns = [{"role": "system", "content": self.system}, *(each for each in turns if each["role"] != "system")]
        return [*turns, {"role": "user", "content": self.prompt}]

    def _prompt(self, server: ServerOptions) -> Prompt | None:
        if not (self.prompt or self.suffix or self.images):
            return None
        if self.is_chat:
            asked = {"role": "user", "content": _with_images(self.images, self.prompt)}
            return base.checked(self._chat([*self.turns()[:-1], asked], server))
        if self.format is not None or self.images or (self.context and not self.suffix):
            raise ApiError("format, images and context need the chat template, which raw, template and suffix turn off")
        return Infill(self.prompt, self.suffix) if self.suffix else self.prompt


class OllamaAnswer(StreamableAnswer):
    media_type = NDJSON

    def __init__(self, request: OllamaRequest, accepted: Accepted, received: float) -> None:
        super().__init__(accepted)
        self._model, self._received, self._accepted = request.model or accepted.model, received, time.monotonic()
        self._reason = "unload" if request.keep_alive == 0 else "load"  # unless there is a reply
        self._items: list[Item] = []
        self._scores: list[bytes] = []  # runs of them, as JSON
        self._seconds = 0.0, 0.0  # of the prompt and of the reply

    def keep(self, delta: Delta) -> None:
        self._note(delta)
        self._scores += [encode(_logprobs(delta))[1:-1]] if delta.logprobs else []

    def whole(self) -> Json:
        content, thinking = whole_text(self._items, "content"), whole_text(self._items, "reasoning")
        scores = {"logprobs": Encoded(b"[%b]" % b",".join(self._scores))} if self._scores else {}
        return self._line(content, thinking, whole_calls(self._items)) | scores | self._ending()

    def opening(self) -> bytes:
        return b""

    def chunks(self, delta: Delta) -> bytes:
        self._note(delta)
        content, thinking = added_text(delta.events, "content"), added_text(delta.events, "reasoning")
        calls, scores = (
            whole_calls(closed_items(delta.events)),
            {"logprobs": _logprobs(delta)} if delta.logprobs else {},
        )
        return line(self._line(content, thinking, calls) | scores) if content or thinking or calls or scores else b""

    def keep_alive(self) -> bytes:
        return line(self._line("", "", []))

    def closing(self) -> bytes:
        return line(self._line("", "", []) | self._ending())

    def failed(self, failure: Failure) -> bytes:
        return line({"error": failure.message})

    def _note(self, delta: Delta) -> None:
        self._items += closed_items(delta.events)
        if delta.finished:
            self._reason, self._seconds = "length" if delta.finished.reason == "length" else "stop", delta.seconds

    def _line(self, content: str, thinking: str, calls: list[Item]) -> Json:
        said = self._said(content, {"thinking": thinking} if thinking else {}, calls)
        return {"model": self._model, "created_at": timestamp(time.time()), **said, "done": False}

    def _ending(self) -> Json:
        ending = {"done": True, "done_reason": self._reason}
        if self._reason in ("load", "unload"):
            return ending
        seconds = time.monotonic() - self._received, self._accepted - self._received, *self._seconds
        names = ("total_duration", "load_duration", "prompt_eval_duration", "eval_duration")
        durations = {name: max(1, round(each * 1e9)) for name, each in zip(names, seconds, strict=True)}
        return ending | durations | {"prompt_eval_count": self.prompt_tokens, "eval_count": self.completion_tokens}

    @abstractmethod
    def _said(self, content: str, thinking: Json, calls: list[Item]) -> Json: ...


class OllamaChatAnswer(OllamaAnswer):
    def _said(self, content: str, thinking: Json, calls: list[Item]) -> Json:
        called = {"tool_calls": [*map(_call, calls)]} if calls else {}
        return {"message": {"role": "assistant", "content": content} | thinking | called}


class OllamaGenerateAnswer(OllamaAnswer):
    def __init__(self, request: OllamaGenerateRequest, accepted: Accepted, received: float) -> None:
        super().__init__(request, accepted, received)
        self._turns = request.turns() if request.is_chat and request.prompt else None

    def _said(self, content: str, thinking: Json, calls: list[Item]) -> Json:
        return {"response": content} | thinking

    def _ending(self) -> Json:
        if self._turns is None:
            return super()._ending()
        turns = [
            *((turn["role"], turn["content"]) for turn in self._turns),
            ("assistant", whole_text(self._items, "content")),
        ]
        return super()._ending() | {"context": Encoded(encode(list(encode(turns))))}


def line(data: Json) -> bytes:
    """Some clients split lines at U+2028 and its kin, so those are escaped."""
    text = encode_body(data).decode()
    return text.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}).encode() + b"\n"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _call(item: Item) -> Encoded:
    function = {"index": item.call_index, "name": item.name, "arguments": arguments_object(item.text)}
    return Encoded(encode_body({"id": f"call_{item.id}", "function": function}).replace(b"\n", b" "))


def _logprobs(delta: Delta) -> list[Json]:
    def entry(token: bytes, logprob: float | None) -> Json:
        return {"token": token.decode(errors="replace"), "logprob": logprob, "bytes": list(token)}

    return [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*other) for other in each.top]}
        for each in delta.logprobs
    ]
