"""Runs requests on one model that embeds or reranks."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial

from kvfold.engine.encoding import EncoderEngine
from kvfold.engine.runner import Runner
from kvfold.server.errors import ApiError, explain
from kvfold.server.inbox import Lease
from kvfold.server.service import Accepted, Delta, Event, Job
from kvfold.server.worker import preparing


class EncoderWorker:
    """As `Worker`. Requests take turns, a step at a time, so a query does not wait for a whole corpus."""

    def __init__(self, engine: EncoderEngine, name: str, runner: Runner) -> None:
        self.name, self.context, self._engine = name, engine.max_context, engine
        self._thread = ThreadPoolExecutor(1, "kvfold-encoder")
        engine.start(runner)

    def stats(self) -> dict[str, int]:
        return asdict(self._engine.stats())

    async def limit_cache(self, size: int) -> None:
        if self._engine.decoder is not None:
            await asyncio.wrap_future(self._engine.decoder.lend_memory(size))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._engine.close()
        del self._engine  # whoever unloads this worker may hold it while the next model loads

    async def generate(self, job: Job, lease: Lease) -> AsyncGenerator[list[Event]]:
        engine, texts, running = self._engine, [str(text) for text in job.prompts], None
        try:
            if (asked := job.encoding) is None and texts:
                raise ApiError(
                    f"{self.name} {'reranks' if engine.reranks else 'embeds'}, and cannot write text", param="model"
                )
            if asked is None:  # it was only to be loaded
                yield [Accepted(self.name, 0)]
                return
            width = engine.check_dimensions(asked.dimensions)
            read = partial(engine.read, texts, query=asked.query, prompt_name=asked.prompt_name, truncate=job.truncate)
            passages = await asyncio.wrap_future(preparing(job).submit(read))
            yield [Accepted(self.name, sum(len(passage.ids) for passage in passages))]
            for step in engine.steps(passages):
                running = asyncio.wrap_future(self._thread.submit(engine.run, step, width, asked.normalize))
                yield [Delta(0, [], [], 0, vector=row.astype("<f4").tobytes()) for row in await asyncio.shield(running)]
        except Exception as error:
            yield [explain(error)]
        finally:
            if running is not None:  # the step of a client that has left still needs the model's memory
                await asyncio.gather(running, return_exceptions=True)
            lease.end()
