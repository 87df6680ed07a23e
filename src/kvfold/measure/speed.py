"""Prefill and decode speed, and how near each comes to what the machine can do."""

import random
from collections import deque
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import islice
from statistics import median
from time import perf_counter

from kvfold.engine.core import Engine
from kvfold.engine.request import Event
from kvfold.engine.scheduler import max_running
from kvfold.errors import KvfoldError
from kvfold.formats.catalog import PAGE
from kvfold.kernels.backend import Backend
from kvfold.measure.costs import decode_bytes, prefill_operations
from kvfold.measure.engines import open_engine
from kvfold.models import Model, Progress

STEPS = 64  # in a timed decode
HEADROOM = STEPS + PAGE + 2  # tokens that a sequence may add: it also decodes while the rest of its batch starts


@dataclass(frozen=True)
class Limits:
    """What the machine can do, measured on the spot."""

    bytes_per_second: float  # read from memory
    operations_per_second: float  # in int8


@dataclass(frozen=True)
class Speed:
    """Rates count the whole batch. A share is of the machine's limit, and None where that is unknown."""

    weights: str
    kv: str
    depth: int
    batch: int
    prefill: float  # tokens a second, from an empty cache to `depth`
    prefill_operations_per_second: float
    prefill_share: float | None
    decode: float  # tokens a second, from `depth` on
    decode_bytes_per_second: float
    decode_share: float | None

    def against(self, limits: Limits) -> "Speed":
        return replace(
            self,
            prefill_share=self.prefill_operations_per_second / limits.operations_per_second,
            decode_share=self.decode_bytes_per_second / limits.bytes_per_second,
        )


def machine_limits(backend: Backend) -> Limits | None:
    """Only the C++ back end can measure them."""
    return Limits(*backend.limits()) if hasattr(backend, "limits") else None


def median_limits(seen: list[Limits]) -> Limits | None:
    return Limits(*map(median, zip(*map(astuple, seen), strict=True))) if seen else None


def measure(
    model: Model, cases: list[tuple[str, int, int]], *, repeats: int, seen: list[Limits], progress: Progress
) -> list[Speed]:
    """The median of `repeats` runs of each (cache format, depth, batch), as yet without shares.

    Machines drift, so the cases take turns, and the machine's limits are added to `seen` after each run.
    """
    stage, work = f"time {model.weights} weights", [depth * batch + 8 * STEPS for _, depth, batch in cases]
    runs: list[list[tuple[float, float]]] = [[] for _ in cases]
    for repeat in range(repeats):
        for index, case in enumerate(cases):
            progress(stage, repeat * sum(work) + sum(work[:index]), repeats * sum(work))
            runs[index].append(_run(model, *case))
            if (limits := machine_limits(model.backend)) is not None:
                seen.append(limits)
    progress(stage, 1, 1)

    rows = []
    for (kv, depth, batch), rates in zip(cases, runs, strict=True):
        prefill, decode = map(median, zip(*rates, strict=True))
        operations = prefill / depth * prefill_operations(model.spec, depth)
        traffic = decode / batch * decode_bytes(model.spec, model.sizes(), kv, depth + STEPS // 2, batch)
        rows.append(Speed(model.weights, kv, depth, batch, prefill, operations, None, decode, traffic, None))
    return rows


def _run(model: Model, kv: str, depth: int, batch: int) -> tuple[float, float]:
    """Prefill and decode rates, on fresh random prompts."""
    with open_engine(model, None, kv, tokens=depth + HEADROOM, batch=batch) as engine:
        if batch > (most := max_running(engine.scheduler.budget)):
            raise KvfoldError(f"a batch of {batch} is more than the {most} sequences that run at once")
        warm_up, *prompts = (random.choices(range(engine.vocab), k=n) for n in (min(depth, 8), *[depth] * batch))
        _prefill_rate(engine, [warm_up])
        return _prefill_rate(engine, prompts), _decode_rate(engine, prompts)


def _prefill_rate(engine: Engine, prompts: list[list[int]]) -> float:
    events: deque[Event] = deque()
    start = perf_counter()
    requests = [engine.request(ids, {"max_tokens": 1, "temperature": 0}, listener=events.append) for ids in prompts]
    deque(engine.follow(requests, events), maxlen=0)
    return sum(map(len, prompts)) / (perf_counter() - start)


def _decode_rate(engine: Engine, prompts: list[list[int]]) -> float:
    """The prompts are cached, and the clock starts once every sequence has its first token."""
    events: deque[Event] = deque()
    started: set[int] = set()

    def listen(index: int, event: Event) -> None:
        started.add(index)
        events.append(event)

    options = {"max_tokens": HEADROOM - 1, "temperature": 0, "ignore_eos": True}
    # With one more token, the last page of a prompt that ends on a page boundary is reused too.
    requests = [engine.request([*ids, 0], options, listener=partial(listen, i)) for i, ids in enumerate(prompts)]
    with closing(engine.follow(requests, events)) as chunks:
        while len(started) < len(prompts) or events:
            next(chunks)
        start = perf_counter()
        made = sum(len(chunk.token_ids) for chunk in islice(chunks, STEPS * len(prompts)))
        return made / (perf_counter() - start)
