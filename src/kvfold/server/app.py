"""The HTTP routes."""

import json
from datetime import UTC, datetime
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from kvfold import __version__
from kvfold.server.apis import ROUTES
from kvfold.server.errors import ApiError, Failure, explain, route_of
from kvfold.server.exchange import Exchange
from kvfold.server.guard import Guard, HostGuard
from kvfold.server.ledger import Ledger
from kvfold.server.metrics import CONTENT_TYPE, Metrics
from kvfold.server.options import ServerOptions
from kvfold.server.service import Service, Status


def create_app(service: Service, options: ServerOptions) -> FastAPI:
    app = FastAPI(title="kvfold", version=__version__, openapi_url=None)  # its pages load scripts from other sites
    metrics = Metrics()
    created = datetime.now(UTC).replace(microsecond=0)

    async def live_workers() -> list[Status]:
        if not (workers := await service.status()):
            raise ApiError("no engine is running", status=503, code="unavailable")
        return workers

    @app.get("/")
    async def index(request: Request) -> Response:
        workers, base = await live_workers(), str(request.base_url).rstrip("/")
        about = {
            "server": "kvfold",
            "version": __version__,
            "model": workers[0].model,
            "context_length": workers[0].max_context,
            "replicas": len(workers),
            "base_urls": {"openai": f"{base}/v1", "anthropic": base},
            "routes": [*(f"POST {path}" for path in ROUTES), "GET /v1/models", "GET /health", "GET /metrics"],
        }
        # The model's name and the host are other people's text. As JSON in ASCII, no browser or terminal acts on them.
        headers = {"X-Content-Type-Options": "nosniff"}
        return Response(json.dumps(about, indent=2) + "\n", headers=headers, media_type="application/json")

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "replicas": len(await live_workers())}

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.render(await service.status()), media_type=CONTENT_TYPE)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        served = await model()
        return {
            "object": "list",
            "data": [served],
            "has_more": False,
            "first_id": served["id"],
            "last_id": served["id"],
        }

    @app.get("/v1/models/{name:path}")
    async def model() -> dict[str, Any]:
        worker = (await live_workers())[0]
        lengths = dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), worker.max_context)
        openai = {"object": "model", "created": int(created.timestamp()), "owned_by": "kvfold"}
        anthropic = {"type": "model", "created_at": created.isoformat(), "display_name": worker.model}
        anthropic |= {"lifecycle": "active"}
        return {"id": worker.model, **openai, **anthropic, **lengths}

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        hint = f": this server generates at POST {', '.join(ROUTES)}, and lists its model at GET /v1/models"
        response = Failure(error.detail + hint, error.status_code).response(request.scope)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(ApiError)
    @app.exception_handler(Exception)
    async def failed(request: Request, error: Exception) -> Response:
        return explain(error).response(request.scope)

    generation = _Generation(service, metrics, options)
    for path in ROUTES:
        app.router.add_route(path, generation, methods=["POST"])  # type: ignore[arg-type]  # an ASGI app is allowed
    app.add_middleware(Guard, options=options)
    if options.cors_origins:  # added later, so it runs earlier: a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=options.cors_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    app.add_middleware(HostGuard, options=options)
    app.add_middleware(Ledger, metrics=metrics)
    return app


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
            return await exchange.run(ROUTES[route_of(scope)], self._options)
        finally:
            self._active -= 1
