"""The end of a FLAC file, which shows whether the count of samples in its header is true."""

import functools
import re
from itertools import islice
from typing import NamedTuple

from voxloom.stream.audio.sources import BLOCK_BYTES, ByteSource

LONGEST_FRAME = 1 << 21  # bytes

_TRIED = 3  # headers from the end, since a frame's own bytes may look like one


class FlacFrame(NamedTuple):
    number: int  # of the frame, or of its first sample if the frames vary in length
    varies: bool
    samples: int
    is_whole: bool = False
    stray: int = 0  # the bytes after it, padding aside

    def start(self, info: bytes) -> int:
        """Returns the number of its first sample, given the body of the file's STREAMINFO."""
        return self.number * (1 if self.varies else int.from_bytes(info[2:4]))


def last_frame(tail: bytes) -> FlacFrame | None:
    """Finds the last whole frame if one is near the end, and otherwise the last that starts."""
    syncs = reversed([found.start() for found in re.finditer(rb"\xff[\xf8\xf9]", tail)])
    headers = ((at, frame) for at in syncs if (frame := frame_at(tail[at : at + 16])))
    table, latest = _crc_table(16, 0x8005), None
    for start, frame in islice(headers, _TRIED):
        crc = end = 0
        for place, byte in enumerate(tail[start:], start + 1):
            if not (crc := crc << 8 & 0xFFFF ^ table[crc >> 8 ^ byte]):
                end = place
        if end == len(tail) or (end and not latest):
            return frame._replace(is_whole=True, stray=len(tail) - end)
        latest = latest or frame
    return latest


def is_whole(source: ByteSource) -> bool:
    """Whether a file that can seek ends with the last sample that it announces, and is one file."""
    info, size = source.read_at(8, 34), source.size() or 0
    longest = int.from_bytes(info[7:10]) or LONGEST_FRAME
    frame = last_frame(source.read_at(max(size - longest, 0), longest))
    if not (frame and frame.is_whole) or frame.stray:
        return False
    return frame.start(info) + frame.samples == int.from_bytes(info[13:18]) % (1 << 36)


def is_joined(source: ByteSource) -> bool:
    """Whether another FLAC file starts in this one. `is_whole` cannot see a copy of itself."""
    source.seek(4)
    seen = b""
    while more := source.read1(BLOCK_BYTES):
        if re.search(rb"fLaC[\0\x80]\0\0\x22", seen := seen[-8:] + more):
            return True
    return False


def frame_at(head: bytes) -> FlacFrame | None:
    """Parses the header of a frame from these 16 bytes, or returns None if they hold none."""
    head = head.ljust(16, b"\0")
    (length, rate), channels, reserved = divmod(head[2], 16), head[3] >> 4, head[3] & 1
    # The number is coded as UTF-8 codes a character.
    ones = 8 - (head[4] ^ 0xFF).bit_length()
    if not length or rate == 15 or reserved or channels > 10 or ones in (1, 8):
        return None
    at, number = 4 + (ones or 1), head[4] & 0x7F >> ones
    for byte in head[5:at]:
        number = number << 6 | byte & 63
    if length in (6, 7):
        samples = int.from_bytes(head[at : at + length - 5]) + 1
        at += length - 5
    else:
        samples = 192 if length == 1 else 144 << length if length < 6 else 1 << length
    crc, table = 0, _crc_table(8, 0x07)
    for byte in head[: at + {12: 1, 13: 2, 14: 2}.get(rate, 0) + 1]:
        crc = table[crc ^ byte]
    return None if crc else FlacFrame(number, bool(head[1] & 1), samples)


@functools.cache
def _crc_table(bits: int, polynomial: int) -> list[int]:
    table = []
    for byte in range(256):
        crc = byte << bits - 8
        for _ in range(8):
            crc = (crc << 1 ^ (polynomial if crc >> bits - 1 else 0)) % (1 << bits)
        table.append(crc)
    return table
