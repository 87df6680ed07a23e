"""A text file, a PDF or an image, as a chat holds it."""

import codecs
import io
import mimetypes
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from kvfold.conversation.text import decode
from kvfold.errors import File, KvfoldError
from kvfold.images import MAX_BYTES, Image, is_image


@dataclass(frozen=True)
class Document:
    name: str
    text: str
    named: bool = True  # whether the model is told the name
    image: Image | None = None  # in place of a text

    def for_model(self) -> str:
        return f'<file name="{self.name}">\n{self.text.rstrip()}\n</file>' if self.named else self.text


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def question(documents: Iterable[Document], text: str) -> dict[str, Any]:
    """A user's message. The documents come first, so that another question about them finds them cached."""
    parts: list[dict[str, Any]] = []
    for is_text, run in groupby([*documents, Document("", text, named=False)], lambda each: each.image is None):
        if is_text:
            parts.append({"type": "text", "text": "\n\n".join(each.for_model().rstrip() for each in run)})
        else:
            parts += [{"type": "image", "image": each.image} for each in run]
    return {"role": "user", "content": parts if len(parts) > 1 else parts[0]["text"]}


def read_document(stream: io.BufferedReader, file: File, warn: Callable[[str], None]) -> Document:
    """Any kind of document. `warn` hears of the parts that could not be read."""
    if is_image(stream.peek()):
        return _read_image(stream, file)
    if is_binary(stream, file):
        readable = "UTF-8 text, PDF, PNG, JPEG, WebP and GIF"
        raise KvfoldError(file, f" is {_binary_kind(file)}, and only {readable} can be read")
    if not (document := read_text_or_pdf(stream, file, warn)).text.strip():
        raise KvfoldError(file, " is empty")
    return document


def read_text_or_pdf(stream: io.BufferedReader, file: File, warn: Callable[[str], None]) -> Document:
    if _is_pdf(stream, file):
        from kvfold.conversation.pdf import read_pdf

        return Document(str(file), read_pdf(stream, file, warn))
    return Document(str(file), decode(stream, file), named=False)


def is_binary(stream: io.BufferedReader, file: File) -> bool:
    """By git's rule. UTF-16 has NULs too, but it is someone's text, so it deserves a warning."""
    start = stream.peek()
    is_utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return b"\0" in start and not is_utf16 and not _is_pdf(stream, file)


def _is_pdf(stream: io.BufferedReader, file: File) -> bool:
    return file.lower().endswith(".pdf") or stream.peek().startswith(b"%PDF-")


def _read_image(stream: io.BufferedReader, file: File) -> Document:
    try:
        (image := Image.of(stream.read(MAX_BYTES + 1))).decode()
    except KvfoldError as error:
        raise KvfoldError(file, ": ", *error.args) from error
    return Document(str(file), "", image=image)


def _binary_kind(file: File) -> str:
    media_type = mimetypes.guess_type(file)[0] or ""
    kinds = {"image": "an image", "audio": "a sound recording", "video": "a video", "application": "a binary file"}
    kind = kinds.get(media_type.partition("/")[0])
    return f"{kind} ({media_type})" if kind else "a binary file or UTF-16"
