"""A thread that steps engines in the background."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

_Result = TypeVar("_Result")


class Steppable(Protocol):
    @property
    def has_work(self) -> bool: ...

    def step(self) -> None: ...


class Runner:
    """Only one of its engines computes at a time, since each step uses every core.

    Those that have work get equal time, so a small model's reply is not slowed to the pace of a large one's prefill.
    The thread lives for as long as it has engines.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._seconds: dict[Steppable, float] = {}  # that each has had
        self._floor = 0.0  # the seconds of the one that stepped last; an engine saves up none while it is idle
        self._running = False

    def add(self, engine: Steppable) -> None:
        with self._changed:
            self._seconds[engine] = self._floor
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="kvfold-engine", daemon=True).start()
            self._changed.notify()

    def remove(self, engine: Steppable) -> None:
        with self._changed:
            self._seconds.pop(engine, None)
            self._changed.notify()

    def wake(self) -> None:
        """Say that an engine has been given work."""
        with self._changed:
            self._changed.notify()

    def _run(self) -> None:
        while self._step_next():
            pass

    def _step_next(self) -> bool:
        with self._changed:
            while not (ready := [engine for engine in self._seconds if engine.has_work]):
                if not self._seconds:
                    self._running = False
                    return False
                self._changed.wait()
            engine = min(ready, key=self._seconds.__getitem__)
            self._floor = max(self._floor, self._seconds[engine])
        start = time.perf_counter()
        engine.step()
        with self._changed:
            if engine in self._seconds:
                self._seconds[engine] = self._floor + time.perf_counter() - start
        return True


class Errands:
    """Lets other threads take turns on a runner, for work that has no engine to step."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._queue = runner, deque[tuple[Callable[[], Any], Future[Any]]]()
        runner.add(self)

    @property
    def has_work(self) -> bool:
        return bool(self._queue)

    def call(self, work: Callable[[], _Result]) -> _Result:
        done: Future[_Result] = Future()
        self._queue.append((work, done))
        self._runner.wake()
        return done.result()

    def step(self) -> None:
        work, done = self._queue.popleft()
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    def close(self) -> None:
        self._runner.remove(self)
