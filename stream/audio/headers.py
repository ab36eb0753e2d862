"""The headers that state how many bytes of samples follow: WAV, Wave64, AIFF, CAF, AU, SPHERE."""

import re
import struct
from collections.abc import Callable
from typing import Literal, NamedTuple

from voxloom.stream.audio.cursor import Cursor
from voxloom.stream.audio.sources import stands_in
from voxloom.stream.errors import AudioError

MAX_CHUNKS = 1000  # before the samples
MAX_BYTES = 1 << 26  # of the chunks that describe the samples

_NAMES = {"wav": "WAV", "w64": "Wave64", "aiff": "AIFF", "caf": "CAF", "au": "AU"}
KINDS = (*_NAMES, "nistsphere")
_NEEDED = (b"fmt ", b"fact", b"ds64", b"COMM", b"FVER", b"desc", b"kuki", b"pakt", b"chan")
_LARGE = (*_NEEDED, b"LIST", b"id3 ", b"ID3 ", b"JUNK", b"junk", b"free", b"axml")


class ChunkFormat(NamedTuple):
    """How a format lays out its chunks."""

    start: int  # the offset of the first
    order: Literal["little", "big"]
    id_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2
    counts_header: bool = False

    @property
    def header_bytes(self) -> int:
        return self.id_bytes + self.size_bytes

    def size(self, header: bytes) -> int:
        """Returns the size of the body of the chunk that starts with these bytes."""
        size = int.from_bytes(header[self.id_bytes : self.header_bytes], self.order)
        return max(size - self.header_bytes * self.counts_header, 0)

    def field(self, size: int) -> bytes:
        size += self.header_bytes * self.counts_header
        return min(size, 256**self.size_bytes - 1).to_bytes(self.size_bytes, self.order)

    def is_metadata(self, head: bytes, room: int) -> bool:
        """Whether these bytes start a chunk. Loud samples can spell a name, but no small size.

        One that fits the `room` which the file's own size leaves may have any name and size.
        """
        if len(head) < self.header_bytes or head[:4] == b"data":
            return False
        if self.size(head) < room and re.match(rb"[ -~\xa9][ -~]{3}", head):
            return True
        largest = 1 << 31 if head[:4] in _LARGE else 1 << 24
        return self.size(head) < largest and bool(re.match(rb"[\w(][\w ()]{3}", head))


_CHUNKS = {
    "wav": ChunkFormat(12, "little"),
    "w64": ChunkFormat(40, "little", id_bytes=16, size_bytes=8, alignment=8, counts_header=True),
    "aiff": ChunkFormat(12, "big"),
    "caf": ChunkFormat(8, "big", size_bytes=8, alignment=1),
}


class AudioHeader(NamedTuple):
    kind: str
    size: int  # the bytes of samples that it announces, which may be a stand-in or out of date
    rewritten: Callable[[int], bytes]  # gives a header that announces so many bytes
    chunks: dict[bytes, bytes]  # the bodies of those that are needed
    chunking: ChunkFormat | None = None
    room: int = 0  # the bytes that the size of the whole file leaves after the samples

    @property
    def is_open(self) -> bool:
        """Whether its writer did not know the size."""
        return not self.size or stands_in(self.size)

    @property
    def is_complete(self) -> bool:
        """Whether the samples can be decoded without the chunks that follow them."""
        if self.kind == "caf":  # Packets that vary in size have a table.
            return any(self.chunks.get(b"desc", b"")[16:20])
        return self.kind != "aiff" or b"COMM" in self.chunks


def read_header(cursor: Cursor, kind: str, name: str) -> AudioHeader:
    """Moves the cursor to the first sample."""
    title = _NAMES.get(kind, "SPHERE")

    def take(size: int) -> bytes:
        if size > MAX_BYTES:
            raise AudioError(
                f"{name}: its {title} header is damaged, or over {MAX_BYTES >> 20} MiB"
            )
        if len(data := cursor.take(size)) < size:
            raise AudioError(f"{name}: cut short in its {title} header, before any samples")
        return data

    if kind == "au":
        return _au(take(max(int.from_bytes(cursor.peek(4, 4)), 24)))
    if kind == "nistsphere":
        stated = re.match(rb" *(\d+)\n", cursor.peek(8, 8))
        return _sphere(take(max(int(stated[1]) if stated else 0, 16)))
    if header := _chunked(cursor, kind, take):
        return header
    raise AudioError(f"{name}: no samples in the first {MAX_CHUNKS:,} chunks of this {title}")


def _chunked(cursor: Cursor, kind: str, take: Callable[[int], bytes]) -> AudioHeader | None:
    chunking = _CHUNKS[kind]._replace(order="big") if cursor.peek(4) == b"RIFX" else _CHUNKS[kind]
    start, opening = cursor.position, take(chunking.start)
    whole = chunking.size(opening) if kind in ("wav", "aiff") else 0
    end = start if stands_in(whole) else start + chunking.header_bytes + whole
    needed: dict[bytes, bytes] = {}  # whole chunks, by their names
    for _ in range(MAX_CHUNKS):
        head = take(chunking.header_bytes)
        if head[:4] in (b"data", b"SSND"):
            break
        size = chunking.size(head) + -chunking.size(head) % chunking.alignment
        if head[:4] in _NEEDED:
            needed[head[:4]] = head + take(size)
        else:
            cursor.skip(size)
    else:
        return None
    # Before its samples, CAF has a count of edits, and AIFF has their offset.
    lead = take({"caf": 4, "aiff": 8}.get(kind, 0))
    lead += take(int.from_bytes(lead[:4]) if kind == "aiff" else 0)
    size, large = chunking.size(head), needed.pop(b"ds64", b"")[chunking.header_bytes :]
    if size == 0xFFFFFFFF and len(large) >= 16:
        size = int.from_bytes(large[8:16], "little")
    size = max(size - len(lead), 0)

    def rewritten(size: int) -> bytes:
        rest = b"".join(needed.values())
        rest += head[: chunking.id_bytes] + chunking.field(len(lead) + size) + lead
        if kind == "caf":
            return opening + rest
        magic = re.sub(rb"^(RF|BW)64", b"RIFF", opening[: chunking.id_bytes])
        rest = opening[chunking.header_bytes :] + rest
        return magic + chunking.field(len(rest) + size) + rest

    bodies = {id: chunk[chunking.header_bytes :] for id, chunk in needed.items()}
    return AudioHeader(kind, size, rewritten, bodies, chunking, end - cursor.position - size)


def _au(data: bytes) -> AudioHeader:
    def rewritten(size: int) -> bytes:
        return data[:8] + struct.pack(">I", min(size, 0xFFFFFFFF)) + data[12:]

    return AudioHeader("au", int.from_bytes(data[8:12]), rewritten, {})


def _sphere(data: bytes) -> AudioHeader:
    """Parses a SPHERE header. libsndfile ignores its count, so it is never rewritten."""
    size = 0 if re.search(rb"embedded-|shortpack", data) else 1
    for key, usual in (b"sample_count", 0), (b"channel_count", 1), (b"sample_n_bytes", 1):
        found = re.search(key + rb" -(?:i|s\d) (\d{1,18})", data)
        size *= int(found[1]) if found else usual
    return AudioHeader("nistsphere", size, lambda _: data, {})
