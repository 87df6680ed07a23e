import pytest

from tests.server.scripted_model import save_scripted_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_scripted_model(tmp_path_factory.mktemp("scripted"))
