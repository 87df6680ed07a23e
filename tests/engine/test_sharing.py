"""Engines that share a thread and a budget."""

import threading
from types import SimpleNamespace

import pytest

from kvfold.engine import runner
from kvfold.engine.footprint import Footprint
from kvfold.models import open_files
from tests.engine.helpers import bit_exact, idle, ids, submit
from tests.server.process import PATIENCE, wait_until


def test_engines_get_equal_time_and_save_none_up_while_idle(monkeypatch):
    clock, steps, done = SimpleNamespace(now=0), [], threading.Event()
    monkeypatch.setattr(runner, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    class Engine:
        def __init__(self, cost, start):
            self.cost, self.start = cost, start

        @property
        def has_work(self):
            return self.start <= clock.now < 2000

        def step(self):
            steps.append(self.cost)
            clock.now += self.cost
            if clock.now >= 2000:
                done.set()

    shared, small, large = runner.Runner(), Engine(1, start=1000), Engine(10, start=0)
    for engine in (small, large):
        shared.add(engine)
    assert done.wait(PATIENCE)
    for engine in (small, large):
        shared.remove(engine)
    assert steps.count(1) == pytest.approx(500, abs=20)
    assert 10 in steps[101:125]


@bit_exact
@pytest.mark.parametrize("name", ["llama", "windowed", "latent", "two shapes", "delta rule"])
def test_requests_survive_the_loan_of_all_but_what_one_needs(make, folder, name):
    footprint = Footprint.of(open_files(folder(name)), weights=None, kv="int8", speculate=None, draft_model=None)
    llm, least = make(name, kv_memory="50MB"), footprint.cache(500)
    assert footprint.fixed > llm.stats().weight_bytes
    assert footprint.longest(least) >= 500
    prompts = [ids(300, seed) for seed in range(4)]
    expected = [llm.generate(prompt, max_tokens=200, ignore_eos=True, cache_salt="a").token_ids for prompt in prompts]
    assert llm.stats().kv_bytes > least
    llm.engine.start()
    running = [submit(llm, prompt, max_tokens=200)[1] for prompt in prompts]
    wait_until(lambda: all(running))
    llm.engine.lend_memory(least).result(PATIENCE)
    assert llm.stats().kv_bytes <= least
    wait_until(lambda: idle(llm) and all(events[-1].completion for events in running))
    assert [events[-1].completion.token_ids for events in running] == expected
    assert llm.stats().kv_bytes <= least
