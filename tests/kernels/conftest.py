"""Runs each test on the reference and on every C++ path of this machine, or on what KVFOLD_BACKEND names."""

import os
from functools import cache

import pytest
import torch

from kvfold.kernels import get_backend
from tests.kernels.rig import Rig


def pytest_configure(config):
    config.addinivalue_line("markers", "heavy: too big for Triton's interpreter")


def pytest_runtest_setup(item):
    interpreted = os.environ.get("KVFOLD_BACKEND") == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if interpreted and item.get_closest_marker("heavy"):
        pytest.skip("too big for Triton's interpreter")


def pytest_generate_tests(metafunc):
    if "path" in metafunc.fixturenames:
        metafunc.parametrize("path", _isas() if "native" in metafunc.fixturenames else _paths())


@cache
def _isas():
    if os.environ.get("KVFOLD_BACKEND", "cpu") != "cpu":
        return []
    from kvfold.kernels.cpu import supported_isas  # here, because the other back ends run without the extension

    return [isa for isa in supported_isas() if os.environ.get("KVFOLD_ISA", isa) == isa]


def _paths():
    name = os.environ.get("KVFOLD_BACKEND")
    return _isas() if name == "cpu" else [name] if name else ["reference", *_isas()]


@pytest.fixture
def backend(path, monkeypatch):
    """The back end under test. While the test runs it is also what `get_backend` gives."""
    if path in _isas():
        monkeypatch.setenv("KVFOLD_ISA", path)
        return get_backend("cpu", 2)
    monkeypatch.setenv("KVFOLD_BACKEND", path)
    return get_backend("cuda" if path == "triton" and torch.cuda.is_available() else "cpu")


@pytest.fixture
def native(backend):
    """Asking for this confines a test to the C++ paths."""
    return backend


@pytest.fixture
def rig(backend, request):
    return Rig(backend, strided=getattr(request, "param", "dense") == "strided")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)  # the GPU check runs this folder without tests/conftest.py
