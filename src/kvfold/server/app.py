"""The HTTP routes."""

import json
from datetime import UTC, datetime
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from kvfold import __version__
from kvfold.server.apis import ALL_ROUTES, ROUTES
from kvfold.server.errors import ApiError, Failure, explain, route_of
from kvfold.server.exchange import Exchange
from kvfold.server.guard import Guard, HostGuard
from kvfold.server.json_text import AsciiJson
from kvfold.server.ledger import Ledger
from kvfold.server.metrics import CONTENT_TYPE, Metrics
from kvfold.server.ollama_routes import add_ollama_routes
from kvfold.server.options import ServerOptions
from kvfold.server.page.files import page_file, wants_page
from kvfold.server.page.routes import add_page_routes
from kvfold.server.service import ModelCard, Service, live_replicas


def create_app(service: Service, options: ServerOptions) -> FastAPI:
    app = FastAPI(title="kvfold", version=__version__, openapi_url=None)  # its pages load scripts from other sites
    metrics = Metrics()
    created = datetime.now(UTC).replace(microsecond=0)

    @app.api_route("/", methods=["GET", "HEAD"])
    async def index(request: Request) -> Response:
        if wants_page(request.scope):
            return page_file("index.html")
        replicas, base = await live_replicas(service), str(request.base_url).rstrip("/")
        cards = await service.models() if request.method == "GET" else []
        listing = ("/v1/models", "/api/tags", "/api/ps", "/health", "/metrics")
        about = {
            "server": "kvfold",
            "version": __version__,
            "model": cards[0].name if cards else None,
            "context_length": cards[0].max_context if cards else None,
            "models": [card.name for card in cards],
            "replicas": len(replicas),
            "base_urls": {"openai": f"{base}/v1", "anthropic": base, "ollama": base},
            "routes": [*(f"POST {path}" for path in ROUTES), *(f"GET {path}" for path in listing)],
        }
        # The models' names and the host are other people's text. As JSON in ASCII, no browser or terminal acts on them.
        headers = {"X-Content-Type-Options": "nosniff", "Vary": "Accept"}
        return Response(json.dumps(about, indent=2) + "\n", headers=headers, media_type="application/json")

    @app.get("/health")
    async def health() -> dict[str, Any]:
        """It needs no key, so it names no model."""
        replicas = await live_replicas(service)
        loaded = {model.name for replica in replicas for model in replica.loaded}
        failed = {name for replica in replicas for name in replica.failed}
        return {"status": "ok", "replicas": len(replicas), "models": {"loaded": len(loaded), "failed": len(failed)}}

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.render(await service.status()), media_type=CONTENT_TYPE)

    @app.get("/v1/models")
    async def models() -> Response:
        data = [_listed(card, created) for card in await service.models()]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        return AsciiJson({"object": "list", "data": data, "has_more": False, "first_id": first, "last_id": last})

    @app.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Response:
        card = await service.model(name)
        return card.response(request.scope) if isinstance(card, Failure) else AsciiJson(_listed(card, created))

    add_ollama_routes(app, service, options)
    add_page_routes(app, service, options)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        hint = f": this server answers at POST {', '.join(ROUTES)}, and lists its models at GET /v1/models"
        response = Failure(error.detail + hint, error.status_code).response(request.scope)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(ApiError)
    @app.exception_handler(Exception)
    async def failed(request: Request, error: Exception) -> Response:
        return explain(error).response(request.scope)

    generation = _Generation(service, metrics, options)
    for path in ALL_ROUTES:
        app.router.add_route(path, generation, methods=["POST"])  # type: ignore[arg-type]  # an ASGI app is allowed
    app.add_middleware(Guard, options=options)
    if options.cors_origins:  # added later, so it runs earlier: a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=options.cors_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    app.add_middleware(HostGuard, options=options)
    app.add_middleware(Ledger, metrics=metrics)
    return app


def _listed(card: ModelCard, created: datetime) -> dict[str, Any]:
    lengths = dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), card.max_context)
    openai = {"object": "model", "created": int(created.timestamp()), "owned_by": "kvfold"}
    anthropic = {"type": "model", "created_at": created.isoformat(), "display_name": card.name, "lifecycle": "active"}
    return {"id": card.name, **openai, **anthropic, **lengths}


class _Generation:
    """Admits the requests of all generation routes."""

    def __init__(self, service: Service, metrics: Metrics, options: ServerOptions) -> None:
        self._service, self._metrics, self._options = service, metrics, options
        self._active = 0
        metrics.active.set_function(lambda: self._active)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._active >= self._options.max_requests:
            message = f"the queue is full, with {self._active} requests running or waiting"
            return await Failure(message, 429, code="queue_full").response(scope)(scope, receive, send)
        self._active += 1
        try:
            exchange = Exchange(self._service, self._metrics, scope, receive, send)
            return await exchange.run(ALL_ROUTES[route_of(scope)], self._options)
        finally:
            self._active -= 1
