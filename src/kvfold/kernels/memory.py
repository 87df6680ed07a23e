"""Host memory that costs nothing until it is touched."""

import ctypes
import mmap
import sys
import threading
import weakref

import torch
from torch import Tensor

from kvfold.forks import fork_safe_lock
from kvfold.formats.catalog import round_up
from kvfold.zeros import ReadyZeros, map_zeros

_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed() -> None:
    """Give the heap's free pages back. glibc keeps a freed block once something small and lasting has split it."""
    if _MALLOC_TRIM is not None:
        _MALLOC_TRIM(0)


def reserve(size: int) -> tuple[Tensor, mmap.mmap]:
    """uint8 [size] of zeros, and the mapping behind it, whose `madvise` gives memory back."""
    mapping = map_zeros(size)
    return torch.frombuffer(mapping, dtype=torch.uint8)[:size], mapping


class _Place(threading.local):
    chunk: weakref.ref[mmap.mmap] | None = None
    used = 0


class WeightArena:
    """Hands out zeroed memory from shared chunks, so that small matrices lie together in huge pages.

    A chunk goes back to the system when the last tensor in it is dropped, so two models must not share one. Each
    thread has its own, which it leaves when it has built a model.
    """

    _CHUNK = 256 << 20  # each wastes part of a huge page at its end
    _SMALL = 64 << 10

    def __init__(self) -> None:
        self._lock = fork_safe_lock()
        self._place = _Place()
        self.ready: ReadyZeros | None = None  # used first, for as long as it has room

    def take(self, size: int) -> Tensor:
        """uint8 [size], aligned to a cache line."""
        if size < self._SMALL:
            return torch.zeros(size, dtype=torch.uint8)
        with self._lock:
            if self.ready is not None and (view := self.ready.take(size)) is not None:
                return torch.frombuffer(view, dtype=torch.uint8)
        if size > self._CHUNK // 2:
            return reserve(size)[0]
        place = self._place
        if (chunk := place.chunk and place.chunk()) is None or place.used + size > self._CHUNK:
            chunk = reserve(self._CHUNK)[1]
            place.chunk, place.used = weakref.ref(chunk), 0
        start, place.used = place.used, place.used + round_up(size, 64)
        # A storage of its own, so that copying or saving the tensor does not take the whole chunk along.
        return torch.frombuffer(chunk, dtype=torch.uint8, count=size, offset=start)

    def leave_chunk(self) -> None:
        self._place.chunk = None
