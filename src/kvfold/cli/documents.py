"""From what `--file` names to documents: text files and PDFs, which a folder or a glob may hold, and images."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kvfold.cli.terminal import counted, note, shares
from kvfold.cli.walk import is_glob, walk
from kvfold.conversation.document import Document, is_binary, read_document, read_text_or_pdf
from kvfold.conversation.text import MAX_CHARACTERS, STDIN, name_of, opened
from kvfold.errors import File, KvfoldError
from kvfold.paths import short_path

_MOST_WARNINGS = 5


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
        return replace(read_document(stream, name_of(path), warnings.warn), name=_name(path))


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
            if is_binary(stream, File(path)):
                return "binary file"
            document = read_text_or_pdf(stream, File(path), warnings.warn)
    except KvfoldError as error:
        return error
    return replace(document, name=_name(path), named=True) if document.text.strip() else "empty file"
