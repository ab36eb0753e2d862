"""Whether the audio tracks that are not read hold sound that the one being read lacks."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.sources import Samples

_STEP = 0.25  # seconds, over which a track's power is taken
_SILENT = 1e-8  # a power of -80 dB
_FAINT, _STEADY = 1e-4, 4  # Noise stays below -40 dB, and its peak is near its median.
_ALIKE = 0.9  # the correlation between the levels of two mixes of one programme
_PROMINENT, _ABSENT = 1e-2, 1e-3  # shares of power: within 20 dB of the peak, and 30 dB below
_GAINS = 0.2, 2  # with which a track may be mixed into another
_MIXED_IN = 0.9  # the share of a track's energy that must be found in the one that is read
_UNPAIRED = 256  # frames of a track that may wait for those of another
_ALTERNATIVE = Disposition.dub | Disposition.comment | Disposition.visual_impaired


class OtherTracks:
    """Compares all tracks with the one being read, apart from those labelled as alternatives.

    Another mix of one programme has like levels over time. A source that a recorder also keeps
    apart is in the waveform of the mix, whose frames then have the same times.
    """

    def __init__(self, container: InputContainer, chosen: av.AudioStream) -> None:
        tracks = container.streams.audio
        self._numbers = {track.index: number for number, track in enumerate(tracks)}
        self._chosen = chosen.index
        self.compared = {
            track.index
            for track in tracks
            if track is not chosen and track.codec_context and not _is_alternative(track, chosen)
        }
        self.warnings: dict[str, str] = {}
        if len(self.compared) < len(tracks) - 1:
            read = f"only the default, track {self._numbers[chosen.index]}, was read"
            self.warnings["tracks"] = f"of its {len(tracks)} audio tracks, {read}"
        # For each track and each step in time, this has the energy, the count of samples, and the
        # sum of their products with those of the chosen track.
        self._sums = {x: defaultdict[int, Array](lambda: np.zeros(3)) for x in self._numbers}
        self._latest = {x: dict[float | None, Array]() for x in self._numbers}  # by their times

    def decode(self, packet: "av.Packet[Any]") -> None:
        with suppress(av.FFmpegError):
            for frame in packet.decode():
                self.hear(packet.stream, frame)

    def hear(self, track: av.stream.Stream, frame: av.AudioFrame) -> None:
        index, time, samples = track.index, frame.time, samples_of(frame).astype(np.float64)
        step = len(self._sums[index]) if time is None else int(time / _STEP)
        if len(latest := self._latest[index]) == _UNPAIRED:
            del latest[next(iter(latest))]
        with np.errstate(all="ignore"):
            flat, channels = samples.ravel("K"), samples.shape[1]
            latest[time] = samples @ np.full(channels, 1 / channels)
            self._sums[index][step] += flat @ flat / channels, len(samples), 0
            for other in self.compared if index == self._chosen else [index]:
                own, theirs = self._latest[self._chosen].get(time), self._latest[other].get(time)
                if own is not None and theirs is not None and len(own) == len(theirs):
                    self._sums[other][step][2] += own @ theirs

    def fault(self) -> str | None:
        """Describes any sound that the chosen track lacks. Call it after the last packet."""
        steps = sorted({step for each in self._sums.values() for step in each})
        own, _ = self._measured(self._chosen, steps)
        default = f"track {self._numbers[self._chosen]}, the default"
        advice = "choose one with --track, or with track= in Python"
        for index, number in self._numbers.items():
            if index in self.compared:
                if _adds_sound(*self._measured(index, steps), own):
                    return f"its audio track {number} has sound that {default}, lacks: {advice}"
            elif index != self._chosen and not _has_sound(own):
                return f"its audio track {number} was not read, and {default}, is silent: {advice}"
        return None

    def _measured(self, index: int, steps: list[int]) -> tuple[Array, Array]:
        """Returns a track's power in each step, and its gain in the chosen track."""
        sums = np.reshape([self._sums[index].get(step, (0, 0, 0)) for step in steps], (-1, 3))
        energies, counts, products = sums.T
        with np.errstate(all="ignore"):
            return np.nan_to_num(energies / counts), np.nan_to_num(products / energies)


def samples_of(frame: av.AudioFrame) -> Samples:
    """Converts a frame to floats of (frames, channels), with a full scale of 1."""
    values = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    if values.dtype.kind != "f":
        scale = 2.0 ** (1 - 8 * values.itemsize)
        values = np.multiply(values, scale, dtype=np.float32) - (values.dtype.kind == "u")
    return values.astype(np.float32, copy=False)


def _is_alternative(track: av.AudioStream, chosen: av.AudioStream) -> bool:
    """Whether the file calls it a translation or a commentary."""
    languages = {each.language for each in (track, chosen)}
    translated = len(languages) == 2 and not languages & {None, "und"}
    return translated or bool(track.disposition & _ALTERNATIVE)


def _adds_sound(powers: Array, gains: Array, own: Array) -> bool:
    if not _has_sound(powers):
        return False
    if own.max() < _FAINT * powers.max():
        return True
    apart = np.where((_GAINS[0] < gains) & (gains < _GAINS[1]), 0, powers) / powers.max()
    nearby = np.convolve(own / own.max(), np.ones(3))[1:-1]  # The tracks' delays may differ.
    floor = _STEADY * np.quantile(powers, 0.1) / powers.max()
    if ((apart > max(_PROMINENT, floor)) & (nearby < _ABSENT * apart)).any():
        return True
    mixed_in = apart.sum() < (1 - _MIXED_IN) * powers.sum() / powers.max()
    return not (mixed_in or _are_alike(powers, own))


def _has_sound(powers: Array) -> bool:
    peak = powers.max(initial=0)
    return bool(peak > _FAINT or (peak > _SILENT and peak > _STEADY * np.median(powers)))


def _are_alike(one: Array, other: Array) -> bool:
    with np.errstate(all="ignore"):
        same = np.allclose(one, other, rtol=0.1, atol=_SILENT)
        return bool(same or (len(one) > 1 and np.corrcoef(np.sqrt([one, other]))[0, 1] > _ALIKE))
