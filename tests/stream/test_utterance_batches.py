"""A recording's windows go in batches to a model that takes several."""

import numpy as np
import pytest

from support.pipelines import TINY
from support.utterances import RATE, Measure, of_type
from voxloom.stream import Pipeline
from voxloom.stream.utterances import UTTERANCE_MODELS
from voxloom.stream.utterances.base import UtteranceSettings


class Batched(Measure):
    def __init__(self):
        super().__init__()
        self.batches = []

    def many(self, utterances, settings):
        self.batches.append(len(utterances))
        return [list(self(each)) for each in utterances]

    def __call__(self, utterance, settings=None):
        return super().__call__(utterance)


@pytest.fixture
def model(tmp_path, monkeypatch):
    made = Batched()

    class Settings(UtteranceSettings, frozen=True, kw_only=True):
        window_s: float | None = None

        def load(self, locate, threads):
            return made

    monkeypatch.setitem(UTTERANCE_MODELS, "batched", Settings)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "batched.toml").write_text(f'rates = {RATE}\n[decoder]\ntype = "batched"\n')
    return made


def test_batches_give_what_single_windows_give(model):
    speech = np.random.default_rng(0).normal(0, 0.2, (21, 13 * RATE)).astype(np.float32)
    audio = np.pad(speech, ((0, 0), (0, 2 * RATE))).ravel()
    batched, single = (
        of_type(Pipeline.load(f"{TINY}+batched.toml", own).score(audio, RATE).events, "transcript")
        for own in ({}, {"window_s": 30})
    )
    assert model.batches == [8, 3]
    assert len(batched) == len(speech)
    assert batched == single
