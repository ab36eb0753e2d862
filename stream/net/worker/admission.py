"""How much live audio a worker can take: what its warm-up found, corrected by what it measures.

The share of its time that a worker is busy says little, because small batches cost more for each
frame: it can be busy throughout with half the calls that it holds. So each step's time is compared
with that of a warm-up step of the same size, and the ratio scales the cost of a call.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

TARGET = 0.8  # of a core, for live streams. The rest is for jitter, catching up and files
_OVERHEAD = 0.05  # of that rest, for sockets. Many connections take more
_CYCLE = 0.02  # seconds from one step to the next, in a full worker
_INFORMATIVE = 0.5  # of a core. With less to do, a step's time is mostly cold caches


class StepTimes(NamedTuple):
    spent: float  # the seconds that running its live audio took
    expected: float  # the seconds that the warm-up predicts for that
    overhead: float  # the seconds that reading the audio and writing its results took


@dataclass(frozen=True)
class CallCosts:
    """What one pipeline's calls cost on this core, as the warm-up measured it."""

    rates: tuple[int, ...] = (0,)
    shares: tuple[float, ...] = (0.0,)  # of the core, for a call at each rate, in large batches
    batches: tuple[float, ...] = (0.0,)  # seconds of audio in one step
    wastes: tuple[float, ...] = (0.0,)  # the time that each such step takes beyond those shares

    def of_call(self, rate: int) -> float:
        return float(np.interp(rate, self.rates, self.shares))

    def waste(self, audio: float) -> float:
        return float(np.interp(audio, self.batches, self.wastes)) if audio else 0.0


class Admission:
    """Slow steps count at once and fast ones only if they last, as no call can be evicted."""

    def __init__(self) -> None:
        self._averages = _Average(0.5), _Average(3.0)
        self.limit = TARGET  # the most that the live streams' costs may add up to

    @property
    def busy(self) -> float:
        """The share of its time that the worker has lately spent on running admitted streams."""
        return min(self._averages[-1].spent, 1.0)

    def observe(self, now: float, step: StepTimes | None = None) -> None:
        self.limit = min(average.limit_after(now, step) for average in self._averages)


@dataclass
class _Average:
    """A moving average of the steps of about the last `seconds`, as amounts a second."""

    seconds: float
    updated: float = 0.0
    spent: float = 0.0
    expected: float = 0.0
    overhead: float = 0.0
    steps: float = 0.0

    def limit_after(self, now: float, step: StepTimes | None) -> float:
        """Add a step, or only the time that has passed. Returns the limit that follows."""
        kept, self.updated = math.exp(min(self.updated - now, 0) / self.seconds), now
        spent, expected, overhead = step or (0, 0, 0)
        self.spent = self.spent * kept + spent / self.seconds
        self.expected = self.expected * kept + expected / self.seconds
        self.overhead = self.overhead * kept + overhead / self.seconds
        self.steps = self.steps * kept + bool(step) / self.seconds
        if self.expected < 1e-9:
            return TARGET
        trust = min(max(self.spent + self.overhead, self.expected) / _INFORMATIVE, 1) ** 2
        ratio = 1 + (self.spent / self.expected - 1) * trust
        # A fuller worker takes fewer steps. What its sockets cost even then is not for calls.
        overhead = min(self.overhead / self.steps / _CYCLE, self.overhead)
        return max(TARGET - max(overhead - _OVERHEAD, 0), _OVERHEAD) / max(ratio, 1e-3)
