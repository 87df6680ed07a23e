"""Host memory that costs nothing until it is touched."""

import mmap
import sys
from contextlib import suppress

import torch
from torch import Tensor

from kvfold.errors import KvfoldError

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE, which `mmap` exports only from Python 3.13


def reserve(size: int) -> tuple[Tensor, mmap.mmap]:
    """uint8 [size] of zeros, and the mapping behind it, whose `madvise` gives memory back.

    Huge pages are asked for: decode streams through weights and cache, and small pages stall it on address translation.
    """
    try:
        mapping = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except (OSError, OverflowError) as error:
        raise KvfoldError(f"cannot reserve {size:,} bytes of address space: {error}") from error
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel built without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(mapping, dtype=torch.uint8)[:size], mapping
