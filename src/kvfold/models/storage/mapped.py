"""Reading from mapped files that another program may rewrite or cut while a model is in use."""

import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.errors import File, KvfoldError
from kvfold.formats.weight_format import F32
from kvfold.formats.weights import FLOAT_FORMATS, Quantized
from kvfold.models.storage.fingerprint import stamp_files
from kvfold.models.storage.stored import StoredMatrix

# Set inside `Watch.reading`. Every format's reader ends in `take_rows`, so none of them has to pass a watch along.
_WATCHED = ContextVar("watched", default=False)


class Watch:
    """Tells whether files still hold what they did. Make it before they are opened.

    A file that is deleted, or replaced by another under its name, stays as it was for those who have it mapped.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files = [_WatchedFile(path) for path in paths]
        self.stamps = stamp_files(file.path for file in self._files)

    def check(self) -> None:
        for file in self._files:
            if file.changed():
                raise KvfoldError(File(file.path), " was rewritten or cut while in use: load the model again")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """What `take_rows` gives inside this is the files' original contents, or else the block ends in an error."""
        self.check()
        before = _WATCHED.set(True)
        try:
            yield
        finally:
            _WATCHED.reset(before)
            self.check()

    def guard(self, table: Tensor | StoredMatrix) -> StoredMatrix:
        """The same [rows, columns], always read inside `reading`."""
        stored = _as_stored(table) if isinstance(table, Tensor) else table

        def read(rows: Tensor) -> Quantized:
            with self.reading():
                return stored.read(rows)

        return replace(stored, read=read)


class _WatchedFile:
    def __init__(self, path: Path) -> None:
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise KvfoldError("cannot read ", File(path), f": {error.strerror}") from error
        weakref.finalize(self, os.close, self._descriptor)
        self.path, self._absolute, self._changed = path, path.absolute(), False
        self._status = os.fstat(self._descriptor)
        self._named = True

    def changed(self) -> bool:
        """A writer can put the time of the last write back. It cannot do so with the time of the last change."""
        old, new = self._status, os.fstat(self._descriptor)
        if (new.st_size, new.st_mtime_ns) != (old.st_size, old.st_mtime_ns):
            self._changed = True
        elif new.st_ctime_ns != old.st_ctime_ns:  # which a new name, link, owner or mode moves too
            named = self._absolute.exists() and os.path.samestat(self._absolute.stat(), new)
            self._changed |= (named, *_standing(new)) == (self._named, *_standing(old))
            self._status, self._named = new, named
        return self._changed


def _standing(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


def rows_of(tensor: Tensor, rows: Tensor) -> Tensor:
    """Rows of a matrix, or of a stack counted straight through."""
    whole = tensor.flatten(0, -2)
    if _WATCHED.get() and whole.stride(1) == 1:
        return torch.from_numpy(take_rows(whole.view(torch.uint8).numpy(), rows)).view(tensor.dtype)
    return (whole.view(torch.uint8) if whole.itemsize == 1 else whole).index_select(0, rows).view(tensor.dtype)


def take_rows(array: NDArray[np.uint8], rows: Tensor) -> NDArray[np.uint8]:
    """A copy of some rows of [rows, bytes]."""
    numbers = rows.numpy()
    if not _WATCHED.get():
        taken: NDArray[np.uint8] = array[numbers]
        return taken
    taken = np.empty((len(numbers), array.shape[1]), np.uint8)
    runs = (
        np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1) if array.flags.c_contiguous else numbers[:, None]
    )
    _copy((array[run[0] : run[-1] + 1] for run in runs if len(run)), taken)
    return taken


def _copy(sources: Iterable[NDArray[Any]], out: NDArray[np.uint8]) -> None:
    """Copy through a pipe. Touching a page past the end of a file kills a process, but is only an error in `write`."""
    reader, writer = os.pipe()
    try:
        os.set_blocking(writer, False)
        space = out.reshape(-1)
        for source in sources:
            left = source.reshape(-1)
            while len(left):
                count = os.write(writer, left.data)
                os.readv(reader, [space[:count].data])
                left, space = left[count:], space[count:]
    except OSError as error:
        raise KvfoldError(f"the model's weights can no longer be read from their file: {error.strerror}") from error
    finally:
        os.close(reader)
        os.close(writer)


def _as_stored(table: Tensor) -> StoredMatrix:
    format = FLOAT_FORMATS.get(table.dtype, F32)

    def read(rows: Tensor) -> Quantized:
        floats = rows_of(table, rows)
        return Quantized(format, table.shape[1], floats if table.dtype in FLOAT_FORMATS else floats.float())

    return StoredMatrix(format, tuple(table.shape), read)
