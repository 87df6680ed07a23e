"""A digest of a model's contents, remembered for as long as its files stay untouched."""

import hashlib
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from platformdirs import user_cache_path
from torch import Tensor

from kvfold import __version__

Stamp = tuple[str, int, int, int, int]  # path, inode, size, and the times of the last write and of the last change
_SETTLED_NS = 2 * 10**9  # the coarsest file times in use: a younger file could change again and keep its stamp


def stamp_files(files: Iterable[Path]) -> tuple[Stamp, ...]:
    """Take these before reading the files. Empty if they cannot be trusted to change along with the contents."""
    stamps = []
    for file in files:
        status = file.stat()
        if time.time_ns() - status.st_ctime_ns < _SETTLED_NS:
            return ()
        stamps.append((str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return tuple(stamps)


def fingerprint(description: str, buffers: Iterable[Tensor], stamps: tuple[Stamp, ...]) -> str:
    """SHA-256 of the description and the buffers, which are read only the first time that these stamps are seen."""
    if not stamps:
        return _digest(description, buffers)
    key = hashlib.sha256(repr((__version__, description, stamps)).encode()).hexdigest()
    memo = user_cache_path("kvfold") / "fingerprints" / key
    with suppress(OSError):
        if len(remembered := memo.read_bytes()) == hashlib.sha256().digest_size:  # not if its writer was cut short
            return remembered.hex()
    digest = _digest(description, buffers)
    with suppress(OSError):  # a read-only home costs time, and nothing else
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_bytes(bytes.fromhex(digest))
    return digest


def _digest(description: str, buffers: Iterable[Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for buffer in buffers:
        digest.update(buffer.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
