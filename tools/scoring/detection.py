"""How well speech is found: the errors of one set of segments, and of a sweep of thresholds."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import msgspec
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.decoders.base import Layout, Rows, Settings

Segments = Sequence[tuple[float, float]]

_INSTANT = 1e-6  # seconds: an interval no longer than this is a point, and gets no collar


@dataclass(frozen=True)
class Errors:
    """All are in seconds, and leave out the collars."""

    speech: float = 0
    missed: float = 0
    false_alarm: float = 0

    def __add__(self, other: "Errors") -> "Errors":
        return Errors(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def share(self, seconds: float) -> float:
        """Divide by the speech. Where there is none, any error counts as the whole."""
        return seconds / self.speech if self.speech else float(seconds > 0)

    @property
    def rate(self) -> float:
        return self.share(self.missed + self.false_alarm)


def compare(truth: Segments, found: Segments, seconds: float, collar: float) -> Errors:
    """Measure a recording's errors, less a collar of that width on every edge of the truth."""
    true, given = (np.array(each, float).reshape(-1, 2) for each in (truth, found))
    true = true[true[:, 1] - true[:, 0] > _INSTANT]
    collars = true.reshape(-1, 1) + np.array([-collar, collar]) / 2
    edges = np.unique(np.concatenate([true, given, collars, [[0, seconds]]]).clip(0, seconds))

    def covered(spans: Array) -> Array:
        """For each stretch between edges: whether more spans have begun there than have ended."""
        begun, ended = (np.sort(times).searchsorted(edges[:-1], "right") for times in spans.T)
        return np.asarray(begun > ended)

    lengths = np.diff(edges)
    lengths[covered(collars) | (lengths <= _INSTANT)] = 0
    spoken, heard = covered(true), covered(given)
    return Errors(*(float(lengths[x].sum()) for x in (spoken, spoken & ~heard, heard & ~spoken)))


def decode(
    settings: Settings, layout: Layout, threshold: float, scores: Array, seconds: float
) -> Segments:
    """What the model's own decoder finds in a recording's scores, given another threshold."""
    decoder = msgspec.structs.replace(settings, threshold=threshold).create(layout, 1)
    length = math.ceil(round(seconds * layout.rate, 6))  # resampling rounds up
    rows = Rows.of(0, 0, length, scores)
    decoder.open(0, None)
    decoder.decode(rows)
    decoder.finish(rows, 0, len(scores), length)
    return [(x.start, min(x.end, seconds)) for x in rows.events.get(0, []) if x.end is not None]
