import errno
import itertools
import json
import os
import shutil
import signal
import zlib
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from kvfold import KvfoldError
from kvfold.formats.weight_format import BF16, F32, FP8_E4M3, FP8_E5M2, INT4, INT8, WEIGHT_FORMATS
from kvfold.formats.weights import quantize
from kvfold.kernels import get_backend
from kvfold.models import Matrix, load_tokenizer, open_converted, open_files, pack_matrix, read_spec, save_converted
from kvfold.models.compute import matrix
from kvfold.models.files.converted import companion_files
from kvfold.models.files.staging import staging_folder
from kvfold.models.storage.stored import StoredMatrix
from tests.kernels.schemes import SCHEMES, some_rows
from tests.models.running import load, logits
from tests.tiny_models import FAMILIES, save_tiny_model

GOLDEN = Path(__file__).with_name("golden")
GOLDEN_2 = Path(__file__).with_name("golden_2")
FILE = "kvfold.safetensors"


def convert(source, out, weights="int4"):
    model = load(source, weights)
    files = companion_files(open_files(source))
    save_converted(out, model.tensors, config=model.config, weights=weights, backend=model.backend, files=files)
    return model


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def rewrite(path, old, new):
    """Change the header as a faulty writer would have: with a checksum that matches."""
    data = path.read_bytes()
    assert old in data
    assert len(old) == len(new)
    data = data.replace(old, new, 1)
    path.write_bytes(data[:34] + b"%08x" % zlib.crc32(data[42:]) + data[42:])


@pytest.fixture
def source(tmp_path):
    return save_tiny_model(tmp_path / "source")


@pytest.fixture
def converted(source, tmp_path):
    convert(source, tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("family", "weights"),
    [*((family, "int4") for family in FAMILIES), *(("baichuan", weights) for weights in WEIGHT_FORMATS)],
)
def test_a_converted_model_has_the_same_logits(tmp_path, monkeypatch, family, weights):
    monkeypatch.setattr(matrix, "BLOCK_WEIGHTS", 2048)
    fields = {
        "norm_head": True,
        "tie_word_embeddings": family == "qwen2",
        "intermediate_size": 100,
        "vocab_size": 333,
        "vocab_size_per_layer_input": 333,
    }
    original = convert(save_tiny_model(tmp_path / "source", family, **fields), tmp_path / "out", weights)
    shutil.rmtree(tmp_path / "source")
    model = load(tmp_path / "out", None)
    assert torch.equal(logits(model), logits(original))
    assert (model.weights, model.weight_bytes, model.eos_ids) == (weights, original.weight_bytes, original.eos_ids)
    assert read_spec(tmp_path / "out").saved_weights == weights
    assert load_tokenizer(tmp_path / "out").encode_chat([{"role": "user", "content": "Hello"}])


def golden_floats(rows, columns):
    """The same on every machine, as random numbers might not be."""
    return ((torch.arange(rows * columns) * 7919 % 257 - 128) / 64).view(rows, columns)


def golden_tensors(backend):
    """Some of everything that the format can hold."""
    mixed = pack_matrix(
        backend, golden_floats(18, 40), [(3, format) for format in (F32, BF16, INT8, INT4, FP8_E4M3, FP8_E5M2)]
    )
    table = pack_matrix(backend, golden_floats(5, 32), [(5, INT8)])
    gain = golden_floats(1, 3)[0].bfloat16()
    return {
        "mixed.weight": Matrix(mixed.parts, torch.arange(1, 41) / 16),
        "experts": pack_matrix(backend, golden_floats(6, 32).view(2, 3, 32), [(3, INT4)]),
        "wte.weight": table,
        "lm_head.weight": table,
        "norm.weight": gain,
        "other_norm.weight": gain.view(3),
        "steps": torch.tensor(7),
        "mask": torch.tensor([[True, False, False]]).T,
    }


def test_the_first_golden_model_is_still_read():
    backend = get_backend()
    expected = golden_tensors(backend)
    config, weights, found = open_converted(GOLDEN, backend=backend)
    assert (config, weights, found.keys()) == ({"model_type": "any"}, "int4", expected.keys())
    assert found["lm_head.weight"] is found["wte.weight"]
    for name, item in expected.items():
        if isinstance(item, Matrix):
            assert [part.format for part in found[name].parts] == [part.format for part in item.parts]
            for index in range(item.parts[0].stack):
                assert torch.equal(found[name].dequantize(backend, index), item.dequantize(backend, index))
        else:
            torch.testing.assert_close(found[name], item, rtol=0, atol=0)


