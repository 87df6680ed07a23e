"""Which tokens the next step computes.

There are no prefill and decode phases. Each running request has a backlog of tokens that are not yet in the cache,
and one budget of tokens a step is shared among the backlogs. A prompt, the rest of a prompt after a cached prefix, a
reply's newest token and a preempted request's history are all just backlogs of different lengths.
"""

import time

from kvfold.cache.pool import CachePool, Demand
from kvfold.engine.request import Counts, Request, Work
from kvfold.formats.catalog import PAGE

MAX_RUNNING = 256


def max_running(budget: int) -> int:
    """How many requests run at once. Half of the budget is always left for prompts and drafts."""
    return max(1, min(MAX_RUNNING, budget // 2))


class Scheduler:
    """Any thread may append to `waiting`. All else is for the thread that is stepping the engine."""

    def __init__(self, pool: CachePool, budget: int, counts: Counts) -> None:
        self.budget = budget
        self.waiting: list[Request] = []  # the next to run comes first
        self.running: list[Request] = []  # the next to be preempted comes last
        self._pool, self._counts = pool, counts
        self._max_running = max_running(budget)
        self._full = False  # the queue's head does not fit, and nothing has since happened that could change that

    def schedule(self) -> list[Work]:
        """Choose a step's work, and take the pages for it."""
        if self.waiting and not self._full:
            self._admit()
        # Short backlogs go first, so neither a reply nor a short prompt waits for a long prompt. The oldest prompt is
        # sure of a quarter of the budget, so it cannot be starved either.
        order = [(request.backlog, age, request) for age, request in enumerate(self.running)]
        oldest = next((request for backlog, _, request in order if backlog > 1), None)
        reserved = 0 if oldest is None else min(oldest.backlog, self.budget // 4)
        budget, preemptions = self.budget, self._counts.preemptions
        step: list[Work] = []
        for backlog, _, request in sorted(order):
            if self._counts.preemptions != preemptions and request not in self.running:
                continue
            if request is oldest:
                reserved = 0
            _, count = request.step_sizes(min(backlog, budget - reserved))  # one image may take it over the budget
            if count := self._fit(request, count, may_wait=bool(step)):
                request.cache.table.extend(count)
                step.append(Work(request, count))
                budget -= count
        if oldest is not None:
            self._full = False  # the pages being computed may be ones that the queue's head can share
        return step

    def remove(self, request: Request) -> None:
        """Forget a request. Its full pages stay cached."""
        if request in self.running:
            self._release(request)
            self.running.remove(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        self._full = False

    def reset(self) -> None:
        """Start again from tokens and named pages alone, after a step was interrupted at an unknown point."""
        for request in reversed(self.running):
            if request not in self.waiting:
                self.waiting.insert(0, request)
        self.running.clear()
        for request in self.waiting.copy():
            if request.over:
                self.waiting.remove(request)
            else:
                request.cache, request.draft_cache = request.cache.restarted(), None
        self._pool.reset()
        self._full = False

    def limit_memory(self, limit: int) -> None:
        """Change the pool's limit. It must still hold the longest of the requests."""
        while self._pool.held_bytes > limit:
            self._preempt()
        self._pool.set_limit(limit)
        self._full = False

    def check(self) -> None:
        """Assert that running requests account for every reference in the pool."""
        caches = [cache for request in self.running for cache in (request.cache, request.draft_cache) if cache]
        self._pool.check(reference for cache in caches for reference in cache.table.references())

    def _admit(self) -> None:
        """Start waiting requests in order, while there is room for all that they already have to compute."""
        if len(self.running) >= self._max_running:
            return
        promised = sum((self._still_needed(request) for request in self.running), Demand())
        leaders = [request for request in self.running if _fills_a_page(request)]
        for request in self.waiting.copy():
            if (leader := _leader(request, leaders)) is not None:
                leader.cache.share_with(request.cache, request.reusable_pages)
                continue
            started, cache = time.perf_counter(), request.cache
            pages = cache.match(request.reusable_pages)
            needed = self._still_needed(request) - cache.held_by_others(pages)
            if self.running and not self._pool.has_room(promised + needed + cache.borrowed(pages)):
                self._full = True
                return
            self.running.append(request)
            self.waiting.remove(request)
            cache.restore(pages)
            promised += self._still_needed(request)
            if _fills_a_page(request):
                leaders.append(request)
            if not request.reply.has_started:
                request.reply.start(started, cache.table.length)
                self._counts.prompt_tokens += request.prompt_tokens
                self._counts.cached_tokens += cache.table.length
            if len(self.running) >= self._max_running:
                return

    def _still_needed(self, request: Request) -> Demand:
        """The slots that a request has yet to take for its backlog and a page of reply."""
        table = request.cache.table
        return table.peak(min(len(request.tokens) + PAGE, request.max_length)) - table.held()

    def _fit(self, request: Request, count: int, *, may_wait: bool) -> int:
        """How many of `count` tokens there is memory for, after taking it from others if need be."""
        table = request.cache.table
        if table.state is not None and (over := (table.length + count) % PAGE) < count < request.backlog:
            count -= over  # a state that is stopped at a page boundary can be kept, if the request is cancelled
        while not table.fits(count):
            if fewer := request.step_sizes(count - (table.length + count - 1) % PAGE - 1)[0]:
                count = fewer  # a page less needs one f16 copy less
            elif drafting := [other for other in self.running if other.draft_cache is not None]:
                drafting[-1].release_draft()
            elif may_wait and request.backlog > 1:
                return 0  # the rest of this step may be what holds the room
            elif len(self.running) == 1:
                break  # requests that cannot fit alone are refused on arrival; the pool would raise for one
            elif self._preempt() is request:
                return 0
        return count

    def _preempt(self) -> Request:
        """Send the youngest request back to the queue. It will pick up from whichever of its pages survive."""
        victim = self.running[-1]
        self._release(victim)
        self.waiting.insert(0, victim)
        self.running.pop()
        self._counts.preemptions += 1
        self._full = True
        return victim

    def _release(self, request: Request) -> None:
        request.release_draft()
        request.cache.release()


def _fills_a_page(request: Request) -> bool:
    return request.cache.table.length // PAGE < len(request.tokens) // PAGE


def _leader(request: Request, leaders: list[Request]) -> Request | None:
    """One of the running `leaders` that is about to compute a page that this request could reuse, if it waits."""
    cache = request.cache
    reusable = request.reusable_pages if cache.shares else 0
    for leader in leaders:
        page = leader.cache.table.length // PAGE
        shared = page < reusable and leader.cache.names.hash(page + 1) == cache.names.hash(page + 1)
        if shared and not cache.in_memory(page):
            return leader
    return None
