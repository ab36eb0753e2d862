"""Changing the sample rate of many streams at once, with the same bits for any chunking."""

import functools
import math

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.polyphase import Block, Blocks
from voxloom.stream.runtime import ragged

MIN_RATE, MAX_RATE = 1_000, 768_000

_REJECTION = 88  # dB that the filter is designed for; short filters fall a little below it
_REACH = 48  # samples of the lower rate on each side of an output, unless that is over 10 ms
_PHASES = 640  # A ratio with more phases than this interpolates between them.
_LONGEST_PERIOD = 1280  # input samples; with `_PHASES`, this covers all the usual rates
_BLOCK = 1 << 15  # products at a time, to stay in the cache


class Resampler:
    """A Kaiser-windowed sinc. Output k lies at time `k / target`, so nothing is shifted."""

    def __init__(self, source: int, target: int, slots: int = 1, compiled: bool = True) -> None:
        common = math.gcd(source, target)
        self._up, self._down = target // common, source // common
        self._filters = _design(source, target, min(self._up, _PHASES))
        self._taps = self._filters.shape[1]
        self.held = self._taps // 2  # input samples that an output waits for
        self.history = ragged.History(slots, self._taps - 1)
        self._blocks = None
        if compiled and self._up <= _PHASES and self._down <= _LONGEST_PERIOD:
            self._blocks = Blocks(_block(source, target, self._up, self._down))

    def push(self, slots: Array, samples: Array, counts: Array, last: Array) -> tuple[Array, Array]:
        """The outputs that these samples complete, and their counts.

        A stream marked `last` is flushed: n samples give `ceil(n * target / source)` in all.
        """
        firsts = self._made(slots)
        line, origins = self.history.extend(slots, samples, counts, self.held * last)
        made = self._made(slots) - firsts
        origins = origins - self.held + 1  # of the taps, where it was of the centre
        if self._blocks:
            return self._blocks.run(line, origins, firsts, made), made
        return self._one_by_one(line, origins, firsts, made), made

    def _one_by_one(self, line: Array, origins: Array, firsts: Array, made: Array) -> Array:
        """For a ratio whose period is too long to compile."""
        centres, phases = np.divmod(ragged.ramps(firsts, made) * self._down, self._up)
        at = centres + origins.repeat(made)
        windows = ragged.windows(line, self._taps)
        output = np.empty(len(at), np.float32)
        rows = max(_BLOCK // self._taps, 1)
        with np.errstate(all="ignore"):  # bad values fail their own stream, in the engine
            for first in range(0, len(at), rows):
                block = slice(first, first + rows)
                products = windows[at[block]]
                products *= self._filter(phases[block])
                # Unlike BLAS, this adds a row in an order that depends on its length alone.
                products.sum(axis=1, out=output[block])
        return output

    def _made(self, slots: Array) -> Array:
        usable = np.maximum(self.history.seen[slots] - self.held, 0)
        return np.asarray(-(-usable * self._up // self._down))

    def _filter(self, phases: Array) -> Array:
        if self._up == 1:
            return self._filters[:1]
        if self._up <= _PHASES:
            return self._filters.take(phases, axis=0)
        row, rest = np.divmod(phases * _PHASES, self._up)
        below, above = self._filters[row], self._filters[row + 1]
        return np.asarray(below + (above - below) * (rest / self._up).astype(np.float32)[:, None])


def prepare() -> None:
    """Put the machine code in the cache. It is the same for all the usual rates."""
    Resampler(8_000, 16_000)


@functools.lru_cache(maxsize=16)
def _block(source: int, target: int, up: int, down: int) -> Block:
    return Block(_design(source, target, up), up, down)


@functools.lru_cache(maxsize=16)
def _design(source: int, target: int, phases: int) -> Array:
    """Row p weighs the inputs round an output that lies `p / phases` of a sample after one."""
    lower = min(source, target)
    reach = min(_REACH * source // lower, source // 100)
    # Kaiser's estimates, in cycles an input sample. The stop band begins at the lower Nyquist.
    transition = (_REJECTION - 7.95) / (14.36 * 2 * reach)
    cutoff = lower / source / 2 - transition / 2
    beta = 0.1102 * (_REJECTION - 8.7)
    distance = np.arange(1 - reach, reach + 1) - np.arange(phases + 1)[:, None] / phases
    filters = np.sinc(2 * cutoff * distance) * np.i0(beta * np.sqrt(1 - (distance / reach) ** 2))
    return np.asarray(filters / filters.sum(axis=1, keepdims=True), np.float32)
