"""Model folders, as they are found in the field."""

import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from kvfold import LLM, KvfoldError
from kvfold.formats.weight_format import F32, INT4, INT8, WEIGHT_FORMATS
from kvfold.kernels import get_backend
from kvfold.models import Matrix, build_model, read_spec, requantize, weight_bytes
from kvfold.models.compute import matrix
from kvfold.models.storage import fingerprint
from tests.models.running import kl, load, logits
from tests.tiny_models import save_checkpoint, save_tiny_model, tiny_config, tiny_weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CONFIG = tiny_config()
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
LAYER = "model.layers.1."


def build(config=CONFIG, tensors=None, weights="f32", **options):
    return build_model(config, tensors or tiny_weights(config), backend=get_backend(), weights=weights, **options)


def formats(model, name):
    return [part.format for part in model.tensors[name].parts]


@pytest.mark.parametrize("pickled", [False, True], ids=["safetensors", "bin"])
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_every_file_layout_gives_the_same_model(tmp_path, pickled, shards, dtype):
    tensors = {name: tensor.to(dtype) for name, tensor in tiny_weights(CONFIG).items()}
    save_checkpoint(tmp_path, CONFIG, tensors, shards=shards, pickled=pickled)
    expected = build(tensors={name: tensor.float() for name, tensor in tensors.items()}, weights="int4")
    assert load(tmp_path, "int4").fingerprint == expected.fingerprint


