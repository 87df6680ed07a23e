"""Prometheus metrics. The front counts requests; replicas' and engines' own figures are fetched when scraped."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvfold.server.errors import Outcome
from kvfold.server.service import Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Rows = list[tuple[list[str], dict[str, int]]]  # the values of the labels, and the figures
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_REGISTRY_GAUGES = {
    "memory_bytes": "The budget for all weights and caches, or 0 if there is none.",
    "reserved_bytes": "The part of the budget that loaded models may use.",
    "waiting": "Requests waiting for their model to be loaded or to have room.",
}
_REGISTRY_COUNTERS = {"loads": "Times that a model was loaded.", "unloads": "Times that a model was unloaded."}
_ENGINE_GAUGES = {
    "running": "Sequences being computed.",
    "waiting": "Sequences waiting for their turn or for memory.",
    "weight_bytes": "Memory held by weights.",
    "kv_bytes": "Memory held by pages, in use or cached.",
    "kv_active_bytes": "Memory held by the pages of running sequences.",
    "kv_memory": "The cap on the pages' memory, in bytes.",
}
_ENGINE_COUNTERS = {
    "steps": "Steps of the model.",
    "generated_tokens": "Tokens made.",
    "drafted_tokens": "Tokens drafted by speculation.",
    "accepted_tokens": "Drafted tokens that were accepted.",
    "preemptions": "Times that a sequence gave up its pages for lack of memory.",
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.active = Gauge("kvfold_active_requests", "Requests running or waiting.", registry=registry)
        self.first_token_seconds = Histogram(
            "kvfold_first_token_seconds", "Time to a request's first token.", buckets=_SECONDS, registry=registry
        )
        self._seconds = Histogram(
            "kvfold_request_seconds", "Time that answered requests took.", buckets=_SECONDS, registry=registry
        )
        self._requests = Counter("kvfold_requests", "Requests ended.", ["route", "status"], registry=registry)
        self._errors = Counter("kvfold_errors", "Requests that got no answer.", ["code"], registry=registry)
        self._tokens = [
            Counter(f"kvfold_{kind}_tokens", f"The sum of {kind}_tokens in requests' usage.", registry=registry)
            for kind in ("prompt", "cached", "completion")
        ]

    def record(self, route: str, outcome: Outcome, seconds: float) -> None:
        self._requests.labels(route, outcome.status).inc()
        if outcome.status == 200:
            self._seconds.observe(seconds)
        else:
            self._errors.labels(outcome.error).inc()
        for counter, count in zip(self._tokens, outcome.tokens, strict=True):
            counter.inc(count)

    def render(self, replicas: list[Status]) -> bytes:
        return generate_latest(self._registry) + generate_latest(_Replicas(replicas))


class _Replicas(Collector):
    def __init__(self, replicas: list[Status]) -> None:
        self._replicas = replicas

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("kvfold_replicas", "Processes that can serve.", len(self._replicas))
        registries = [([each.replica], each.stats) for each in self._replicas]
        engines = [([each.replica, ascii(one.name)[1:-1]], one.stats) for each in self._replicas for one in each.loaded]
        yield from _families("models", ["replica"], _REGISTRY_GAUGES, _REGISTRY_COUNTERS, registries)
        yield from _families("engine", ["replica", "model"], _ENGINE_GAUGES, _ENGINE_COUNTERS, engines)


def _families(
    prefix: str, labels: list[str], gauges: dict[str, str], counters: dict[str, str], rows: _Rows
) -> Iterator[Metric]:
    for family, names in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
        for name, description in names.items():
            metric = family(f"kvfold_{prefix}_{name}", description, labels=labels)
            for values, stats in rows:
                metric.add_metric(values, stats[name])
            yield metric
