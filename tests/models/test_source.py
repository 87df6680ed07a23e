"""Downloads, through the real client from a hub of our own."""

import hashlib
import json
import shutil
import socket
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import HfApi, constants

from kvfold import KvfoldError
from kvfold.models import load_tokenizer, read_spec
from tests.models.running import load
from tests.models.test_adapter import save_adapter
from tests.tiny_models import CHAT_TEMPLATE, save_checkpoint, save_tiny_model, tiny_config, tiny_weights

REPO, COMMIT = "some/model", "c0" * 20


def resolve_only_this_machine(host, *args, resolve=socket.getaddrinfo, **options):
    if host != "127.0.0.1":
        pytest.fail(f"a request was about to go to {host}")
    return resolve(host, *args, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A server of `.folder` as REPO. It notes the paths of all `.requests`, and the names of files `.sent`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            file = server.folder / self.path.rpartition("/")[2]
            if REPO not in self.path:
                self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
            elif "/tree/" in self.path:
                files = server.folder.iterdir()
                tree = [{"type": "file", "path": file.name, "size": file.stat().st_size, "oid": ""} for file in files]
                self.answer(200, json.dumps(tree).encode(), {})
            elif file.exists():
                server.sent += [file.name] * (self.command == "GET")
                self.answer(200, file.read_bytes(), {"ETag": hashlib.sha1(file.read_bytes()).hexdigest()})
            else:
                self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})

        do_HEAD = do_GET

        def answer(self, status, body, headers):
            self.send_response(status)
            for name, value in (headers | {"X-Repo-Commit": server.commit, "Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests, server.sent = save_tiny_model(tmp_path / "repo"), [], []
        server.commit = COMMIT
        endpoint = f"http://127.0.0.1:{server.server_port}"
        api = HfApi(endpoint, token=False)
        download = huggingface_hub.hf_hub_download
        huggingface_hub.close_session()  # an open connection would need no look-up
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(socket, "getaddrinfo", resolve_only_this_machine)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub, "list_repo_tree", api.list_repo_tree)
        snapshot = partial(huggingface_hub.snapshot_download, endpoint=endpoint, token=False)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(download, token=False))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_what_is_needed_is_downloaded_and_only_once(hub, capfd):
    save_checkpoint(hub.folder, tiny_config(), tiny_weights(tiny_config()), shards=2)
    save_checkpoint(hub.folder, tiny_config(), tiny_weights(tiny_config()), pickled=True)
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": 9}')
    for unneeded in ("modeling.py", "vocab.json", "merges.txt"):
        (hub.folder / unneeded).write_text("")
    shards = sorted(file.name for file in hub.folder.glob("model-*"))

    assert read_spec(REPO).family == "llama"
    assert hub.sent == ["config.json"]
    calls = []
    assert load(REPO, progress=lambda *call: calls.append(call)).eos_ids == {2, 9}
    assert hub.sent[1:] == ["generation_config.json", "model.safetensors.index.json", *shards]
    size = sum((hub.folder / shard).stat().st_size for shard in shards)
    done = [done for stage, done, total in calls if (stage, total) == ("download", size)]
    assert done == sorted(done)
    assert done[0] < done[-1] == size
    assert load_tokenizer(REPO).chat_template
    assert hub.sent[5:] == ["tokenizer_config.json", "tokenizer.json"]
    assert capfd.readouterr() == ("", "")

    hub.requests.clear()
    assert load(REPO).fingerprint == load(hub.folder).fingerprint
    assert load_tokenizer(REPO, revision=COMMIT).chat_template
    assert hub.requests == []


def test_an_interrupted_download_is_finished_from_the_same_commit(hub, tmp_path):
    save_checkpoint(hub.folder, tiny_config(), tiny_weights(tiny_config()), shards=2)
    load(REPO)
    (lost,) = tmp_path.glob("cache/*/snapshots/*/model-00002*")
    lost.resolve().unlink()
    lost.unlink()
    hub.requests.clear()
    hub.sent.clear()
    load(REPO)
    assert hub.sent == [lost.name]
    assert all(COMMIT in path for path in hub.requests)


@pytest.mark.parametrize("alone", [False, True])
def test_an_adapter_is_downloaded_once(hub, tmp_path, alone):
    base = save_tiny_model(tmp_path / "base")
    if alone:
        shutil.rmtree(hub.folder)
    expected = load(save_adapter(hub.folder, base)).fingerprint
    for _ in range(2):
        hub.requests.clear()
        assert load(REPO).fingerprint == expected != load(base).fingerprint
        assert load_tokenizer(REPO).chat_template
    assert hub.requests == []


