"""Calling the compiled turn, and keeping the memory that it works in."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.engine.runtime.runnable import Runnable
from voxloom.engine.structs import ACTIVE, GROUP, REPORT, ROOM, TAP, TURN

_SHARE, _LOW, _HIGH = map(TURN.names.index, ("share", "low", "high"))
_PACKET = 0.02  # seconds of audio in a usual live packet
_SMALL = 1 << 16  # floats: working memory grows in steps, as long as that costs little


@dataclass(slots=True, init=False)
class TurnOutput:
    """What a turn made. The next turn fills it in again, which is quicker than making another."""

    reports: Array  # a `REPORT` for each stream, by rising slot
    active: Array  # an `ACTIVE` for some
    scores: Array
    audio: Array | None
    tapped: dict[int, Array]  # decoded samples, by slot
    flags: int  # those of all the reports together
    left: int  # whether some audio did not fit the turn


class Turn:
    """One thread at a time may run it. `description` gives the caller's fields of `TURN`."""

    def __init__(self, model: Runnable, slots: int, description: Mapping[str, int | Array]) -> None:
        from voxloom.engine.codegen.turn import entry  # LLVM is slow to import

        model.native.prepare(slots)
        if description["hop"] < _PACKET * description["native"]:
            model.native.prepare_chains()
        self._call, self._entry = model.native.call, entry()
        self._words = np.zeros(len(TURN.names), np.int64)
        self._cells, self._head = self._words.data, self._words.data[:_SHARE]  # quick to reach
        self._fields = self._words.view(TURN.dtype)[0]
        self._held: dict[str, int | Array] = {}
        self._output = TurnOutput()
        tables = [np.zeros((slots, len(x.names)), np.int64) for x in (REPORT, ACTIVE, TAP)]
        self._reports, self._active, self._taps = tables
        self._set(reports=self._reports, active=self._active, tapped=self._taps)
        self._set(**description, marks=np.zeros(slots, np.bool_))
        self._make_room()

    def run(
        self, packets: bytearray, audio: bytearray, share: int, low: int, high: int
    ) -> TurnOutput:
        """Give a turn to the slots from `low` up to `high`."""
        cells, output = self._cells, self._output
        cells[_SHARE], cells[_LOW], cells[_HIGH] = share, low, high
        while not self._call(self._entry, (self._words, packets, audio)):
            self._make_room()
        streams, actives, taps, rows, samples, output.flags, output.left = self._head.tolist()
        output.reports, output.active = self._reports[:streams], self._active[:actives]
        output.scores = self._scores[:rows]
        output.audio = None if self._audio is None else self._audio[:samples]
        output.tapped = (
            {i: self._decoded[a:b] for i, a, b in self._taps[:taps].tolist()} if taps else {}
        )
        return output

    def _make_room(self) -> None:
        hop, outputs, skip = (int(self._fields[name]) for name in ("hop", "outputs", "skip"))
        hop *= int(self._fields["channels"])
        for name, unit in zip(ROOM, (hop, 1, 1, 1), strict=True):
            self._fields[name] += min(self._fields[name], _SMALL // unit)
        rows, work, size, decoded = (int(self._fields[name]) for name in ROOM)
        lengths = {"line": rows * hop, "filled": rows, "made": rows * outputs, "work": work}
        results = np.empty(size + outputs - size % outputs, np.float32)
        self._decoded = np.empty(decoded, np.float32)
        arrays = {name: np.empty(length, np.float32) for name, length in lengths.items()}
        self._set(**arrays, results=results, decoded=self._decoded)
        self._scores, self._audio = results.reshape(-1, outputs), None
        if skip >= 0:
            self._scores, self._audio = np.empty((1 << 40, 0), np.float32), results

    def _set(self, **values: int | Array) -> None:
        self._held |= values
        for name, value in values.items():
            self._fields[name] = value.ctypes.data if isinstance(value, np.ndarray) else value


def filtered(words: Array, samples: Array, count: int, last: bool) -> Array:
    """Give the `count` outputs that the turn's `FILTER` makes of these samples of its slot 0."""
    from voxloom.engine.codegen.turn import entry

    up, down, taps = words[:3].tolist()
    outputs, margins = np.empty(count, np.float32), GROUP * (2 * down // up + 7)
    work = np.empty(len(samples) + count + 2 * taps + margins, np.float32)
    entry("filter")(
        words, np.ascontiguousarray(samples, np.float32), outputs, work, np.array([+last])
    )
    return outputs
