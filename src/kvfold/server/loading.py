"""Loading and unloading a server's models, and what each asks of its budget."""

import gc
import time
from dataclasses import dataclass, field

import torch

from kvfold.cache.sizes import available_memory, parse_size
from kvfold.engine import LLM
from kvfold.engine.encoding import EncoderEngine
from kvfold.engine.footprint import Footprint
from kvfold.engine.runner import Runner
from kvfold.engine.settings import Settings
from kvfold.errors import KvfoldError
from kvfold.kernels import get_backend
from kvfold.kernels.memory import release_freed
from kvfold.models import ModelFiles, Progress, read_spec
from kvfold.models.files.encoder import EncoderPlan, plan_encoder
from kvfold.models.files.hub import offline
from kvfold.models.files.loader import read_chat_defaults
from kvfold.server.budget import Claim
from kvfold.server.catalog import Catalog, Offer
from kvfold.server.encoder_worker import EncoderWorker
from kvfold.server.errors import ApiError, logger
from kvfold.server.options import RegistryOptions
from kvfold.server.worker import Worker

AnyWorker = Worker | EncoderWorker

_SHORTEST_CONTEXT = 2048  # a model with no room for this many tokens does not fit
_USEFUL_CONTEXT = 16_384
_SETTINGS = ("max_context", "kv_memory", "kv_dir", "kv_dir_size", "speculate", "draft_model")


@dataclass(frozen=True)
class MemoryPlan:
    """How a model is to be loaded."""

    claim: Claim = field(default_factory=Claim)
    kv_memory: int | None = None  # None leaves it to the engine
    context: int | None = None  # the most that this holds


class Loader:
    """`share` is the part of the machine's free memory that its defaults go by."""

    def __init__(self, options: RegistryOptions, catalog: Catalog, share: float = 1) -> None:
        self._options, self._catalog, self._share = options, catalog, share
        given = options.arguments
        settings = {name: given[name] for name in _SETTINGS if name in given}
        self._kv_memory = Settings.check(label="", kv=given.get("kv", "int8"), **settings).kv_memory
        self._backend = get_backend(given.get("device", "auto"), given.get("threads"))
        self._device = self._backend.device
        self._runner = Runner()
        self._workers: list[AnyWorker] = []
        self.closing = False
        self.memory: int | None = None  # one model has no budget unless it is given one
        if options.memory is not None:
            self.memory = parse_size(options.memory, "memory")
        elif not options.single:
            on_cpu = self._device.type == "cpu"
            free = share * available_memory() if on_cpu else torch.cuda.mem_get_info(self._device)[0]
            self.memory = int(free * 3 / 4)

    def plan(self, name: str, footprint: Footprint) -> MemoryPlan:
        """Beside other models, one takes half of the budget if it can, so that any two such can run at once."""
        assert self.memory is not None
        asked = None if footprint.encodes and not self._options.single else self._options.arguments.get("max_context")
        context = min(footprint.max_context, asked or 2**31)
        smallest = min(footprint.cache(min(context, _SHORTEST_CONTEXT)), self._kv_memory or self.memory)
        if (left := self.memory - footprint.fixed) < smallest:
            sizes = f"{(footprint.fixed + smallest) / 1e6:,.0f} MB, and the server has {self.memory / 1e6:,.0f} MB"
            raise ApiError(f"{name} needs {sizes}: see --memory", param="model", code="model_too_large")
        if not footprint.groups:
            return MemoryPlan(Claim(footprint.fixed))
        half = self.memory // 2 - footprint.fixed
        share = half if half >= footprint.cache(min(context, _USEFUL_CONTEXT)) else left // 2
        most = min(left, self._kv_memory or max(smallest, left if self._options.single else share))
        claim = Claim(footprint.fixed, min(most, footprint.cache(context)), most)
        if self._device.type != "cpu":  # where a cache is taken whole, and cannot be lent
            most = most if self._kv_memory else claim.least
            claim = Claim(footprint.fixed + most)
        return MemoryPlan(claim, most, min(context, footprint.longest(most)))

    @offline()
    def load(self, offer: Offer, plan: MemoryPlan, progress: Progress | None = None) -> AnyWorker:
        def report(stage: str, done: int, total: int) -> None:
            if stage != "prefill" and self.closing:
                raise KvfoldError("the server is shutting down")
            if stage != "prefill" and progress is not None:
                progress(stage, done, total)

        started, arguments, files = time.monotonic(), dict(self._options.arguments), self._catalog.open(offer)
        if (encoder := plan_encoder(files)) is not None:
            return self._keep(
                EncoderWorker(self._encoder(files, encoder, plan, report), offer.name, self._runner), started
            )
        limit, usual = read_spec(files).max_context, read_chat_defaults(files).context
        if (asked := arguments.get("max_context")) is not None:
            arguments["max_context"], usual = asked if self._options.single else min(asked, limit), None
        elif usual is not None:  # a request may ask for more than its Modelfile does
            arguments["max_context"] = limit
        arguments["kv_memory"] = plan.kv_memory or self._kv_memory
        llm = LLM(offer.source, **arguments, progress=report)
        if arguments["kv_memory"] is None and self._share < 1 and self._device.type == "cpu":
            llm.engine.keep_share_of_memory(self._share)  # caches fill, so replicas cannot each have half of it all
        if advice := llm.engine.advice:
            logger.info(advice)
        return self._keep(Worker(llm, offer.name, runner=self._runner, usual_context=usual), started)

    def _encoder(self, files: ModelFiles, encoder: EncoderPlan, plan: MemoryPlan, progress: Progress) -> EncoderEngine:
        """Beside other models, `max_context` and `weights` are for those that chat."""
        given = self._options.arguments if self._options.single else {}
        return EncoderEngine(
            files,
            encoder,
            self._backend,
            weights=given.get("weights"),
            max_context=given.get("max_context"),
            kv_memory=plan.kv_memory or self._kv_memory,
            progress=progress,
        )

    def _keep(self, worker: AnyWorker, started: float) -> AnyWorker:
        logger.info("loaded %a in %.1f s", worker.name, time.monotonic() - started)
        self._workers.append(worker)
        return worker

    def unload(self, worker: AnyWorker) -> None:
        """This waits for its pages to reach the disk."""
        worker.close()
        self._workers.remove(worker)
        self.tidy()
        logger.info("unloaded %a", worker.name)

    def tidy(self) -> None:
        gc.collect()
        release_freed()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()