def test_a_bin_file_from_before_archives(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    torch.save(tiny_weights(CONFIG), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    assert load(tmp_path).fingerprint == build().fingerprint


def test_blocks_of_rows_give_the_same_weights_as_whole_matrices(monkeypatch):
    config = tiny_config("deepseek_v3", vocab_size=333)
    whole = build(config, weights="int4")
    monkeypatch.setattr(matrix, "BLOCK_WEIGHTS", 1)
    assert build(config, weights="int4").fingerprint == whole.fingerprint


@pytest.mark.parametrize(("weights", "limit"), [("bf16", 0.001), ("int8", 0.01), ("fp8_e4m3", 0.1), ("int4", 0.5)])
def test_quantized_weights_stay_close(weights, limit):
    assert 0 < kl(logits(build()), logits(build(weights=weights))) < limit


@pytest.mark.parametrize("weights", WEIGHT_FORMATS)
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_the_spec_predicts_the_size(family, weights):
    model = build(tiny_config(family, v_head_dim=32, qk_nope_head_dim=32, n_routed_experts=16), weights=weights)
    assert model.weight_bytes == pytest.approx(weight_bytes(model.spec, weights), rel=0.05)


def test_int4_keeps_the_sensitive_matrices_wider():
    llama, baichuan, moe = (build(tiny_config(name), weights="int4") for name in ("llama", "baichuan", "qwen3_moe"))
    wide = {name for name, item in llama.tensors.items() if isinstance(item, Matrix) and item.parts[0].format.bits > 4}
    assert wide == {EMBEDDING, HEAD, *(f"model.layers.{layer}.self_attn.v_proj.weight" for layer in (0, 1))}
    assert formats(baichuan, LAYER + "self_attn.W_pack.weight") == [INT4, INT4, INT8]
    assert formats(moe, LAYER + "mlp.gate.weight") == [F32]


def test_packed_matrices_are_shared_and_exact_ones_are_not_rounded():
    first = build(weights="int4", exact={HEAD})
    second = build(tensors=first.tensors, weights="int4")
    assert torch.equal(first.tensors[HEAD].dequantize(first.backend), tiny_weights(CONFIG)[HEAD])
    assert all(second.tensors[name] is item for name, item in first.tensors.items() if isinstance(item, Matrix))


@pytest.mark.parametrize("family", ["baichuan", "deepseek_v3"])
def test_requantizing_gives_what_loading_would_and_shares_the_rest(family):
    exact, int8, int4 = (build(tiny_config(family), weights=weights) for weights in ("f32", "int8", "int4"))
    down = "model.layers.0.mlp.down_proj.weight"
    assert torch.equal(requantize(exact, "int4").tensors[down].parts[0].data, int4.tensors[down].parts[0].data)
    draft = requantize(int8, "int4")
    assert draft.weight_bytes == int4.weight_bytes
    assert draft.tensors[EMBEDDING].parts == int8.tensors[EMBEDDING].parts
    assert draft.fingerprint != int8.fingerprint


class TestTiedEmbeddings:
    config = tiny_config(tie_word_embeddings=True)
    tensors = tiny_weights(config)

    @pytest.mark.parametrize("present", [(EMBEDDING,), (HEAD,), (EMBEDDING, HEAD)])
    def test_are_stored_once(self, tmp_path, present):
        tensors = dict(self.tensors)
        table = tensors.pop(EMBEDDING)
        model = load(save_checkpoint(tmp_path, self.config, tensors | {name: table.clone() for name in present}))
        untied = build(CONFIG, self.tensors | {HEAD: table})
        assert torch.equal(logits(model), logits(untied))
        assert model.weight_bytes == untied.weight_bytes - table.nbytes

    def test_a_head_that_differs_is_kept_with_a_warning(self, tmp_path):
        tensors = self.tensors | {HEAD: self.tensors[EMBEDDING].flip(0)}
        with pytest.warns(UserWarning, match="lm_head.weight.*differs"):
            model = load(save_checkpoint(tmp_path, self.config, tensors))
        assert torch.equal(logits(model), logits(build(CONFIG, tensors)))

    def test_a_checkpoint_of_the_bare_decoder(self):
        bare = {name.removeprefix("model."): tensor for name, tensor in self.tensors.items()}
        assert build(self.config, bare).fingerprint == build(self.config).fingerprint


@pytest.mark.parametrize("pickled", [False, True], ids=["safetensors", "bin"])
@pytest.mark.parametrize("kept", [None, 0, 5, 200, -1], ids=str)
def test_a_missing_or_cut_off_shard_is_named(tmp_path, pickled, kept):
    save_checkpoint(tmp_path, CONFIG, tiny_weights(CONFIG), shards=3, pickled=pickled)
    (shard,) = tmp_path.glob("*00002-of*")
    if kept is None:
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(KvfoldError, match=shard.name):
        load(tmp_path)


def test_the_index_is_followed(tmp_path):
    tensors, others = tiny_weights(CONFIG), tiny_weights(CONFIG, seed=1)
    save_checkpoint(tmp_path, CONFIG, tensors, shards=2)
    save_checkpoint(tmp_path, CONFIG, others, pickled=True)
    for stray in ("model.safetensors", "consolidated.safetensors", "model-00003-of-00002.safetensors"):
        save_file(others, tmp_path / stray)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    for shard in set(index.values()):  # each also holds stale copies of the other's tensors
        save_file(others | {name: tensors[name] for name in index if index[name] == shard}, tmp_path / shard)
    assert load(tmp_path).fingerprint == build().fingerprint


@pytest.mark.parametrize("pickled", [False, True], ids=["safetensors", "bin"])
def test_whole_weights_beside_an_index_whose_shards_are_gone(tmp_path, pickled):
    save_checkpoint(tmp_path, CONFIG, tiny_weights(CONFIG, seed=1), shards=2, pickled=pickled)
    for shard in tmp_path.glob("*-of-*"):
        shard.unlink()
    assert (
        load(save_checkpoint(tmp_path, CONFIG, tiny_weights(CONFIG), pickled=pickled)).fingerprint
        == build().fingerprint
    )


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [({HEAD: "../model.safetensors"}, "same folder"), ([], "weight_map"), ({"other": "model.safetensors"}, "other")],
)
def test_a_bad_index(tmp_path, weight_map, message):
    save_tiny_model(tmp_path, tokenizer=False)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(KvfoldError, match=message):
        load(tmp_path)


def test_a_pickle_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps({HEAD: Payload()}, protocol=2))
    with pytest.raises(KvfoldError, match=r"pytorch_model\.bin"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", [LAYER + "mlp.experts.3.up_proj.weight", LAYER + "self_attn.q_norm.weight", HEAD])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensor: None, "lacks"),
        (lambda tensor: tensor[1:], "shape"),
        (lambda tensor: tensor.to(torch.int8), "int8"),
        (lambda tensor: tensor.to(torch.float8_e4m3fn), "float8"),
        (lambda tensor: tensor.index_fill(0, torch.tensor(3), torch.nan), "NaN"),
    ],
    ids=["missing", "shape", "int8", "fp8", "nan"],
)
def test_a_bad_tensor_is_named(name, spoil, message):
    config = tiny_config("qwen3_moe")
    tensors = tiny_weights(config)
    tensors[name] = spoil(tensors[name])
    with pytest.raises(KvfoldError, match=message) as error:
        build(config, tensors, "int8")
    assert name.partition(".3.")[0] in str(error.value)


def test_tensors_that_the_config_does_not_explain_are_reported():
    with pytest.warns(UserWarning, match=r"8 tensors.*k_proj\.bias"):
        build(CONFIG, tiny_weights(tiny_config(attention_bias=True)))
    with_prediction_layer = tiny_weights(tiny_config("deepseek_v3", num_hidden_layers=3))
    assert len(build(tiny_config("deepseek_v3"), with_prediction_layer).spec.layers) == 2


