"""The sampler's race among a draft head's few best tokens, which needs no pass over the vocabulary.

It has the same random numbers, so it picks what the real model will if their distributions are alike.
"""

import math
from itertools import count

import numpy as np

from kvfold.engine.sampling import COLUMNS, NO_TOKEN, Floats, Sampling, largest
from kvfold.models.compute.head_scores import Ids

_CANDIDATES = 128


def draw_among(ids: Ids, logits: Floats, sampling: Sampling, position: int) -> tuple[int, float]:
    """A token, and its share of the candidates' probability at a temperature of 1."""
    best = largest(logits, min(_CANDIDATES, len(logits))) if math.isfinite(logits.max()) else []
    ids, logits = ids[best], _adjusted(ids[best], logits[best], sampling)
    if not best or not math.isfinite(logits.max()):
        return NO_TOKEN, 0.0
    order = np.argsort(-logits, kind="stable")
    ids, logits = ids[order], logits[order] - logits.max()
    kept = slice(sampling.top_k)
    place = 0 if sampling.greedy else _race(ids[kept], np.exp(logits[kept] * sampling.coldness), sampling, position)
    shares = np.exp(logits)
    return int(ids[place]), float(shares[place] / shares.sum())


def _adjusted(ids: Ids, logits: Floats, sampling: Sampling) -> Floats:
    if sampling.penalized:
        seen, costs = sampling.penalties()
        _, own, theirs = np.intersect1d(ids, seen, assume_unique=True, return_indices=True)
        found, penalty = logits[own], sampling.options.repetition_penalty
        logits[own] = np.where(found < 0, found * penalty, found / penalty) - costs[theirs]
    if bias := sampling.options.logit_bias:
        logits += np.array([bias.get(token, 0) for token in ids.tolist()], np.float32)
    return logits


def _race(ids: Ids, weights: Floats, sampling: Sampling, position: int) -> int:
    """The winner's place among weights that fall from 1. One that fails top-p or min-p takes the later ones with it."""
    options, likelier = sampling.options, weights.cumsum() - weights
    allowed = (weights >= options.min_p) & (likelier < options.top_p * weights.sum())
    rows, columns = np.divmod(ids, COLUMNS)
    place = len(ids)
    for attempt in count():
        noise = sampling.noise(position, attempt, COLUMNS + int(rows.max()) + 1)
        column = (np.bincount(columns[:place], weights[:place], COLUMNS) / noise[:COLUMNS]).argmax()
        place = int((weights * (columns == column) / noise[COLUMNS + rows])[:place].argmax())
        if place == 0 or allowed[place]:
            break
    return place
