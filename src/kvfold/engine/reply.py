"""A reply as its caller gets it: its text, its scores and its timings, in chunks."""

import time

from kvfold.chat.events import Assembler, Item, added_text, closed_items, whole_calls, whole_text
from kvfold.engine.options import Options
from kvfold.engine.results import Chunk, Completion, FinishReason, Timings, TokenLogprob
from kvfold.engine.text import Detokenizer


class Reply:
    def __init__(self, prompt_tokens: int, options: Options, detokenizer: Detokenizer | None) -> None:
        self.prompt_logprobs: list[TokenLogprob | None] | None = None if options.prompt_logprobs is None else [None]
        self.finish_reason: FinishReason | None = None
        self.drafted = self.accepted = 0  # draft tokens
        self._prompt_tokens, self._cached_tokens = prompt_tokens, 0
        self._detokenizer, self._assembler = detokenizer, Assembler()
        self._tokens: list[int] = []
        self._texts: list[str] = []  # one for each token
        self._logprobs: list[TokenLogprob] | None = None if options.logprobs is None else []
        self._sent = self._sent_pieces = 0  # that have gone out in chunks
        self._created = time.perf_counter()
        self._started: float | None = None
        self._first_token: float | None = None

    @property
    def has_started(self) -> bool:
        return self._started is not None

    @property
    def has_news(self) -> bool:
        return self._sent < len(self._tokens) or self.finish_reason is not None

    def start(self, when: float, cached_tokens: int) -> None:
        """Note the request's first turn to run."""
        self._started, self._cached_tokens = when, cached_tokens

    def add(self, token: int, logprob: TokenLogprob | None, *, ends: bool, full: bool) -> None:
        """`ends`: it is an end-of-sequence token. `full`: there is no room for another."""
        text = ""
        if (detokenizer := self._detokenizer) is not None:
            text = "" if ends else detokenizer.add(token)
            text += detokenizer.finish() if ends or full else ""
            ends |= detokenizer.stopped
        self._tokens.append(token)
        self._texts.append(text)
        if self._logprobs is not None and logprob is not None:
            self._logprobs.append(logprob)
        if ends or full:
            self.finish_reason = "stop" if ends else "length"

    def next_chunk(self) -> Chunk:
        """What has been added since the last chunk."""
        now, start, self._sent = time.perf_counter(), self._sent, len(self._tokens)
        self._first_token = first_token = self._first_token or now
        pieces = [] if self._detokenizer is None else self._detokenizer.pieces
        events, self._sent_pieces = [*self._assembler.add(pieces[self._sent_pieces :])], len(pieces)
        completion = None
        if self.finish_reason is not None:
            events += self._assembler.finish(self.finish_reason)
            started = self._started or now
            timings = Timings(started - self._created, first_token - started, now - first_token)
            completion = self._completion(self.finish_reason, timings)
        return Chunk(
            "".join(self._texts[start:]),
            self._tokens[start:],
            None if self._logprobs is None else self._logprobs[start:],
            None if start else self.prompt_logprobs,
            completion,
            added_text(events, "content"),
            added_text(events, "reasoning"),
            [*map(Item.as_tool_call, whole_calls(closed_items(events)))],
            events,
        )

    def _completion(self, reason: FinishReason, timings: Timings) -> Completion:
        items = self._assembler.items
        return Completion(
            text="".join(self._texts),
            token_ids=self._tokens,
            finish_reason=reason,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            logprobs=self._logprobs,
            prompt_logprobs=self.prompt_logprobs,
            timings=timings,
            content=whole_text(items, "content"),
            reasoning=whole_text(items, "reasoning"),
            tool_calls=[*map(Item.as_tool_call, whole_calls(items))],
            drafted_tokens=self.drafted,
            accepted_tokens=self.accepted,
        )