def test_what_is_not_a_model_folder(tmp_path):
    def refused(source, message, **options):
        with pytest.raises(KvfoldError, match=message):
            load(source, **options)

    refused(tmp_path / "absent", "no folder")
    refused("./absent", "no folder")
    refused(None, "hub name or a folder")
    refused(tmp_path, "no config.json")
    (tmp_path / "model-Q4_0.gguf").write_bytes(b"GGUF")
    refused(tmp_path, "give the path of one, of model-Q4_0.gguf")
    refused(tmp_path / "model-Q4_0.gguf", "revision", revision="main")
    refused(tmp_path / "absent.gguf", "no file")
    for text in ("", "{", "[]", "[" * 100_000):
        (tmp_path / "config.json").write_text(text)
        refused(tmp_path, "cannot read .*config.json")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    refused(tmp_path, "no model.safetensors.*GGUF")
    refused(tmp_path / "config.json", "give the folder")
    refused(tmp_path, "revision", revision="main")
    refused(tmp_path, "use 'int4'", weights="sym_int4")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    expected = read_spec(save_tiny_model(tmp_path, tokenizer=False))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG, indent=2), encoding, newline="\r\n")
    assert read_spec(tmp_path) == expected


def test_the_generation_config(tmp_path):
    def with_generation(**fields):
        (tmp_path / "generation_config.json").write_text(json.dumps(fields))
        return load(tmp_path)

    plain = load(save_tiny_model(tmp_path, tokenizer=False))
    assert (plain.eos_ids, plain.sampling_defaults) == ({2}, {"temperature": 0})
    shaped = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}
    model = with_generation(eos_token_id=[7, 9], do_sample=True, max_new_tokens=99, num_beams=1, **shaped)
    assert (model.eos_ids, model.sampling_defaults) == ({2, 7, 9}, shaped | {"max_tokens": 99})
    assert with_generation(temperature=0.7).sampling_defaults == {"temperature": 0}
    with pytest.warns(UserWarning, match="no_repeat_ngram_size=3"):
        with_generation(no_repeat_ngram_size=3)
    with pytest.raises(KvfoldError, match=r"generation_config\.json has eos_token_id"):
        with_generation(eos_token_id="</s>")
    assert with_generation(top_p=0).sampling_defaults["top_p"] == 0
    with pytest.raises(KvfoldError, match=r"generation_config\.json has top_p=95"):
        with_generation(top_p=95)


def test_suppressed_tokens_are_drawn_only_if_a_request_biases_them(tmp_path):
    with LLM(save_tiny_model(tmp_path)) as llm:
        first, second, third = llm.logits([5])[0].topk(3).indices.tolist()
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": [first, 10**6]}))
    with LLM(tmp_path) as llm:
        for bias, expected in ((None, second), ({}, second), ({second: -100}, third), ({first: 0}, first)):
            assert llm.generate([5], max_tokens=1, logit_bias=bias).token_ids == [expected]


def test_progress_rises_to_its_total(tmp_path):
    calls = []
    load(save_tiny_model(tmp_path, tokenizer=False), progress=lambda *call: calls.append(call))
    stages, done, totals = zip(*calls, strict=True)
    assert (set(stages), set(totals)) == ({"quantize"}, {done[-1]})
    assert list(done) == sorted(set(done))


def test_the_fingerprint_follows_the_contents_and_is_remembered(tmp_path, monkeypatch):
    digests, digest = [], fingerprint._digest
    monkeypatch.setattr(fingerprint, "user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setattr(fingerprint, "_digest", lambda *args: digests.append(1) or digest(*args))
    folder = save_tiny_model(tmp_path / "model", tokenizer=False)
    monkeypatch.setattr(fingerprint, "_SETTLED_NS", 10**15)
    first = load(folder).fingerprint
    assert not (tmp_path / "kvfold").exists()  # the files are too young to be trusted

    monkeypatch.setattr(fingerprint, "_SETTLED_NS", -(10**15))
    assert [load(folder).fingerprint for _ in range(3)] == [first] * 3
    assert len(digests) == 2
    others = {load(folder, weights).fingerprint for weights in ("int8", "fp8_e4m3", "fp8_e5m2")}
    others.add(load(save_tiny_model(folder, tokenizer=False, rope_theta=999)).fingerprint)

    file = folder / "model.safetensors"
    load(save_tiny_model(folder, tokenizer=False)).fingerprint  # noqa: B018
    status = file.stat()
    with open(file, "r+b") as weights:  # the same path, inode, size and modification time
        weights.seek(-3, os.SEEK_END)
        weights.write(b"\x01")
    while file.stat().st_ctime_ns == status.st_ctime_ns or file.stat().st_mtime_ns != status.st_mtime_ns:
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    others.add(load(folder).fingerprint)
    assert len(others - {first}) == 5


def test_loading_imports_nothing_slow(tmp_path):
    script = (
        "import sys; from kvfold import kernels, models; "
        "models.Decoder(models.load_model(sys.argv[1], backend=kernels.get_backend()), 8); "
        "models.load_tokenizer(sys.argv[1]).encode_chat([{'role': 'user', 'content': 'Hello'}]); "
        "print(*{'transformers', 'huggingface_hub', 'torch._dynamo'} & sys.modules.keys())"
    )
    result = subprocess.run([sys.executable, "-c", script, save_tiny_model(tmp_path)], capture_output=True, check=True)
    assert (result.stdout.strip(), result.stderr) == (b"", b"")
