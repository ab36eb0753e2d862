import pytest

from support.gateways import Served, write_models


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    with Served(write_models(tmp_path_factory.mktemp("models"))) as served:
        yield served
