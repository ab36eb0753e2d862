"""The large snapshots on their way to and from a worker, and the bound on their memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from voxloom.stream.net import pieces, protocol
from voxloom.stream.net.protocol import PIECE, Fetch, Open, SnapshotPiece

_BUDGET = 64 << 20  # bytes each way, beyond which no other transfer begins
_NOT_BEGUN = math.inf

Reply = tuple[int, bytes]  # a session's number, and a message for it


class StreamKey(NamedTuple):
    session: int
    epoch: int


@dataclass
class _Leaving:
    snapshot: bytes
    moved: float  # when it last made progress
    sent: int = 0


@dataclass
class _Arriving:
    request: Open
    incoming: pieces.Incoming
    moved: float = _NOT_BEGUN


class Transfers:
    def __init__(self) -> None:
        self.leaving: dict[StreamKey, _Leaving] = {}
        self.arriving: dict[StreamKey, _Arriving] = {}

    def may_send(self, key: StreamKey) -> bool:
        sizes = {each: len(x.snapshot) for each, x in self.leaving.items()}
        return key not in sizes and _has_room(key.session, sizes)

    def hold(self, key: StreamKey, snapshot: bytes, now: float) -> None:
        """Keep a snapshot until its client has fetched it."""
        self.leaving[key] = _Leaving(snapshot, now)

    def answer(self, key: StreamKey, request: Fetch, now: float) -> list[Reply]:
        """The piece that is asked for, or nothing if the stream has ended meanwhile."""
        if (leaving := self.leaving.get(key)) is None:
            return []
        if request.start != leaving.sent:
            raise protocol.malformed("it asks for a piece out of order")
        leaving.sent, leaving.moved = leaving.sent + PIECE, now
        if leaving.sent >= len(leaving.snapshot):
            del self.leaving[key]
        return [(key.session, pieces.answer(request, leaving.snapshot))]

    def expect(self, key: StreamKey, request: Open, start: memoryview) -> None:
        incoming = pieces.Incoming(request.epoch, request.size, start[: pieces.FIRST])
        self.arriving[key] = _Arriving(request, incoming)

    def requests(self, now: float) -> Iterator[Reply]:
        """Ask for the pieces that there is room for, first come first served."""
        begun = {key: x.incoming.size for key, x in self.arriving.items() if x.moved != _NOT_BEGUN}
        for key, each in self.arriving.items():
            if key not in begun and _has_room(key.session, begun):
                each.moved, begun[key] = now, each.incoming.size
            if key in begun:
                yield from ((key.session, protocol.encode(x)) for x in each.incoming.requests())

    def add(
        self, key: StreamKey, piece: SnapshotPiece, body: memoryview, now: float
    ) -> tuple[Open, bytes] | None:
        """Take a piece. If it was the last, returns the `open` and its whole snapshot."""
        if arriving := self.arriving.get(key):
            arriving.incoming.add(piece, body)
            arriving.moved = now
            if arriving.incoming.whole:
                return self.arriving.pop(key).request, bytes(arriving.incoming.data)
        return None

    def drop(self, key: StreamKey) -> None:
        self.leaving.pop(key, None)
        self.arriving.pop(key, None)

    def forget(self, session: int) -> None:
        for key in [*self.leaving, *self.arriving]:
            if key.session == session:
                self.drop(key)

    def stalled(self, since: float) -> set[int]:
        """The sessions with a transfer that has not moved since then, and keeps others waiting."""
        held = self.leaving, self.arriving
        return {key.session for each in held for key in each if each[key].moved < since}


def _has_room(session: int, sizes: dict[StreamKey, int]) -> bool:
    """A session has little under way at a time, since its audio and results queue behind that."""
    own = sum(size for key, size in sizes.items() if key.session == session)
    return own < pieces.AHEAD and sum(sizes.values()) < _BUDGET
