import json

from tests.models.test_source import REPO, hub  # noqa: F401


def test_a_pulled_model_runs_with_no_more_requests(kvfold, hub):  # noqa: F811
    assert f"{REPO} is ready" in kvfold("pull", REPO).err
    hub.requests.clear()
    assert kvfold("run", "Hi", "--max-tokens", 1, "--threads", 1, "-m", REPO).status == 0
    assert hub.requests == []


def test_weights_that_cannot_run_are_not_downloaded(kvfold, hub):  # noqa: F811
    (hub.folder / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    kvfold("pull", REPO).assert_refused("mamba")
    assert hub.sent == ["config.json"]


def test_a_name_from_ollamas_library_is_told_what_to_give(kvfold, hub):  # noqa: F811
    kvfold("pull", "llama3.2:1b").assert_refused("owner/repo:Q4_K_M")
