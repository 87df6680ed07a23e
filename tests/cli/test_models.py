import json
import shlex
import shutil
import socket

import pytest
from huggingface_hub import constants

from kvfold.models.files import ollama
from tests.models.gguf.writing import save_tiny_gguf
from tests.models.stores import pulled, write

COMMIT = "c" * 40


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return save_tiny_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf").read_bytes()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(ollama, "STORES", ollama.STORES[:1])
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("the network was used"))
    return tmp_path


def on_hub(home, name, files, ref="main", commit=COMMIT):
    repo = home / "hub" / f"models--{name.replace('/', '--')}"
    write(repo / "refs" / ref, commit.encode())
    (repo / "snapshots" / commit).mkdir(parents=True)
    for number, (file, content) in enumerate(files.items()):
        write(repo / "blobs" / f"{commit}{number}", content)
        (repo / "snapshots" / commit / file).symlink_to(f"../../blobs/{commit}{number}")


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_every_name_that_is_printed_runs(kvfold, home, tiny, gguf, monkeypatch):
    on_hub(home, "me/float", files_of(tiny))
    on_hub(home, "me/pinned", files_of(tiny), ref="v1")
    on_hub(home, "me/gguf", dict.fromkeys(["a-Q4_0.gguf", "a-Q5_0.gguf"], gguf), commit="b" * 40)
    on_hub(home, "me/gguf", dict.fromkeys(["a-Q4_0.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf", "mmproj-F16.gguf"], gguf))
    pulled(home / ".ollama/models", "registry.ollama.ai/library/tiny/1b", model=gguf, license=b"Free")
    pulled(home / "disk", "hf.co/me/tiny/Q4_0", model=gguf)
    monkeypatch.setenv("OLLAMA_MODELS", str(home / "disk"))
    write(home / ".lmstudio/models/me/tiny/tiny.gguf", gguf)
    write(home / ".lmstudio-home-pointer", f"{home}/moved\n".encode())
    write(home / "moved/settings.json", {"downloadsFolder": str(home / "my models")})
    shutil.copytree(tiny, home / "my models/me/mlx")
    rows = [shlex.split(line) for line in kvfold("models").out.splitlines()[1:]]
    assert [row[0] for row in rows] == [
        "me/float",
        "me/gguf:a-Q8_0.gguf",
        "me/gguf:b-Q8_0.gguf",
        "me/gguf:Q4_0",
        "me/gguf:Q5_0",
        f"~/hub/models--me--pinned/snapshots/{COMMIT}",
        "ollama:hf.co/me/tiny:Q4_0",
        "ollama:tiny:1b",
        "~/.lmstudio/models/me/tiny/tiny.gguf",
        "~/my models/me/mlx",
    ]
    for name, *_, verdict in rows:
        ran = kvfold("run", "Hi", "--max-tokens", 1, "--temperature", 0, "--threads", 1, "-m", name)
        assert (verdict, ran.status) == ("yes", 0), ran.err
    sizes = {model["name"]: model["bytes"] for model in json.loads(kvfold("models", "--json").out)["models"]}
    assert sizes["me/float"] == sum(map(len, files_of(tiny).values()))
    assert (sizes["me/gguf:Q4_0"], sizes["ollama:tiny:1b"]) == (len(gguf), len(gguf) + 4)


def test_a_model_that_does_not_run_says_why(kvfold, home, tiny, gguf):
    config, store = json.loads((tiny / "config.json").read_text()), home / ".ollama/models"
    on_hub(home, "me/t5", {"config.json": {"model_type": "t5"}})
    on_hub(home, "me/planned", {"config.json": config})
    on_hub(home, "me/hqq", {"config.json": config | {"quantization_config": {"quant_method": "hqq"}}})
    on_hub(home, "me/tokenizer", {"tokenizer.json": {}})
    on_hub(home, "me/lora", {"adapter_config.json": {"peft_type": "LORA", "base_model_name_or_path": "me/base"}})
    pulled(store, "registry.ollama.ai/library/cut/latest", model=gguf[:999])
    pulled(store, "registry.ollama.ai/library/big/cloud")
    pulled(store, "registry.ollama.ai/me/tuned/latest", model=gguf, adapter=b"LoRA")
    write(store / "manifests/registry.ollama.ai/library/broken/latest", b"{")
    causes = {
        "me/t5": "does not run model_type 't5'",
        "me/planned": "not all downloaded",
        "me/hqq": "quantized with hqq, which kvfold does not read",
        "me/tokenizer": "it has no config.json",
        "me/lora": "adapter of me/base, which is not downloaded",
        "ollama:cut:latest": "cut off",
        "ollama:big:cloud": "no GGUF",
        "ollama:me/tuned:latest": "has an adapter",
        "ollama:broken:latest": "cannot read",
    }
    verdicts = {line.split()[0]: line.partition(" no: ")[2] for line in kvfold("models").out.splitlines()[1:]}
    assert {name: cause if cause in verdicts[name] else verdicts[name] for name, cause in causes.items()} == causes
    kvfold("run", "Hi", "-m", "ollama:Me/Tuned").assert_refused("has an adapter")
    kvfold("run", "Hi", "-m", "ollama:other").assert_refused("has not pulled other")


def test_tensors_and_tokenizers_are_checked_too(kvfold, home, tiny):
    files, config = files_of(tiny), json.loads((tiny / "config.json").read_text())
    kvfold("convert", home / "converted", "-m", tiny, "--threads", 1)
    converted = files_of(home / "converted")
    on_hub(home, "me/converted", converted)
    wider = json.loads(converted["config.json"]) | {"intermediate_size": 128}
    on_hub(home, "me/wider", converted | {"config.json": wider})
    on_hub(home, "me/deeper", files | {"config.json": config | {"num_hidden_layers": 3}})
    on_hub(home, "me/cut", files | {"model.safetensors": files["model.safetensors"][:-9]})
    on_hub(home, "me/mute", {name: files[name] for name in ("config.json", "model.safetensors")})
    on_hub(home, "me/garbled", files | {"tokenizer.json": b"{"})
    on_hub(home, "me/template", files | {"chat_template.jinja": b"{% if %}"})
    on_hub(home, "me/sampling", files | {"generation_config.json": {"top_p": 7}})
    odd = {"Q4_0": {"metadata": {"tokenizer.ggml.pre": "new"}}, "Q5_0": {"tensors": {"blk.1.attn_v.weight": None}}}
    on_hub(home, "me/gguf", {f"{tag}.gguf": save_tiny_gguf(home / "m.gguf", **odd[tag]).read_bytes() for tag in odd})
    causes = {
        "me/converted": "yes",
        "me/wider": "is packed in parts of shape",
        "me/deeper": "lacks model.layers.2.",
        "me/cut": "no: cannot read model.safetensors",
        "me/mute": "no tokenizer",
        "me/garbled": "cannot read the tokenizer",
        "me/template": "template",
        "me/sampling": "top_p=7",
        "me/gguf:Q4_0": 'no: the GGUF has tokenizer.ggml.pre="new"',
        "me/gguf:Q5_0": "no: it lacks blk.1.attn_v.weight",
    }
    verdicts = {line.split()[0]: line.partition(" hub ")[2] for line in kvfold("models").out.splitlines()[1:]}
    assert {name: cause if cause in verdicts[name] else verdicts[name] for name, cause in causes.items()} == causes
    assert "smollm" not in verdicts["me/gguf:Q4_0"]
    assert "smollm" in kvfold("models", "--json").out


def test_a_machine_with_no_models(kvfold):
    assert "There are no models" in kvfold("models").out
    assert json.loads(kvfold("models", "--json").out) == {"models": []}
