"""What passes between the front and the registry of models. It is all plain values, since it may cross machines."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from kvfold.chat.events import Finished, ReplyEvent
from kvfold.chat.request import Chat
from kvfold.server.errors import ApiError, Failure


@dataclass(frozen=True)
class Infill:
    """The reply is to come between these."""

    prefix: str
    suffix: str


Prompt = Chat | Infill | str | list[int]

BATCH_SIZE = 1024  # what the event loop handles at a stretch, in `Delta.size`


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """How a job's texts are to be embedded, or with a `query` ranked."""

    query: str | None = None
    prompt_name: str | None = None
    dimensions: int | None = None
    normalize: bool = False


@dataclass(frozen=True)
class Job:
    """A request, whichever API it came by."""

    prompts: Sequence[Prompt]  # with none, the model is only loaded, or unloaded
    options: Mapping[str, Any]  # `GenerateOptions`
    stream: bool
    n: int = 1  # choices for each prompt
    defaults: Mapping[str, Any] = field(default_factory=dict)  # options for which the model may have its own
    echo: bool = False  # a choice starts with its prompt
    count_only: bool = False  # `Accepted` is the only event
    truncate: bool = False  # a chat that is too long loses its oldest turns, and a text to encode its end
    body_bytes: int = 0  # of the request, as a measure of the work of preparing it
    model: str = ""
    context: int | None = None  # the length to truncate to, where that is less than the model's
    keep_alive: float | None = None  # seconds for which the model stays loaded afterwards
    progress: bool = False  # a prompt that takes several steps gets `Prefilled` events
    encoding: Encoding | None = None  # in place of a reply, each prompt then gets a `Delta` with a vector

    @property
    def unloads(self) -> bool:
        return not self.prompts and self.keep_alive == 0


@dataclass(frozen=True, slots=True)
class Accepted:
    """The request is valid and queued. Until this event, a failure can still be an HTTP status."""

    model: str
    prompt_tokens: int


@dataclass(frozen=True, slots=True)
class Prefilled:
    """How many of the prompt's tokens are in the cache so far."""

    tokens: int


@dataclass(frozen=True, slots=True)
class ScoredToken:
    token: bytes
    shown: bytes  # what it adds to the text: nothing, for a BOS that the tokenizer added
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[bytes, float]]


@dataclass(frozen=True, slots=True)
class Delta:
    """More of one choice."""

    index: int
    events: list[ReplyEvent]
    logprobs: list[ScoredToken]
    new_tokens: int
    echo: str = ""  # the prompt's text, in a choice's first delta
    cached_tokens: int = 0  # given once for each prompt
    seconds: tuple[float, float] = (0, 0)  # in the last: those that the prompt and the reply took
    drafts: tuple[int, int] = (0, 0)  # in the last: the tokens that were drafted, and those that were accepted
    vector: bytes = b""  # float32, little-endian: an embedding, or a document's logit

    @property
    def finished(self) -> Finished | None:
        return last if self.events and isinstance(last := self.events[-1], Finished) else None

    @property
    def size(self) -> int:
        """A measure of the work of sending it."""
        return 1 + sum(1 + len(scored.top) for scored in self.logprobs)


Event = Accepted | Prefilled | Delta | Failure


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """What is known of a model without loading it."""

    name: str
    problem: str | None = None  # why it cannot be loaded, in which case the rest is unknown
    bytes: int = 0  # on disk
    modified: float = 0
    format: str = ""
    family: str = ""
    parameters: int = 0
    hidden: int = 0
    weights: str = ""
    max_context: int = 0
    capabilities: tuple[str, ...] = ()  # in Ollama's words
    thinks: bool = False  # unless it is told not to
    modelfile: Mapping[str, Any] = field(default_factory=dict)
    chat_options: Mapping[str, Any] = field(default_factory=dict)  # with which `kvfold chat` would find the same pages


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    name: str
    max_context: int
    seconds_left: float  # until it is unloaded, if no request comes
    stats: dict[str, int]


@dataclass(frozen=True)
class Status:
    """One registry's state."""

    replica: str
    loaded: list[LoadedModel]
    failed: list[str]  # models whose latest load failed
    stats: dict[str, int]


@dataclass(frozen=True)
class Pulled:
    """How far a download has come, in bytes."""

    done: int
    total: int


class Service(Protocol):
    def generate(self, job: Job) -> AsyncGenerator[list[Event]]:
        """Events, as many at a time as are ready, up to about `BATCH_SIZE`. A `Failure` is the last.

        The work pauses while the generator is left unread, and closing it cancels the work.
        """

    async def status(self) -> list[Status]:
        """The state of every registry that can serve."""

    async def models(self) -> list[ModelCard]: ...

    async def model(self, name: str) -> ModelCard | Failure: ...

    def pull(self, name: str) -> AsyncGenerator[Pulled | Failure]:
        """A `Failure` is the last."""


async def live_replicas(service: Service) -> list[Status]:
    if not (replicas := await service.status()):
        raise ApiError("no engine is running", status=503, code="unavailable")
    return replicas
