"""The bodies of OpenAI's responses, streamed or whole."""

import codecs
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from kvfold.server.reply import Piece
from kvfold.server.schemas import ChatRequest, CompletionRequest
from kvfold.server.service import Accepted, AnyRequest, Delta, ScoredToken

Json = dict[str, Any]


class Answer(ABC):
    """One request's response. Give it each delta once: through `chunks` to stream, or all together through `whole`."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: AnyRequest, accepted: Accepted, *, scored: bool) -> None:
        self._request = request
        self._scored = scored
        self._head = {"id": self.id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": accepted.model}
        self.prompt_tokens, self.cached_tokens, self.completion_tokens = accepted.prompt_tokens, 0, 0

    def count(self, delta: Delta) -> None:
        self.cached_tokens += delta.cached_tokens
        self.completion_tokens += delta.new_tokens

    def opening_chunks(self) -> Iterator[Json]:
        return iter(())

    def chunks(self, delta: Delta) -> Iterator[Json]:
        if delta.pieces or delta.logprobs or delta.finish_reason:
            yield self._chunk([self._choice(delta)])

    def closing_chunks(self) -> Iterator[Json]:
        if self._request.stream_options.include_usage:
            yield self._chunk([]) | {"usage": self._usage()}

    def whole(self, deltas: list[Delta]) -> Json:
        choices = []
        for index, group in groupby(sorted(deltas, key=lambda delta: delta.index), lambda delta: delta.index):
            parts = list(group)
            pieces = [piece for part in parts for piece in part.pieces]
            logprobs = [token for part in parts for token in part.logprobs]
            choices.append(self._choice(Delta(index, pieces, logprobs, 0, parts[-1].finish_reason)))
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _chunk(self, choices: list[Json]) -> Json:
        chunk = self._head | {"object": self.chunk_object, "choices": choices}
        return chunk | {"usage": None} if self._request.stream_options.include_usage else chunk

    def _choice(self, delta: Delta) -> Json:
        logprobs = self._logprobs(delta) if self._scored else None
        return {"index": delta.index, **self._text(delta), "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    @abstractmethod
    def _text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest, accepted: Accepted) -> None:
        super().__init__(request, accepted, scored=request.logprobs)
        self._calls_made = [0] * request.n

    def opening_chunks(self) -> Iterator[Json]:
        for index in range(self._request.n):
            opening = {"role": "assistant", "content": ""}
            yield self._chunk([{"index": index, "delta": opening, "logprobs": None, "finish_reason": None}])

    def _text(self, delta: Delta) -> Json:
        message: Json = {}
        for kind, field in (("content", "content"), ("reasoning", "reasoning_content")):
            if text := _joined(delta.pieces, kind):
                message[field] = text
        calls = self._calls(delta)
        if self._request.stream:
            indexed = [{"index": index} | call for index, call in calls.items()]
            return {"delta": message | {"tool_calls": indexed} if calls else message}
        if calls:
            message["tool_calls"] = list(calls.values())
        return {"message": {"role": "assistant", "content": None if calls else ""} | message}

    def _calls(self, delta: Delta) -> dict[int, Json]:
        """The calls that the delta starts or continues, by their place in the choice."""
        calls: dict[int, Json] = {}
        for piece in delta.pieces:
            made = self._calls_made[delta.index]
            if piece.kind == "call":
                function = {"name": piece.text, "arguments": ""}
                calls[made] = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
                self._calls_made[delta.index] += 1
            elif piece.kind == "arguments":
                calls.setdefault(made - 1, {"function": {"arguments": ""}})["function"]["arguments"] += piece.text
        return calls

    def _logprobs(self, delta: Delta) -> Json:
        def entry(token: bytes, logprob: float | None) -> Json:
            return {"token": _token_text(token), "logprob": logprob, "bytes": list(token)}

        content = [
            entry(scored.token, scored.logprob) | {"top_logprobs": [entry(*other) for other in scored.top]}
            for scored in delta.logprobs
        ]
        return {"content": content, "refusal": None}


class CompletionAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, accepted: Accepted) -> None:
        super().__init__(request, accepted, scored=request.logprobs is not None)
        self._offsets: defaultdict[int, _Offsets] = defaultdict(_Offsets)

    def _text(self, delta: Delta) -> Json:
        return {"text": _joined(delta.pieces, "content")}

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "tokens": [_token_text(scored.token) for scored in delta.logprobs],
            "token_logprobs": [scored.logprob for scored in delta.logprobs],
            "top_logprobs": [_top_by_text(scored) for scored in delta.logprobs],
            "text_offset": [self._offsets[delta.index].advance(scored.shown) for scored in delta.logprobs],
        }


def answer_for(request: AnyRequest, accepted: Accepted) -> Answer:
    return ChatAnswer(request, accepted) if isinstance(request, ChatRequest) else CompletionAnswer(request, accepted)


class _Offsets:
    """Where each token starts, in characters. Tokens that share a character share its offset."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def advance(self, token: bytes) -> int:
        start = self._length
        self._length += len(self._decoder.decode(token))
        return start


def _joined(pieces: list[Piece], kind: str) -> str:
    return "".join(piece.text for piece in pieces if piece.kind == kind)


def _top_by_text(scored: ScoredToken) -> dict[str, float] | None:
    """The likeliest tokens and, as in OpenAI's API, the chosen one."""
    if scored.logprob is None:
        return None
    top: dict[str, float] = {}
    for token, logprob in (*scored.top, (scored.token, scored.logprob)):
        top.setdefault(_token_text(token), logprob)
    return top


def _token_text(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:  # part of a character, in OpenAI's spelling
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
