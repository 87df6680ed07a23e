"""What fits in memory, from a model's config alone."""

from dataclasses import dataclass

from kvfold.measure.costs import cache_bytes, longest_context, token_bytes
from kvfold.models import ModelSpec, weight_bytes


@dataclass(frozen=True)
class CachePlan:
    bytes_per_token: float
    bytes: int  # at the plan's context
    longest_context: dict[str, int]  # beside the weights in each format; 0 where not even one page fits


@dataclass(frozen=True)
class Plan:
    max_context: int
    context: int
    memory: int
    weights: dict[str, int]  # bytes by format
    kv: dict[str, CachePlan]


def make_plan(spec: ModelSpec, *, weights: list[str], kv: list[str], context: int, memory: int) -> Plan:
    sizes = {name: weight_bytes(spec, name) for name in weights}
    caches = {
        name: CachePlan(
            token_bytes(spec, name),
            cache_bytes(spec, name, context),
            {format: longest_context(spec, name, memory - taken) for format, taken in sizes.items()},
        )
        for name in kv
    }
    return Plan(spec.max_context, context, memory, sizes, caches)
