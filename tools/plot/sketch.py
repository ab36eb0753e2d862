"""What a picture needs of a stream, gathered in constant memory however long the stream is."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import Event

COLUMNS = 4096  # the most that are kept of anything: over two for each pixel


class Columns:
    """Rows over time. Whenever there are too many, neighbours are merged in pairs."""

    def __init__(self, merge: np.ufunc) -> None:
        self._merge = merge
        self.values = np.empty((0, 0), np.float32)
        self.rows, self.span = 0, 1  # in all, and in each column but the last

    def add(self, rows: Array) -> None:
        if not rows.size:
            return
        while self.rows + len(rows) > COLUMNS * self.span:
            self.span *= 2
            if self.rows:
                self.values = self._merge.reduceat(self.values, range(0, len(self.values), 2))
        room = -self.rows % self.span  # in the last column
        if room:
            self._merge(self.values[-1], self._merge.reduce(rows[:room]), out=self.values[-1])
        if len(rest := rows[room:]):
            new = self._merge.reduceat(rest, np.arange(0, len(rest), self.span))
            self.values = np.concatenate([self.values, new]) if self.rows else new
        self.rows += len(rows)

    def edges(self) -> Array:
        """The row at which each column starts, and the last one ends."""
        return np.append(np.arange(0, self.rows, self.span), self.rows)


class Range:
    """The least and the greatest values of each column, so that no peak is lost."""

    def __init__(self) -> None:
        self.low, self.high = Columns(np.fmin), Columns(np.fmax)

    def add(self, rows: Array) -> None:
        self.low.add(rows)
        self.high.add(rows)


class Spectrogram:
    def __init__(self, rate: int) -> None:
        size = 1 << min(round(np.log2(0.032 * rate)), 11)
        self.hop = size // 4
        window = np.hanning(size + 1)[:-1]
        self._window = 2 * window / window.sum()  # a sine of full scale is 0 dB
        self._rest = np.zeros((size - self.hop) // 2)  # which centres each frame on its hop
        self.power = Columns(np.add)

    def add(self, samples: Array) -> None:
        line, size = np.concatenate([self._rest, samples]), len(self._window)
        if len(line) >= size:
            frames = np.lib.stride_tricks.sliding_window_view(line, size)[:: self.hop]
            self.power.add(abs(np.fft.rfft(frames * self._window)) ** 2)
            line = line[len(frames) * self.hop :]
        self._rest = line

    def decibels(self) -> Array:
        mean = self.power.values / np.diff(self.power.edges())[:, None]
        return np.asarray(10 * np.log10(mean + 1e-20))


class Sketch:
    """One stream. Its waveform, or two spectrograms if it is denoised; and scores and events."""

    def __init__(self, name: str, rate: int, makes_audio: bool) -> None:
        self.name, self.rate, self.samples = name, rate, 0
        self.spectra = (Spectrogram(rate), Spectrogram(rate)) if makes_audio else None
        self.wave, self.scores = Range(), defaultdict[str, Range](Range)  # by stage
        self.events: list[Event] = []

    @property
    def seconds(self) -> float:
        return self.samples / self.rate

    def hear(self, samples: Array) -> None:
        self.samples += len(samples)
        if self.spectra:
            self.spectra[0].add(samples)
        else:
            self.wave.add(samples[:, None])

    def hear_output(self, samples: Array) -> None:
        if self.spectra:
            self.spectra[1].add(samples)

    def take(self, scores: Mapping[str, Array], events: list[Event]) -> None:
        for stage, rows in scores.items():
            self.scores[stage].add(rows)
        self.events += events
        if len(self.events) > 2 * COLUMNS:
            gap, stages = self.events[-1].start / COLUMNS, {x.stage for x in self.events}
            each = ([x for x in self.events if x.stage == stage] for stage in stages)
            self.events = [event for own in each for event in _merged(own, gap)]


def _merged(events: list[Event], gap: float) -> list[Event]:
    """Events joined where the gap between them is too small to see."""
    merged: list[Event] = []
    end = -np.inf
    for event in sorted(events, key=lambda event: event.start):
        start = merged.pop().start if event.start - end < gap else event.start
        end = max(end, event.end or event.start)
        merged.append(Event(event.type, start, end))
    return merged
