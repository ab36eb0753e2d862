import pytest

from support.gateways import Served, write_models
from support.sound import wait_until


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory):
    with Served(write_models(tmp_path_factory.mktemp("models"))) as served:
        yield served


@pytest.fixture
def served(shared_server):
    """Each test waits for its own streams to end, so the next finds an empty server."""
    yield shared_server
    wait_until(lambda: not shared_server.streams())
