"""Ollama's routes that list, describe and pull models. Those that generate are in `apis/ollama.py`."""

import hashlib
import json
import time
from collections.abc import AsyncIterator
from contextlib import aclosing

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from kvfold.chat.request import Json
from kvfold.server.apis.ollama import NDJSON, line, timestamp
from kvfold.server.errors import ApiError, Failure
from kvfold.server.json_text import AsciiJson
from kvfold.server.limits import parse_object, read_body
from kvfold.server.options import ServerOptions
from kvfold.server.service import ModelCard, Service, live_replicas

API_VERSION = "0.24.0"  # the release of Ollama whose API this is; clients choose their features by it
_FOR_EVER = 100 * 365 * 86_400  # seconds


def add_ollama_routes(app: FastAPI, service: Service, options: ServerOptions) -> None:
    @app.api_route("/api/version", methods=["GET", "HEAD"])
    async def version() -> Response:
        return AsciiJson({"version": API_VERSION})

    @app.api_route("/api/tags", methods=["GET", "HEAD"])
    async def tags() -> Response:
        return AsciiJson({"models": [_summary(card) for card in await service.models()]})

    @app.get("/api/ps")
    async def ps() -> Response:
        loaded = {model.name: model for replica in await live_replicas(service) for model in replica.loaded}
        rows = []
        for name, model in loaded.items():
            card = found if isinstance(found := await service.model(name), ModelCard) else ModelCard(name=name)
            size, left = model.stats["weight_bytes"] + model.stats["kv_bytes"], min(model.seconds_left, _FOR_EVER)
            state = {"size": size, "size_vram": 0, "expires_at": timestamp(time.time() + left)}
            rows.append(_summary(card) | state | {"context_length": model.max_context})
        return AsciiJson({"models": rows})

    @app.post("/api/show")
    async def show(request: Request) -> Response:
        if isinstance(card := await service.model((await _asked(request))[0]), Failure):
            return card.response(request.scope)
        if card.problem is not None:
            raise ApiError(f"{card.name} cannot be loaded: {card.problem}", status=500, code="model_failed")
        return AsciiJson(_description(card))

    @app.post("/api/pull")
    async def pull(request: Request) -> Response:
        if not (options.on_loopback or options.api_key):
            message = "pulling is off, since other machines can reach this server and it has no --api-key"
            raise ApiError(message, status=403, code="pull_is_off")
        name, streams = await _asked(request)
        if streams:
            return StreamingResponse(_pulling(service, name), media_type=NDJSON)
        async with aclosing(service.pull(name)) as events:
            async for event in events:
                if isinstance(event, Failure):
                    return event.response(request.scope)
                if await request.is_disconnected():
                    break
        return AsciiJson({"status": "success"})

    @app.delete("/api/delete")
    @app.post("/api/create")
    @app.post("/api/copy")
    @app.post("/api/push")
    @app.api_route("/api/blobs/{digest}", methods=["POST", "HEAD"])
    async def refuse() -> Response:
        message = (
            "kvfold reads Ollama's models but never changes them: start Ollama itself to create, copy, push or delete"
        )
        raise ApiError(message, status=403, code="read_only")


async def _asked(request: Request) -> tuple[str, bool]:
    """The model's name, which older clients give as `name`, and whether to stream."""
    fields = parse_object(await read_body(request), "the body")
    if not isinstance(name := fields.get("model") or fields.get("name"), str):
        raise ApiError("model is required", param="model")
    return name, fields.get("stream") is not False


async def _pulling(service: Service, name: str) -> AsyncIterator[bytes]:
    """Clients draw a bar for each digest, and work out the speed and the time left."""
    yield line({"status": "pulling manifest"})
    async with aclosing(service.pull(name)) as events:
        async for event in events:
            if isinstance(event, Failure):
                yield line({"error": event.message})
                return
            digest = _digest(name, event.total)
            status = {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}"}
            yield line(status | {"total": event.total, "completed": event.done})
    yield line({"status": "success"})


def _summary(card: ModelCard) -> Json:
    name = card.name if ":" in card.name else f"{card.name}:latest"
    details = {
        "parent_model": "",
        "format": card.format,
        "family": card.family,
        "families": [card.family],
        "parameter_size": f"{card.parameters / 1e9:.1f}B"
        if card.parameters >= 1e9
        else f"{card.parameters / 1e6:.0f}M",
        "quantization_level": card.weights,
        "context_length": card.max_context,
        "embedding_length": card.hidden,
    }
    about = {
        "modified_at": timestamp(card.modified),
        "size": card.bytes,
        "digest": _digest(name, card.bytes, card.modified),
    }
    return {"name": name, "model": name, **about, "details": details, "capabilities": card.capabilities}


def _description(card: ModelCard) -> Json:
    summary, stated = _summary(card), card.modelfile.get("parameters") or {}
    values = [
        (name, each) for name, value in stated.items() for each in (value if isinstance(value, list) else [value])
    ]
    info = {
        "general.architecture": card.family,
        "general.basename": card.name,
        "general.parameter_count": card.parameters,
        f"{card.family}.context_length": card.max_context,
        f"{card.family}.embedding_length": card.hidden,
    }
    # Clients search the template to learn what a model can do. The real one is in Jinja, so this only holds the signs.
    signs = {"completion": ".Prompt", "tools": ".Tools", "thinking": ".Think", "insert": ".Suffix"}
    return {field: summary[field] for field in ("details", "capabilities", "modified_at")} | {
        "modelfile": f"FROM {summary['name']}\n",
        "template": "".join(f"{{{{ {signs[each]} }}}}" for each in card.capabilities if each in signs),
        "system": card.modelfile.get("system") or "",
        "messages": card.modelfile.get("messages") or [],
        "parameters": "\n".join(f"{name:<30} {json.dumps(value)}" for name, value in values),
        "model_info": info,
    }


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()
