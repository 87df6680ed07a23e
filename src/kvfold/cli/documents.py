"""From what `--file` names to documents: text files and PDFs, which a folder or a glob may hold, and images."""

import codecs
import io
import mimetypes
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from kvfold.cli.terminal import counted, note, shares
from kvfold.cli.text import MAX_CHARACTERS, STDIN, decode, name_of, opened
from kvfold.cli.walk import is_glob, walk
from kvfold.errors import File, KvfoldError
from kvfold.images import MAX_BYTES, Image, is_image
from kvfold.paths import short_path

_MOST_WARNINGS = 5


@dataclass(frozen=True)
class Document:
    name: str
    text: str
    named: bool = True  # whether the model is told the name
    image: Image | None = None  # in place of a text

    def for_model(self) -> str:
        return f'<file name="{self.name}">\n{self.text.rstrip()}\n</file>' if self.named else self.text


def question(documents: Iterable[Document], text: str) -> dict[str, Any]:
    """A user's message. The documents come first, so that another question about them finds them cached."""
    parts: list[dict[str, Any]] = []
    for is_text, run in groupby([*documents, Document("", text, named=False)], lambda each: each.image is None):
        if is_text:
            parts.append({"type": "text", "text": "\n\n".join(each.for_model().rstrip() for each in run)})
        else:
            parts += [{"type": "image", "image": each.image} for each in run]
    return {"role": "user", "content": parts if len(parts) > 1 else parts[0]["text"]}


def read_documents(sources: Sequence[str]) -> list[Document]:
    """In the order given, and by name within a folder or a glob. A text file that comes alone is not named."""
    if "" in sources:  # as a path it would be the current folder
        raise KvfoldError("--file is empty: give it a file, a folder or a glob")
    paths = [Path(os.path.expanduser(source)) for source in sources]
    taken = {os.path.realpath(path) for path in paths if not _is_many(path)}
    documents: list[Document] = []
    length = 0
    for path in paths:
        for document in _read_many(path, taken) if _is_many(path) else [_read_one(path)]:
            documents.append(document if len(paths) == 1 else replace(document, named=True))
            if (length := length + len(document.text)) > MAX_CHARACTERS:
                sizes = shares((each.name, len(each.text)) for each in documents)
                raise KvfoldError(f"the documents are over the limit of {MAX_CHARACTERS:,} characters: {sizes}")
    return documents


def _is_many(path: Path) -> bool:
    return path != STDIN and (is_glob(path) or os.path.isdir(path))


def _name(path: Path) -> str:
    """The same however the path was written, so that the prompt is too, and its pages are reused."""
    if path == STDIN:
        return name_of(path)
    whole, here = Path(os.path.abspath(path)), Path.cwd()
    name = str(whole.relative_to(here)) if whole.is_relative_to(here) else short_path(whole)
    return os.fsencode(name).decode(errors="backslashreplace")


def _read_one(path: Path) -> Document:
    with opened(path) as stream:
        if is_image(stream.peek()):
            return _read_image(path, stream)
        if _is_binary(path, stream):
            readable = "UTF-8 text, PDF, PNG, JPEG, WebP and GIF"
            raise KvfoldError(name_of(path), f" is {_binary_kind(path)}, and only {readable} can be read")
        document = _read(path, stream)
    if not document.text.strip():
        raise KvfoldError(name_of(path), " is empty")
    return document


def _read_image(path: Path, stream: io.BufferedReader) -> Document:
    try:
        (image := Image.of(stream.read(MAX_BYTES + 1))).decode()
    except KvfoldError as error:
        raise KvfoldError(name_of(path), ": ", *error.args) from error
    return Document(_name(path), "", image=image)


def _binary_kind(path: Path) -> str:
    media_type = mimetypes.guess_type(path)[0] or ""
    kinds = {"image": "an image", "audio": "a sound recording", "video": "a video", "application": "a binary file"}
    kind = kinds.get(media_type.partition("/")[0])
    return f"{kind} ({media_type})" if kind else "a binary file or UTF-16"


def _read(path: Path, stream: io.BufferedReader) -> Document:
    if _is_pdf(path, stream):
        from kvfold.cli.pdf import read_pdf

        return Document(_name(path), read_pdf(stream, name_of(path)))
    return Document(_name(path), decode(stream, name_of(path)), named=False)


def _is_pdf(path: Path, stream: io.BufferedReader) -> bool:
    return path.suffix.lower() == ".pdf" or stream.peek().startswith(b"%PDF-")


def _is_binary(path: Path, stream: io.BufferedReader) -> bool:
    """By git's rule. UTF-16 has NULs too, but it is someone's text, so it deserves a warning."""
    start = stream.peek()
    is_utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return b"\0" in start and not is_utf16 and not _is_pdf(path, stream)


def _read_many(source: Path, taken: set[str]) -> Iterator[Document]:
    """The files of a folder or a glob, but those whose real paths are `taken`. An unreadable one stops no other."""
    found = dict(walk(source))
    if not found and is_glob(source):
        raise KvfoldError("no file matches ", File(source))
    skipped: Counter[str] = Counter()
    read, repeated = 0, 0
    for path in sorted(found):
        if kind := found[path]:
            skipped[kind] += 1
        elif os.path.realpath(path) in taken:
            repeated += 1
        elif isinstance(result := _read_found(path), Document):
            read += 1
            taken.add(os.path.realpath(path))
            yield result
        elif isinstance(result, str):
            skipped[result] += 1
        else:
            skipped["unreadable file"] += 1
            if skipped["unreadable file"] <= _MOST_WARNINGS:
                note(f"warning: {result}")
    left_out = ", ".join(counted(count, kind) for kind, count in sorted(skipped.items()))
    summary = f"; skipped {left_out}" if skipped else ""
    if not read + repeated:
        raise KvfoldError(File(source), f" has no text files or PDFs to read{summary}")
    note(f"[{source}: read {counted(read, 'file')}{summary}]")


def _read_found(path: Path) -> Document | str | KvfoldError:
    """The document, or the kind of file that is skipped, or why it cannot be read."""
    try:
        with opened(path.absolute() if path == STDIN else path) as stream:
            if _is_binary(path, stream):
                return "binary file"
            document = _read(path, stream)
    except KvfoldError as error:
        return error
    return replace(document, named=True) if document.text.strip() else "empty file"