def test_the_golden_file_is_as_documented():
    with safe_open(GOLDEN / FILE, "pt") as file:
        metadata = file.metadata()
        codes, scales = file.get_tensor("experts:0:codes"), file.get_tensor("experts:0:scales")
    assert metadata["crc32"] == f"{zlib.crc32((GOLDEN / FILE).read_bytes()[42:]):08x}"
    assert json.loads(metadata["matrices"])["experts"] == {"columns": 32, "parts": ["int4"]}
    assert json.loads(metadata["aliases"]) == {"lm_head.weight": "wte.weight", "other_norm.weight": "norm.weight"}
    numbers = (torch.stack((codes & 15, codes >> 4), -1).flatten(2).float() - 8) * scales
    assert (numbers - golden_floats(6, 32).view(2, 3, 32)).abs().max() <= 0.25


def second_golden_tensors(backend):
    """Some of everything that version 2 added."""
    formats = [SCHEMES[name] for name in ("f16", "int5", "Q4_K", "Q6_K", "MXFP4", "GPTQ8", "FP8")]
    mixed = pack_matrix(backend, golden_floats(7, 40), [(1, format) for format in formats])
    rows = quantize(golden_floats(3, 32), SCHEMES["Q5_1"])
    return {
        "mixed.weight": Matrix(mixed.parts, input_order=(torch.arange(40) * 7 % 40).int()),
        "table.weight": StoredMatrix(rows.format, (3, 32), lambda chosen: some_rows(rows, chosen)),
    }


def test_the_second_golden_model_is_still_read_and_still_written(tmp_path):
    backend = get_backend()
    expected = second_golden_tensors(backend)
    config, weights, found = open_converted(GOLDEN_2, backend=backend)
    assert weights == "Q4_K_M"
    assert torch.equal(found["mixed.weight"].dequantize(backend), expected["mixed.weight"].dequantize(backend))
    assert torch.equal(found["table.weight"].dequantize(), expected["table.weight"].dequantize())
    save_converted(tmp_path, expected, config=config, weights=weights, backend=backend)
    assert contents(tmp_path) == contents(GOLDEN_2)


def test_the_second_golden_file_is_as_documented():
    with safe_open(GOLDEN_2 / FILE, "pt") as file:
        table = json.loads(file.metadata()["matrices"])["table.weight"]
        planes = (file.get_tensor(f"table.weight:0:{name}")[0] for name in ("codes", "high_bits", "scales", "offsets"))
        nibbles, high, scales, offsets = planes
    described = {"name": "Q5_1", "bits": 5, "floats": None, "table": None, "group": 32, "block": None}
    assert table == {"columns": 32, "parts": [described | {"scales": "f16", "offset": "float"}], "shape": [3, 32]}
    column = torch.arange(32)
    codes = (nibbles[:, column // 2] >> column % 2 * 4 & 15) + 16 * (high[:, column // 8] >> column % 8 & 1)
    assert (codes * scales + offsets - golden_floats(3, 32)).abs().max() <= 0.07


def test_a_change_to_any_byte_or_a_cut_anywhere_is_an_error(tmp_path):
    shutil.copytree(GOLDEN, tmp_path, dirs_exist_ok=True)
    data = (GOLDEN / FILE).read_bytes()
    for at in (*range(60), *range(60, len(data), 37), len(data) - 1):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            (tmp_path / FILE).unlink()
            (tmp_path / FILE).write_bytes(damaged)
            with pytest.raises(KvfoldError, match=FILE):
                open_converted(tmp_path, backend=get_backend())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"kvfold":"2"', b'"kvfold":"3"', "format 3.*upgrade"),
        (b'columns\\": 64', b'columns\\": 99', "99 columns"),
        (b'columns\\": 64', b'columns\\": 63', "config.json calls for"),
        (b'columns\\": 64', b'columns\\": []', "damaged"),
        (b'bits\\": 8', b'bits\\": 4', "is not int8"),
        (b'bits\\": 8', b'bits\\": 3', "bits, not 3"),
        (b":0:scales", b":0:scalez", "lacks"),
    ],
)
def test_a_newer_or_inconsistent_file(converted, old, new, message):
    rewrite(converted / FILE, old, new)
    with pytest.raises(KvfoldError, match=message):
        load(converted, None)


