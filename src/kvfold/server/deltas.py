"""From the engine's chunks to the deltas that the front is sent, in portions that take a few milliseconds each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from kvfold.engine.results import Chunk, TokenLogprob
from kvfold.models import Tokenizer
from kvfold.server.service import BATCH_SIZE, Delta, Event, ScoredToken

LEAST_LOGPROB = -9999.0  # JSON has no -inf or NaN; `max` gives this for both, if it comes first
_PROMPT_SCORES = 64  # in one delta


@dataclass(frozen=True)
class Choice:
    """One sequence to generate."""

    prompt: list[int]
    sample: int  # which of its prompt's `n`
    echo: str


class DeltaWriter:
    """Turns one choice's chunks into deltas."""

    def __init__(self, index: int, choice: Choice, tokenizer: Tokenizer | None) -> None:
        self._index, self._choice, self._tokenizer = index, choice, tokenizer
        self._echo = choice.echo  # until the first delta takes it

    def write(self, chunk: Chunk) -> Iterator[Delta]:
        """One delta, after as many more as a long prompt's logprobs need."""
        echo, self._echo = self._echo, ""
        prompt = self._scored_prompt(chunk.prompt_logprobs) if chunk.prompt_logprobs else iter(())
        while len(scored := list(islice(prompt, _PROMPT_SCORES))) == _PROMPT_SCORES:
            yield Delta(self._index, [], scored, 0, echo)
            echo = ""
        scored += map(self._scored, chunk.logprobs or ())
        delta = Delta(self._index, chunk._events, scored, len(chunk.token_ids), echo)
        if done := chunk.completion:
            cached = done.cached_tokens if self._choice.sample == 0 else 0
            seconds, drafts = (done.timings.prefill, done.timings.decode), (done.drafted_tokens, done.accepted_tokens)
            delta = replace(delta, cached_tokens=cached, seconds=seconds, drafts=drafts)
        yield delta

    def _scored_prompt(self, logprobs: Sequence[TokenLogprob | None]) -> Iterator[ScoredToken]:
        echo, offset = self._choice.echo.encode(), 0
        for token, logprob in zip(map(self._bytes, self._choice.prompt), logprobs, strict=True):
            # The tokenizer may have added a special token or a space, which the text does not have.
            shown = next(part for part in (token, token.removeprefix(b" "), b"") if echo.startswith(part, offset))
            offset += len(shown)
            yield replace(self._scored(logprob), shown=shown) if logprob else ScoredToken(token, shown, None, [])

    def _scored(self, scored: TokenLogprob) -> ScoredToken:
        token = self._bytes(scored.token_id)
        shown = token if self._tokenizer and scored.token_id not in self._tokenizer.special_ids else b""
        top = [(self._bytes(id), max(LEAST_LOGPROB, logprob)) for id, logprob in scored.top.items()]
        return ScoredToken(token, shown, max(LEAST_LOGPROB, scored.logprob), top)

    def _bytes(self, token: int) -> bytes:
        known = self._tokenizer.token_bytes if self._tokenizer else ()
        return known[token] if token < len(known) else f"token_id:{token}".encode()


def in_batches(deltas: Iterable[Delta]) -> Iterator[list[Event]]:
    """Each batch ends with the delta that brings it to `BATCH_SIZE`, or with the last."""
    batch: list[Event] = []
    size = 0
    for delta in deltas:
        batch.append(delta)
        if (size := size + delta.size) >= BATCH_SIZE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
