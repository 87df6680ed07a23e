"""How one budget of memory is shared among models. This is arithmetic alone; `registry` acts on it."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

_Model = TypeVar("_Model", bound=Hashable)


@dataclass(frozen=True)
class Claim:
    """What a model asks of the budget, in bytes."""

    fixed: int = 0  # for as long as it is loaded
    least: int = 0  # of cache, while it has requests: enough for its longest
    most: int = 0  # of cache, which it can use for more requests at once and for prefixes


def fit_together(busy: Iterable[Claim], memory: float) -> bool:
    return sum(claim.fixed + claim.least for claim in busy) <= memory


def share_out(claims: Mapping[_Model, Claim], busy: Collection[_Model], memory: float) -> dict[_Model, int]:
    """The cache of each model that can stay loaded. The `busy` ones must fit together.

    `claims` starts with the model that was used longest ago, which is the first to go if it is idle.
    """
    caches = {model: claim.least * (model in busy) for model, claim in claims.items()}
    spare = memory - sum(claim.fixed + caches[model] for model, claim in claims.items())
    for model in [model for model in claims if model not in busy]:
        if spare < 0:
            spare += claims[model].fixed
            del caches[model]
    for model in reversed(caches):  # so that the next request for an idle model need not wait for another sharing
        more = int(min(claims[model].least - caches[model], spare))
        caches[model], spare = caches[model] + more, spare - more
    for done, model in enumerate(sorted(caches, key=lambda model: claims[model].most - caches[model])):
        more = int(min(claims[model].most - caches[model], spare / (len(caches) - done)))
        caches[model], spare = caches[model] + more, spare - more
    return caches
