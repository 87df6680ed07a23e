import json
from itertools import count

import pytest

from kvfold.engine.step import Stepper
from kvfold.measure import speed


def test_each_case_is_reported_as_a_share_of_the_limits(kvfold, tiny, tmp_path):
    args = "--depth", "70,16", "--batch", "1,3", "--kv", "int4", "--weights", "int4,f32", "--plot", tmp_path / "a.png"
    report = json.loads(kvfold("bench", "-m", tiny, "--json", *args).out)
    cases = [(row["weights"], row["batch"], row["depth"]) for row in report["results"]]
    assert cases == [(weights, batch, depth) for weights in ("int4", "f32") for batch in (1, 3) for depth in (16, 70)]
    for row in report["results"]:
        assert row["decode_share"] == row["decode_bytes_per_second"] / report["limits"]["bytes_per_second"] > 0
        assert row["prefill_share"] == row["prefill_operations_per_second"] / report["limits"]["operations_per_second"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("depth", "batch"), [(128, 1), (127, 12)])
def test_rates_count_only_their_own_steps(kvfold, tiny, monkeypatch, depth, batch):
    """With a clock that ticks once a step, decode makes one token a sequence a second, however the batch started."""
    steps, now, run = count(1), [0], Stepper.run

    def tick(self, step):
        now[0] = next(steps)
        return run(self, step)

    monkeypatch.setattr(Stepper, "run", tick)
    monkeypatch.setattr(speed, "perf_counter", lambda: now[0])
    monkeypatch.setattr(speed, "machine_limits", lambda backend: None)
    cells = kvfold("bench", "-m", tiny, "--depth", depth, "--batch", batch, "--kv", "int8").out.splitlines()[-1].split()
    assert (cells[7], cells[9]) == (f"{batch}.0", "-")
    assert cells[4] == ("128" if batch == 1 else "254")  # 1,524 tokens take six steps


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--depth", "2000"], "2,048"),
        (["--depth", "16,000"], "--depth"),
        (["--batch", "-1"], "--batch"),
        (["--batch", "500", "--depth", "1"], "at once"),
        (["--batch", "999999999"], "are free"),
    ],
)
def test_refusals(kvfold, tiny, args, cause):
    kvfold("bench", "-m", tiny, *args).assert_refused(cause)
