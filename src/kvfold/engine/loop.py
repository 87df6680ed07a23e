"""Who steps the engine, and what happens when a step goes wrong.

There is no engine thread unless one is asked for. A caller who needs a result steps the engine itself, for everyone,
and other callers sleep until it has made their result or stops. A lone caller so pays for no hand-off between threads,
and no thread competes with the kernels for a core.
"""

import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from kvfold.engine.drafting.speculator import Speculator
from kvfold.engine.request import Counts, Event, Request, Work
from kvfold.engine.runner import Runner
from kvfold.engine.scheduler import Scheduler
from kvfold.engine.step import Stepper
from kvfold.engine.turn import Condition, Turn
from kvfold.errors import KvfoldError
from kvfold.forks import after_fork
from kvfold.models import Progress

CLOSED = "this LLM has been closed"


class Loop:
    """Every method can be called from any thread. Listeners and `progress` are called by the one that is stepping."""

    def __init__(
        self,
        scheduler: Scheduler,
        stepper: Stepper,
        speculator: Speculator | None,
        counts: Counts,
        progress: Progress | None,
    ) -> None:
        self._scheduler, self._stepper, self._speculator = scheduler, stepper, speculator
        self._counts, self._progress = counts, progress
        self._turn = Turn()
        self._cancelled: deque[Request] = deque()
        self._closed = False
        self._runner: Runner | None = None
        self._errands: deque[tuple[Callable[[], None], Future[None]]] = deque()
        self._prefill = 0  # the total that `progress` was last told, until it has been told of the end
        self._orphans: list[Request] | None = None  # other threads' requests, from a fork until the child's first turn
        after_fork(self, Loop._note_fork)

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue new requests, or paused ones."""
        with self._turn.lock:
            if self._closed:
                raise KvfoldError(CLOSED)
            for request in requests:
                request.submitter = threading.get_ident()
            self._scheduler.waiting += [request for request in requests if not request.over]
            self._wake()

    def between_steps(self, errand: Callable[[], None]) -> Future[None]:
        """Have it done before the next step, even if there is no request. It is dropped if the engine is closed."""
        done: Future[None] = Future()
        with self._turn.lock:
            if self._closed:
                done.set_result(None)
            else:
                self._errands.append((errand, done))
                self._wake()
        return done

    def pause(self, request: Request) -> None:
        """For a request's own listener: set it aside until it is submitted again. It holds no memory meanwhile."""
        self._scheduler.remove(request)

    def cancel(self, request: Request) -> None:
        """End a request without telling its listener. Its pages are freed at once, or when the current turn ends."""
        if not request.over:
            request.over = True
            self._cancelled.append(request)
            if not self._turn.mine:
                self._in_turn(self._drop_cancelled, unless=lambda: self._turn.taken)

    def run_until(self, ready: Condition) -> None:
        """Step, or let another thread step, until `ready()`. It must depend only on the events of a live request."""
        self._refuse_callback()
        while not ready():
            self._in_turn(self._step, unless=ready)

    def start(self, runner: Runner) -> None:
        """Be stepped in the background from now on, whenever there is work."""
        if self._runner is None:
            self._runner = runner
            runner.add(self)

    @property
    def has_work(self) -> bool:
        return not self._closed and bool(self._scheduler.running or self._scheduler.waiting or self._errands)

    def step(self) -> None:
        self._in_turn(self._step, unless=lambda: self._closed)

    def close(self) -> None:
        """Fail every unfinished request, once the current step has ended."""
        self._refuse_callback()
        with self._turn.lock:
            self._closed = True
        self._in_turn(self._step, unless=lambda: False)
        if self._runner is not None:
            self._runner.remove(self)

    def _refuse_callback(self) -> None:
        if self._turn.mine:
            raise KvfoldError("an LLM cannot be used from inside its own progress callback")

    def _wake(self) -> None:
        if self._runner is not None:
            self._runner.wake()

    def _in_turn(self, work: Callable[[], None], *, unless: Condition) -> None:
        """Wait for the turn and do the work, `unless` the need for it passes. The engine is sound afterwards."""
        try:
            if self._turn.take(unless=unless):
                if self._orphans is not None:
                    self._leave_parent(self._orphans)
                work()
                self._end_turn()
        except BaseException as error:
            if not self._turn.mine:  # it was interrupted while it waited, and has changed nothing
                raise
            try:
                self._recover(error if isinstance(error, Exception) else None)
            finally:
                self._end_turn()
            if not isinstance(error, Exception):  # an ordinary error has gone to the requests that it ended
                raise

    def _end_turn(self) -> None:
        with self._turn.lock:  # so that whoever cancels now either is seen here or finds the turn free
            self._drop_cancelled()
            self._turn.end()

    def _drop_cancelled(self) -> None:
        while self._cancelled:
            self._scheduler.remove(self._cancelled.popleft())

    def _step(self) -> None:
        while self._errands:
            errand, done = self._errands.popleft()
            try:
                errand()
            finally:
                if done.set_running_or_notify_cancel():
                    done.set_result(None)
        if self._closed:
            for request in (*self._scheduler.running, *self._scheduler.waiting):
                self._send(request, KvfoldError(CLOSED))
            return
        step = self._scheduler.schedule()
        if not step:
            return
        if self._progress is not None and not self._prefill:
            self._report(self._progress, step)
        start = time.perf_counter()
        if self._speculator is not None:
            self._speculator.add_drafts(step, self._scheduler.budget)
        drafted = time.perf_counter()
        self._stepper.run(step)
        self._counts.steps += 1
        if self._speculator is not None:
            self._speculator.observe(step, drafted - start, time.perf_counter() - drafted)
        if self._progress is not None and self._prefill:
            self._report(self._progress, ())
        for work in step:
            self._deliver(work.request)

    def _report(self, progress: Progress, pending: Sequence[Work]) -> None:
        """Report on prompts that take more than one step. `pending` work has its pages, but has not run."""
        if behind := [request for request in self._scheduler.running if request.backlog > 1]:
            self._prefill = sum(len(request.tokens) for request in behind)
            left = sum(each.backlog for each in behind) + sum(work.count for work in pending if work.request in behind)
            progress("prefill", self._prefill - left, self._prefill)
        elif self._prefill:
            total, self._prefill = self._prefill, 0
            progress("prefill", total, total)

    def _deliver(self, request: Request) -> None:
        if request.error is not None or request.reply.has_news:
            self._stepper.updating = request
            self._send(request, request.reply.next_chunk() if request.error is None else request.error)
            self._stepper.updating = None
        elif request.progress is not None and (done := request.cache.table.length) < request.prompt_tokens:
            request.progress(done)

    def _send(self, request: Request, event: Event) -> None:
        last = isinstance(event, Exception) or event.completion is not None
        if last:
            self._scheduler.remove(request)  # first, so that whoever hears of the end finds the pages free
        try:
            if not request.over:
                request.listener(event)
        except Exception as error:
            self._scheduler.remove(request)
            last = True
            warnings.warn(f"a request was dropped, since its listener raised {error!r}", RuntimeWarning, stacklevel=1)
        if last:
            request.over = True

    def _recover(self, error: Exception | None) -> None:
        """Repair the engine after a turn that stopped at an unknown point.

        An error ends the request that is at fault, or else all that were running. Any others, as after Ctrl-C, which is
        meant for its caller alone, go back to the queue, and carry on from their named pages with the same results.
        """
        running, half_changed = self._scheduler.running.copy(), self._stepper.updating
        failed = running if self._stepper.at_fault is None else [self._stepper.at_fault]
        self._stepper.updating, self._stepper.at_fault, self._prefill = None, None, 0
        self._scheduler.reset()
        if error is not None:
            for request in failed or self._scheduler.waiting.copy():
                request.error = error
                self._deliver(request)
        if half_changed is not None:
            self._send(half_changed, KvfoldError("the request was interrupted"))
        for request in running:
            self._deliver(request)

    def _note_fork(self) -> None:
        requests = [*self._scheduler.running, *self._scheduler.waiting]
        self._orphans = [request for request in requests if request.submitter != threading.get_ident()]
        self._runner = None

    def _leave_parent(self, orphans: list[Request]) -> None:
        """A fork may have cut another thread's turn short, and nobody here is waiting for those threads' replies."""
        self._recover(None)
        for request in orphans:
            self._send(request, KvfoldError("the request belongs to a thread of the process that this one forked from"))
        self._orphans = None
