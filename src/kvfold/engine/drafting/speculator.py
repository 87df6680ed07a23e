"""How much to draft.

Guess i of a draft is kept with chance p^i, and then saves one token's time. It is made while that chance is above its
cost. Each request has its own running estimate of p for each drafter. The cost, of drafting and of a row in the step,
is timed as the steps run (`pace.py`), so it follows the machine, the model, the depth and the size of the batch.
"""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from kvfold.engine.drafting.drafter import MAX_DRAFT, Drafter
from kvfold.engine.drafting.pace import Pace
from kvfold.engine.request import Counts, Request, Work

_MEMORY = 0.9  # how much of an estimate outlives each new observation
_FIRST_PAUSE, _LONGEST_PAUSE = 1, 64  # steps between trial guesses, where drafting does not pay


@dataclass(slots=True)
class _Record:
    """How many of one drafter's tokens a request has accepted lately."""

    hits: float = 1.4
    misses: float = 0.6
    pause: int = _FIRST_PAUSE
    idle: int = 0  # steps since it last drafted

    def length(self, cost: float, stops_itself: bool) -> int:
        chance = self.hits / (self.hits + self.misses + 0.05)
        if chance > cost:
            self.pause = _FIRST_PAUSE
            return MAX_DRAFT if stops_itself else min(MAX_DRAFT, int(math.log(cost) / math.log(chance)))
        # Drafting does not pay. A single guess, ever more seldom, finds out when that changes.
        self.idle += 1
        if self.idle == 1:
            self.pause = min(2 * self.pause, _LONGEST_PAUSE)
        return int(self.idle >= self.pause)

    def learn(self, work: Work) -> None:
        self.hits = self.hits * _MEMORY + work.accepted
        self.misses = self.misses * _MEMORY + (work.accepted < len(work.draft))
        self.idle = 0


class _Account:
    """What is known of one drafter."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self.records: WeakKeyDictionary[Request, _Record] = WeakKeyDictionary()
        self.seconds: deque[float] = deque(maxlen=32)  # for each guess of its latest drafts

    def guess_seconds(self) -> float:
        """A low quantile, since a draft that follows a pause also has to catch up with the reply."""
        return sorted(self.seconds)[len(self.seconds) // 4] if self.seconds else 0.0

    def record(self, request: Request) -> _Record:
        return self.records.get(request) or self.records.setdefault(request, _Record())


class Speculator:
    """A request takes its draft from the first of `drafters` that has one for it."""

    def __init__(self, drafters: Sequence[Drafter], counts: Counts) -> None:
        self._accounts, self._counts = [*map(_Account, drafters)], counts
        self._pending: list[tuple[Work, _Record]] = []
        self._pace = Pace(1)

    def add_drafts(self, step: Sequence[Work], budget: int) -> None:
        """Spend what is left of a step's budget on drafts, and take the pages for them."""
        only_replies, self._pending = _only_replies(step), []
        if only_replies and abs(len(step) - self._pace.batch) > self._pace.batch / 4:
            self._pace = Pace(len(step))
        if only_replies and self._pace.needs_plain_step:
            return
        budget -= sum(work.count for work in step)
        waiting = [work for work in step if work.count == 1 and work.request.backlog == 0]
        for account in self._accounts:
            most = account.drafter.max_requests
            if most is None or (only_replies and len(step) <= most):
                budget -= self._ask(account, [work for work in waiting if not work.draft], budget)

    def observe(self, step: Sequence[Work], drafting: float, running: float) -> None:
        """Learn from a step that took those seconds."""
        for account in self._accounts:
            account.drafter.observe(step)
        for work, record in self._pending:
            record.learn(work)
            work.request.reply.drafted += len(work.draft)
            work.request.reply.accepted += work.accepted
        drafted, accepted = sum(len(work.draft) for work in step), sum(work.accepted for work in step)
        self._counts.drafted_tokens += drafted
        self._counts.accepted_tokens += accepted
        self._pending = []
        if _only_replies(step):
            self._pace.observe(drafted, accepted, drafting, running)
        else:
            self._pace.interrupt()

    def _ask(self, account: _Account, works: Sequence[Work], budget: int) -> int:
        """Returns how many guesses the drafter gave."""
        cost = self._pace.row_cost + self._pace.in_tokens(account.guess_seconds())
        cost *= min(max(self._pace.gain, 1), 2)  # the quicker tokens come, the more of them a guess's time is worth
        wanted: dict[Request, int] = {}
        for request in (work.request for work in works):
            length = account.record(request).length(cost, account.drafter.stops_itself)
            count = min(length, budget, request.max_length - len(request.tokens) - 1)
            if count > 0:
                wanted[request] = count
                budget -= count
        if not wanted:
            return 0
        start = time.perf_counter()
        drafts = account.drafter.propose(wanted, cost)
        seconds, given = time.perf_counter() - start, 0
        for work in works:
            table, draft = work.request.cache.table, drafts.get(work.request)
            if draft and table.fits(len(draft)):
                table.extend(len(draft))
                work.draft = draft
                self._pending.append((work, account.record(work.request)))
                given += len(draft)
        if given:
            # The first draft may have had to load a model and read a prompt, so it counts as free.
            account.seconds.append(seconds / given if account.seconds else 0.0)
        return given


def _only_replies(step: Sequence[Work]) -> bool:
    return all(work.count == 1 for work in step)
