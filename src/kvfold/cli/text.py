"""Users' text, from a file or standard input."""

import io
import sys
from pathlib import Path
from typing import BinaryIO

from kvfold.errors import KvfoldError

STDIN = Path("-")
MAX_CHARACTERS = 64_000_000  # some 16 million tokens: past any context, and it ends an endless stream


def read_text(path: Path) -> str:
    """The UTF-8 text of a file, or of standard input for `STDIN`, without a BOM and with every line ending as LF."""
    if path == STDIN:
        return _decode(sys.stdin.buffer, "standard input")
    try:
        with path.open("rb") as file:
            return _decode(file, str(path))
    except OSError as error:
        raise KvfoldError(f"cannot read {path}: {error.strerror}") from error


def _decode(stream: BinaryIO, name: str) -> str:
    reader = io.TextIOWrapper(stream, encoding="utf-8-sig")
    try:
        text = reader.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise KvfoldError(f"{name} is not UTF-8 text ({error.reason}): save it as UTF-8") from error
    finally:
        reader.detach()
    if "\0" in text:  # UTF-16 without a BOM is valid UTF-8, with every other character a NUL
        raise KvfoldError(f"{name} holds NUL bytes, as UTF-16 and binary files do: save it as UTF-8 text")
    if len(text) > MAX_CHARACTERS:
        raise KvfoldError(f"{name} is longer than the limit of {MAX_CHARACTERS:,} characters")
    return text
