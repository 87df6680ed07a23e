"""A file's pages are let go as its weights are read."""

import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from kvfold.formats.weight_format import INT8
from kvfold.kernels import get_backend
from kvfold.models.compute.matrix import pack_weight
from kvfold.models.files.checkpoint import read_safetensors
from kvfold.models.storage import mappings


def resident_bytes(path):
    sizes = re.findall(rf"{re.escape(str(path))}\n.*?^Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S | re.M)
    assert sizes
    return 1024 * sum(map(int, sizes))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_pages_go_while_a_matrix_is_read_and_come_back_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(mappings, "_LEAST_STRIDE", 1)
    monkeypatch.setattr(mappings, "_SWEEPS", 2**40)
    path, seen = tmp_path / "model.safetensors", []
    saved = {"matrix": torch.randn(16, 1024).repeat(512, 1), "empty": torch.zeros(0, 3), "one": torch.tensor(2).short()}
    save_file(saved, path)
    tensors, _ = read_safetensors(path)

    def prepare(rows, _):
        seen.append(resident_bytes(path))
        return rows

    pack_weight(get_backend(), INT8, [tensors["matrix"]], prepare)
    assert len(seen) == 8
    assert max(seen) < saved["matrix"].nbytes / 4
    assert all(torch.equal(tensors[name], tensor) for name, tensor in saved.items())
    assert resident_bytes(path) >= saved["matrix"].nbytes
