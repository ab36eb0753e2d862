"""A place in an input that only moves forward, and what lies ahead of it."""

import re
import struct
from collections.abc import Callable, Collection, Iterator

from voxloom.stream.audio.signatures import (
    FRAME_HEAD,
    FRAMES,
    HEAD,
    candidates,
    file_kind,
    tag_kind,
)
from voxloom.stream.audio.sources import BLOCK_BYTES, ByteSource

ENDLESS = 1 << 63
SHORTEST = 8  # Fewer stray bytes than this, such as a last newline, are taken for padding.

_ROW = 6  # frames, one after another, that show a stream with no header
# A search starts small, or a file that is damaged all over would be searched again and again.
_FIRST_WINDOW, _LAST_WINDOW = 1 << 10, 1 << 20  # bytes
_ID3_HEADER, _ID3V1, _ENHANCED_ID3V1, _APE_FOOTER = 10, 128, 227, 32  # bytes
_ID3_HAS_FOOTER, _APE_IS_HEADER = 0x10, 1 << 29  # flags
_APE_ITEM = rb"(?s)...\0[\0-\x07]\0\0\0[ -~]{2,55}\0"
_LONGEST_LYRICS = 1 << 20
# A transport stream starts with its table of programs, which may be padded, or that of services.
_TRANSPORT_TABLE = rb"(?s)(?:....)?G@(?:\0[\x10-\x1f]\0\0|\0[0-?].\0\xff|\x11[\x10-\x1f]\0B)"


