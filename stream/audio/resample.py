"""Changing the sample rate of many streams at once, with the same bits for any chunking."""

import functools
import math

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.limits import MAX_INPUT
from voxloom.engine.runtime.turn import filtered
from voxloom.engine.structs import FILTER, GROUP
from voxloom.stream import ragged
from voxloom.stream.errors import StreamError

MIN_RATE, MAX_RATE = 1_000, 768_000
USUAL_RATES = frozenset(
    base << octave
    for base, octaves in [(8_000, 4), (11_025, 6), (12_000, 6)]
    for octave in range(octaves)
)

_REJECTION = 88  # dB that the filter is designed for; short filters fall a little below it
_REACH = 48  # samples of the lower rate on each side of an output, unless that is over 10 ms
_PHASES = 640  # in a sample of the lower rate; a ratio with more interpolates between them
_LONGEST_PERIOD = 1280  # input samples; with `_PHASES`, this covers all the usual rates
_MOST_GROUPS = 64  # in a block, before its last group is left part empty
_BLOCK = 1 << 15  # products at a time, to stay in the cache


class Resampler:
    """A Kaiser-windowed sinc. Output k lies at time `k / target`, so nothing is shifted.

    Compiled code runs it from `words`, and `push` is the reference for that.
    """

    def __init__(self, source: int, target: int, slots: int = 1) -> None:
        common = math.gcd(source, target)
        self._up, self._down = target // common, source // common
        short = self._up <= _PHASES and self._down <= _LONGEST_PERIOD
        most = math.ceil(_PHASES * min(target / source, 1))
        self._phases = self._up if short else min(self._up, most)
        self._filters = _design(source, target, self._phases)
        self._taps = self._filters.shape[1]
        self.held = self._taps // 2  # input samples that an output waits for
        self.history = ragged.History(slots, self._taps - 1)
        self._bands = _bands(source, target) if short else (0, np.zeros(0), np.zeros((0, 0)))
        outputs, starts, bands = self._bands
        words = FILTER.words(
            up=self._up,
            down=self._down,
            taps=self._taps,
            phases=self._phases,
            rows=self._filters.ctypes.data,
            recent=self.history.recent.ctypes.data,
            seen=self.history.seen.ctypes.data,
            groups=len(starts),
            outputs=outputs,
            hop=outputs * self._down // self._up,
            span=bands.shape[1],
            starts=starts.ctypes.data,
            bands=bands.ctypes.data,
        )
        self.words = np.array(words, np.int64)

    def coming(self, slot: int, count: int, last: bool) -> int:
        """Counts the outputs that a stream's next `count` samples will give."""
        seen = self.history.seen.item(slot)
        return int(self._made(seen + count + self.held * last) - self._made(seen))

    def run(self, samples: Array, last: bool = True) -> Array:
        """Does what `push` does for slot 0 alone, in compiled code."""
        return filtered(self.words, samples, self.coming(0, len(samples), last), last)

    def push(self, slots: Array, samples: Array, counts: Array, last: Array) -> tuple[Array, Array]:
        """Returns the outputs that these samples complete, and their counts.

        A stream marked `last` is flushed: n samples give `ceil(n * target / source)` in all.
        """
        firsts = self._made(self.history.seen[slots])
        samples = np.where(abs(samples) < MAX_INPUT, samples, np.nan)  # so that its stream fails
        line, origins = self.history.extend(slots, samples, counts, self.held * last)
        made = self._made(self.history.seen[slots]) - firsts
        origins = origins - self.held + 1  # They now point at the first tap, not at the centre.
        centres, phases = np.divmod(ragged.ramps(firsts, made) * self._down, self._up)
        at = centres + origins.repeat(made)
        windows = ragged.windows(line, self._taps)
        output = np.empty(len(at), np.float32)
        rows = max(_BLOCK // self._taps, 1)
        with np.errstate(all="ignore"):  # Bad values fail their own stream, in the engine.
            for first in range(0, len(at), rows):
                block = slice(first, first + rows)
                products = windows[at[block]]
                products *= self._filter(phases[block])
                # Unlike BLAS, this adds a row in an order that depends on its length alone.
                products.sum(axis=1, out=output[block])
        return output, made

    def _made(self, seen: Array | int) -> Array:
        return np.asarray(-(-np.maximum(seen - self.held, 0) * self._up // self._down))

    def _filter(self, phases: Array) -> Array:
        if self._phases == self._up:
            return self._filters.take(phases, axis=0)
        row, rest = np.divmod(phases * self._phases, self._up)
        below, above = self._filters[row], self._filters[row + 1]
        return np.asarray(below + (above - below) * (rest / self._up).astype(np.float32)[:, None])


def needed(source: int, target: int, outputs: int) -> int:
    """Counts the input samples that it takes to complete so many outputs."""
    if source == target or outputs <= 0:
        return outputs
    return (outputs - 1) * source // target + 1 + _reach(source, target)


def _reach(source: int, target: int) -> int:
    return min(_REACH * source // min(source, target), source // 100)


@functools.lru_cache(maxsize=16)
def _bands(source: int, target: int) -> tuple[int, Array, Array]:
    """Returns the outputs in a block of whole periods, and each group's first input and weights.

    Neighbouring outputs share their inputs, with zero weights at the ends.
    """
    common = math.gcd(source, target)
    up, down = target // common, source // common
    filters, whole = _design(source, target, up), math.lcm(up, GROUP)
    outputs = whole if whole <= _MOST_GROUPS * GROUP else up
    numbers = np.arange(outputs + -outputs % GROUP).reshape(-1, GROUP)
    starts, phases = np.divmod(numbers * down, up)
    taps = (starts - starts[:, :1])[..., None] + np.arange(filters.shape[1])
    weights = np.zeros((*numbers.shape, taps.max() + 1), np.float32)
    np.put_along_axis(weights, taps, filters[phases], 2)
    return outputs, starts[:, 0].copy(), weights.swapaxes(1, 2).copy()


@functools.lru_cache(maxsize=16)
def _design(source: int, target: int, phases: int) -> Array:
    """Row p weighs the inputs round an output that lies `p / phases` of a sample after one."""
    lower = min(source, target)
    reach = _reach(source, target)
    # Kaiser's estimates, in cycles an input sample. The stop band begins at the lower Nyquist.
    transition = (_REJECTION - 7.95) / (14.36 * 2 * reach)
    cutoff = lower / source / 2 - transition / 2
    beta = 0.1102 * (_REJECTION - 8.7)
    distance = np.arange(1 - reach, reach + 1) - np.arange(phases + 1)[:, None] / phases
    filters = np.sinc(2 * cutoff * distance) * np.i0(beta * np.sqrt(1 - (distance / reach) ** 2))
    return np.asarray(filters / filters.sum(axis=1, keepdims=True), np.float32)


def checked_rate(rate: int | None) -> int:
    if not isinstance(rate, int | np.integer) or not MIN_RATE <= rate <= MAX_RATE:
        limits = f"a whole number of hertz from {MIN_RATE:,} to {MAX_RATE:,}"
        raise StreamError("rate", f"the sample rate must be {limits}, not {rate!r}")
    return int(rate)
