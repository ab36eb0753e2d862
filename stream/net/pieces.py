"""A large snapshot travels in pieces, either way. Its receiver asks for each, so none pile up."""

from voxloom.stream.audio.encodings import Bytes
from voxloom.stream.net import protocol
from voxloom.stream.net.protocol import PIECE, Fetch, SnapshotPiece

FIRST = 16  # bytes in the `open`, so that it can never pass for one with no snapshot
AHEAD = 8 * PIECE  # bytes that may be asked for and not yet have come


class Incoming:
    def __init__(self, epoch: int, size: int, start: Bytes = b"") -> None:
        if not len(start) < size <= protocol.MAX_SNAPSHOT:
            raise protocol.malformed(f"a snapshot in pieces cannot have {size:,} bytes")
        self.size, self.data = size, bytearray(start)
        self._epoch, self._asked = epoch, len(start)

    @property
    def whole(self) -> bool:
        return len(self.data) == self.size

    def requests(self) -> list[Fetch]:
        """The requests to send now, which keep up to `AHEAD` bytes on their way."""
        starts = range(self._asked, min(len(self.data) + AHEAD, self.size), PIECE)
        self._asked += len(starts) * PIECE
        return [Fetch(self._epoch, start) for start in starts]

    def add(self, piece: SnapshotPiece, body: Bytes) -> None:
        due = len(self.data), min(PIECE, self.size - len(self.data))
        if (piece.start, len(body)) != due or piece.start >= self._asked:
            raise protocol.malformed("it is not the piece that is due")
        self.data += body


def answer(request: Fetch, snapshot: Bytes) -> bytes:
    body = memoryview(snapshot)[request.start : request.start + PIECE]
    return protocol.encode(SnapshotPiece(request.epoch, request.start), body)