class Cursor:
    """Reads ahead by offsets from its position, and waits for a pipe only when it lacks bytes."""

    def __init__(self, source: ByteSource, skimming: bool = False) -> None:
        """A `skimming` cursor reads little ahead, and seeks past what `pieces` would give."""
        self.source, self.position, self.skimming = source, 0, skimming
        self._data, self._at, self._may_wait = bytearray(), 0, True

    def peek(self, size: int, offset: int = 0) -> bytes:
        """Returns the next `size` bytes from an offset, or fewer if the input ends there."""
        while (lacking := self._at + offset + size - len(self._data)) > 0:
            if not self._fill(lacking if self.skimming else max(lacking, BLOCK_BYTES)):
                break
        return bytes(self._data[self._at + offset : self._at + offset + size])

    def match(self, pattern: re.Pattern[bytes], offset: int) -> int:
        """Counts the bytes that match at an offset, among those that have been read."""
        found = pattern.match(self._data, self._at + offset)
        return found.end() - found.start() if found else 0

    def take(self, size: int) -> bytes:
        data = self.peek(size)
        self._at += len(data)
        self.position += len(data)
        return data

    def skip(self, size: int) -> int:
        """Moves on by up to `size` bytes, and returns how many there were."""
        start, end = self.position, self.source.size()
        if end is None or size <= len(self._data) - self._at:
            while (left := start + size - self.position) and self.take(min(left, self._arrived())):
                pass
        else:
            self._data, self._at, self.position = bytearray(), 0, max(min(start + size, end), start)
        return self.position - start

    def pieces(self, size: int) -> Iterator[bytes]:
        """Yields the next `size` bytes, or as many as there are, as they arrive."""
        end = self.position + size
        if self.skimming:
            self.skip(size)
        while self.position < end and (
            data := self.take(min(end - self.position, self._arrived()))
        ):
            yield data

    def until(
        self, stops: Callable[[int], bool], size: int = ENDLESS, also: bytes | None = None
    ) -> Iterator[bytes]:
        """Like `pieces`, but it ends at the first offset from the cursor for which `stops` holds.

        That is asked where a signature may start, and where the pattern `also` matches.
        """
        end, window = self.position + size, _FIRST_WINDOW
        while self.position < end and self._arrived():
            data = self._ready(min(end - self.position, window))
            window = min(4 * window, _LAST_WINDOW)
            start, places = self.position, candidates(data)
            if also:
                places = sorted({*places, *(x.start() for x in re.finditer(also, data, re.S))})
            for place in places:
                offset = start + place - self.position
                if (found := self.at_once(stops, offset)) is None:
                    yield self.take(offset)  # The answer has to wait, but these need not.
                    found, offset = stops(0), 0
                if found:
                    yield self.take(offset)
                    return
            yield self.take(start + len(data) - self.position)

    def at_once(self, question: Callable[[int], int], offset: int) -> int | None:
        """Asks about an offset, and returns None if the answer would have to wait for a pipe."""
        self._may_wait = False
        try:
            return question(offset)
        except BlockingIOError:
            return None
        finally:
            self._may_wait = True

    def kind(self, offset: int = 0, frames: Collection[str] = FRAMES) -> str | None:
        """Names the format of a file that starts here. `frames` lists the headerless ones."""
        head = self.peek(HEAD, offset)
        if (kind := file_kind(head)) or len(head) < FRAME_HEAD:
            return kind
        return next((x for x in frames if FRAMES[x](head) and self._is_row(x, offset)), None)

    def at_end(self, offset: int = 0) -> bool:
        return len(self.peek(SHORTEST, offset)) < SHORTEST

    def at_start(self, offset: int = 0) -> bool:
        """Whether a file or a tag starts here, even if this is in the middle of samples."""
        kind = self.kind(offset)
        if kind in ("mpegts", "m2ts"):  # A tone of 1 kHz in 48 kHz stereo has a packet's period.
            return bool(re.match(_TRANSPORT_TABLE, self.peek(HEAD, offset)))
        return bool(kind) or self.at_tag(offset)

    def at_tag(self, offset: int = 0) -> bool:
        """Whether metadata surely starts here, even if this is in the middle of samples."""
        kind, after = tag_kind(self.peek(HEAD, offset)), offset + _ID3V1
        if kind != "id3v1":
            return bool(kind)
        whole = self.peek(1, after - 1)
        return bool(whole and (self.at_end(after) or self.kind(after) or self._tag_size(after)))

    def skip_tags(self) -> bool:
        """Pass the tags that start here, and their padding. Returns whether there were any."""
        start = self.position
        while size := self._tag_size():
            self.skip(size)
            self.skip_zeros()
        return self.position > start

    def skip_zeros(self) -> int:
        """Passes zeros, apart from those that begin a file or a tag, and returns their count."""
        start = self.position
        while self.peek(1) == b"\0":
            data = self._ready(BLOCK_BYTES)
            rest = b"" if data == bytes(len(data)) else data.lstrip(b"\0")  # `lstrip` is slow.
            if (zeros := len(data) - len(rest)) > SHORTEST:
                self.skip(zeros - SHORTEST)
            elif self.kind(frames=()) or self._tag_size():
                break
            else:
                self.skip(1)
        return self.position - start

    def _tag_size(self, offset: int = 0) -> int:
        """Returns the size of the tag that starts at an offset, or 0 if none does."""
        head = self.peek(HEAD, offset)
        match tag_kind(head):
            case "id3":
                size = sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1]))
                return size + _ID3_HEADER * (2 if head[5] == _ID3_HAS_FOOTER else 1)
            case "id3v1":
                enhanced = head[3:4] == b"+" and self.peek(3, offset + _ENHANCED_ID3V1) == b"TAG"
                return _ENHANCED_ID3V1 if enhanced else _ID3V1
            case "ape" if len(head) >= _APE_FOOTER:
                size, flags = struct.unpack_from("<I4xI", head, 12)
                return _APE_FOOTER + (size if flags & _APE_IS_HEADER else 0)
            case "lyrics":
                end = re.search(rb"LYRICS(?:200|END)", self.peek(_LONGEST_LYRICS, offset))
                return end.end() if end else 0
            case "chunk":
                return 8 + int.from_bytes(head[4:8], "little")
        return self._bare_ape_size(offset)

    def _bare_ape_size(self, offset: int) -> int:
        """An APE tag need have no header, and is then known by the footer after its items."""
        size = 0
        while size < BLOCK_BYTES * 256 and (
            item := re.match(_APE_ITEM, self.peek(HEAD, offset + size))
        ):
            size += item.end() + int.from_bytes(item[0][:4], "little")
        return size if size and self.peek(8, offset + size) == b"APETAGEX" else 0

    def _is_row(self, kind: str, offset: int) -> bool:
        """Whether enough frames of this kind follow one another to rule out chance."""
        first = self.peek(FRAME_HEAD, offset)
        for count in range(_ROW):
            if len(head := self.peek(FRAME_HEAD, offset)) < FRAME_HEAD:
                return count >= _ROW // 2
            size = FRAMES[kind](head)
            if not size or (first[0] == 0xFF and head[1] != first[1]):
                return count >= _ROW // 2 and bool(tag_kind(self.peek(HEAD, offset)))
            if not count and self.peek(size, offset).count(first) > 1:
                return False  # The samples of a steady tone repeat too, but sooner.
            offset += size
        return True

    def _ready(self, size: int) -> bytes:
        """Returns up to `size` bytes from here, and waits only if there are none."""
        return self.peek(size if self.source.seekable else min(size, self._arrived()))

    def _arrived(self) -> int:
        """Counts the bytes that can be taken at once, and waits only if there are none."""
        if self._at == len(self._data):
            self._fill(BLOCK_BYTES)
        return len(self._data) - self._at

    def _fill(self, size: int) -> bool:
        if not self._may_wait and self.source.may_wait:
            raise BlockingIOError
        if self.source.seekable:  # A decoder may have moved it.
            self.source.seek(self.position + len(self._data) - self._at)
        more = self.source.read1(size)
        del self._data[: self._at]
        self._data += more
        self._at = 0
        return bool(more)


def silence(size: int) -> Iterator[bytes]:
    """Gives back the zeros that `skip_zeros` passed, once they have proved not to be padding."""
    return (bytes(min(left, BLOCK_BYTES)) for left in range(size, 0, -BLOCK_BYTES))
