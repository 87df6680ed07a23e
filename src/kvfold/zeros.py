"""Zeroed memory from the system. Nothing here imports PyTorch, so a command can ask for it while that loads."""

import mmap
import sys
import threading
from contextlib import suppress

from kvfold import _native
from kvfold.errors import KvfoldError

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE, which `mmap` exports only from Python 3.13
_LINE = 64


def map_zeros(size: int) -> mmap.mmap:
    """Memory that costs nothing until it is touched.

    Huge pages are asked for: decode streams through weights and cache, and small pages stall it on address translation.
    """
    try:
        mapping = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except (OSError, OverflowError) as error:
        raise KvfoldError(f"cannot reserve {size:,} bytes of address space: {error}") from error
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel built without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


class ReadyZeros:
    """Memory that a thread touches until it is first needed, so that its user does not wait for the system to find it.

    That wait is seconds for each gigabyte in a virtual machine that gives its free pages back to the host.
    """

    def __init__(self, size: int) -> None:
        self._mapping: mmap.mmap | None = map_zeros(size)
        self._used, self._needed = 0, bytearray(1)
        self._toucher = threading.Thread(target=_native.touch_pages, args=(memoryview(self._mapping), self._needed))
        self._toucher.start()

    def take(self, size: int) -> memoryview | None:
        """So many bytes, aligned to a cache line, or None if too few are left. One caller at a time."""
        self._stop()
        start = self._used + -self._used % _LINE
        if self._mapping is None or start + size > len(self._mapping):
            return None
        self._used = start + size
        return memoryview(self._mapping)[start : self._used]

    def close(self) -> None:
        """Give back what was not taken. The rest goes back when the last view of it is dropped."""
        self._stop()
        mapping, self._mapping = self._mapping, None
        if mapping is not None and (end := self._used + -self._used % mmap.PAGESIZE) < len(mapping):
            with suppress(OSError):  # the process's memory is locked
                mapping.madvise(mmap.MADV_DONTNEED, end)

    def _stop(self) -> None:
        self._needed[0] = 1
        self._toucher.join()
