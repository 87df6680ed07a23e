"""JSON as the server reads and writes it."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from pydantic_core import from_json, to_json
from starlette.responses import JSONResponse

# An escaped backslash and a whole pair are matched too, so that neither is taken for the start of a lone half.
_ESCAPES = re.compile(rb"\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)


@dataclass(frozen=True)
class Encoded:
    """A value that is already JSON text."""

    data: bytes


class AsciiJson(JSONResponse):
    """For a body with other people's text, such as a file's name. In ASCII, no browser or terminal acts on it."""

    def render(self, content: object) -> bytes:
        return json.dumps(content).encode()


def mend_surrogates(data: bytes) -> bytes:
    """JSON text with U+FFFD for each lone surrogate, which is what a client leaves when it cuts an emoji in two."""
    if b"\\ud" not in data and b"\\uD" not in data:
        return data
    return _ESCAPES.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], data)


def read_arguments(text: str, *, cut_strings: bool = False) -> dict[str, Any]:
    """A call's arguments, as far as they can be read. `cut_strings` keeps a string that has no end."""
    partial: Literal["trailing-strings", "on"] = "trailing-strings" if cut_strings else "on"
    try:
        read = from_json(mend_surrogates(text.encode()), allow_partial=partial)
    except ValueError:
        return {}
    return read if isinstance(read, dict) else {}


def arguments_object(text: str) -> dict[str, Any] | Encoded:
    """A whole call's arguments go out as the model wrote them, so a number that no float holds stays what it was."""
    data = mend_surrogates(text.encode())
    with suppress(ValueError):
        if data and isinstance(from_json(data, allow_inf_nan=False), dict):
            return Encoded(data)
    return read_arguments(text)


def encode(value: object, *, only_ascii: bool = False) -> bytes:
    """JSON has no Infinity or NaN, so they become null."""
    return to_json(value, ensure_ascii=only_ascii, inf_nan_mode="null")


def encode_body(value: object, depth: int = 4) -> bytes:
    """As `encode`, for a value that may hold `Encoded` ones down to this depth."""
    if isinstance(value, Encoded):
        return value.data
    if depth and isinstance(value, dict):
        fields = (b"%b:%b" % (encode(name), encode_body(item, depth - 1)) for name, item in value.items())
        return b"{%b}" % b",".join(fields)
    if depth and isinstance(value, list):
        return b"[%b]" % b",".join(encode_body(item, depth - 1) for item in value)
    return encode(value)
