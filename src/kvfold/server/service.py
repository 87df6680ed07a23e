"""What passes between the front and a worker. It is all plain values, since it may cross machines."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from kvfold.chat.events import Finished, ReplyEvent
from kvfold.chat.request import Chat
from kvfold.server.errors import Failure

Prompt = Chat | str | list[int]

BATCH_SIZE = 1024  # what the event loop handles at a stretch, in `Delta.size`


@dataclass(frozen=True)
class Job:
    """A request, whichever API it came by."""

    prompts: Sequence[Prompt]
    options: Mapping[str, Any]  # `GenerateOptions`
    stream: bool
    n: int = 1  # choices for each prompt
    echo: bool = False  # a choice starts with its prompt
    count_only: bool = False  # `Accepted` is the only event
    truncate: bool = False  # a chat that is too long loses its oldest turns
    body_bytes: int = 0  # of the request, as a measure of the work of preparing it


@dataclass(frozen=True, slots=True)
class Accepted:
    """The request is valid and queued. Until this event, a failure can still be an HTTP status."""

    model: str
    prompt_tokens: int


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

    @property
    def finished(self) -> Finished | None:
        return last if self.events and isinstance(last := self.events[-1], Finished) else None

    @property
    def size(self) -> int:
        """A measure of the work of sending it."""
        return 1 + sum(1 + len(scored.top) for scored in self.logprobs)


Event = Accepted | Delta | Failure


@dataclass(frozen=True)
class Status:
    """One worker's state."""

    replica: str
    model: str
    max_context: int
    stats: dict[str, int]


class Service(Protocol):
    def generate(self, job: Job) -> AsyncGenerator[list[Event]]:
        """Events, as many at a time as are ready, up to about `BATCH_SIZE`. A `Failure` is the last.

        The work pauses while the generator is left unread, and closing it cancels the work.
        """

    async def status(self) -> list[Status]:
        """The state of every worker that can serve."""
