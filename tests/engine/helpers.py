import random

import numpy as np
import pytest

from kvfold.kernels import get_backend

bit_exact = pytest.mark.skipif(get_backend().name != "cpu", reason="only the C++ paths promise identical bits")


def ids(count, seed=0):
    """Random tokens, none of them special."""
    return random.Random(seed).choices(range(3, 316), k=count)


def pages(llm, count):
    """Bytes for that many f16 pages of every attention layer, and three live states of every recurrent one."""
    pool, groups = llm.engine.pool, range(len(llm.engine.model.spec.cache_groups))
    return sum((count if group in pool.pages else 3) * pool.arenas[group][0].slot_bytes for group in groups)


def idle(llm):
    return not (llm.stats().running or llm.stats().waiting)


def step(llm, times=1):
    """Run exactly that many steps."""
    target = llm.stats().steps + times
    llm.engine._loop.run_until(lambda: llm.stats().steps >= target or idle(llm))
    assert llm.stats().steps == target


def submit(llm, prompt, constraint=None, **options):
    """Queue a request, and return it with the list that gathers its events."""
    events = []
    request = llm.engine.request(prompt, {"ignore_eos": True, **options}, listener=events.append, constraint=constraint)
    llm.engine.submit([request])
    return request, events


def finish(llm):
    llm.engine._loop.run_until(lambda: idle(llm))


class Script:
    """A constraint that dictates the reply."""

    def __init__(self, tokens):
        self.tokens, self.accepted = tokens, []

    def allowed(self):
        return np.arange(400) == self.tokens[len(self.accepted)]

    def accept(self, token):
        self.accepted.append(token)
