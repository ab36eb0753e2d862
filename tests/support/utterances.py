"""Utterance stages for tests: one that measures what it hears, and a judge of turns."""

import threading

import numpy as np

from support import ctc, stages
from voxloom.stream import Event, Pipeline, Word
from voxloom.stream.utterances.base import TurnSettings

RATE = ctc.RATE
HUM = 0.035  # the recogniser's blank, which is too faint for the detector


class Measure:
    """Gives a word for each piece of an utterance, spelt as the sum of its samples.

    While `open` is clear, it keeps its answers back.
    """

    def __init__(self):
        self.open, self.heard = threading.Event(), []
        self.open.set()

    def __call__(self, utterance):
        assert self.open.wait(60)
        self.heard.append(utterance)
        edges = [0, *utterance.joins, utterance.duration]
        for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
            piece = utterance.audio[round(start * utterance.rate) : round(end * utterance.rate)]
            word = Word(f"{np.abs(piece).sum(dtype=float):.3f}", start, end, np.float32(0.5))
            yield Event("transcript", start, end, text=word.text, words=(word,))


class Judge(TurnSettings, frozen=True, kw_only=True):
    """It takes a turn to be over once that is long enough."""

    def load(self, locate, threads):
        return lambda heard, _: [Event("turn_end", 0, score=min(heard.duration / 4, 1.0))]


def with_measure(pipeline, measure=None, **settings):
    settings = {"rates": RATE, "transcribes": True} | settings
    return pipeline.with_utterance_stage(measure or Measure(), "measure", settings)


def listed(folder, *names, **settings):
    """`stages.listed`, with "judge" and the recogniser "tones" too. `Judge` must be registered."""
    ctc.write_model(folder)
    (folder / "judge.toml").write_text(f'rates = {RATE}\n[decoder]\ntype = "judge"\n')
    return Pipeline.load(stages.write(folder, *names), settings)


def talk(*parts):
    """Tones for `ctc`, which the tiny detector takes for speech. A number is seconds of silence."""
    sounds = [
        ctc.spoken(x) if isinstance(x, str) else np.full(round(x * RATE), HUM, np.float32)
        for x in parts
    ]
    return np.concatenate(sounds)


def by_stage(events):
    found = {}
    for event in events:
        found.setdefault(event.stage, []).append(event)
    return found


def of_type(events, *types):
    return [event for event in events if event.type in types]
