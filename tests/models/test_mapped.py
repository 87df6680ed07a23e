"""Weights that are rewritten or cut while a model still reads them."""

import os
import shutil
from dataclasses import replace

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from kvfold import LLM, KvfoldError
from kvfold.models import open_files, save_converted
from kvfold.models.storage.mapped import Watch
from tests.models.gguf.test_architectures import parts
from tests.models.gguf.writing import quantized, write
from tests.models.running import IDS, load, logits
from tests.tiny_models import save_tiny_model


def save(model, out, **options):
    save_converted(out, model.tensors, config=model.config, weights=model.weights, backend=model.backend, **options)
    return out


@pytest.fixture(params=["safetensors", "converted", "gguf", "converted gguf"])
def source(request, tmp_path):
    if "gguf" in request.param:
        architecture, metadata, tensors = parts("gemma4")
        path = write(tmp_path / "model.gguf", architecture, metadata, quantized(tensors, Type.Q8_0))
    else:
        path = save_tiny_model(tmp_path / "model", "gemma4_text", tokenizer=False)
    return save(load(path, None), tmp_path / "out") if "converted" in request.param else path


def rewrite(file):
    """In place, with the same size and the same time of the last write."""
    status, content = file.stat(), file.read_bytes()
    with open(file, "r+b") as weights:
        weights.write(bytes(len(content)))
    while file.stat().st_ctime_ns == status.st_ctime_ns or file.stat().st_mtime_ns != status.st_mtime_ns:
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def cut(file):
    os.truncate(file, 0)


@pytest.mark.parametrize("change", [rewrite, cut])
def test_a_changed_file_is_an_error_wherever_it_would_be_read(source, tmp_path, change):
    files = open_files(source)
    model, (file,) = load(files, None), files.paths()
    change(file)
    for use in (
        logits,
        lambda model: model.fingerprint,
        lambda model: save(model, tmp_path / "new", watch=model.watch),
    ):
        with pytest.raises(KvfoldError, match="rewritten or cut") as caught:
            use(model)
        assert caught.value.file == str(file)
    assert not (tmp_path / "new").exists()


def test_a_cut_that_comes_just_after_the_check_is_an_error_too(source, monkeypatch):
    model = load(source, None)
    monkeypatch.setattr(Watch, "check", lambda self: None)
    cut(open_files(source).paths()[0])
    with pytest.raises(KvfoldError, match="can no longer be read"):
        logits(model)


def test_watching_changes_neither_the_logits_nor_the_fingerprint(source):
    model = load(source, None)
    unwatched = replace(model, watch=None)
    assert torch.equal(logits(model), logits(unwatched))
    assert model.fingerprint == unwatched.fingerprint


def test_a_file_that_is_only_linked_replaced_or_deleted_goes_on_serving(tmp_path):
    model = load(save_tiny_model(tmp_path / "model", "gemma4_text", tokenizer=False))
    file, other, expected = tmp_path / "model/model.safetensors", tmp_path / "other", logits(model, IDS[:4])
    for step in (lambda: other.hardlink_to(file), other.unlink, lambda: file.chmod(0o400), file.unlink, file.touch):
        step()
        assert torch.equal(logits(model, IDS[:4]), expected)


def test_no_page_from_the_new_weights_is_stored_under_the_old_fingerprint(tmp_path):
    folder = save_tiny_model(tmp_path / "model", "gemma4_text", tokenizer=False)
    original = shutil.copytree(folder, tmp_path / "original")
    with LLM(folder, threads=1, kv_dir=tmp_path / "kv") as llm:
        llm.generate(IDS[:70], max_tokens=1)
        rewrite(folder / "model.safetensors")
        with pytest.raises(KvfoldError, match="rewritten or cut"):
            llm.generate(IDS[:200], max_tokens=1)
    with LLM(original, threads=1, kv_dir=tmp_path / "kv") as llm:
        assert llm.generate(IDS[:200], max_tokens=1).cached_tokens == 64


def test_a_file_that_is_rewritten_during_a_load_is_an_error(tmp_path):
    folder = save_tiny_model(tmp_path, tokenizer=False)
    with pytest.raises(KvfoldError, match="rewritten or cut"):
        load(folder, progress=lambda stage, done, total: done == total and rewrite(folder / "model.safetensors"))
