import pytest
import torch


@pytest.fixture(autouse=True)
def _without_gradients():
    """As under `generate`. Tests of gradients turn them back on."""
    with torch.no_grad():
        yield
