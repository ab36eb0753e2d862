"""The large snapshots on their way to and from a worker, and the bound on their memory."""

from collections.abc import Iterator
from dataclasses import dataclass

from voxloom.stream.net import pieces, protocol
from voxloom.stream.net.protocol import PIECE, Fetch, Open, Piece

_BUDGET = 64 << 20  # bytes each way, beyond which no other transfer begins

Key = tuple[int, int]  # a session's number, and an epoch
Letter = tuple[int, bytes]  # a session's number, and a message for it


@dataclass
class _Leaving:
    snapshot: bytes
    moved: float  # when it last made progress
    sent: int = 0


@dataclass
class _Arriving:
    request: Open
    incoming: pieces.Incoming
    moved: float | None = None  # until its turn comes


class Transfers:
    def __init__(self) -> None:
        self.leaving: dict[Key, _Leaving] = {}
        self.arriving: dict[Key, _Arriving] = {}

    def may_send(self, key: Key) -> bool:
        sizes = {each: len(x.snapshot) for each, x in self.leaving.items()}
        return key not in sizes and _has_room(key[0], sizes)

    def send(self, key: Key, offset: int, snapshot: bytes, now: float) -> Letter:
        self.leaving[key] = _Leaving(snapshot, now)
        return key[0], protocol.encode(protocol.Saved(key[1], offset, len(snapshot)))

    def answer(self, session: int, request: Fetch, now: float) -> list[Letter]:
        """Nothing, if the stream has ended meanwhile."""
        if (leaving := self.leaving.get(key := (session, request.epoch))) is None:
            return []
        if request.start != leaving.sent:
            raise protocol.malformed("it asks for a piece out of order")
        leaving.sent, leaving.moved = leaving.sent + PIECE, now
        if leaving.sent >= len(leaving.snapshot):
            del self.leaving[key]
        return [(session, pieces.answer(request, leaving.snapshot))]

    def expect(self, session: int, request: Open, start: memoryview) -> None:
        incoming = pieces.Incoming(request.epoch, request.size, start[: pieces.FIRST])
        self.arriving[session, request.epoch] = _Arriving(request, incoming)

    def requests(self, now: float) -> Iterator[Letter]:
        """For the pieces that there is room for, first come first served."""
        sizes = {key: x.incoming.size for key, x in self.arriving.items() if x.moved is not None}
        for key, each in self.arriving.items():
            if each.moved is None and _has_room(key[0], sizes):
                each.moved, sizes[key] = now, each.incoming.size
            if each.moved is not None:
                yield from ((key[0], protocol.encode(x)) for x in each.incoming.requests())

    def add(
        self, session: int, piece: Piece, body: memoryview, now: float
    ) -> tuple[Open, bytes] | None:
        """The `open` and its snapshot, if this piece was the last."""
        if arriving := self.arriving.get(key := (session, piece.epoch)):
            arriving.incoming.add(piece, body)
            arriving.moved = now
            if arriving.incoming.whole:
                return self.arriving.pop(key).request, bytes(arriving.incoming.data)
        return None

    def drop(self, session: int, epoch: int | None = None) -> None:
        """One stream's transfer, or all of a session's."""
        for held in self.leaving, self.arriving:
            for key in [key for key in held if key[0] == session and epoch in (None, key[1])]:
                del held[key]

    def stalled(self, since: float) -> set[int]:
        """The sessions that keep others waiting."""
        moves = [(key, x.moved) for key, x in self.leaving.items()]
        moves += [(key, x.moved) for key, x in self.arriving.items() if x.moved is not None]
        return {key[0] for key, moved in moves if moved < since}


def _has_room(session: int, sizes: dict[Key, int]) -> bool:
    """A session has little under way at a time, since its audio and results queue behind that."""
    own = sum(size for key, size in sizes.items() if key[0] == session)
    return own < pieces.AHEAD and sum(sizes.values()) < _BUDGET
