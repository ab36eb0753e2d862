import importlib
import re
import sys
import tomllib

import pytest

from support.data import ROOT
from voxloom.stream import extras


def test_advice_names_the_packages_of_every_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extra, needs in project["optional-dependencies"].items():
        if extra != "dev":
            names = " ".join(re.match(r"[\w-]+(==.*)?", need)[0] for need in needs)
            assert extras.advice(extra).endswith(f" -m pip install {names}")


@pytest.mark.parametrize("name", ["livekit", "pipecat"])
def test_an_adapter_without_its_framework_says_how_to_get_it(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=f"`{name}` extra with: .* pip install {name}-"):
        importlib.import_module(f"voxloom.stream.adapters.{name}")
