"""The images in a chat's messages. A template is given only their places."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from kvfold.chat.request import Json
from kvfold.errors import File, KvfoldError
from kvfold.images import MAX_BYTES, Image
from kvfold.models.text.template import IMAGE_NUMBER, part_kind

MAX_IMAGES = 100  # in one chat
Messages = Sequence[Mapping[str, Any]]

_KINDS = ("image", "image_url", "input_image")


def take_images(messages: Messages) -> tuple[Messages, list[Image]]:
    """Each image's part is left with only its number. Those in tools' results move to a user's turn after them."""
    count = sum(map(_is_image, _parts(messages))) if isinstance(messages, list | tuple) else 0
    if not count:
        return messages, []
    if count > MAX_IMAGES:
        raise KvfoldError(f"the chat has {count} images; the limit is {MAX_IMAGES}")
    images: list[Image] = []

    def numbered(part: Any) -> Any:
        if not _is_image(part):
            return part
        images.append(_read(part))
        return {"type": "image", IMAGE_NUMBER: len(images) - 1}

    kept: list[Mapping[str, Any]] = []
    for is_result, run in groupby(messages, lambda each: isinstance(each, Mapping) and each.get("role") == "tool"):
        moved: list[Json] = []
        for message in run:
            if not any(map(_is_image, parts := list(_parts([message])))):
                kept.append(message)
            elif is_result:
                moved += map(numbered, filter(_is_image, parts))
                kept.append({**message, "content": _flat(parts, "[The image follows.]", "\n")})
            elif message.get("role") == "user":
                kept.append({**message, "content": [*map(numbered, parts)]})
            else:
                raise KvfoldError("an image can be only in a user's message or a tool's result")
        kept += [{"role": "user", "content": moved}] * bool(moved)
    return kept, images


def image_numbers(messages: Messages) -> list[int]:
    return [part[IMAGE_NUMBER] for part in _parts(messages) if _is_image(part)]


def as_text(messages: Messages, mark: str) -> list[Json]:
    """With `mark` in each image's place, for a template that knows no images."""
    return [
        {**each, "content": _flat(each["content"], mark, "")} if any(map(_is_image, _parts([each]))) else dict(each)
        for each in messages
    ]


def _parts(messages: Messages) -> Iterator[Any]:
    for message in messages:
        if isinstance(message, Mapping) and isinstance(content := message.get("content"), list | tuple):
            yield from content


def _is_image(part: object) -> bool:
    return part_kind(part) in _KINDS


def _flat(parts: Sequence[Any], mark: str, gap: str) -> str:
    texts = [mark if _is_image(part) else part.get("text") if isinstance(part, Mapping) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise KvfoldError("the parts beside an image must be text")
    return gap.join(map(str, texts))


def _read(part: Mapping[str, Any]) -> Image:
    """A string is never opened or fetched, since a program may pass on messages from strangers."""
    given = next((part[field] for field in ("image", "image_url", "url", "path") if field in part), None)
    match given.get("url") if isinstance(given, Mapping) else given:
        case Image() as image:
            return image
        case bytes() as data:
            return Image.of(data)
        case str() as url if url.startswith("data:"):
            return Image.from_base64(url)
        case os.PathLike() as path:
            try:
                with Path(path).expanduser().open("rb") as file:
                    return Image.of(file.read(MAX_BYTES + 1))
            except OSError as error:
                raise KvfoldError("cannot read ", File(path), f": {error.strerror}") from error
        case picture if hasattr(picture, "getexif"):
            return Image.of(_saved(picture))
    raise KvfoldError("an image must be a pathlib.Path, bytes, a Pillow image or a data: URL")


def _saved(picture: Any) -> bytes:
    savable = picture if picture.mode in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA") else picture.convert("RGB")
    savable.save(file := io.BytesIO(), "PNG", compress_level=0, exif=picture.getexif())
    return file.getvalue()
