import json
import shutil
import signal
import subprocess
import sys

import pytest

from kvfold.cache.folder import list_namespaces
from kvfold.cli.cache import Action, cache
from tests.engine.helpers import bit_exact, ids, pages
from tests.tiny_models import save_tiny_model

OPTIONS = {"max_tokens": 5, "ignore_eos": True, "logprobs": 0}

# The process is killed with half of its third page on disk.
KILLED = """
import json, os, signal, sys
import kvfold
from kvfold.cache.disk import DiskStore

llm, replace, written = kvfold.LLM(sys.argv[1], kv_dir=sys.argv[2], threads=1), os.replace, []

def dying(partial, path):
    if len(written) == 2:
        os.truncate(partial, os.path.getsize(partial) // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    written.append(replace(partial, path))

os.replace = dying
llm.generate(json.loads(sys.argv[3]), max_tokens=1)  # and no close(): Python's exit waits for the writes
"""


def ask(make, model, kv_dir, **settings):
    with make(model, kv_dir=kv_dir, **settings) as llm:
        return llm.generate(ids(300), **OPTIONS)


@bit_exact
def test_a_kill_in_the_middle_of_a_write_costs_only_that_page(make, llm, folder, tmp_path):
    command = [sys.executable, "-c", KILLED, str(folder()), str(tmp_path), json.dumps(ids(300))]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob("*/*.partial"))) == 1
    replies = [ask(make, "llama", tmp_path) for _ in range(2)]
    assert [reply.cached_tokens for reply in replies] == [128, 256]
    assert replies[0].logprobs == replies[1].logprobs == llm.generate(ids(300), **OPTIONS).logprobs


@bit_exact
@pytest.mark.parametrize(("model", "kind"), [("mixed", "page"), ("delta rule", "page"), ("delta rule", "snapshot")])
def test_damaged_files_cost_a_warning_and_not_the_answer(make, tmp_path, model, kind):
    expected = ask(make, model, tmp_path)
    for path in tmp_path.glob(f"*/*.{kind}"):
        path.write_bytes(path.read_bytes()[:-9] + b"overwrite")
    with pytest.warns(RuntimeWarning, match="damaged"):
        reply = ask(make, model, tmp_path)
    assert (reply.cached_tokens, reply.logprobs) == (0, expected.logprobs)
    assert ask(make, model, tmp_path).cached_tokens == 256


def test_anything_that_changes_the_pages_is_a_miss(make, tmp_path, monkeypatch):
    model, kv_dir = save_tiny_model(tmp_path / "model"), tmp_path / "pages"
    ask(make, model, kv_dir)
    assert ask(make, model, kv_dir, threads=2, step_tokens=9, speculate="ngram").cached_tokens == 256
    assert ask(make, save_tiny_model(tmp_path / "copy"), kv_dir).cached_tokens == 256
    assert ask(make, model, kv_dir, kv="fp8_e4m3").cached_tokens == 0
    assert ask(make, model, kv_dir, weights="int4").cached_tokens == 0
    with monkeypatch.context() as patch:
        patch.setattr(make().engine.model.backend, "arithmetic", "the next release's")
        assert ask(make, model, kv_dir).cached_tokens == 0
    assert ask(make, save_tiny_model(model, rope_theta=500.0), kv_dir).cached_tokens == 0
    assert ask(make, save_tiny_model(model, seed=1), kv_dir).cached_tokens == 0


def test_pages_evicted_from_memory_come_back_from_disk(make, llm, tmp_path):
    with make(kv_dir=tmp_path, kv_memory=pages(llm, 4)) as tight:
        tight.generate([ids(300, text) for text in range(3)], max_tokens=1)
    assert list_namespaces(tmp_path)[0].pages == 12
    assert ask(make, "llama", tmp_path, kv_memory=pages(llm, 4)).cached_tokens == 256


def test_engines_share_a_folder_under_its_limit(make, tmp_path):
    first, second = (make(kv_dir=tmp_path, kv_dir_size="60kB") for _ in range(2))
    for text in range(4):
        for llm in (first, second):
            llm.generate(ids(300, text), **OPTIONS)
    first.close()
    second.close()
    (namespace,) = list_namespaces(tmp_path)
    assert 0 < namespace.bytes <= 60_000 + 10_000  # each of the two may have been writing a page as the other measured
    assert ask(make, "llama", tmp_path).cached_tokens == 0


@pytest.mark.parametrize(("opened", "cleared"), [("link", "model"), ("model", "link"), ("link", "link"), ("copy",) * 2])
def test_pages_are_cleared_by_any_name_of_their_model(make, tmp_path, opened, cleared):
    kv_dir, model = tmp_path / "pages", save_tiny_model(tmp_path / "model")
    (tmp_path / "link").symlink_to(model)
    ask(make, shutil.copytree(model, tmp_path / "first"), kv_dir)
    shutil.copytree(model, tmp_path / "copy")
    ask(make, tmp_path / opened, kv_dir)
    assert list_namespaces(kv_dir)[0].about["model"] == str(tmp_path / "first")
    (tmp_path / opened).rename(tmp_path / "gone")
    cache(Action.CLEAR, str(tmp_path / cleared), kv_dir)
    assert not list_namespaces(kv_dir)


def test_a_folders_pages_are_cleared_however_its_path_is_written(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_model(tmp_path / "model")
    ask(make, "./model/", "pages")
    cache(Action.CLEAR, "another", tmp_path / "pages")
    assert list_namespaces(tmp_path / "pages")[0].pages == 4
    cache(Action.CLEAR, "model", tmp_path / "pages")
    assert not list_namespaces(tmp_path / "pages")
