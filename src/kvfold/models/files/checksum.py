"""The checksum of a converted model's file."""

import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

# The header starts with the checksum, at a fixed place, so that it can cover every byte after its own digits.
_AT = 8 + len('{"__metadata__":{"crc32":"')
_DIGITS = 8


def write_checksum(file: BinaryIO) -> None:
    """Fill it in, once all else is written."""
    checksum = _checksum(file)
    file.seek(_AT)
    file.write(checksum.encode())


@contextmanager
def verifying(path: Path, expected: str) -> Iterator[None]:
    """Check the file on another thread meanwhile. A mismatch is a ValueError, in place of any error that it caused."""
    with ThreadPoolExecutor(1) as pool, open(path, "rb") as file:  # on Ctrl-C, closing the file ends the thread
        found, failure = pool.submit(_checksum, file), None
        try:
            yield
        except Exception as error:
            failure = error
        if found.result() != expected:
            raise ValueError("its checksum does not match") from failure
        if failure is not None:
            raise failure


def _checksum(file: BinaryIO) -> str:
    file.seek(_AT + _DIGITS)
    crc = 0
    while chunk := file.read(2**20):
        crc = zlib.crc32(chunk, crc)
    return f"{crc:0{_DIGITS}x}"
