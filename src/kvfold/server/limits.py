"""The stated limits on a request, and the reading of its body within them."""

import asyncio
import codecs
import re
from typing import Any

from pydantic_core import from_json
from starlette.requests import Request

from kvfold.server.errors import ApiError
from kvfold.server.json_text import mend_surrogates

MAX_BODY_BYTES = 32 << 20
MAX_TEXT_BYTES = 8 << 20  # of a body, apart from its images
MAX_BODY_SECONDS = 60
MAX_DEPTH = 64
MAX_SCHEMA_BYTES = 1 << 20  # all of a request's schemas together
MAX_CHOICES = 64  # prompts times `n`
MAX_MESSAGES = 10_000
MAX_DOCUMENTS = 1000  # in a chat on the page
MAX_TEXTS = 4096  # to embed or to rank
MAX_TOOLS = 512
MAX_STOPS = 16
MAX_STOP_CHARACTERS = 1024
MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024
MAX_SALT_CHARACTERS = 1024

_IMAGE = re.compile(rb"(?:iVBORw0KGg|\\?/9j\\?/|R0lGOD|UklGR)[\w+/\\]*+")  # each format's start, in base64


async def read_body(request: Request) -> bytes:
    too_large = ApiError(f"the body is larger than {MAX_BODY_BYTES} bytes", status=413, code="request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"the body did not arrive within {MAX_BODY_SECONDS} seconds", status=408) from None
    return bytes(body)


def parse_object(data: bytes, what: str) -> dict[str, Any]:
    """A JSON object of bounded depth, with no NaN in it. A lone surrogate becomes U+FFFD."""
    if (
        len(data) > MAX_TEXT_BYTES
        and len(data) - sum(each.end() - each.start() for each in _IMAGE.finditer(data)) > MAX_TEXT_BYTES
    ):
        message = f"{what} is larger than {MAX_TEXT_BYTES} bytes, apart from its images"
        raise ApiError(message, status=413, code="request_too_large")
    try:
        value = from_json(mend_surrogates(data.removeprefix(codecs.BOM_UTF8)), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"{what} is not valid JSON in UTF-8: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(f"{what} must be a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return value
    raise ApiError(f"{what} is nested more than {MAX_DEPTH} levels deep")
