"""One generation request, from its first byte to its last."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import aclosing, suppress

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvfold.server.errors import Failure, explain
from kvfold.server.limits import read_body
from kvfold.server.metrics import Metrics
from kvfold.server.responses import Answer, Json, answer_for
from kvfold.server.service import Accepted, AnyRequest, Delta, Service

KEEP_ALIVE_SECONDS = 5.0
FAREWELL_SECONDS = 1.0
CLIENT_LEFT = 499  # nginx's status for it; it is counted, never sent

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the stream back
]


class Exchange:
    """Written straight on ASGI: a client's leaving must cancel the work, whether or not the response has begun."""

    def __init__(self, service: Service, metrics: Metrics, scope: Scope, receive: Receive, send: Send) -> None:
        self._service, self._metrics = service, metrics
        self._scope, self._receive, self._send = scope, receive, send
        self._started = self._last_sent = time.monotonic()
        self._streaming = self._ended = False
        self.answer: Answer | None = None

    async def run(self, schema: type[AnyRequest]) -> int:
        """Answers, and returns the status to record. For a stream that fails midway, that is the failure's."""
        try:
            body = await read_body(Request(self._scope, self._receive))
            failure = await self._while_connected(await asyncio.to_thread(schema.parse, body))
        except ClientDisconnect:
            return CLIENT_LEFT
        except asyncio.CancelledError:  # the top of this request's task, so there is nobody to pass it on to
            with suppress(TimeoutError):  # a client that has stopped reading must not keep the process alive
                async with asyncio.timeout(FAREWELL_SECONDS):
                    await self.fail(Failure("the server is shutting down", 503, code="shutting_down"))
            return CLIENT_LEFT
        except Exception as error:
            failure = explain(error)
        return await self.fail(failure) if failure else 200

    async def fail(self, failure: Failure) -> int:
        if self._streaming:
            await self._write(_events([failure.body()]), last=True)
        else:
            await failure.response()(self._scope, self._receive, self._send)
        return failure.status

    async def _while_connected(self, request: AnyRequest) -> Failure | None:
        work, left = asyncio.create_task(self._respond(request)), asyncio.create_task(self._disconnection())
        try:
            while not (work.done() or left.done()):
                if self._streaming and time.monotonic() - self._last_sent >= KEEP_ALIVE_SECONDS / 2:
                    await self._write(b": keep-alive\n\n")
                await asyncio.wait([work, left], timeout=KEEP_ALIVE_SECONDS / 2, return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
            return work.result()
        finally:
            left.cancel()
            work.cancel()
            await asyncio.wait([work])

    async def _disconnection(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def _respond(self, request: AnyRequest) -> Failure | None:
        deltas: list[Delta] = []
        waiting = True
        async with aclosing(self._service.generate(request)) as batches:
            async for events in batches:
                chunks: list[Json] = []
                for event in events:
                    if isinstance(event, Failure):
                        return event
                    if isinstance(event, Accepted):
                        self.answer = answer_for(request, event)
                        chunks += self.answer.opening_chunks()
                        continue
                    assert self.answer is not None
                    if waiting:
                        waiting = False
                        self._metrics.first_token_seconds.observe(time.monotonic() - self._started)
                    self.answer.count(event)
                    if request.stream:
                        chunks += self.answer.chunks(event)
                    else:
                        deltas.append(event)
                if request.stream:
                    await self._write(_events(chunks))
        await self._finish(request, deltas)
        return None

    async def _finish(self, request: AnyRequest, deltas: list[Delta]) -> None:
        answer = self.answer
        assert answer is not None
        if request.stream:
            await self._write(_events(answer.closing_chunks()) + b"data: [DONE]\n\n", last=True)
        else:
            body = await asyncio.to_thread(lambda: to_json(answer.whole(deltas)))  # long, with a prompt's logprobs
            await Response(body, media_type="application/json")(self._scope, self._receive, self._send)

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        if not self._streaming:
            self._streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        if data and not self._ended:  # the last write may still be waiting for a slow client
            self._ended = last
            self._last_sent = time.monotonic()
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})


def _events(chunks: Iterable[Json]) -> bytes:
    # Escaped to ASCII, because some clients split lines at U+2028 and its kin.
    return b"".join(b"data: " + to_json(chunk, ensure_ascii=True) + b"\n\n" for chunk in chunks)
