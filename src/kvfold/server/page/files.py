"""The page's own files. They hold nothing of the server's, so they need no key."""

from importlib.resources import files
from pathlib import PurePath

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from kvfold.server.errors import route_of

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {each.name: each for each in (files(__package__) / "static").iterdir() if PurePath(each.name).suffix in _TYPES}

# With no Trusted Types policy allowed, a browser refuses to turn any string into HTML or into a script.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a link in a reply could carry text away in a host's name
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}


def page_file(name: str) -> Response:
    return Response(FILES[name].read_bytes(), headers=_HEADERS, media_type=_TYPES[PurePath(name).suffix])


def wants_page(scope: Scope) -> bool:
    """A browser asks for HTML before anything else. Some libraries put it first too, but they don't pose as one."""
    headers = Headers(scope=scope)
    return headers.get("accept", "").startswith("text/html") and headers.get("user-agent", "").startswith("Mozilla/")


def is_page_file(scope: Scope) -> bool:
    route = route_of(scope)
    is_file = route.startswith("/page/") and route.removeprefix("/page/") in FILES
    return scope["method"] in ("GET", "HEAD") and (is_file or (route == "/" and wants_page(scope)))
