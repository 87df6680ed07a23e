"""The right to change an engine, which one thread has at a time."""

import threading
from collections.abc import Callable

from kvfold.forks import after_fork

Condition = Callable[[], object]


class Turn:
    """Unlike a lock, it lets a thread stop waiting when another's turn has made what it was waiting for.

    Conditions are tested under `lock`, at the end of each turn.
    """

    def __init__(self) -> None:
        self._holder: int | None = None
        self._renew()
        after_fork(self, Turn._renew)

    @property
    def taken(self) -> bool:
        return self._holder is not None

    @property
    def mine(self) -> bool:
        return self._holder == threading.get_ident()

    def take(self, *, unless: Condition) -> bool:
        """Wait for the turn and take it, or return False as soon as `unless()`."""
        with self.lock:
            self._changed.wait_for(lambda: not self.taken or unless())
            if unless():
                return False
            self._holder = threading.get_ident()
        return True

    def end(self) -> None:
        with self.lock:
            self._changed.notify_all()  # first, so that Ctrl-C cannot leave the turn free and the others asleep
            self._holder = None

    def _renew(self) -> None:
        # Reentrant, since the garbage collector may cancel a stream anywhere. It is entered directly, since Ctrl-C can
        # land inside the condition's `__enter__`, which is Python, and leave it held.
        self.lock = threading.RLock()
        self._changed = threading.Condition(self.lock)
        if not self.mine:
            self._holder = None
