"""Errors, in OpenAI's shape."""

import logging
from dataclasses import dataclass
from typing import Any

from starlette.responses import JSONResponse

from kvfold.errors import ContextLengthError, KvfoldError

logger = logging.getLogger("kvfold.server")

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


@dataclass(frozen=True)
class Failure:
    """What a client is told. It is a value, so that it can leave a replica without Ray logging it."""

    message: str
    status: int = 400
    param: str | None = None
    code: str | None = None

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


class ApiError(KvfoldError):
    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.failure = Failure(message, status, param, code)


def explain(error: BaseException) -> Failure:
    """The failure to report for any exception. One that is not the client's doing is logged, and its text withheld."""
    if isinstance(error, ApiError):
        return error.failure
    if isinstance(error, KvfoldError):
        return Failure(str(error), code="context_length_exceeded" if isinstance(error, ContextLengthError) else None)
    logger.error("a request failed", exc_info=error)
    return Failure("the server failed on this request; its log has the cause", 500)
