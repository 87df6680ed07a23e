"""Errors, in OpenAI's shape, Anthropic's or Ollama's."""

import logging
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Scope

from kvfold.errors import ContextLengthError, KvfoldError, SchemaError
from kvfold.server.json_text import AsciiJson

logger = logging.getLogger("kvfold.server")

CLIENT_LEFT = 499  # nginx's status for it; it is counted, never sent
OUTCOME = "kvfold.outcome"  # its key in a request's scope

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_CODES = {
    404: "unknown_route",
    405: "wrong_method",
    408: "body_too_slow",
    CLIENT_LEFT: "client_left",
    500: "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


@dataclass
class Outcome:
    """How a request ended, for the log and the metrics. For a stream that fails midway, the status is the failure's."""

    status: int = 0
    code: str | None = None
    model: str = ""
    tokens: tuple[int, int, int] = (0, 0, 0)  # of the prompt, cached, and new

    @property
    def error(self) -> str:
        return self.code or _CODES.get(self.status, "invalid_request")


@dataclass(frozen=True)
class Failure:
    """What a client is told. It is a value, so that it can leave a replica without Ray logging it."""

    message: str
    status: int = 400
    param: str | None = None
    code: str | None = None
    lengths: tuple[int, int] | None = None  # of a prompt that is too long, as in `ContextLengthError`

    def openai_body(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        message = self.message
        if self.lengths:  # Claude Code compacts its history only on these very words
            message = "prompt is too long: {} tokens > {} maximum".format(*self.lengths) + f" ({message})"
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def record(self, scope: Scope) -> None:
        if outcome := scope.get(OUTCOME):
            outcome.status, outcome.code = self.status, self.code

    def response(self, scope: Scope) -> JSONResponse:
        self.record(scope)
        anthropic = route_of(scope).startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
        body = self.anthropic_body() if anthropic else self.openai_body()
        if route_of(scope).startswith("/api/"):
            body = {"error": self.message}
        return AsciiJson(body, self.status, _HEADERS.get(self.status))


class ApiError(KvfoldError):
    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.failure = Failure(message, status, param, code)


def explain(error: BaseException) -> Failure:
    """The failure to report for any exception. One that is not the client's doing is logged, and its text withheld."""
    match error:
        case ApiError():
            return error.failure
        case ContextLengthError():
            return Failure(str(error), code="context_length_exceeded", lengths=error.lengths)
        case SchemaError():
            return Failure(str(error), param=error.param, code="invalid_json_schema")
        case KvfoldError():
            return Failure(str(error))
    logger.error("a request failed", exc_info=error)
    return Failure("the server failed on this request; its log has the cause", 500)


def route_of(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))
