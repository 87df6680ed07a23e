"""Users' text, from a file or standard input."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from kvfold.errors import File, KvfoldError

STDIN = Path("-")
MAX_CHARACTERS = 64_000_000  # some 16 million tokens: past any context, and it ends an endless stream


def read_text(path: Path, *, may_be_empty: bool = False) -> str:
    """The UTF-8 text of a file, or of standard input for `STDIN`, without a BOM and with every line ending as LF."""
    with opened(path) as stream:
        text = decode(stream, name_of(path))
    if not (may_be_empty or text.strip()):
        raise KvfoldError(name_of(path), " is empty")
    return text


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        if path == STDIN:
            yield cast(io.BufferedReader, sys.stdin.buffer)
        else:
            with path.open("rb") as file:
                yield file
    except OSError as error:
        raise KvfoldError("cannot read ", name_of(path), f": {error.strerror}") from error


def name_of(path: Path) -> File:
    return File("standard input" if path == STDIN else path)


def decode(stream: io.BufferedReader, name: File) -> str:
    reader = io.TextIOWrapper(stream, encoding="utf-8-sig")
    try:
        text = reader.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise KvfoldError(name, f" is not UTF-8 text ({error.reason}): save it as UTF-8") from error
    finally:
        reader.detach()
    if "\0" in text:  # UTF-16 without a BOM is valid UTF-8, with every other character a NUL
        raise KvfoldError(name, " holds NUL bytes, as UTF-16 and binary files do: save it as UTF-8 text")
    if len(text) > MAX_CHARACTERS:
        raise KvfoldError(name, f" is longer than the limit of {MAX_CHARACTERS:,} characters")
    return text
