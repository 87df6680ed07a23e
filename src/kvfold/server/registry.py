"""Serves any number of models from one process: it loads each when it is asked for, and unloads it to make room.

Requests wait in one queue. The first that cannot run yet holds back every later one that would keep it waiting, so none
is starved. All state belongs to the event loop, and one change to what is loaded is under way at a time.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from kvfold.errors import KvfoldError
from kvfold.models import Progress, open_files
from kvfold.models.files.fetching import fetch
from kvfold.server.budget import fit_together, share_out
from kvfold.server.catalog import Catalog, Offer, without_paths
from kvfold.server.errors import ApiError, Failure, explain, logger
from kvfold.server.inbox import Lease
from kvfold.server.loading import AnyWorker, Loader, MemoryPlan
from kvfold.server.options import RegistryOptions
from kvfold.server.pulling import pull
from kvfold.server.service import Accepted, Event, Job, LoadedModel, ModelCard, Pulled, Status

_Result = TypeVar("_Result")


@dataclass(eq=False)
class _Loaded:
    plan: MemoryPlan
    worker: AnyWorker
    keep_alive: float  # seconds
    cache: int = 0  # bytes that it may hold now
    leases: int = 0
    used: float = field(default_factory=time.monotonic)

    @property
    def expires(self) -> float:
        return (time.monotonic() if self.leases else self.used) + self.keep_alive


@dataclass(eq=False)
class _Waiter:
    offer: Offer
    plan: MemoryPlan
    turn: asyncio.Future[_Loaded]


class Registry:
    """A `Service`. `share` is the part of the machine's memory that it may count on."""

    def __init__(self, options: RegistryOptions, *, replica: str = "0", share: float = 1) -> None:
        self._options, self._replica = options, replica
        self._catalog = Catalog(options)
        self._loader = Loader(options, self._catalog, share)
        self._memory = self._loader.memory or math.inf
        self._thread = ThreadPoolExecutor(1, "kvfold-loader")
        self._loaded: dict[Offer, _Loaded] = {}
        self._queue: list[_Waiter] = []
        self._change: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._failed: set[str] = set()
        self._counts = Counter({"loads": 0, "unloads": 0})

    def prepare(self, progress: Progress | None = None) -> None:
        """Before serving: download the named models, and load one that is to stay loaded. Its faults are errors."""
        given = self._options.arguments.get
        if draft_model := given("draft_model"):
            (files := open_files(draft_model, None, progress)).paths()
            files.tokenizer_files()
        for offer in self._catalog.named.values():
            try:
                fetch(offer.source, given("revision"), progress)
                plan = (
                    self._loader.plan(offer.name, self._catalog.footprint_now(offer))
                    if self._loader.memory
                    else MemoryPlan()
                )
            except (KvfoldError, OSError) as error:
                if self._options.single:
                    raise
                self._failed.add(offer.name)
                logger.warning("warning: requests for %a will fail: %a", offer.name, str(error))
                continue
            if self._options.single and self._options.keep_seconds == math.inf:
                self._loaded[offer] = _Loaded(plan, self._loader.load(offer, plan, progress), math.inf, plan.claim.most)
                self._counts["loads"] += 1

    def close(self) -> None:
        self._loader.closing = True
        self._thread.shutdown()
        self._loader.close()

    async def generate(self, job: Job) -> AsyncGenerator[list[Event]]:
        try:
            offer = await self._catalog.find(job.model)
            loaded = None if job.unloads else await self._lease(offer)
        except Exception as error:
            yield [explain(error)]
            return
        if loaded is None:
            await self._unload(offer)
            yield [Accepted(offer.name, 0)]
            return
        if job.keep_alive is not None:
            loaded.keep_alive = job.keep_alive
        lease = Lease(lambda: self._release(loaded), lambda: bool(self._queue))
        try:
            async with aclosing(loaded.worker.generate(job, lease)) as batches:
                async for events in batches:
                    yield events
        finally:
            lease.end()

    async def status(self) -> list[Status]:
        loaded = [
            LoadedModel(
                name=offer.name,
                max_context=each.worker.context,
                seconds_left=max(0, each.expires - time.monotonic()),
                stats=each.worker.stats(),
            )
            for offer, each in self._loaded.items()
        ]
        reserved = sum(each.plan.claim.fixed + each.cache for each in self._loaded.values())
        stats = {"memory_bytes": self._loader.memory or 0, "reserved_bytes": reserved, "waiting": len(self._queue)}
        return [Status(self._replica, loaded, sorted(self._failed), stats | self._counts)]

    async def models(self) -> list[ModelCard]:
        return [await self._as_served(offer, card) for offer, card in (await self._catalog.cards()).items()]

    async def model(self, name: str) -> ModelCard | Failure:
        try:
            offer = await self._catalog.find(name)
        except ApiError as error:
            return error.failure
        return await self._as_served(offer, await self._catalog.card(offer))

    def pull(self, name: str) -> AsyncGenerator[Pulled | Failure]:
        return pull(name, self._catalog, self._options.all)

    async def _as_served(self, offer: Offer, card: ModelCard) -> ModelCard:
        """With the context that its memory holds."""
        if offer in self._loaded:
            return replace(card, max_context=self._loaded[offer].worker.context)
        with suppress(ApiError):
            return replace(card, max_context=min(card.max_context, (await self._plan(offer)).context or 2**31))
        return card

    async def _plan(self, offer: Offer) -> MemoryPlan:
        if self._loader.memory is None:
            return MemoryPlan()
        try:
            footprint = await self._catalog.footprint(offer)
        except (KvfoldError, OSError) as error:
            raise self._load_error(offer, error) from None
        return self._loader.plan(offer.name, footprint)

    async def _lease(self, offer: Offer) -> _Loaded:
        plan = self._loaded[offer].plan if offer in self._loaded else await self._plan(offer)
        for other, loaded in self._loaded.items():
            if other.name == offer.name and other != offer:  # its files have changed
                loaded.keep_alive = 0
        waiter = _Waiter(offer, plan, asyncio.get_running_loop().create_future())
        self._queue.append(waiter)
        self._advance()
        try:
            return await waiter.turn
        except asyncio.CancelledError:
            if not waiter.turn.cancelled() and waiter.turn.exception() is None:
                waiter.turn.result().leases -= 1
            self._advance()
            raise

    def _release(self, loaded: _Loaded) -> None:
        loaded.leases, loaded.used = loaded.leases - 1, time.monotonic()
        self._advance()

    async def _unload(self, offer: Offer) -> None:
        """A model that has requests goes when they have ended."""
        while (loaded := self._loaded.get(offer)) is not None:
            loaded.keep_alive = 0
            self._advance()
            if self._change is None:
                break
            await asyncio.wait([self._change])

    def _advance(self) -> None:
        """Admit whoever can run, and start the next change."""
        first: _Waiter | None = None  # that has to wait
        harmless: set[Offer] = set()
        for waiter in self._queue:
            loaded = self._loaded.get(waiter.offer)
            if waiter.turn.done():
                continue
            if loaded and loaded.cache >= loaded.plan.claim.least and (first is None or waiter.offer in harmless):
                self._admit(waiter, loaded)
            elif first is None:
                first, harmless = waiter, self._fitting_beside(waiter)
        self._queue = [waiter for waiter in self._queue if not waiter.turn.done()]
        if self._change is not None:
            return
        busy = {offer: each.plan.claim for offer, each in self._loaded.items() if each.leases}
        expiry = min((each.expires for each in self._loaded.values() if not each.leases), default=math.inf)
        if self._timer is not None:
            self._timer.cancel()
        if first is not None and fit_together((busy | {first.offer: first.plan.claim}).values(), self._memory):
            self._start_change(first)
        elif expiry <= time.monotonic():
            self._start_change(None)
        elif expiry < math.inf:
            self._timer = asyncio.get_running_loop().call_later(expiry - time.monotonic(), self._advance)

    def _admit(self, waiter: _Waiter, loaded: _Loaded) -> None:
        loaded.leases += 1
        waiter.turn.set_result(loaded)

    def _fitting_beside(self, waiter: _Waiter) -> set[Offer]:
        """Loaded models that could all be busy without keeping it waiting."""
        claims = {waiter.offer: waiter.plan.claim}
        for offer, loaded in sorted(self._loaded.items(), key=lambda item: item[1].plan.claim.fixed):
            if fit_together((claims | {offer: loaded.plan.claim}).values(), self._memory):
                claims[offer] = loaded.plan.claim
        return set(claims)

    def _start_change(self, waiter: _Waiter | None) -> None:
        """Whatever is taken from a model is marked as gone here, before any request can be admitted on it."""
        now, wanted = time.monotonic(), {} if waiter is None else {waiter.offer: waiter.plan.claim}
        by_use = sorted(self._loaded.items(), key=lambda item: item[1].used)
        kept = {
            offer: each.plan.claim for offer, each in by_use if each.leases or each.expires > now or offer in wanted
        }
        busy = {*wanted, *(offer for offer, each in by_use if each.leases)}
        caches = share_out(wanted | kept, busy, self._memory)
        gone = [self._loaded.pop(offer).worker for offer, _ in by_use if offer not in caches]
        shrunk = [(each, caches[offer]) for offer, each in self._loaded.items() if caches[offer] < each.cache]
        for loaded, cache in shrunk:
            loaded.cache = cache
        change = self._carry_out(waiter, gone, [each for each, _ in shrunk], caches)
        self._change = asyncio.get_running_loop().create_task(change)

    async def _carry_out(
        self, waiter: _Waiter | None, gone: list[AnyWorker], shrunk: list[_Loaded], caches: dict[Offer, int]
    ) -> None:
        """Memory is given back before any is taken."""
        try:
            for worker in gone:
                await self._off_loop(self._loader.unload, worker)
                self._counts["unloads"] += 1
            for loaded in shrunk:
                await loaded.worker.limit_cache(loaded.cache)
            for offer, loaded in self._loaded.items():
                if caches[offer] > loaded.cache:
                    await loaded.worker.limit_cache(caches[offer])
                    loaded.cache = caches[offer]
            if waiter is not None:
                await self._serve(waiter, caches[waiter.offer])
        except Exception as error:  # or the same change would be tried for ever
            logger.error("memory could not be shared out", exc_info=error)
            if waiter is not None and not waiter.turn.done():
                waiter.turn.set_exception(ApiError("the server's log has the cause", status=500, code="model_failed"))
        finally:
            self._change = None
        self._advance()

    async def _serve(self, first: _Waiter, cache: int) -> None:
        """Everyone who waits for this model runs now, so that it is not loaded again for each."""
        offer, failure = first.offer, None
        if offer not in self._loaded:
            try:
                worker = await self._off_loop(self._loader.load, offer, first.plan)
            except Exception as error:
                failure = self._load_error(offer, error)
            else:
                if first.plan.claim.most:
                    await worker.limit_cache(cache)
                self._loaded[offer] = _Loaded(first.plan, worker, self._options.keep_seconds, cache)
                self._failed.discard(offer.name)
                self._counts["loads"] += 1
        for waiter in self._queue:
            if waiter.offer == offer and not waiter.turn.done():
                self._admit(waiter, self._loaded[offer]) if failure is None else waiter.turn.set_exception(failure)
        if failure is not None:
            await self._off_loop(self._loader.tidy)

    def _load_error(self, offer: Offer, error: Exception) -> ApiError:
        known = isinstance(error, KvfoldError | OSError)
        logger.error("%a cannot be loaded: %a", offer.name, str(error), exc_info=None if known else error)
        self._failed.add(offer.name)
        return ApiError(f"{offer.name} cannot be loaded: {without_paths(error)}", status=500, code="model_failed")

    async def _off_loop(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))
