import pytest
import torch

from kvfold.kernels import get_backend
from tests.kernels.rig import Rig


@pytest.fixture
def rig():
    torch.manual_seed(0)
    return Rig(get_backend("cuda" if torch.cuda.is_available() else "cpu"))
