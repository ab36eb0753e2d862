"""The decoders of one stage: one for all streams, and one for each with settings of its own."""

import math
from dataclasses import replace

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.decoders.base import Decoder, Rows, Settings
from voxloom.stream.stages.loaded import LoadedStage


class Decoding:
    def __init__(self, stage: LoadedStage, slots: int, threads: int, backend: str) -> None:
        layout = replace(stage.layout, threads=threads, backend=backend)
        self._stage, self._shared = stage, stage.decoder.create(layout, slots)
        self._own: dict[int, Decoder] = {}  # each has one slot
        self.column = self._shared.column
        self.idle = np.zeros((slots, 3)) if self._shared.idle is None else self._shared.idle
        if stage.decoder.subject is None:
            self.idle[:] = -math.inf, math.inf, math.inf

    def of(self, slot: int) -> tuple[Decoder, int]:
        """Give a stream's decoder, and its slot there."""
        return (self._own[slot], 0) if slot in self._own else (self._shared, slot)

    def arrays(self, slot: int) -> dict[str, Array]:
        """Give views of a stream's row in each of its decoder's arrays."""
        decoder, place = self.of(slot)
        return {f"decoder.{name}": x[place : place + 1] for name, x in decoder.arrays().items()}

    def clear(self, slot: int, settings: Settings | None) -> None:
        """Give a slot a blank decoder, which must then be opened."""
        self._own.pop(slot, None)
        differs = settings and settings.subject and settings != self._stage.decoder
        if settings and differs and not self._shared.adopt(slot, settings):
            self._own[slot] = settings.create(self._stage.layout, 1)
        for row in self.arrays(slot).values():
            row[:] = 0

    def open(self, slot: int, saved: bytes | None) -> None:
        decoder, place = self.of(slot)
        decoder.open(place, saved)
        self._copy_idle(slot)

    def close(self, slot: int) -> None:
        self._shared.close(slot)
        self._shared.networks.reset(slot)
        self._own.pop(slot, None)

    def configure(self, slot: int, settings: Settings, count: int) -> None:
        """After `count` rows, go on with other settings and all the state that still fits."""
        if self._shared.adopt(slot, settings):
            return
        decoder, place = self.of(slot)
        decoder.pin_start(place, count)
        saved, rows = decoder.save(place), {k: x.copy() for k, x in self.arrays(slot).items()}
        self.clear(slot, settings)
        for name, row in self.arrays(slot).items():
            if name in rows and rows[name].shape == row.shape:
                row[:] = rows[name]
        self.open(slot, saved)

    def decode(self, rows: Rows) -> None:
        if not self._own:
            self._shared.decode(rows)
            return
        apart = np.fromiter(map(self._own.__contains__, rows.slots.tolist()), np.bool_)
        for slot, count, first, length, at in rows.streams[apart].tolist():
            own = Rows.of(0, first, length, rows.scores[at : at + count])
            self._own[slot].decode(own)
            self._hand_over(own, rows, slot)
        if not apart.all():
            self._shared.decode(rows.select(~apart))

    def finish(self, rows: Rows, slot: int, count: int, length: int) -> None:
        decoder, place = self.of(slot)
        own = Rows(rows.streams[:0], rows.scores[:0])
        decoder.finish(own, place, count, length)
        self._hand_over(own, rows, slot)

    def flush(self, rows: Rows, slot: int, length: int) -> None:
        decoder, place = self.of(slot)
        own = Rows(rows.streams[:0], rows.scores[:0])
        decoder.flush(own, place, length)
        self._hand_over(own, rows, slot)

    def restart(self, slot: int) -> None:
        decoder, place = self.of(slot)
        decoder.networks.reset(place)
        decoder.restart(place)

    def _hand_over(self, own: Rows, rows: Rows, slot: int) -> None:
        for place, events in own.events.items():
            for event, row in zip(events, own.event_rows[place], strict=True):
                rows.emit(slot, event, row=row)
        rows.errors.update((slot, error) for error in own.errors.values())
        self._copy_idle(slot)

    def _copy_idle(self, slot: int) -> None:
        if (own := self._own.get(slot)) and self._shared.idle is not None:
            self.idle[slot] = 0 if own.idle is None or own.column != self.column else own.idle[0]
