"""One sequence on its way through the engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kvfold.cache.prefix import CachedSequence
from kvfold.engine.image_spans import ImageSpans
from kvfold.engine.reply import Reply
from kvfold.engine.results import Chunk, TokenLogprob
from kvfold.engine.rules import TokenRules
from kvfold.engine.sampling import Sampling
from kvfold.formats.catalog import PAGE

Event = Chunk | Exception  # an exception, or a chunk with a completion, is a request's last
Listener = Callable[[Event], None]


@dataclass(slots=True)
class Scoring:
    """The positions in a prompt whose logits are still wanted."""

    positions: range
    reader: Callable[[Tensor], None] | None = None  # is lent those logits; without it they give prompt logprobs
    hidden: bool = False  # the reader gets hidden states in their place


@dataclass(eq=False, kw_only=True, slots=True, weakref_slot=True)
class Request:
    """Only the thread that is stepping the engine changes a request."""

    tokens: list[int]  # the prompt, then the reply so far
    prompt_tokens: int
    max_length: int  # of `tokens`
    messages: Sequence[Mapping[str, Any]]  # that the prompt was made from, for a drafter with another template
    images: ImageSpans | None = None
    cache: CachedSequence
    draft_cache: CachedSequence | None = None  # a draft model's pages and state
    scoring: Scoring
    sampling: Sampling
    rules: TokenRules
    reply: Reply
    listener: Listener
    progress: Callable[[int], None] | None = None  # told how much of the prompt is computed, until all of it is
    error: Exception | None = None
    over: bool = False  # finished, failed or cancelled: the listener hears nothing more
    submitter: int = 0  # a thread

    @property
    def backlog(self) -> int:
        """Tokens that are not in the cache. One, while a reply is being decoded."""
        return len(self.tokens) - self.cache.table.length

    @property
    def reusable_pages(self) -> int:
        """Pages that may come from the cache: those before the first position whose logits are wanted."""
        return (self.scoring.positions.start if self.scoring.positions else len(self.tokens) - 1) // PAGE

    def step_sizes(self, count: int) -> tuple[int, int]:
        """The nearest counts of its backlog that one step can take, up to `count` and from it on."""
        if self.images is None or count <= 0:
            return max(count, 0), max(count, 0)
        done = self.cache.table.length
        before, after = self.images.stops(done + count)
        return max(before - done, 0), after - done

    def add(self, token: int, logprob: TokenLogprob | None) -> None:
        """Add a token to the reply, which may finish it."""
        self.tokens.append(token)
        self.sampling.record(token)
        self.reply.add(token, logprob, ends=token in self.rules.eos_ids, full=len(self.tokens) >= self.max_length)

    def release_draft(self) -> None:
        if self.draft_cache is not None:
            self.draft_cache.release()
            self.draft_cache = None


@dataclass(slots=True)
class Work:
    """A request's part of one step. Its page table has already been extended over these tokens."""

    request: Request
    count: int  # tokens of its backlog
    draft: list[int] = field(default_factory=list)  # guesses at the tokens after its last, to be checked
    accepted: int = 0  # of those guesses, once the step has run

    @property
    def positions(self) -> range:
        end = self.request.cache.table.length
        return range(end - self.count - len(self.draft), end)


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
