"""Sizes in bytes, as people write them. Nothing here imports PyTorch."""

import re
from fractions import Fraction

from kvfold.errors import KvfoldError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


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
        raise KvfoldError(f"{option} must be a positive number of bytes, or a size such as '2GB', not {size!r}")
    return count
