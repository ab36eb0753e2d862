"""One of the files that may be joined end to end in an input, and the bytes that belong to it."""

from collections.abc import Callable, Iterator

from voxloom.stream.audio.cursor import ENDLESS, Cursor


class Part:
    """It reads like a pipe that ends where the file does, and notes what was wrong on the way."""

    def __init__(
        self, cursor: Cursor, kind: str | None, walk: Callable[["Part"], Iterator[bytes]]
    ) -> None:
        """`walk` moves the cursor to the end of the file, and yields what its decoder needs."""
        self.cursor, self.kind, self.start = cursor, kind, cursor.position
        self.given = 0  # bytes
        self.lost = 0  # bytes that are neither audio nor metadata
        self.damage: int | None = None  # the bytes given before the first such that audio follows
        self.is_cut = False
        self._pieces, self._piece = walk(self), b""

    def read(self, size: int) -> bytes:
        while not self._piece:
            if (piece := next(self._pieces, None)) is None:
                return b""
            self._piece = piece
        data, self._piece = self._piece[:size], self._piece[size:]
        self.given += len(data)
        return data

    def finish(self) -> int:
        """Go to the end. Returns the bytes that the decoder has not taken."""
        left, self._piece = len(self._piece) + sum(map(len, self._pieces)), b""
        return left

    def exactly(self, size: int) -> Iterator[bytes]:
        """The next bytes of the cursor, which the file must have."""
        end = self.cursor.position + size
        yield from self.cursor.pieces(size)
        self.is_cut |= self.cursor.position < end and size != ENDLESS
