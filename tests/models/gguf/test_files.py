"""The forms that a GGUF comes in, and the faults that it can have."""

import struct
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFEndian, GGUFReader
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.loading import megabytes
from kvfold import LLM, KvfoldError
from kvfold.models import load_tokenizer, open_files, read_spec
from tests.models.gguf.writing import converted, random_blocks, save_tiny_gguf, write
from tests.models.running import load
from tests.models.test_source import COMMIT, REPO, hub  # noqa: F401 (a fixture)
from tests.tiny_models import TEXT, save_tiny_model, tiny_config

HELLO = [{"role": "user", "content": TEXT}]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf")


def save_split(path):
    save_tiny_gguf(path, split_max_tensors=8)
    return sorted(path.parent.glob(f"{path.stem}-0*"))


def test_everything_comes_from_the_file_even_without_an_extension(tmp_path):
    sampling = {"temp": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "penalty_repeat": 1.1}
    metadata = {f"general.sampling.{key}": value for key, value in sampling.items()} | {"general.file_type": 15}
    blob = save_tiny_gguf(tmp_path / "sha256-0123abcd", metadata=metadata)
    with LLM(blob, threads=1) as llm:
        assert llm.weights == "Q4_K_M"
        assert llm.tokenizer.encode_chat(HELLO) == load_tokenizer(save_tiny_model(tmp_path / "hf")).encode_chat(HELLO)
        assert 2 in llm.engine.model.eos_ids
        expected = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.1}
        assert llm.engine.model.sampling_defaults == expected


def test_a_float_file_is_a_float_checkpoint(tmp_path):
    assert load(save_tiny_gguf(tmp_path / "half.gguf", Type.F16), None).weights == "int8"
    exact = load(save_tiny_gguf(tmp_path / "full.gguf", Type.F32), None)
    folder = load(save_tiny_model(tmp_path / "folder"), None)
    assert all(a.equal(b) for a, b in zip(exact.buffers(), folder.buffers(), strict=True))
    assert exact.sampling_defaults == {"temperature": 0}


def test_speculation_and_the_disk_cache(tmp_path, tiny):
    path, prompt = save_tiny_gguf(tmp_path / "model.gguf", Type.Q8_0), list(range(3, 150))
    replies = []
    for options in ({}, {"speculate": "self"}, {"speculate": "draft", "draft_model": path}):
        with LLM(path, threads=1, kv_dir=tmp_path / "kv", **options) as llm:
            replies.append(llm.generate(prompt, max_tokens=8, ignore_eos=True))
    assert replies[0].token_ids == replies[1].token_ids == replies[2].token_ids
    assert (replies[0].cached_tokens, replies[1].cached_tokens) == (0, 128)
    with pytest.raises(KvfoldError, match="already Q4_0"):
        LLM(tiny, threads=1, speculate="self")


def test_a_rare_type_says_what_widening_costs(tmp_path):
    metadata, tensors = converted("llama", tiny_config(intermediate_size=256))
    tensors["blk.0.ffn_down.weight"] = Type.IQ2_XS, random_blocks(Type.IQ2_XS, 64, 1)
    with pytest.warns(UserWarning, match=r"IQ2_XS.* widened to int5: they take 0 MB, 2.4 times their size"):
        assert load(write(tmp_path / "model.gguf", "llama", metadata, tensors), None).weights == "IQ2_XS"


def test_a_split_set(tmp_path, tiny):
    first, second, third = save_split(tmp_path / "model.gguf")
    assert load(first, None).fingerprint == load(tiny, None).fingerprint
    assert open_files(first).paths() == [first, second, third]
    with pytest.raises(KvfoldError, match=f"not the first part .* give {first.name}"):
        read_spec(second)
    third.replace(second)
    with pytest.raises(KvfoldError, match=f"{second.name} is not part 2"):
        read_spec(first)
    second.unlink()
    with pytest.raises(KvfoldError, match=f"{second.name} is missing"):
        read_spec(first)
    with pytest.raises(KvfoldError, match="one of 3 parts, so its name must end in"):
        read_spec(first.rename(tmp_path / "renamed.gguf"))


