"""Who may use the server."""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from kvfold.server.errors import Failure, route_of
from kvfold.server.hosts import ANY_HOST, cannot_be_rebound, host_name, is_address, is_loopback
from kvfold.server.options import ServerOptions
from kvfold.server.page.files import is_page_file


class HostGuard:
    """Middleware that refuses a request for some other name, if it came over loopback or any hosts are listed."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._any = ANY_HOST in options.allowed_hosts
        self._names = {name for name in map(host_name, options.allowed_hosts) if name}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure = self._refusal(scope) if scope["type"] == "http" else None
        await (failure.response(scope) if failure else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Failure | None:
        own = (scope.get("server") or ("",))[0]  # the address that the client connected to
        if self._any or (is_address(own) and not is_loopback(own) and not self._names):
            return None
        for host in Headers(scope=scope).getlist("host"):
            if (name := host_name(host)) is None or not (name in self._names or cannot_be_rebound(name)):
                message = f"this server does not answer to the host {host[:200]!a}: see --allowed-host"
                return Failure(message, 403, code="host_not_allowed")
        return None


class Guard:
    """Middleware that turns a request away before its body is read."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        self._app = app
        self._key_digest = None if options.api_key is None else _digest(options.api_key.encode())
        self._origins, self._names = options.cors_origins, set(map(host_name, options.allowed_hosts))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        failure = self._refusal(scope) if scope["type"] == "http" else None
        await (failure.response(scope) if failure else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Failure | None:
        headers = Headers(scope=scope)
        if self._key_digest and route_of(scope) != "/health" and not is_page_file(scope):
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            if not any(hmac.compare_digest(_digest(key.strip().encode("latin-1")), self._key_digest) for key in keys):
                message = "send the API key as `Authorization: Bearer KEY` or as `x-api-key: KEY`"
                return Failure(message, 401, code="invalid_api_key")
        # A browser posts without asking first if the body is plain text, but it always names the page's origin.
        origin = headers.get("origin")
        if scope["method"] != "POST" or origin is None or {"*", origin} & set(self._origins):
            return None
        if origin.partition("://")[2].lower() != (host := headers.get("host", "").lower()):
            return Failure("this origin is not allowed: see --cors-origin", 403, code="origin_not_allowed")
        # It looks like this server's own page. So does another site's, if its name now leads here (DNS rebinding).
        if self._key_digest or ((name := host_name(host)) and (name in self._names or cannot_be_rebound(name))):
            return None
        message = "to use the page under this name, give the server --allowed-host with the name, or --api-key"
        return Failure(message, 403, code="origin_not_allowed")


def _digest(key: bytes) -> bytes:
    """Digests are all of one length, so comparing them gives away nothing about the key's."""
    return hashlib.sha256(key).digest()