def test_what_a_converted_folder_refuses(source, converted):
    with pytest.raises(KvfoldError, match="converted to int4, not int8"):
        load(converted, "int8")
    with pytest.raises(KvfoldError, match="not a converted model"):
        open_converted(source, backend=get_backend())
    (converted / FILE).unlink()
    with pytest.raises(KvfoldError, match=f"has no {FILE}"):
        load(converted, "int4")
    (converted / "config.json").write_text(
        (converted / "config.json").read_text().replace('"version": 2', '"version": 3')
    )
    with pytest.raises(KvfoldError, match=r"format 3.*upgrade"):
        read_spec(converted)


def test_saving_never_harms_another_model_or_a_file(source):
    before = contents(source)
    for out, message in ((source, "did not write"), (source / "config.json", "is a file")):
        with pytest.raises(KvfoldError, match=message):
            convert(source, out)
    assert contents(source) == before


def test_saving_again_replaces_the_model_and_keeps_other_files(converted, tmp_path):
    (converted / "notes.txt").write_text("mine")
    expected = convert(save_tiny_model(tmp_path / "other", "baichuan"), converted, "int8")
    assert torch.equal(logits(load(converted, None)), logits(expected))
    assert contents(converted).keys() == {FILE, "config.json", "notes.txt", "tokenizer.model", "tokenizer_config.json"}


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("name", ["out", "new"])
def test_a_failed_save_leaves_everything_as_it_was(source, converted, tmp_path, monkeypatch, fault, name):
    def fail(_):
        raise fault

    before = sorted(tmp_path.rglob("*")), contents(tmp_path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(KvfoldError if isinstance(fault, OSError) else KeyboardInterrupt):
        convert(source, tmp_path / name, "int8")
    assert (sorted(tmp_path.rglob("*")), contents(tmp_path)) == before


@pytest.mark.parametrize("failing", range(8))
def test_a_replacement_that_fails_part_way_is_undone(converted, tmp_path, monkeypatch, failing):
    other = save_tiny_model(tmp_path / "other", seed=1, eos_token_id=5)
    before, calls, rename = contents(converted), itertools.count(), Path.rename

    def interrupted(source, target):
        if next(calls) == failing:
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        convert(other, converted)
    assert contents(converted) == before


def hidden(folder):
    return list(folder.rglob(".kvfold-*"))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "call", "count"),
    [("new", "fsync", 1), ("out", "fsync", 1), *(("out", "rename", count) for count in (1, 3, 5, 7))],
)
def test_saving_again_after_a_kill_leaves_nothing_hidden(source, converted, tmp_path, name, call, count):
    model, files, expected = load(source, "int4"), companion_files(open_files(source)), contents(converted)
    if (child := os.fork()) == 0:
        try:
            calls, real = itertools.count(), getattr(os, call)
            setattr(
                os, call, lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == count else real(*args)
            )
            save_converted(
                tmp_path / name, model.tensors, config=model.config, weights="int4", backend=model.backend, files=files
            )
        finally:
            os._exit(0)
    assert (os.waitpid(child, 0)[1], len(hidden(tmp_path))) == (signal.SIGKILL, 1)
    convert(source, tmp_path / name)
    assert (hidden(tmp_path), contents(tmp_path / name)) == ([], expected)


def test_only_staging_folders_that_have_no_writer_are_removed(source, tmp_path):
    (tmp_path / f".kvfold-{'0' * 32}.partial").mkdir()  # as the first release left them, with no lock
    (own := tmp_path / ".kvfold-notes.partial").mkdir()
    (link := tmp_path / f".kvfold-{'1' * 32}.partial").symlink_to(source)
    before = contents(source)
    with staging_folder(tmp_path) as busy:
        convert(source, tmp_path / "out")
        assert set(hidden(tmp_path)) == {own, link, busy}
    assert contents(source) == before
