"""How far a quantised result is from the float one. Quantising and `voxloom verify` share this."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.engine.runtime.engine import Engine
from voxloom.engine.runtime.runnable import Runnable

# The RMS errors that pass: of a probability's logit, and of other values relative to their spread.
_LOGIT_LIMIT, _RELATIVE_LIMIT = 0.4, 0.05
_MASKED = 1e18

Outputs = dict[str, Array]


class Difference(NamedTuple):
    subject: str  # what was compared
    measure: str
    error: float
    limit: float

    @property
    def share(self) -> float:
        """The error over its limit: above 1, the result is worse than float. NaN is infinite."""
        return math.inf if math.isnan(self.error) else self.error / self.limit

    def __str__(self) -> str:
        return f"{self.subject}: {self.measure} {self.error:.2g} (limit {self.limit:.2g})"


def of_scores(subject: str, ours: Array, truth: Array) -> Difference:
    """Probabilities are compared as logits, in which harm shows even where nothing is detected."""
    if ours.shape != truth.shape:  # one of them failed on the way
        return Difference(subject, "error", math.inf, _RELATIVE_LIMIT)
    if truth.size and all(0 <= x.min() <= x.max() <= 1 for x in (ours, truth)):
        # Scores that reach 0 were clipped or came from a table, so the smallest mean nothing.
        floor = np.where(np.minimum(ours, truth).min(axis=0) > 0, 1e-12, 1e-4)
        by_column = np.sqrt(np.square(_logit(ours, floor) - _logit(truth, floor)).mean(axis=0))
        return Difference(subject, "RMS error of logits", float(by_column.max()), _LOGIT_LIMIT)
    # An offset, as log-likelihoods have, or the huge score of a masked class would hide any error.
    ours, truth = (x[np.abs(truth) < _MASKED] for x in (ours, truth))
    spread = rms(truth - truth.sum() / max(truth.size, 1))
    return of_signal(subject, ours, truth, max(spread, rms(truth) / 10))


def of_signal(subject: str, ours: Array, truth: Array, level: float) -> Difference:
    error = rms(ours - truth) / max(level, 1e-30) if ours.shape == truth.shape else math.inf
    return Difference(subject, "relative RMS error", error, _RELATIVE_LIMIT)


def of_outputs(ours: Outputs, truth: Outputs) -> list[Difference]:
    return [of_scores(f"output {name!r}", ours[name], truth[name]) for name in truth]


def outputs(model: Runnable, utterances: Sequence[Mapping[str, Array]]) -> Outputs:
    """Each output's rows, flushes included."""
    engine, parts = Engine(model), []
    for utterance in utterances:
        engine.reset()
        parts += [engine.run(utterance), engine.flush()]
    return {name: np.concatenate([part[name] for part in parts]) for name in model.outputs}


def rms(x: Array) -> float:
    return math.sqrt(np.square(x, dtype=float).sum() / max(x.size, 1))


def _logit(p: Array, floor: Array) -> Array:
    """Next to 1, float32 resolves little more than a millionth."""
    return np.asarray(np.log((p + floor) / (1 - p + np.maximum(floor, 1e-6))))
