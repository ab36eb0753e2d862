import pytest

from support.data import ROOT
from support.pipelines import place_weights


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The current folder, in which the samples lie as they do in the project's."""
    (tmp_path / "samples").symlink_to(ROOT / "samples")
    monkeypatch.chdir(tmp_path)
    place_weights("silero-vad")
    return tmp_path