def test_a_tag_downloads_only_its_files_and_only_once(hub, tmp_path):  # noqa: F811
    hub.folder = tmp_path / "ggufs"
    hub.folder.mkdir()
    parts = [part.name for part in save_split(hub.folder / "Tiny-Q4_K_M.gguf")]
    for name in ("mmproj-Tiny-Q4_K_M", "Tiny-UD-Q4_K_M", "Tiny-IQ4_XS", "tiny.f16", "other.f16"):
        (hub.folder / f"{name}.gguf").touch()
    with pytest.raises(KvfoldError, match=r"TAG is IQ4_XS, Q4_K_M, UD-Q4_K_M, F16$"):
        read_spec(REPO)
    with pytest.raises(KvfoldError, match="no GGUF file for Q4_K: it has IQ4_XS, Q4_K_M"):
        read_spec(f"{REPO}:Q4_K")
    with pytest.raises(KvfoldError, match=r"several files for F16: .* other\.f16\.gguf, tiny\.f16\.gguf"):
        read_spec(f"{REPO}:F16")

    fingerprint = load(f"{REPO}:q4_k_m", None).fingerprint
    assert hub.sent == parts
    hub.requests.clear()
    assert load(f"{REPO}:{parts[0]}", None, revision=COMMIT).fingerprint == fingerprint
    assert load_tokenizer(f"{REPO}:Q4_K_M").chat_template
    assert hub.requests == []

    (lost,) = tmp_path.glob(f"cache/*/snapshots/*/{parts[1]}")
    lost.resolve().unlink()
    lost.unlink()
    read_spec(f"{REPO}:Q4_K_M")
    assert hub.sent == [*parts, parts[1]]
    assert all(COMMIT in path for path in hub.requests)


def test_a_tag_as_people_write_it(hub, tiny):  # noqa: F811
    for name in ("T-UD-Q4_K_XL", "T-UD-Q8_0", "T-Q8_0", "eagle3-T-Q8_0", "dflash-T-Q8_0", "mtp-T-Q8_0"):
        (hub.folder / f"{name}.gguf").write_bytes(tiny.read_bytes())
    names = {
        f"{REPO}:Q4_K_XL": "T-UD-Q4_K_XL",
        f"hf.co/{REPO}:q4_k_xl": "T-UD-Q4_K_XL",
        f"https://huggingface.co/{REPO}:UD-Q8_0": "T-UD-Q8_0",
        f"{REPO}:Q8_0": "T-Q8_0",
        f"{REPO}:mtp-T-Q8_0.gguf": "mtp-T-Q8_0",
    }
    for _ in range(2):
        hub.requests.clear()
        assert {name: open_files(name).paths()[0].stem for name in names} == names
    assert hub.requests == []


def test_a_new_commit_hides_nothing_that_was_fetched_before(hub, tiny):  # noqa: F811
    for tag in ("Q4_0", "Q8_0"):
        (hub.folder / f"T-{tag}.gguf").write_bytes(tiny.read_bytes())
    for number, name in enumerate(names := (REPO, f"{REPO}:Q4_0", f"{REPO}:Q8_0")):
        hub.commit = str(number) * 40
        read_spec(name)
    hub.requests.clear()
    assert [read_spec(name).family for name in names] == ["llama"] * 3
    assert hub.requests == []


