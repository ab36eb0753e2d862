"""Several channels as one, without letting a channel of inverted polarity cancel another."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.errors import AudioError

_WINDOW_SECONDS = 0.032
_BINS = 128  # of a window's spectrum, which reach 4 kHz
_FAINTEST = 1e-8  # Below this power of -80 dB, rounding alone can look like inversion.
# Correlations here are 2ab / (a² + b²), which is -1 only if two channels cancel entirely.
_INVERTED, _UNRELATED, _ALIKE = -0.6, -0.2, 0.5
_OPPOSITE_PHASE = -0.45  # Unrelated sounds give 0, with a standard deviation of 0.09.
_PAUSE = 0.1  # A window with less than this share of the recent power is a pause.
_DECAY = 0.98  # of the recent power, in each window


class _Inversion(NamedTuple):
    of: int  # an earlier channel
    power: float  # the pair's recent peak


class Mixer:
    """Gives the mean of the channels, after negating each that is the inverse of another.

    Polarity is judged in fixed windows of 32 ms, so the result does not depend on the sizes of
    the blocks, and less than one window is held back. Give each stream a mixer of its own.
    """

    def __init__(self, rate: int, channels: int) -> None:
        self._window = max(round(rate * _WINDOW_SECONDS), 2 * _BINS) if channels > 1 else 1
        self._held = np.empty((0, channels), np.float32)
        self._averaging = np.full(self._window, 1 / self._window, np.float32)
        self._earlier = np.tri(channels, k=-1, dtype=np.float32)  # marks the channels before each
        self._inverted: dict[int, _Inversion] = {}

    def mix(self, block: Array) -> Array:
        """Takes floats of (frames, channels), and returns the mono float32 that is ready."""
        frames = np.concatenate([self._held, block]) if len(self._held) else block
        ready = len(frames) - len(frames) % self._window
        self._held = frames[ready:].copy()
        return self._mixed(frames[:ready])

    def flush(self) -> Array:
        """Returns what was held back. Call it at the end of the audio."""
        rest, self._held = self._held, self._held[:0]
        padding = (0, -len(rest) % self._window), (0, 0)
        with np.errstate(all="ignore"):
            return self._mixed(np.pad(rest, padding, "mean") if len(rest) else rest)[: len(rest)]

    def mix_all(self, blocks: Iterable[Array]) -> Iterator[Array]:
        """Mixes all of a recording. If its blocks end in a fault, that is raised last."""
        try:
            yield from map(self.mix, blocks)
        except AudioError:
            yield self.flush()
            raise
        yield self.flush()

    def _mixed(self, frames: Array) -> Array:
        channels = frames.shape[1]
        if channels == 1 or not len(frames):
            return np.ascontiguousarray(frames[:, 0], np.float32)
        rows = frames.T.astype(np.float32, order="C")
        with np.errstate(all="ignore"):  # A stream fails later on values that are not finite.
            self._correct(rows.reshape(channels, -1, self._window).swapaxes(0, 1))
            # One order of addition keeps the bits the same for any blocks. A pair rounds only once.
            total = np.add(rows[0], rows[1], dtype=np.float32 if channels == 2 else np.float64)
            for row in rows[2:]:
                total += row
            total /= channels
            return np.asarray(total, np.float32)

    def _correct(self, windows: Array) -> None:
        """Negates the inverted channels of (windows, channels, samples) in place."""
        means = windows @ self._averaging
        products = (windows[:, :, None, None] @ windows[:, None, :, :, None])[..., 0, 0]
        covariances = products / self._window - means[:, :, None] * means[:, None]
        own = covariances.diagonal(axis1=1, axis2=2)
        powers = (own[:, :, None] + own[:, None]) / 2
        correlations = covariances / np.maximum(powers, _FAINTEST) * self._earlier
        suspects = correlations.min(axis=2) < _INVERTED
        if not (self._inverted or suspects.any()):
            return
        for window, correlation, power, suspect in zip(
            windows, correlations, powers, suspects, strict=True
        ):
            self._release(correlation, power)
            for channel in suspect.nonzero()[0].tolist():
                other = int(correlation[channel].argmin())
                if channel not in self._inverted and _is_inverse(window[channel], window[other]):
                    self._inverted[channel] = _Inversion(other, power[channel, other])
            negated = set()
            for channel, inversion in sorted(self._inverted.items()):
                if inversion.of not in negated:
                    negated.add(channel)
                    window[channel] *= -1

    def _release(self, correlation: Array, power: Array) -> None:
        """An inversion lasts through pauses, and ends with the first sound that contradicts it."""
        for channel, (other, recent) in list(self._inverted.items()):
            now = power[channel, other]
            if correlation[channel, other] > (_ALIKE if now < _PAUSE * recent else _UNRELATED):
                del self._inverted[channel]
            else:
                self._inverted[channel] = _Inversion(other, max(now, _DECAY * recent))


def _is_inverse(one: Array, other: Array) -> bool:
    """Whether the phases are opposite at most frequencies (GCC-PHAT at a lag of zero).

    The delay between spaced microphones also opposes a vowel's strongest harmonic, but no others.
    """
    first, second = np.fft.rfft(np.stack([one, other]) * np.hanning(len(one)))[:, 2:_BINS]
    return bool(np.cos(np.angle(first * second.conj())).mean() < _OPPOSITE_PHASE)
