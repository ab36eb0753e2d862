"""Where the samples after a header really end.

A recorder that crashes leaves a size that is too small, and so does a WAV of over 4 GiB. So the
samples go on past the announced size, unless metadata, another file or the end comes there.
"""

import re
from collections.abc import Iterator
from typing import Literal

import numpy as np

from voxloom.stream.audio.cursor import ENDLESS, Cursor, silence
from voxloom.stream.audio.headers import AudioHeader
from voxloom.stream.audio.joined import Member
from voxloom.stream.audio.signatures import HEAD
from voxloom.stream.audio.wav import PcmFormat

_WRAP = 1 << 32
_LANES = 24  # This is a multiple of every usual width of a sample.
_SAMPLED = 170 * _LANES  # bytes, by which samples are told from other data
_RANDOM, _ORDERLY = 3.8, 3.5  # bits of entropy in the top four bits of a byte
# Random bytes, read as samples, take mean steps above this, and so many times those of sound.
_ROUGH, _ROUGHER = 0.3, 3
# These are WAV's tags for MPEG audio, AAC, AC-3 and DTS, whose frames are no sign of another file.
_FRAMED_TAGS = (0x50, 0x55, 0xFF, 0x1600, 0x1602, 0x1610, 0x2000, 0x2001)


def is_whole(cursor: Cursor, header: AudioHeader) -> bool:
    """Whether a file that can seek has just the samples that it announces, and then metadata."""
    if not header.size or cursor.skip(header.size) < header.size:
        return False
    if (cursor.source.size() or 0) - cursor.position >= _WRAP:
        return False
    if cursor.peek(1):
        sum(map(len, _trailer(cursor, header, header.size)))
    return not cursor.peek(1) or cursor.at_end()


def walk(header: AudioHeader, pcm: PcmFormat | None, member: Member) -> Iterator[bytes]:
    """Yields the samples, and then any chunks that their decoder needs."""
    cursor, start, latest = member.cursor, member.cursor.position, b""
    tag = int.from_bytes(header.chunks.get(b"fmt ", b"")[:2], "little")
    framed = tag in _FRAMED_TAGS or header.chunks.get(b"desc", b"")[8:11] == b".mp"

    def stops(offset: int) -> bool:
        if framed:
            return cursor.kind(offset, ()) not in (None, "mp3", "dts") or cursor.at_tag(offset)
        return cursor.at_start(offset)

    size = ENDLESS if header.is_open else header.size
    if not header.size and _at_chunk(cursor, header):
        size = 0
    while True:
        end = cursor.position + size
        for piece in cursor.until(stops, size):
            latest = (latest + piece if len(piece) < _SAMPLED else piece)[-_SAMPLED:]
            yield piece
        if cursor.position < end or not header.is_complete:
            member.is_cut = not header.is_open and cursor.position - start < header.size
            break
        if _at_chunk(cursor, header, _padding(header, cursor.position - start)):
            break
        zeros = 0 if _at_chunk(cursor, header) else cursor.skip_zeros()
        if cursor.at_end() or _at_chunk(cursor, header) or cursor.at_start():
            yield from silence(zeros - zeros % _WRAP)  # Padding is never 4 GiB long.
            break
        before = (latest + bytes(min(zeros, _SAMPLED)))[-_SAMPLED:]
        offset = cursor.position - start
        if cursor.skip_tags() or _is_foreign(cursor.peek(_SAMPLED), before, offset, pcm):
            break
        yield from silence(zeros)
        size = -zeros % _WRAP or _WRAP  # A size that has wrapped could end the samples there.
    trailer = _trailer(cursor, header, cursor.position - start)
    yield from (piece for piece in trailer if not header.is_complete)


def _padding(header: AudioHeader, size: int) -> int:
    return -size % header.chunking.alignment if header.chunking else 0


def _at_chunk(cursor: Cursor, header: AudioHeader, offset: int = 0) -> bool:
    if not (chunking := header.chunking):
        return False
    head = cursor.peek(chunking.header_bytes, offset)
    return chunking.is_metadata(head, header.room) and not cursor.kind(offset, ())


def _trailer(cursor: Cursor, header: AudioHeader, size: int) -> Iterator[bytes]:
    """Passes the metadata after `size` bytes of samples, and yields the chunks among it."""
    while True:
        if _at_chunk(cursor, header, padding := _padding(header, size)):
            yield cursor.take(padding)
        if header.chunking and _at_chunk(cursor, header):
            size = header.chunking.size(cursor.peek(HEAD))
            yield from cursor.pieces(header.chunking.header_bytes + size)
        elif not (cursor.skip_zeros() or cursor.skip_tags()):
            return


def _is_foreign(after: bytes, before: bytes, offset: int, pcm: PcmFormat | None) -> bool:
    """Whether text or random data, at an offset among the samples, follows what is neither."""
    earlier, later = _texture(before), _texture(after)
    if later == "text" != earlier:
        return True
    if not pcm:
        return False
    is_random = (earlier, later) == ("samples", "random")
    if pcm.width == 1:  # Any byte is a likely sample, and G.711 makes most of them quiet.
        return is_random and _roughness(after, offset, pcm) > _ROUGH / 2
    if re.fullmatch(rb"[\t\n\r -~]+", after):
        return True
    roughness = _roughness(after, offset, pcm)
    usual = _roughness(before, offset - len(before), pcm)
    is_burst = len(after) < _SAMPLED and roughness > _ROUGHER * usual
    return roughness > _ROUGH and (is_random or is_burst)


def _roughness(data: bytes, offset: int, pcm: PcmFormat) -> float:
    """Measures the mean step from one sample to the next."""
    data = data[-offset % pcm.width :]
    with np.errstate(all="ignore"):
        steps = abs(np.diff(pcm.decode(data[: len(data) - len(data) % pcm.width])))
    return float(np.fmin(steps, 1).sum()) / max(len(steps), 1)


def _texture(data: bytes) -> Literal["text", "random", "samples"] | None:
    if re.fullmatch(rb"[\t\n\r -~\x80-\xf4]+", data) and re.search(rb"[a-z]{2}[ \n]", data):
        return "text" if len(data.decode(errors="ignore")) > 0.9 * len(data) else None
    rows = np.frombuffer(data, np.uint8, len(data) - len(data) % _LANES).reshape(-1, _LANES) >> 4
    if len(rows) < _LANES:
        return None
    # The top byte of a sample takes few of its values, whichever lane it is in.
    shares = (rows[:, :, None] == np.arange(16)).mean(axis=0)
    entropy = (-shares * np.log2(np.maximum(shares, 1e-9))).sum(axis=1).min()
    return "random" if entropy > _RANDOM else "samples" if entropy < _ORDERLY else None
