import pytest
import tomli_w

from support import ctc
from support.gateways import Served, write_models
from support.pipelines import TINY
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


@pytest.fixture(scope="package")
def recognisers(tmp_path_factory):
    """A server whose first model only finds speech. "tones" is English, and "laut" is German."""
    folder = tmp_path_factory.mktemp("recognisers")
    labels = [label.upper() for label in ctc.TABLE["decoder"]["labels"]]
    german = ctc.TABLE | {"language": "de", "decoder": {"type": "ctc-beam", "labels": labels}}
    (folder / "laut.toml").write_text(tomli_w.dumps(german))
    models = {"tiny": TINY, "tones": ctc.write_model(folder), "laut": folder / "laut.toml"}
    with Served(models, "--max-upload=1") as served:
        served.models = models
        yield served
