"""One generation request, from its first byte to its last."""

import asyncio
import time
from contextlib import aclosing, suppress
from dataclasses import replace

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kvfold.server.apis.base import Answer, ApiRequest, StreamableAnswer
from kvfold.server.errors import CLIENT_LEFT, OUTCOME, Failure, Outcome, explain
from kvfold.server.json_text import encode_body
from kvfold.server.limits import read_body
from kvfold.server.metrics import Metrics
from kvfold.server.options import ServerOptions
from kvfold.server.service import Accepted, Job, Prefilled, Service

KEEP_ALIVE_SECONDS = 5.0
FAREWELL_SECONDS = 1.0

_STREAM_HEADERS = [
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
        self._answer: Answer | None = None
        self._stream: StreamableAnswer | None = None  # the same, if it is streamed

    async def run(self, schema: type[ApiRequest], options: ServerOptions) -> None:
        outcome: Outcome = self._scope[OUTCOME]
        try:
            body = await read_body(Request(self._scope, self._receive))
            request = await asyncio.to_thread(schema.parse, body)
            job = replace(await asyncio.to_thread(request.job, options), body_bytes=len(body), model=request.model)
            if failure := await self._while_connected(request, job):
                await self._fail(failure)
        except ClientDisconnect:
            outcome.status = CLIENT_LEFT
        except asyncio.CancelledError:  # the top of this request's task, so there is nobody to pass it on to
            with suppress(TimeoutError):  # a client that has stopped reading must not keep the process alive
                async with asyncio.timeout(FAREWELL_SECONDS):
                    await self._fail(Failure("the server is shutting down", 503, code="shutting_down"))
            outcome.status = CLIENT_LEFT
        except Exception as error:
            await self._fail(explain(error))
        if answer := self._answer:
            outcome.tokens = answer.prompt_tokens, answer.cached_tokens, answer.completion_tokens

    async def _fail(self, failure: Failure) -> None:
        if self._streaming and self._stream:
            failure.record(self._scope)
            await self._write(self._stream.failed(failure), last=True)
        else:
            await failure.response(self._scope)(self._scope, self._receive, self._send)

    async def _while_connected(self, request: ApiRequest, job: Job) -> Failure | None:
        work, left = asyncio.create_task(self._respond(request, job)), asyncio.create_task(self._disconnection())
        try:
            while not (work.done() or left.done()):
                if self._streaming and self._stream and time.monotonic() - self._last_sent >= KEEP_ALIVE_SECONDS / 2:
                    await self._write(self._stream.keep_alive())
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

    async def _respond(self, request: ApiRequest, job: Job) -> Failure | None:
        waiting = True
        async with aclosing(self._service.generate(job)) as batches:
            async for events in batches:
                chunks: list[bytes] = []
                for event in events:
                    if isinstance(event, Failure):
                        return event
                    if isinstance(event, Accepted):
                        self._answer = request.answer(event)
                        self._scope[OUTCOME].model = event.model
                        if job.stream and isinstance(self._answer, StreamableAnswer):
                            self._stream = self._answer
                            chunks.append(self._stream.opening())
                        continue
                    if isinstance(event, Prefilled):
                        chunks += [self._stream.progress(event.tokens)] if self._stream else []
                        continue
                    assert self._answer is not None
                    if waiting:
                        waiting = False
                        self._metrics.first_token_seconds.observe(time.monotonic() - self._started)
                    self._answer.count(event)
                    if self._stream:
                        chunks.append(self._stream.chunks(event))
                    else:
                        self._answer.keep(event)
                if self._stream:
                    await self._write(b"".join(chunks))
        await self._finish()
        return None

    async def _finish(self) -> None:
        answer = self._answer
        assert answer is not None
        if self._stream:
            await self._write(self._stream.closing(), last=True)
        else:
            body = await asyncio.to_thread(lambda: encode_body(answer.whole()))
            await Response(body, media_type="application/json")(self._scope, self._receive, self._send)

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        if not self._streaming:
            assert self._stream is not None
            self._streaming, headers = True, [(b"content-type", self._stream.media_type.encode()), *_STREAM_HEADERS]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        if data and not self._ended:  # the last write may still be waiting for a slow client
            self._ended = last
            self._last_sent = time.monotonic()
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})
