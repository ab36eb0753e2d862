"""The audio that a client keeps of a stream, to send and to send again."""

from dataclasses import dataclass

from voxloom.stream.audio.encodings import Bytes


@dataclass(slots=True)
class _Run:
    start: int
    floats: bool  # float32 samples, rather than bytes of the stream's encoding
    data: bytearray


class Tape:
    """Offsets count bytes of the stream's encoding, a float as one sample of `width` bytes."""

    __slots__ = "_runs", "_width", "end"

    def __init__(self, start: int, width: int) -> None:
        self.end, self._width = start, width
        self._runs = [_Run(start, False, bytearray())]

    def append(self, data: Bytes, floats: bool, size: int) -> None:
        """`size` is by how much it advances the offset."""
        run = self._runs[-1]
        if run.floats != floats:
            self._runs.append(run := _Run(self.end, floats, bytearray()))
        run.data += data
        self.end += size

    def read(self, offset: int, limit: int) -> tuple[bytearray, bool, int]:
        """Audio of one kind from `offset`, whether it is floats, and its end, at most `limit`."""
        end, run, index = self.end, self._runs[-1], -1
        while run.start > offset:
            end, run, index = run.start, self._runs[index - 1], index - 1
        first, last = offset - run.start, (end if end < limit else limit) - run.start
        if not run.floats:
            return run.data[first:last], False, run.start + last
        first, last = first // self._width, last // self._width
        return run.data[first * 4 : last * 4], True, run.start + last * self._width

    def forget(self, offset: int) -> None:
        """Drop what lies before `offset`."""
        while len(self._runs) > 1 and self._runs[1].start <= offset:
            del self._runs[0]
        run = self._runs[0]
        size = offset - run.start
        del run.data[: size // self._width * 4 if run.floats else size]
        run.start = offset
