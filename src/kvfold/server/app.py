"""The HTTP routes."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from kvfold import __version__
from kvfold.server.errors import ApiError, Failure, explain, logger
from kvfold.server.exchange import Exchange
from kvfold.server.guard import Guard
from kvfold.server.metrics import CONTENT_TYPE, Metrics
from kvfold.server.options import ServerOptions
from kvfold.server.schemas import ChatRequest, CompletionRequest
from kvfold.server.service import Service, Status

_SCHEMAS: dict[str, type[ChatRequest | CompletionRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
}


def create_app(service: Service, options: ServerOptions) -> FastAPI:
    app = FastAPI(title="kvfold", version=__version__, openapi_url=None)  # its pages load scripts from other sites
    metrics = Metrics()
    created = int(time.time())

    async def live_workers() -> list[Status]:
        if not (workers := await service.status()):
            raise ApiError("no engine is running", status=503, code="unavailable")
        return workers

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "replicas": len(await live_workers())}

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.render(await service.status()), media_type=CONTENT_TYPE)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model()]}

    @app.get("/v1/models/{name:path}")
    async def model() -> dict[str, Any]:
        worker = (await live_workers())[0]
        lengths = dict.fromkeys(("context_length", "max_model_len"), worker.max_context)  # clients read one or other
        return {"id": worker.model, "object": "model", "created": created, "owned_by": "kvfold", **lengths}

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        hint = f": this server generates at POST {' and '.join(_SCHEMAS)}, and lists its model at GET /v1/models"
        response = Failure(error.detail + hint, error.status_code).response()
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(ApiError)
    @app.exception_handler(Exception)
    async def failed(_: Request, error: Exception) -> Response:
        return explain(error).response()

    generation = _Generation(service, metrics, options.max_requests)
    for path in _SCHEMAS:
        app.router.add_route(path, generation, methods=["POST"])  # type: ignore[arg-type]  # an ASGI app is allowed
    app.add_middleware(Guard, options=options)
    if options.cors_origins:  # added last, so it runs first: a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=options.cors_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    return app


class _Generation:
    """Admits, counts and logs the requests of both generation routes."""

    def __init__(self, service: Service, metrics: Metrics, max_requests: int) -> None:
        self._service, self._metrics, self._max_requests = service, metrics, max_requests
        self._active = 0
        metrics.active.set_function(lambda: self._active)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = next(path for path in _SCHEMAS if scope["path"].endswith(path))
        started = time.monotonic()
        exchange = Exchange(self._service, self._metrics, scope, receive, send)
        if self._active >= self._max_requests:
            message = f"the queue is full, with {self._active} requests running or waiting"
            status = await exchange.fail(Failure(message, 429, code="queue_full"))
        else:
            self._active += 1
            try:
                status = await exchange.run(_SCHEMAS[route])
            finally:
                self._active -= 1
        seconds, answer = time.monotonic() - started, exchange.answer
        tokens = (answer.prompt_tokens, answer.cached_tokens, answer.completion_tokens) if answer else (0, 0, 0)
        self._metrics.record(route, status, seconds, *tokens)
        logger.info("%s %d in %.2f s: %d prompt tokens (%d cached), %d new", route, status, seconds, *tokens)
