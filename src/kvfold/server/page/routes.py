"""What the page asks of the server, apart from replies. None of these routes is public."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from kvfold.chat.request import Json
from kvfold.conversation.document import read_document
from kvfold.errors import File, KvfoldError
from kvfold.server.errors import ApiError
from kvfold.server.json_text import AsciiJson
from kvfold.server.limits import MAX_TEXT_BYTES, parse_object, read_body
from kvfold.server.options import ServerOptions
from kvfold.server.page.files import FILES, page_file
from kvfold.server.page.markdown import MAX_CHARACTERS, elements
from kvfold.server.service import ModelCard, Service, live_replicas

# Reading a PDF may take a gigabyte, so files are read one at a time, and drawing a reply never waits for them.
_READER, _DRAWER = ThreadPoolExecutor(1, "kvfold-files"), ThreadPoolExecutor(1, "kvfold-markdown")


def add_page_routes(app: FastAPI, service: Service, options: ServerOptions) -> None:
    @app.get("/page/models")
    async def models() -> Response:
        cards = [card for card in await service.models() if card.problem or "completion" in card.capabilities]
        return AsciiJson({"models": [*map(_described, cards)], "think": options.think})

    @app.get("/page/memory")
    async def memory() -> Response:
        replicas = await live_replicas(service)
        loaded = [
            {"name": model.name, "context": model.max_context, **model.stats}
            | {"seconds_left": model.seconds_left if model.seconds_left < 2**32 else None}
            | {"replica": replica.replica if len(replicas) > 1 else None}
            for replica in replicas
            for model in replica.loaded
        ]
        return AsciiJson({"loaded": loaded, "budget": sum(each.stats.get("memory_bytes", 0) for each in replicas)})

    @app.post("/page/file")
    async def file(request: Request) -> Response:
        name, data = File(request.query_params.get("name", "the file")[:255]), await read_body(request)
        return AsciiJson(await asyncio.wrap_future(_READER.submit(_read, name, data)))

    @app.post("/page/markdown")
    async def markdown(request: Request) -> Response:
        text = parse_object(await read_body(request), "the body").get("text")
        if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
            raise ApiError(f"text must be a string of at most {MAX_CHARACTERS:,} characters", param="text")
        return await asyncio.wrap_future(_DRAWER.submit(lambda: AsciiJson(elements(text))))

    @app.get("/page/{name}")
    async def static(name: str) -> Response:
        if name not in FILES:
            raise HTTPException(404)
        return page_file(name)


def _described(card: ModelCard) -> Json:
    shown = ("name", "problem", "max_context", "capabilities", "thinks", "chat_options")
    return {field: value for field, value in asdict(card).items() if field in shown}


def _read(name: File, data: bytes) -> Json:
    """The browser has an image's bytes already, so it is told only that they are one."""
    warnings: list[str] = []
    try:
        document = read_document(io.BufferedReader(io.BytesIO(data)), name, warnings.append)
    except KvfoldError as error:
        raise ApiError(str(error), code="file_refused") from None
    if len(document.text.encode()) > MAX_TEXT_BYTES:
        raise ApiError(f"{name} has more than {MAX_TEXT_BYTES >> 20} MiB of text", status=413, code="file_refused")
    return {"text": document.text, "is_image": document.image is not None, "warnings": warnings}