def test_what_the_hub_does_not_have(hub):
    with pytest.raises(KvfoldError, match="some/other is not a folder, and cannot be fetched"):
        read_spec("some/other")
    with pytest.raises(KvfoldError, match="not a name is not a folder"):
        read_spec("not a name")
    (hub.folder / "config.json").rename(hub.folder / "model.q4_0.gguf")
    with pytest.raises(KvfoldError, match=r"no config\.json, but has GGUF files: .* some/model:TAG, where TAG is Q4_0"):
        read_spec(REPO)


def test_whole_weights_are_downloaded_if_the_index_names_shards_that_are_gone(hub):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    expected = load(REPO).fingerprint
    hub.requests.clear()
    assert load(REPO).fingerprint == expected
    assert hub.requests == []


def test_a_shard_with_no_text_tensors_is_neither_downloaded_nor_opened(hub):
    text = tiny_config("mistral")
    tensors = {f"language_model.{name}": tensor for name, tensor in tiny_weights(text).items()}
    save_checkpoint(hub.folder, {"model_type": "mistral3", "text_config": text}, tensors, shards=2)
    index = hub.folder / "model.safetensors.index.json"
    shards = json.loads(index.read_text())["weight_map"] | {"vision_tower.ln_pre.weight": "vision.safetensors"}
    index.write_text(json.dumps({"weight_map": shards}))
    (hub.folder / "vision.safetensors").write_text("opening this would fail")
    assert load(REPO).fingerprint == load(hub.folder).fingerprint
    assert "vision.safetensors" not in hub.sent


def test_a_processors_chat_template_is_the_last_resort(hub):
    (hub.folder / "chat_template.json").write_text('{"chat_template": "the processor"}')
    assert load_tokenizer(hub.folder).chat_template == CHAT_TEMPLATE
    (hub.folder / "tokenizer_config.json").write_text("{}")
    assert load_tokenizer(REPO).chat_template == "the processor"


def test_tekken_is_refused_only_if_there_is_no_other_tokenizer(hub):
    (hub.folder / "tekken.json").write_text("{}")
    assert load_tokenizer(hub.folder).chat_template
    (hub.folder / "tokenizer.json").unlink()
    for source in (REPO, hub.folder):
        with pytest.raises(KvfoldError, match=r"tekken\.json.*tokenizer\.json"):
            load_tokenizer(source)


def fetch_as_another_tool(hub):
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": 9}')
    (hub.folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    (hub.folder / "tokenizer_config.json").write_text("{}")
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(REPO, name)
    hub.sent.clear()


def test_what_another_tool_left_out_is_fetched(hub):
    fetch_as_another_tool(hub)
    for name in (REPO, f"hf.co/{REPO}"):
        hub.requests.clear()
        assert (load(name).eos_ids, load_tokenizer(name).chat_template) == ({2, 9}, CHAT_TEMPLATE)
    assert (hub.sent, hub.requests) == (["generation_config.json", "chat_template.jinja"], [])


def test_offline_a_file_that_may_be_missing_is_named_and_one_that_is_missing_is_an_error(hub, monkeypatch):
    fetch_as_another_tool(hub)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.warns(UserWarning, match="without a generation_config"):
            load(REPO)
        with pytest.warns(UserWarning, match="without a chat template"):
            load_tokenizer(REPO)
    load_tokenizer(REPO)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(KvfoldError, match="cannot be fetched"):
        load(REPO)


def test_a_whole_set_of_shards_beside_an_index_of_another(hub):
    expected, index = load(hub.folder).fingerprint, hub.folder / "model.safetensors.index.json"
    (hub.folder / "model.safetensors").unlink()
    save_checkpoint(hub.folder, tiny_config(), tiny_weights(tiny_config()), shards=2)
    index.write_text(index.read_text().replace("of-00002", "of-00005"))
    for source in (hub.folder, REPO, REPO):
        hub.requests.clear()
        assert load(source).fingerprint == expected
    assert hub.requests == []
    first, second = sorted(hub.folder.glob("model-*"))
    shutil.copy(first, second)
    with pytest.raises(KvfoldError, match="repeats") as caught:
        load(hub.folder)
    assert caught.value.file == str(second)
    second.unlink()
    with pytest.raises(KvfoldError, match=r"of-00005\.safetensors is missing"):
        load(hub.folder)
