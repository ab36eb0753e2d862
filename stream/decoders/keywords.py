"""Keywords: a label whose smoothed score reaches a threshold."""

from typing import Annotated

import msgspec
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import ragged
from voxloom.stream.decoders.base import Decoder, Layout, Milliseconds, Rows, Settings, read_labels
from voxloom.stream.results import Event
from voxloom.stream.validation import suggestion


class Keywords(Settings, frozen=True):
    wakes = True

    labels: list[str] | str | None = None
    ignore: list[str] = []  # noqa: RUF012 (msgspec copies it)
    threshold: float = 0.8
    smoothing_ms: Annotated[float, msgspec.Meta(ge=0, le=10_000)] = 100
    refractory_ms: Milliseconds = 1000

    def create(self, layout: Layout, slots: int) -> Decoder:
        return _Spotter(self, layout, slots)

    def wake_words(self, layout: Layout) -> list[str]:
        return [label for label in read_labels(self.labels, layout) if label not in self.ignore]


class _Spotter(Decoder):
    def __init__(self, settings: Keywords, layout: Layout, slots: int) -> None:
        self._layout, self._threshold = layout, settings.threshold
        self._labels = read_labels(settings.labels, layout)
        for label in settings.ignore:
            if label not in self._labels:
                raise ValueError(
                    f"ignore has no label {label!r}: {suggestion(label, self._labels)}"
                )
        self._ignored = np.isin(self._labels, settings.ignore)
        self._span = max(layout.rows(settings.smoothing_ms), 1)
        self._rest = layout.rows(settings.refractory_ms)
        self._history = ragged.History(slots, (self._span - 1) * layout.width)
        self._awake = np.zeros(slots, np.int64)  # the first row that may give a keyword
        if self._span == 1:  # with nothing to smooth, a low score changes nothing
            self.idle, self.column = np.tile([-np.inf, self._threshold, np.inf], (slots, 1)), -1

    def arrays(self) -> dict[str, Array]:
        return {**self._history.arrays("scores"), "awake": self._awake}

    def decode(self, rows: Rows) -> None:
        owners, numbers = rows.owners(), rows.numbers()
        smooth = self._smoothed(rows)
        smooth[:, self._ignored] = -np.inf
        hits = (smooth.max(axis=1) >= self._threshold) & (numbers >= self._awake[owners])
        for i in np.flatnonzero(hits):
            slot, row = int(owners[i]), int(numbers[i])
            if row >= self._awake[slot]:
                self._awake[slot] = row + self._rest
                best = int(smooth[i].argmax())
                start, end = map(self._layout.seconds, (max(row + 1 - self._span, 0), row + 1))
                label, score = self._labels[best], float(smooth[i, best])
                rows.emit(slot, Event("keyword", start, end, label, score), row=row)

    def _smoothed(self, rows: Rows) -> Array:
        """Average each row with those before it. A running sum would depend on the chunking."""
        width = self._layout.width
        if self._span == 1:
            return rows.select().scores.astype(float)
        line, origins = self._history.extend(rows.slots, rows.scores.ravel(), rows.counts * width)
        ends = (origins + self._history.seen[rows.slots]) // width
        at, table = ragged.ramps(ends - rows.counts, rows.counts), line.reshape(-1, width)
        total = np.zeros(rows.scores.shape)
        for back in range(self._span):
            total += table[at - back]
        return total / self._span
