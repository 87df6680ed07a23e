import json
import sys

import pytest

from kvfold.measure import speed
from tests.models.test_families import CASES, MAIN_CASES
from tests.tiny_models import save_tiny_model


@pytest.mark.parametrize("case", MAIN_CASES)
def test_every_command_runs(kvfold, tmp_path, monkeypatch, case):
    def run(*args):
        outcome = kvfold(*args)
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out or "null")

    convert = sys.modules["kvfold.cli.convert"]
    monkeypatch.setattr(convert, "SEQUENCES", 2)
    monkeypatch.setattr(convert, "LENGTH", 24)
    monkeypatch.setattr(speed, "machine_limits", lambda backend: None)
    family, fields = CASES[case]
    if "moe" in case:  # rounding would flip a random router's choices, so it is given all eight experts
        fields = fields | {"num_experts_per_tok": 8}
    folder = save_tiny_model(tmp_path / "source", family, **fields)
    assert run("plan", "-m", folder, "--json")["kv"]["int4"]["bytes"] > 0
    assert run("bench", "-m", folder, "--depth", 70, "--kv", "int4", "--json")["results"][0]["decode"] > 0
    for name, options in (("plain", ["--weights", "int8"]), ("calibrated", ["--weights", "int4", "--calibrate"])):
        run("convert", tmp_path / name, "-m", folder, *options)
        options = "--reference", folder, "--context", 128, "--kv", "int8", "--passkeys", 0, "--json"
        (result,) = run("eval", "-m", tmp_path / name, *options)["results"]
        assert 0 < result["kl"] < (0.05 if name == "plain" else 1)
