"""The front's view of the replicas."""

import asyncio
import uuid
from collections.abc import AsyncGenerator
from typing import Any, cast

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from kvfold.server.errors import ApiError, Failure, logger
from kvfold.server.replicas.pacing import REPORT_EVERY
from kvfold.server.service import Event, Job, ModelCard, Pulled, Status, live_replicas

REPLY_SECONDS = 10
_LOST = Failure("the replica that had this request stopped; send it again", 503, code="replica_lost")


class ReplicaService:
    """`paced`: a stream is made only as fast as it is read."""

    def __init__(self, handle: DeploymentHandle[Any], *, paced: bool) -> None:
        self._handle, self._paced = handle, paced
        self._streams: Any = handle.options(method_name="generate", stream=True)

    async def generate(self, job: Job) -> AsyncGenerator[list[Event]]:
        if not job.prompts:  # every replica loads the model, or unloads it
            replies = [events for events in await self._ask_all("load", job, patient=True) if isinstance(events, list)]
            yield next(
                (events for events in replies if isinstance(events[-1], Failure)), replies[0] if replies else [_LOST]
            )
            return
        stream = uuid.uuid4().hex if self._paced and job.stream else None
        response = self._streams.remote(job, stream)
        finished, read, reported = False, 0, 0
        try:
            async for events in response:
                yield events
                read += len(events)
                if stream and read - reported >= REPORT_EVERY:
                    reported = read
                    await self._ask_all("report", stream, read)  # Serve cannot address the one replica that has it
            finished = True
        except (RayError, RayServeException) as error:
            logger.warning("a replica failed a request: %s", type(error).__name__)
            yield [_LOST]
        finally:
            if not finished:
                response.cancel()

    async def status(self) -> list[Status]:
        return [status for reply in await self._ask_all("status") if isinstance(reply, list) for status in reply]

    async def models(self) -> list[ModelCard]:
        return cast(list[ModelCard], await self._ask_any("models"))

    async def model(self, name: str) -> ModelCard | Failure:
        return cast(ModelCard | Failure, await self._ask_any("model", name=name))

    async def pull(self, name: str) -> AsyncGenerator[Pulled | Failure]:
        """One replica downloads it, into its own machine's cache."""
        response: Any = self._handle.options(method_name="pull", stream=True).remote(name=name)
        try:
            async for event in response:
                yield event
        except (RayError, RayServeException):
            yield _LOST
        finally:
            response.cancel()

    async def _ask_any(self, method: str, **keywords: object) -> object:
        """Only jobs are passed by position, which is how the router knows them."""
        await live_replicas(self)
        try:
            response: Any = self._handle.options(method_name=method).remote(**keywords)
            return await response
        except (RayError, RayServeException):
            raise ApiError(_LOST.message, status=_LOST.status, code=_LOST.code) from None

    async def _ask_all(self, method: str, *args: object, patient: bool = False) -> list[Any]:
        """Each replica's reply, or the error that came in its place."""
        try:
            # With Serve's own timeout, a client that left meanwhile would put a traceback in the log.
            async with asyncio.timeout(None if patient else REPLY_SECONDS):
                return await self._handle.broadcast(method, *args).results_async(return_exceptions=True)
        except (RayError, RayServeException, TimeoutError):
            return []
