"""What OpenAI's two completion APIs share: their sampling fields, and responses that are lists of choices."""

import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from kvfold.chat.events import Closed, Finished, Item, closed_items
from kvfold.chat.request import Json
from kvfold.server import limits
from kvfold.server.apis.base import Body, SamplingRequest, Stops, StreamableAnswer, event
from kvfold.server.errors import Failure
from kvfold.server.json_text import Encoded, encode
from kvfold.server.service import Accepted, Delta


class StreamOptions(Body):
    include_usage: bool = False


class ChoicesRequest(SamplingRequest):
    n: int = Field(1, ge=1, le=limits.MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=limits.MAX_LOGIT_BIASES
    )
    stop: Stops = Field([])

    def _sampling(self) -> Json:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return self._options(limit, self.stop) | {
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
        }


@dataclass
class _Kept:
    """A choice that is not streamed, so far.

    Its logprobs are kept as JSON text. As objects there would be about a million for 20,000 tokens, and each full
    garbage collection would stop the whole server while it walked them.
    """

    echo: str = ""
    items: list[Item] = field(default_factory=list)
    scores: defaultdict[str, list[bytes]] = field(
        default_factory=lambda: defaultdict(list)
    )  # runs of each list's items
    finished: Finished | None = None


class ChoicesAnswer(StreamableAnswer):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: ChoicesRequest, accepted: Accepted, *, scored: bool) -> None:
        super().__init__(accepted)
        self._request = request
        self._scored = scored
        self._kept: defaultdict[int, _Kept] = defaultdict(_Kept)
        self._head = {"id": self.id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": accepted.model}

    def opening(self) -> bytes:
        return b""

    def chunks(self, delta: Delta) -> bytes:
        has_news = delta.logprobs or delta.echo or not all(isinstance(each, Closed) for each in delta.events)
        return event(self._chunk([self._choice(delta, self._new_text(delta), delta.finished)])) if has_news else b""

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    def closing(self) -> bytes:
        counted = self._request.stream_options.include_usage
        return (event(self._chunk([]) | {"usage": self._usage()}) if counted else b"") + b"data: [DONE]\n\n"

    def failed(self, failure: Failure) -> bytes:
        return event(failure.openai_body())

    def keep(self, delta: Delta) -> None:
        kept = self._kept[delta.index]
        kept.echo += delta.echo
        kept.items += closed_items(delta.events)
        kept.finished = delta.finished
        if self._scored:
            for name, values in self._logprobs(delta).items():
                if values:
                    kept.scores[name].append(encode(values)[1:-1])

    def whole(self) -> Json:
        choices = []
        for index, kept in sorted(self._kept.items()):
            choice = self._choice(Delta(index, [], [], 0), self._whole_text(kept.echo, kept.items), kept.finished)
            for name, parts in kept.scores.items():
                choice["logprobs"][name] = Encoded(b"[%b]" % b",".join(parts))
            choices.append(choice)
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = self._head | {"object": self.chunk_object, "choices": choices}
        return chunk | {"usage": None} if self._request.stream_options.include_usage else chunk

    def _choice(self, delta: Delta, text: Json, finished: Finished | None) -> Json:
        logprobs = self._logprobs(delta) if self._scored else None
        return {"index": delta.index, **text, "logprobs": logprobs, "finish_reason": finished and finished.reason}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
        }

    @abstractmethod
    def _new_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _whole_text(self, echo: str, items: list[Item]) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


def token_text(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:  # part of a character, in OpenAI's spelling
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
