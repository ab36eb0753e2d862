"""Decoders that users write in Python, one object a stream."""

from collections.abc import Callable, Iterable
from typing import Protocol

from voxloom.engine.graph.cells import Array
from voxloom.stream.decoders.base import Decoder, Layout, Rows, Settings
from voxloom.stream.errors import StreamError
from voxloom.stream.results import Event


class StreamDecoder(Protocol):
    """It may also have `finish(end) -> events`, and for snapshots `save()` and `restore(saved)`."""

    def step(self, scores: Array, start: float, end: float) -> Iterable[Event] | None:
        """Give the events that one frame's scores complete."""


class Plugged(Settings, frozen=True):
    wakes, fixed = True, ("factory",)

    factory: Callable[[], StreamDecoder]

    def create(self, layout: Layout, slots: int) -> Decoder:
        return _Custom(self.factory, layout)


class _Custom(Decoder):
    def __init__(self, factory: Callable[[], StreamDecoder], layout: Layout) -> None:
        self._factory, self._layout = factory, layout
        self._streams: dict[int, StreamDecoder] = {}

    def open(self, slot: int, saved: bytes | None) -> None:
        self._streams[slot] = self._factory()
        if saved is not None:
            self._method(slot, "restore")(saved)

    def save(self, slot: int) -> bytes:
        saved = self._method(slot, "save")()
        if not isinstance(saved, bytes):
            raise TypeError(f"a decoder's save() must return bytes, not {type(saved).__name__}")
        return saved

    def decode(self, rows: Rows) -> None:
        owners, numbers = rows.owners().tolist(), rows.numbers().tolist()
        for slot, row, scores in zip(owners, numbers, rows.scores.copy(), strict=True):
            if slot in self._streams:
                start, end = self._layout.seconds(row), self._layout.seconds(row + 1)
                self._call(rows, slot, row, self._streams[slot].step, scores, start, end)

    def finish(self, rows: Rows, slot: int, count: int, length: int) -> None:
        if finish := getattr(self._streams.pop(slot, None), "finish", None):
            self._call(rows, slot, None, finish, length / self._layout.rate)

    def _call(
        self,
        rows: Rows,
        slot: int,
        row: int | None,
        method: Callable[..., Iterable[Event] | None],
        *args: object,
    ) -> None:
        try:
            for event in method(*args) or ():
                if not isinstance(event, Event):
                    raise TypeError(f"it gave {event!r}, which is not an Event")
                rows.emit(slot, event, row=row)
        except Exception as error:  # raising here would lose the other streams' results
            rows.errors[slot] = f"the decoder failed: {type(error).__name__}: {error}"
            self._streams.pop(slot, None)

    def _method(self, slot: int, name: str) -> Callable[..., object]:
        method: Callable[..., object] | None = getattr(self._streams[slot], name, None)
        if method is None:
            raise StreamError("snapshot", f"snapshots need a decoder that has {name}()")
        return method
