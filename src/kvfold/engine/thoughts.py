"""Closes a thought for a model that would not close it in time, so that its reply has an answer."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvfold.engine.sampling import Mask
from kvfold.engine.text import ChatDetokenizer

_PATIENCE = 16  # tokens of white space or markup after a thought, beyond which the model may end its turn after all


@dataclass(frozen=True, kw_only=True)
class ThoughtRules:
    closing: Sequence[int]  # the tokens that close a thought
    answer: Sequence[int]  # markup that starts an answer, for a model that opens another thought instead
    opening: int | None  # the token that opens one, if it is a single token
    budget: int | None
    vocab: int


def answer_room(reply_tokens: int) -> int:
    """The tokens that a thought must leave: half of a short reply's, a quarter of a long one's, and 4,096 at most."""
    return min(max(reply_tokens // 4, min(reply_tokens // 2, 256)), 4096)


class ThoughtCloser:
    """For one reply, of at most `reply_tokens`. What it does depends only on the tokens so far, as a draft needs."""

    def __init__(self, rules: ThoughtRules, reply: ChatDetokenizer, eos_ids: frozenset[int], reply_tokens: int) -> None:
        self._rules, self._reply, self._eos_ids = rules, reply, eos_ids
        room = answer_room(reply_tokens)
        self._latest = reply_tokens - room - len(rules.closing) if room > len(rules.closing) else reply_tokens
        self._forced: deque[int] = deque()
        self._length = self._thought = self._since_thought = 0  # in tokens: the reply, its thoughts, and what followed
        self._closed = False

    def allowed(self, grammar: Mask | None) -> Mask | None:
        """A model may always try to end its turn in a thought. Straight after one, it must say something."""
        thinking = self._reply.thinking
        if thinking and (grammar is None or self._reply.inside_character):
            return grammar
        only_thought = bool(self._thought or self._reply.pieces) and not self._reply.has_answer
        if not thinking and not (only_thought and self._since_thought < _PATIENCE):
            return grammar
        mask = np.ones(self._rules.vocab, np.bool_) if grammar is None else grammar.copy()
        mask[[id for id in self._eos_ids if id < len(mask)]] = thinking
        if not thinking and self._closed and self._rules.opening is not None:
            mask[self._rules.opening] = False
        return mask if mask.any() else grammar

    def choose(self, drawn: int) -> int:
        """The token that joins the reply."""
        rules, reply = self._rules, self._reply
        if reply.thinking and not self._forced:
            if drawn in self._eos_ids:
                closes = not reply.called_in_thought
            else:
                spent = rules.budget is not None and self._thought >= rules.budget
                closes = (spent or self._length >= self._latest) and not reply.inside_character
            if closes:
                self._forced += [*rules.closing, *rules.answer] if self._closed else rules.closing
                self._closed = True
        self._length += 1
        self._thought += reply.thinking
        self._since_thought = 0 if reply.thinking or self._forced else self._since_thought + 1
        return self._forced.popleft() if self._forced else drawn
