"""One job's chunks, on their way from the engine's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from kvfold.engine.core import Engine
from kvfold.engine.request import Event, Request
from kvfold.server.errors import ApiError

MAX_BACKLOG = 4096  # chunks
STALL_SECONDS = 60.0  # for which a client that has stopped reading may keep others waiting for its model's memory

_Item = TypeVar("_Item")


@dataclass
class Lease:
    """A job's hold on its model, which is not unloaded meanwhile."""

    release: Callable[[], None] | None = None
    is_wanted: Callable[[], bool] = bool  # whether other requests are waiting for memory

    def end(self) -> None:
        release, self.release = self.release, None
        if release is not None:
            release()


class Inbox:
    """When a client reads more slowly than the engine writes, its sequences are paused until the backlog is taken.

    Waking the loop takes the GIL from the engine. So unless it is `eager`, it does that only for the first chunk (which
    is timed), for a sequence's last, and for every 64. The lease ends with the last sequence, however much is unread.
    """

    def __init__(self, lease: Lease, *, eager: bool) -> None:
        self._lease, self._loop = lease, asyncio.get_running_loop()
        self.prefilled = 0  # the latest that `note_progress` was told
        self._running: tuple[Engine, list[Request]] | None = None
        self._batch = 1 if eager else 64
        self._count = self._ended = 0
        self._chunks: deque[tuple[int, Event]] = deque()
        self._paused: deque[int] = deque()
        self._ready = asyncio.Event()
        self._stall: asyncio.TimerHandle | None = None

    def submit(self, engine: Engine, sequences: list[Request]) -> None:
        """The listener of each is `put`, with its index here."""
        self._running = engine, sequences
        engine.submit(sequences)

    def put(self, index: int, chunk: Event) -> None:
        if (running := self._running) is None:
            return
        engine, sequences = running
        last = isinstance(chunk, Exception) or chunk.completion is not None
        self._chunks.append((index, chunk))
        if full := len(self._chunks) >= MAX_BACKLOG and not last:
            engine.pause(sequences[index])
            self._paused.append(index)
            self._soon(self._watch_stall)
        self._ended += last
        if self._ended == len(sequences):
            self._soon(self.close)
        due = last or full or self._count % self._batch == 0
        self._count += 1
        if due and not self._ready.is_set():
            self._soon(self._ready.set)

    def note_progress(self, tokens: int) -> None:
        self.prefilled = tokens
        self._soon(self._ready.set)

    async def take(self) -> list[tuple[int, Event]]:
        """All that has come, which may be nothing. Only the loop sets `_ready`, so a fast engine cannot hog it."""
        await self._ready.wait()
        self._ready.clear()  # before the chunks are taken, so that one which comes later sets it again
        chunks = _drain(self._chunks)
        if self._paused and self._running is not None:
            self._stop_watching()
            engine, sequences = self._running
            engine.submit([sequences[index] for index in _drain(self._paused)])
        return chunks

    def close(self) -> None:
        """Cancel what is unfinished, and let go of the model. Chunks can still be taken."""
        running, self._running = self._running, None
        if running is not None:
            for sequence in running[1]:
                running[0].cancel(sequence)
        self._stop_watching()
        self._lease.end()

    def _soon(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            self._loop.call_soon_threadsafe(callback)

    def _watch_stall(self) -> None:
        if self._stall is None and self._paused and self._running is not None:
            self._stall = self._loop.call_later(STALL_SECONDS, self._give_way)

    def _stop_watching(self) -> None:
        if self._stall is not None:
            self._stall.cancel()
            self._stall = None

    def _give_way(self) -> None:
        self._stall = None
        if not self._lease.is_wanted():
            return self._watch_stall()
        message = "the reply was not being read, and other requests needed its model's memory"
        self._chunks.append((0, ApiError(message, status=408, code="reply_not_read")))
        self._ready.set()
        return self.close()


def _drain(items: deque[_Item]) -> list[_Item]:
    """Safe while another thread appends."""
    return [items.popleft() for _ in range(len(items))]
