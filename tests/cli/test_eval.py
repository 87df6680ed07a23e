import json
import sys

import pytest
import torch

from kvfold import LLM
from tests.tiny_models import TEXT, save_tiny_model


@pytest.mark.parametrize("tokens", [193, 330])
def test_the_figures_are_those_of_the_whole_logits(kvfold, tiny, tokens):
    args = "--context", tokens, "--weights", "f32,int4", "--kv", "f16,int4", "--passkeys", 0, "--json"
    report = json.loads(kvfold("eval", "-m", tiny, "--text", "-", *args, stdin=(TEXT * 4).encode()).out)
    rows = [report["reference"], *report["results"]]
    assert [(row["weights"], row["kv"]) for row in rows] == [(w, kv) for w in ("f32", "int4") for kv in ("f16", "int4")]
    exact = None
    for row in rows:
        with LLM(tiny, weights=row["weights"], kv=row["kv"]) as llm:
            ids = llm.tokenizer.encode(TEXT * 4)[:tokens]
            logprobs = llm.logits(ids)[tokens // 2 :].double().log_softmax(-1)
            assert row["weight_bytes"] == llm.stats().weight_bytes
        exact = logprobs if exact is None else exact
        kl = torch.nn.functional.kl_div(logprobs, exact, log_target=True, reduction="batchmean")
        surprise = torch.nn.functional.nll_loss(logprobs[:-1], torch.tensor(ids[tokens // 2 + 1 :]))
        assert row["kl"] == pytest.approx(float(kl), rel=1e-3, abs=2e-8)  # the command sums in float32
        assert row["top1"] == float((logprobs.argmax(-1) == exact.argmax(-1)).double().mean())
        assert row["perplexity"] == pytest.approx(float(surprise.exp()), rel=1e-5)
    assert rows[0]["kl"] == 0 < rows[1]["kl"] < rows[3]["kl"]


def test_it_runs_with_no_text_and_draws_its_table(kvfold, tmp_path):
    folder = save_tiny_model(tmp_path / "$x^$ [red]", max_position_embeddings=320)
    outcome = kvfold("eval", "-m", folder, "--kv", "int4", "--plot", tmp_path / "eval.svg")
    assert (outcome.status, outcome.err) == (0, "")
    assert "$x^$ [red] on the built-in sample, positions 160 to 319" in outcome.out
    assert outcome.out.count("0/1") == 10  # a random model finds no passkey
    assert "int8 weights, int4 cache" in (tmp_path / "eval.svg").read_text()


def test_the_advice_is_the_smallest_pair_under_the_loss(kvfold, tiny):
    args = "eval", "-m", tiny, "--context", 640, "--weights", "int8,int4", "--kv", "f16,int4", "--passkeys", 0
    report = json.loads(kvfold(*args, "--max-kl", 1000, "--json").out)
    assert report["advice"] == {"max_kl": 1000, "flags": "--weights int4 --kv int4"}
    kl = {(row["weights"], row["kv"]): row["kl"] for row in report["results"]}
    assert kl["int8", "f16"] < kl["int8", "int4"] < min(kl["int4", "f16"], kl["int4", "int4"])
    last = kvfold(*args, "--max-kl", kl["int8", "int4"]).out.splitlines()[-1]
    assert last.endswith(f"under {kl['int8', 'int4']:g}: --weights int8 --kv int4")
    last = kvfold(*args, "--max-kl", 0).out.splitlines()[-1]
    assert last.startswith("None of these")
    assert last.endswith(": --weights int8 --kv f16")


def test_a_model_without_a_tokenizer_writes_its_own_text(kvfold, tmp_path):
    folder = save_tiny_model(tmp_path, tokenizer=False)
    first, second = (kvfold("eval", "-m", folder, "--context", 128, "--kv", "int4", "--json").out for _ in range(2))
    assert first == second
    assert json.loads(first)["results"][0]["kl"] > 0
    kvfold("eval", "-m", folder, "--text", "-", stdin=b"text").assert_refused("tokenizer")


def test_a_converted_model_is_compared_with_its_original(kvfold, tiny, tmp_path):
    assert kvfold("convert", tmp_path / "small", "-m", tiny, "--weights", "int4").status == 0
    kvfold("eval", "-m", tmp_path / "small").assert_refused("--reference")
    kvfold("eval", "-m", tmp_path / "small", "--reference", tiny, "--weights", "all").assert_refused("--weights")
    kvfold("eval", "-m", tiny, "--reference", tmp_path / "small").assert_refused("--reference-weights int4")
    args = "--context", 128, "--kv", "int8", "--passkeys", 0, "--json"
    converted = json.loads(kvfold("eval", "-m", tmp_path / "small", "--reference", tiny, *args).out)
    direct = json.loads(kvfold("eval", "-m", tiny, "--weights", "int4", *args).out)
    assert converted["results"] == direct["results"]
    other = save_tiny_model(tmp_path / "other", vocab_size=352)
    kvfold("eval", "-m", tiny, "--reference", other, *args).assert_refused("352", "320")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--context", 127], "from 128"),
        (["--context", 2049], "2,048"),
        (["--context", 128], "--passkeys 0"),
        (["--text", "-"], "has 5 tokens, and 128"),
        (["--text", "-", "--context", 200], "has 5 tokens, and 200"),
        (["--plot", "chart.txt"], ".svg"),
        (["--plot", "no/such/chart.png"], "no folder"),
    ],
)
def test_refusals(kvfold, tiny, args, cause):
    kvfold("eval", "-m", tiny, *args, stdin=b"~~~~~").assert_refused(cause)


def test_a_missing_extra_is_reported_before_the_work(kvfold, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    kvfold("eval", "-m", "/no/such/model", "--plot", "chart.png").assert_refused("pip install", "[plot]")


@pytest.mark.hub
def test_a_real_model_finds_passkeys(kvfold):
    report = json.loads(kvfold("eval", "--context", 192, "--kv", "int4", "--json").out)
    assert all(sum(row["passkeys"].values()) >= 4 for row in (report["reference"], *report["results"]))
