"""Sizes in bytes: as people write them, and as the machine has them. Nothing here imports PyTorch."""

import re
import resource
import sys
from fractions import Fraction
from pathlib import Path

from kvfold.cgroups import own_groups, read_setting
from kvfold.errors import KvfoldError, Option

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)
# A control group's limits: version 2 kills at the first and throttles at the second, and version 1 has the third.
_LIMITS = "memory.max", "memory.high", "memory.limit_in_bytes"
_USED = re.compile(r"^(?:anon|total_rss) (\d+)", re.MULTILINE)  # its processes' own memory, in versions 2 and 1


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


def format_size(count: float) -> str:
    """Bytes, in decimal units."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that this process could still take: what the machine has free, within every limit that is set on it."""
    import psutil  # only here: a GPU engine never asks

    rooms: list[int] = [psutil.virtual_memory().available, address_space()]
    for group in own_groups("memory", root):
        used = sum(map(int, _USED.findall(read_setting(group / "memory.stat"))))
        rooms += [int(limit) - used for name in _LIMITS if (limit := read_setting(group / name)).isdecimal()]
    return max(0, min(rooms))


def address_space() -> int:
    """Bytes that this process could still map under `ulimit -v` and `ulimit -d`, which count untouched memory too."""
    rooms = [sys.maxsize]
    for kind, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY and sys.platform == "linux":
            import psutil

            rooms.append(limit - getattr(psutil.Process().memory_info(), field))
    return max(0, min(rooms))
