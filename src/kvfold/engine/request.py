"""One sequence on its way through the engine."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from kvfold.cache.prefix import CachedSequence
from kvfold.chat.events import Assembler, Item, added_text, closed_items, whole_calls, whole_text
from kvfold.engine.options import Options
from kvfold.engine.results import Chunk, Completion, FinishReason, Timings, TokenLogprob
from kvfold.engine.sampling import Mask, Sampling
from kvfold.engine.text import Detokenizer
from kvfold.engine.thoughts import ThoughtCloser
from kvfold.formats.catalog import PAGE

Event = Chunk | Exception  # an exception, or a chunk with a completion, is a request's last
Listener = Callable[[Event], None]


class Constraint(Protocol):
    """A grammar. It sees only the tokens that join the reply, never a rejected draft, so it need not roll back.

    An exception from either method ends its request, and no other.
    """

    def allowed(self) -> Mask | None:
        """Which tokens may come next, or None for any."""

    def accept(self, token: int) -> None: ...


@dataclass(eq=False, kw_only=True, slots=True, weakref_slot=True)
class Request:
    """Only the thread that is stepping the engine changes a request."""

    tokens: list[int]  # the prompt, then the reply so far
    prompt_tokens: int
    max_length: int  # of `tokens`
    messages: Sequence[Mapping[str, Any]] = ()  # that the prompt was made from, for a drafter with another template
    options: Options
    listener: Listener
    cache: CachedSequence
    sampling: Sampling
    detokenizer: Detokenizer | None
    constraint: Constraint | None = None
    closer: ThoughtCloser | None = None
    eos_ids: frozenset[int] = frozenset()
    draft_cache: CachedSequence | None = None  # a draft model's pages and state
    unscored: range = range(0)  # positions in the prompt whose logits are still wanted
    on_logits: Callable[[Tensor], None] | None = None  # is lent those logits; without it they give prompt logprobs
    prompt_logprobs: list[TokenLogprob | None] | None = None
    logprobs: list[TokenLogprob] | None = None
    cached_tokens: int | None = None  # set when the request first runs
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    over: bool = False  # finished, failed or cancelled: the listener hears nothing more
    submitter: int = 0  # a thread
    created: float = field(default_factory=time.perf_counter)
    started: float = 0.0
    _first_token: float | None = None
    _texts: list[str] = field(default_factory=list)  # one for each token of the reply
    _sent: int = 0  # tokens of the reply that have gone out in chunks
    _sent_pieces: int = 0
    _assembler: Assembler = field(default_factory=Assembler)

    @property
    def backlog(self) -> int:
        """Tokens that are not in the cache. One, while a reply is being decoded."""
        return len(self.tokens) - self.cache.table.length

    @property
    def reusable_pages(self) -> int:
        """Pages that may come from the cache: those before the first position whose logits are wanted."""
        return (self.unscored.start if self.unscored else len(self.tokens) - 1) // PAGE

    @property
    def has_news(self) -> bool:
        return self._sent < len(self._texts) or self.finish_reason is not None

    def allowed(self) -> Mask | None:
        """Which tokens may be drawn next, or None for any."""
        mask = None if self.constraint is None else self.constraint.allowed()
        return mask if self.closer is None else self.closer.allowed(mask)

    def add(self, token: int, logprob: TokenLogprob | None) -> None:
        """Add a token to the reply, which may finish it."""
        self.tokens.append(token)
        self.sampling.record(token)
        if self.logprobs is not None and logprob is not None:
            self.logprobs.append(logprob)
        ends = token in self.eos_ids
        if self.constraint is not None and not ends:
            self.constraint.accept(token)
        text = "" if ends or self.detokenizer is None else self.detokenizer.add(token)
        full = len(self.tokens) >= self.max_length
        if self.detokenizer is not None:
            if ends or full:
                text += self.detokenizer.finish()
            ends |= self.detokenizer.stopped
        self._texts.append(text)
        if ends or full:
            self.finish_reason = "stop" if ends else "length"

    def release_draft(self) -> None:
        if self.draft_cache is not None:
            self.draft_cache.release()
            self.draft_cache = None

    def next_chunk(self) -> Chunk:
        """What has been added since the last chunk."""
        now, start, self._sent = time.perf_counter(), self._sent, len(self._texts)
        if self._first_token is None:
            self._first_token = now
        pieces = [] if self.detokenizer is None else self.detokenizer.pieces
        new, self._sent_pieces = pieces[self._sent_pieces :], len(pieces)
        events, items, completion = [*self._assembler.add(new)], self._assembler.items, None
        if self.finish_reason is not None:
            events += self._assembler.finish(self.finish_reason)
            completion = Completion(
                text="".join(self._texts),
                token_ids=self.tokens[self.prompt_tokens :],
                finish_reason=self.finish_reason,
                prompt_tokens=self.prompt_tokens,
                cached_tokens=self.cached_tokens or 0,
                logprobs=self.logprobs,
                prompt_logprobs=self.prompt_logprobs,
                timings=Timings(self.started - self.created, self._first_token - self.started, now - self._first_token),
                content=whole_text(items, "content"),
                reasoning=whole_text(items, "reasoning"),
                tool_calls=[*map(Item.as_tool_call, whole_calls(items))],
            )
        return Chunk(
            "".join(self._texts[start:]),
            self.tokens[self.prompt_tokens + start :],
            None if self.logprobs is None else self.logprobs[start:],
            None if start else self.prompt_logprobs,
            completion,
            added_text(events, "content"),
            added_text(events, "reasoning"),
            [*map(Item.as_tool_call, whole_calls(closed_items(events)))],
            events,
        )


@dataclass(slots=True)
class Work:
    """A request's part of one step. Its page table has already been extended over these tokens."""

    request: Request
    count: int  # tokens of its backlog
    draft: list[int] = field(default_factory=list)  # guesses at the tokens after its last, to be checked
    accepted: int = 0  # of those guesses, once the step has run


@dataclass(slots=True)
class Counts:
    """The running totals of `Stats`."""

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
