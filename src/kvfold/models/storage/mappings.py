"""Mapping a model's files, and letting go of their pages as the weights are read.

A mapped page counts as the process's memory once it has been touched, so a load would end with the file and the model
both resident. A page that is let go stays in the system's cache, and comes back if it is touched again.
"""

import mmap
import weakref
from contextlib import suppress
from typing import BinaryIO

from kvfold.forks import fork_safe_lock

_LEAST_STRIDE = 16 << 20
_SWEEPS = 64  # in one reading of the files. Each can take time in proportion to their whole size.


class _Mappings:
    """Every file that is mapped. Readers see only views, so they count what they read, and all files are swept."""

    def __init__(self) -> None:
        self._lock = fork_safe_lock()
        self._sizes: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()
        self._read = 0

    def map(self, file: BinaryIO, access: int) -> mmap.mmap:
        """Never write to the mapping, even if `access` allows it: the change would be lost with its page."""
        mapping = mmap.mmap(file.fileno(), 0, access=access)
        with self._lock:
            self._sizes[mapping] = len(mapping)
        return mapping

    def note_read(self, size: int) -> None:
        """Say that about so many bytes were read, and will not be needed again."""
        with self._lock:
            self._read += size
            due = self._read >= _LEAST_STRIDE and self._read * _SWEEPS >= sum(self._sizes.values())
        if due:
            self.let_go()

    def let_go(self) -> None:
        with self._lock:
            mappings, self._read = list(self._sizes), 0
        for mapping in mappings:
            with suppress(OSError):  # the process's memory is locked
                mapping.madvise(mmap.MADV_DONTNEED)


MAPPINGS = _Mappings()
