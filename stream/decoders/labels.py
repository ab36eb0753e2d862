"""Decoders that follow the best label: greedy CTC, runs of a label, and a whole clip's labels."""

from typing import Annotated, Literal

import msgspec
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import ragged, snapshots
from voxloom.stream.decoders.base import Decoder, Layout, Rows, Settings, read_labels
from voxloom.stream.results import Event


class Ctc(Settings, frozen=True):
    labels: list[str] | str | None = None
    blank: int = 0  # a negative column counts from the end

    def create(self, layout: Layout, slots: int) -> Decoder:
        if not -layout.width <= self.blank < layout.width:
            raise ValueError(f"blank is column {self.blank}, but there are {layout.width} scores")
        labels = read_labels(self.labels, layout)
        return _Runs("token", labels, self.blank % layout.width, layout, slots)


class Labels(Settings, frozen=True):
    labels: list[str] | str | None = None
    over: Literal["runs", "last", "mean"] = "runs"
    top: Annotated[int, msgspec.Meta(ge=1)] = 1

    def create(self, layout: Layout, slots: int) -> Decoder:
        labels = read_labels(self.labels, layout)
        if self.over != "runs":
            return _Clip(self, labels, layout, slots)
        if self.top != 1:
            raise ValueError('top needs over = "last" or "mean": a run has one label')
        return _Runs("label", labels, None, layout, slots)


class _Runs(Decoder):
    """An event for each run of rows with the same best label, scored by its peak."""

    def __init__(
        self, kind: str, labels: list[str], blank: int | None, layout: Layout, slots: int
    ) -> None:
        self._kind, self._labels, self._blank, self._layout = kind, labels, blank, layout
        self._best = np.zeros(slots, np.int64)  # of the run under way, as are the others
        self._start = np.zeros(slots, np.int64)
        self._peak = np.zeros(slots, np.float32)

    def arrays(self) -> dict[str, Array]:
        return {"best": self._best, "start": self._start, "peak": self._peak}

    def open(self, slot: int, saved: bytes | None) -> None:
        if self._best[slot] >= len(self._labels):
            raise snapshots.refusal("it is damaged")

    def decode(self, rows: Rows) -> None:
        owners, numbers = rows.owners(), rows.numbers()
        best = rows.scores.argmax(axis=1)
        heads = ragged.starts(rows.counts)[rows.counts > 0]
        before = np.roll(best, 1)
        before[heads] = self._best[owners[heads]]
        new = (best != before) | (numbers == 0)
        cuts = np.union1d(heads, np.flatnonzero(new))  # each piece lies within one run
        peaks = np.maximum.reduceat(rows.scores.max(axis=1), cuts)

        old = ~new[cuts]
        continued = owners[cuts[old]]
        self._peak[continued] = np.maximum(self._peak[continued], peaks[old])
        for i, peak in zip(cuts[~old], peaks[~old], strict=True):
            slot, row = int(owners[i]), int(numbers[i])
            self._close(rows, slot, row, row)
            self._best[slot], self._start[slot], self._peak[slot] = best[i], row, peak

    def finish(self, rows: Rows, slot: int, count: int, length: int) -> None:
        self._close(rows, slot, count, None)

    def _close(self, rows: Rows, slot: int, row: int, shown_by: int | None) -> None:
        if row and self._best[slot] != self._blank:
            start, end = map(self._layout.seconds, (int(self._start[slot]), row))
            label, peak = self._labels[self._best[slot]], float(self._peak[slot])
            rows.emit(slot, Event(self._kind, start, end, label, peak), row=shown_by)


class _Clip(Decoder):
    """The best labels of a whole stream, when it ends."""

    def __init__(self, settings: Labels, labels: list[str], layout: Layout, slots: int) -> None:
        self._mean, self._top = settings.over == "mean", settings.top
        self._labels, self._rate = labels, layout.rate
        self._totals = np.zeros((slots, layout.width))

    def arrays(self) -> dict[str, Array]:
        return {"totals": self._totals}

    def decode(self, rows: Rows) -> None:
        if self._mean:
            np.add.at(self._totals, rows.owners(), rows.scores.astype(np.float64))  # row by row
        else:
            some = rows.counts > 0
            self._totals[rows.slots[some]] = rows.scores[rows.counts.cumsum()[some] - 1]

    def finish(self, rows: Rows, slot: int, count: int, length: int) -> None:
        if count:
            scores = self._totals[slot] / (count if self._mean else 1)
            for column in np.argsort(-scores, kind="stable")[: self._top]:
                label, score = self._labels[column], float(scores[column])
                rows.emit(slot, Event("label", 0.0, length / self._rate, label, score))
