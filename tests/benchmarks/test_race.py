from dataclasses import dataclass, field

import pytest

from benchmarks.race import __main__ as race
from benchmarks.race import course, report
from benchmarks.race.worker import Worker
from tests.tiny_models import save_tiny_model


@dataclass
class Steady:
    """A worker whose every call takes the same time."""

    runner: course.Runner
    seconds: float
    version: str = "1.0"
    calls: list = field(default_factory=list)

    def call(self, name, **arguments):
        self.calls.append((name, arguments))
        return self.seconds


def workload(name):
    return next(each for each in course.WORKLOADS if each.name == name)


@pytest.fixture
def workers(monkeypatch):
    monkeypatch.setattr(race, "SETTLE", 0)
    return [Steady(course.kvfold("int8"), 0.5), Steady(course.openvino("bf16"), 1), Steady(course.llama("f16"), 4)]


def test_a_deep_cache_is_filled_once_and_the_middle_round_is_at_the_depth(workers):
    results = race.race(workload("smollm2/decode-7680"), workers)
    assert [result["rates"] for result in results.values()] == [[128] * 5, [64] * 5, [16]]
    assert [name for name, _ in workers[1].calls] == ["prefill", *["decode"] * 5]
    assert len(workers[1].calls[0][1]["prompts"][0]) + 2 * 64 == 7680


def test_no_prompt_is_sent_twice(workers):
    race.race(workload("smollm2/batch-16"), workers)
    prompts = [tuple(ids) for worker in workers for _, given in worker.calls for ids in given.get("prompts", ())]
    assert len(set(prompts)) == len(prompts) > 100


def test_ratios_are_to_the_fastest_peer(workers, tmp_path):
    names = "smollm2/decode-16", "smollm2/decode-7680", "smollm2/prefill-512"
    results = {name: {"machine": "a CPU", "runners": race.race(workload(name), workers)} for name in names}
    results[names[0]]["runners"]["llama.cpp, f16 cache"]["rates"] = [1, 256, 999]
    table = report.tables(results)
    assert "| **kvfold, int8 cache / fastest peer** | **0.50x** | **2.00x** | **2.00x** |" in table
    assert "| OpenVINO, bf16 cache | 64.0 | 64.0 | 512 |" in table
    report.draw(results, tmp_path / "chart.svg")
    assert "llama.cpp, f16 cache" in (tmp_path / "chart.svg").read_text()


def test_kvfolds_worker_runs_and_reports_its_path(tmp_path):
    save_tiny_model(tmp_path / "models" / "tiny" / "hf", tokenizer=False)
    with Worker(course.kvfold("int4", KVFOLD_ISA="portable"), tmp_path, "tiny", 1) as worker:
        assert "portable" in worker.version
        assert worker.call("prefill", prompts=[[5] * 128, [6] * 128], room=128) > 0
        assert all(worker.call("decode", steps=64) > 0 for _ in range(2))