VECTOR = np.ones(64, np.float32)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, '"mamba": kvfold does not read that, only baichuan'),
        ({"metadata": {"general.architecture": "clip"}}, "projector"),
        ({"metadata": {"general.type": "adapter"}}, '"adapter": it is not a model'),
        ({"metadata": {"llama.expert_count": 8}}, "expert_count=8: kvfold does not implement"),
        ({"metadata": {"llama.attention.causal": False}}, "attention.causal=false"),
        ({"metadata": {"llama.block_count": 4000}}, "block_count=4000"),
        ({"metadata": {"llama.embedding_length": None}}, "lacks embedding_length"),
        ({"metadata": {"llama.feed_forward_length": 128}}, r"ffn_gate.weight has shape \[96, 64\]"),
        ({"metadata": {"llama.rope.scaling.factor": 2.0}, "tensors": {"rope_freqs.weight": VECTOR}}, "second way"),
        ({"tensors": {"blk.0.attn_q.scale": VECTOR}}, r"blk.0.attn_q.scale has shape \[64\]"),
        ({"tensors": {"blk.2.attn_norm.weight": VECTOR}}, "blk.2.attn_norm.weight.* no place"),
        ({"tensors": {"blk.1.attn_v.weight": None}}, "lacks blk.1.attn_v.weight"),
        ({"tensors": {"output_norm.weight": VECTOR.astype(np.int32)}}, "output_norm.weight: it is of type I32"),
        ({"endianess": GGUFEndian.BIG, "kind": Type.F32}, "big-endian"),
    ],
)
def test_what_cannot_be_run_is_named(tmp_path, changes, cause):
    with pytest.raises(KvfoldError, match=f"model.gguf.*{cause}") as caught:
        load(save_tiny_gguf(tmp_path / "model.gguf", **changes), None)
    assert caught.value.file == str(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("after", "skip", "number", "cause"),
    [
        (b"GGUF", 4, 2**40, "header counts 1,099,511,627,776 tensors"),
        (b"tokenizer.ggml.tokens", 8, 2**30, "tokenizer.ggml.tokens' counts 1,073,741,824 items"),
        (b"tokenizer.ggml.tokens", 16, 2**30, "tokenizer.ggml.tokens' runs to byte"),
        (b"output_norm.weight", 12, 99, "output_norm.weight' is of type 99"),
        (b"output_norm.weight", 16, 2**40, "output_norm.weight' runs to byte"),
    ],
)
def test_a_wrong_number_is_named(tmp_path, tiny, after, skip, number, cause):
    content = bytearray(tiny.read_bytes())
    struct.pack_into("<Q", content, content.index(after) + len(after) + skip, number)
    (tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(KvfoldError, match=cause):
        read_spec(tmp_path / "model.gguf")


@pytest.fixture(scope="module")
def numbers(tiny):
    """Where the header's counts, types, sizes and offsets are, and where it ends."""
    reader = GGUFReader(tiny)
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    parts = (part for field in fields for part in field.parts[:7] if part.itemsize > 1)
    return [part.ctypes.data - reader.data.ctypes.data for part in parts], int(reader.data_offset)


@pytest.fixture(scope="module")
def warm(tiny):
    """What any first load brings into memory, such as libraries, is not a file's doing."""
    load(files := open_files(tiny), None)
    load_tokenizer(files)


@pytest.mark.skipif(sys.platform != "linux", reason="the peak counts tensors and mapped pages, and comes from /proc")
@settings(max_examples=150)
@given(st.data())
def test_a_mutated_file_loads_or_is_refused_in_little_memory(tiny, numbers, warm, data):
    (places, end), content = numbers, bytearray(tiny.read_bytes())
    cut = data.draw(st.integers(0, 4)) == 0
    if cut:
        del content[data.draw(st.integers(0, len(content) - 32)) :]  # the last bytes may be padding
    else:
        place = data.draw(st.sampled_from(places) | st.integers(0, end))
        number = data.draw(st.integers(0, 40) | st.sampled_from([2**15, 2**20, 2**31 - 1, 2**32 - 1, 2**63]))
        content[place : place + 4 + 4 * (number >= 2**32)] = number.to_bytes(4 + 4 * (number >= 2**32), "little")
    (path := tiny.with_name("mutated.gguf")).unlink(missing_ok=True)  # an earlier one may still be mapped
    path.write_bytes(content)

    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from what is resident now
    before = megabytes("VmRSS")
    try:
        with warnings.catch_warnings(action="ignore"):
            load(files := open_files(path), None)
            load_tokenizer(files)
        assert not cut
    except KvfoldError:
        pass
    assert megabytes("VmHWM") - before < 16
