"""The way of a steady call's packets from its WebSocket to the batch, past all its objects.

Those have left the cache since its last packet, and fetching them takes three times as long as the
work. So the little that a packet needs is kept in arrays, by descriptor. Anything but a whole,
ordinary packet takes the call off this path, and its objects are first brought up to date.
"""

from array import array
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.frames import WHOLE_BINARY, WHOLE_TEXT, frame_at
from voxloom.stream.gateways.handlers import Handler, SteadyCall
from voxloom.stream.gateways.polling import POLL_SIZE

_MAX_PACKETS = 200  # between two checks, beyond which a peer's allowance must be looked at


class _Connection(Protocol):
    handler: Handler

    def on_polled(self, descriptor: int, data: bytes) -> None: ...
    def count_messages(self, count: int) -> None: ...


class FastPath:
    def __init__(self) -> None:
        self._calls: dict[int, tuple[_Connection, SteadyCall]] = {}
        self._offsets, self._numbers, self._counts = (array("q") for _ in range(3))
        self._unpackers: list[Any] = []
        self._batches: list[dict[str, bytes]] = []
        self._ids: list[str] = []
        self._reader: Callable[[int, bytes], None] = self._take  # All calls share this one object.

    def enter(self, descriptor: int, connection: _Connection, call: SteadyCall) -> None:
        """Take the packets of a polled connection that is between two messages."""
        if not (session := call.session).is_clear:
            return
        columns: list[Any] = [self._offsets, self._numbers, self._counts]
        columns += [self._unpackers, self._batches, self._ids]
        values = session.offset, call.number, 0, call.unpack, session.batch, session.id
        for column, value in zip(columns, values, strict=True):
            column.extend([value] * (descriptor + 1 - len(column)))
            column[descriptor] = value
        self._calls[descriptor] = connection, call
        session.on_wait = partial(self.leave, descriptor)
        connection.handler.pool.poller.readers[descriptor] = self._reader

    def settle(self, descriptor: int | None) -> bool:
        """Bring a call's objects up to date. Says whether it is on this path."""
        if descriptor not in self._calls:
            return False
        connection, (session, _, _, skipped) = self._calls[descriptor]
        size = self._offsets[descriptor] - session.offset
        session.offset += size
        if skipped:
            skipped(size, self._numbers[descriptor])
        connection.count_messages(self._counts[descriptor])
        self._counts[descriptor] = 0
        return True

    def leave(self, descriptor: int | None) -> None:
        if descriptor is not None and self.settle(descriptor):
            connection, call = self._calls.pop(descriptor)
            call.session.on_wait = None
            connection.handler.pool.poller.readers[descriptor] = connection.on_polled

    def _take(self, descriptor: int, data: bytes) -> None:
        at, size, unpack = 0, len(data), self._unpackers[descriptor]
        first = WHOLE_TEXT if unpack else WHOLE_BINARY
        offsets, numbers = self._offsets, self._numbers
        try:
            while at < size < POLL_SIZE and data[at] == first and (frame := frame_at(data, at)):
                audio, end = frame
                if self._counts[descriptor] > _MAX_PACKETS:
                    break
                if unpack:
                    if not (packet := unpack(audio, offsets[descriptor], numbers[descriptor])):
                        break
                    audio, numbers[descriptor] = packet
                batch, id = self._batches[descriptor], self._ids[descriptor]
                batch[id] = batch.get(id, b"") + audio
                offsets[descriptor] += len(audio)
                self._counts[descriptor] += 1
                at = end
        except StreamError:  # The connection will meet it too.
            pass
        if at < size or not size:
            connection, _ = self._calls[descriptor]
            self.leave(descriptor)
            connection.on_polled(descriptor, data[at:])
