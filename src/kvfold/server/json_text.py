"""JSON as the server reads and writes it."""

import re
from dataclasses import dataclass

from pydantic_core import to_json

# An escaped backslash and a whole pair are matched too, so that neither is taken for the start of a lone half.
_ESCAPES = re.compile(rb"\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)


@dataclass(frozen=True)
class Encoded:
    """A value that is already JSON text."""

    data: bytes


def mend_surrogates(data: bytes) -> bytes:
    """JSON text with U+FFFD for each lone surrogate, which is what a client leaves when it cuts an emoji in two."""
    if b"\\ud" not in data and b"\\uD" not in data:
        return data
    return _ESCAPES.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], data)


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
