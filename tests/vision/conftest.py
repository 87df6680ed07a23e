import pytest

from tests.vision.tiny import seeing_models


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    return seeing_models(tmp_path_factory)
