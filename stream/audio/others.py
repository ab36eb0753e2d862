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
_SILENT = 1e-8  # A power of -80 dB.
_FAINT, _STEADY = 1e-4, 4  # Noise stays below -40 dB, and its peak is near its median.
_ALIKE = 0.9  # the correlation between the levels of two mixes of one programme
_ALTERNATIVE = Disposition.dub | Disposition.comment | Disposition.visual_impaired


class OtherTracks:
    """Compares the levels of all tracks over time, apart from those labelled as alternatives."""

    def __init__(self, container: InputContainer, chosen: av.AudioStream) -> None:
        tracks = container.streams.audio
        self._numbers = {track.index: number for number, track in enumerate(tracks)}
        self._chosen, self.count = chosen.index, len(tracks) - 1
        self.compared = {
            track.index
            for track in tracks
            if track is not chosen and track.codec_context and not _is_alternative(track, chosen)
        }
        # For each track and each step in time, this has the energy and the count of samples.
        self._energies = {
            index: defaultdict[int, Array](lambda: np.zeros(2)) for index in self._numbers
        }

    def decode(self, packet: "av.Packet[Any]") -> None:
        with suppress(av.FFmpegError):
            for frame in packet.decode():
                self.hear(packet.stream, frame)

    def hear(self, track: av.stream.Stream, frame: av.AudioFrame) -> None:
        samples, steps = samples_of(frame), self._energies[track.index]
        step = len(steps) if frame.time is None else int(frame.time / _STEP)
        steps[step] += np.square(samples, dtype=np.float64).sum(), samples.size

    def fault(self) -> str | None:
        """Call it once all packets have been heard."""
        steps = sorted({step for each in self._energies.values() for step in each})
        own = self._powers(self._chosen, steps)
        default = f"track {self._numbers[self._chosen]}, the default"
        advice = "choose one with --track, or with track= in Python"
        for index, number in self._numbers.items():
            if index in self.compared:
                powers = self._powers(index, steps)
                if _has_sound(powers) and not _are_alike(powers, own):
                    return f"its audio track {number} has sound that {default}, lacks: {advice}"
            elif index != self._chosen and not _has_sound(own):
                return f"its audio track {number} was not read, and {default}, is silent: {advice}"
        return None

    def warning(self) -> str | None:
        if len(self.compared) == self.count:
            return None
        read = self._numbers[self._chosen]
        return f"of its {self.count + 1} audio tracks, only the default, track {read}, was read"

    def _powers(self, index: int, steps: list[int]) -> Array:
        sums = np.reshape([self._energies[index].get(step, (0, 0)) for step in steps], (-1, 2))
        return np.asarray(np.nan_to_num(sums[:, 0] / np.maximum(sums[:, 1], 1)))


def samples_of(frame: av.AudioFrame) -> Samples:
    """Floats of (frames, channels), with a full scale of 1."""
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


def _has_sound(powers: Array) -> bool:
    peak = powers.max(initial=0)
    return bool(peak > _FAINT or (peak > _SILENT and peak > _STEADY * np.median(powers)))


def _are_alike(one: Array, other: Array) -> bool:
    with np.errstate(all="ignore"):
        same = np.allclose(one, other, rtol=0.1, atol=_SILENT)
        return bool(same or (len(one) > 1 and np.corrcoef(np.sqrt([one, other]))[0, 1] > _ALIKE))
