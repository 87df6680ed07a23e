"""Sizes in bytes: as people write them, and as the machine has them. Nothing here imports PyTorch."""

import re
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

from kvfold.errors import KvfoldError, Option

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)
# A container's limit and its statistics, in versions 2 and 1 of control groups, and the line for its processes' memory.
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def parse_size(size: int | float | str, option: str) -> int:
    """Bytes from a number, or from text such as "512MB" (powers of 1,000) or "1.5GiB" (powers of 1,024)."""
    count = 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = int(Fraction(number) * (1024 if binary else 1000) ** power)
    elif type(size) is int or (isinstance(size, float) and size.is_integer()):
        count = int(size)
    if count <= 0:
        raise KvfoldError(Option(option), f" must be a positive number of bytes, or a size such as '2GB', not {size!r}")
    return count


def available_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes that this process could still take. In a container that is less than the machine has free."""
    import psutil  # only here: a GPU engine never asks

    available: int = psutil.virtual_memory().available
    for limit, statistics, line in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # no such group, or a limit of "max"
            used = dict(map(str.split, (cgroup / statistics).read_text().splitlines()))[line]
            available = min(available, max(0, int((cgroup / limit).read_text()) - int(used)))
    return available
