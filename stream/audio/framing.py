"""Where a compressed file ends, and which of its bytes are damaged.

FFmpeg passes over what it does not understand, and stops where a header says so, both in silence.
So each format is walked here by its units (frames, pages, boxes), without decoding any.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

from voxloom.stream.audio import flac
from voxloom.stream.audio.cursor import ENDLESS, SHORTEST, Cursor, silence
from voxloom.stream.audio.joined import Member, Walk
from voxloom.stream.audio.signatures import FRAME_HEAD, FRAMES, HEAD, file_kind, tag_kind
from voxloom.stream.audio.sources import BLOCK_BYTES

# This gives the size of the unit at an offset from the cursor, or 0 if none starts there.
UnitSize = Callable[[Cursor, int], int]

# These need no offsets kept, and their decoders would find frames in junk and play them.
_UNINDEXED = {*FRAMES, "amr", "flv"}
_REPEATING = {"dts", "mpeg", "mxf"}  # Their signatures recur all through a file.
_NESTED_HEADERS = 1024  # bytes at the start of a rarer container, which may quote a codec's header
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_OGG_LAST_PAGE = 4  # a flag
_AMR_FRAMES = {
    b"#!AMR\n": (13, 14, 16, 18, 20, 21, 27, 32, 6, 7, 6, 6, 0, 0, 0, 1),
    b"#!AMR-WB\n": (18, 24, 33, 37, 41, 47, 51, 59, 61, 6, 0, 0, 0, 0, 1, 1),
}
_LARGE_BOXES = b"mdat", b"moov", b"moof", b"free", b"skip", b"uuid", b"meta", b"udta", b"sefd"
_SEGMENT, _CLUSTER = b"\x18S\x80g", b"\x1fC\xb6u"
# These are Matroska's elements at the top, in a segment and in a cluster.
_ELEMENT = re.compile(
    rb"[\xa3\xa0\xe7\xa7\xab\xaf\xec\xbf]|XT|\x1fC\xb6u|\x18S\x80g|\x1aE\xdf\xa3|\x11M\x9bt"
    rb"|\x15I\xa9f|\x16T\xaek|\x1cS\xbbk|\x19A\xa4i|\x10C\xa7p|\x12T\xc3g"
)
_ASF_PROPERTIES, _ASF_DATA = b"\xa1\xdc\xab\x8cG\xa9\xcf\x11", b"6&\xb2u\x8ef\xcf\x11"
_ASF_INDEXES = (b"\x90\x08\x003", b"\xd3)\xe2\xd6", b"\xf8\x03\xb1\xfe", b"\xd0?\xb7<")
_LONGEST_ASF_HEADER = 1 << 26


def _units(member: Member, size_of: UnitSize, sync: bytes, row: int = 1) -> Iterator[bytes]:
    """Walks up to the next file. After damage, it resumes where `sync` starts a `row` of units."""
    cursor, bare = member.cursor, member.kind in FRAMES

    def resumes(offset: int) -> bool:
        if bare:
            return bool(cursor.kind(offset, [member.kind or ""]))
        for _ in range(row):
            if not (size := size_of(cursor, offset)):
                return False
            offset += size
        return True

    def stops(offset: int) -> bool:
        if re.match(sync, cursor.peek(HEAD, offset), re.S) and resumes(offset):
            return True
        return cursor.at_tag(offset) or bool(cursor.kind(offset, FRAMES if bare else ()))

    def unit(offset: int) -> int:
        head = cursor.peek(HEAD, offset)
        if _is_another(file_kind(head), member) or tag_kind(head) not in (None, "chunk"):
            return 0
        return size_of(cursor, offset)

    def starts_another() -> bool:
        return _is_another(cursor.kind(0, ()), member) or bool(cursor.kind() and not resumes(0))

    while True:
        if size := unit(0):
            # A piece for each unit would be slow, and all that is looked past is held in memory.
            while size < BLOCK_BYTES and 0 < (more := cursor.at_once(unit, size) or 0) < ENDLESS:
                size += more
            yield from member.exactly(size)
            continue
        if starts_another() or (bare and resumes(0)):  # `size_of` may refuse another stream.
            return
        start, given = cursor.position, member.given
        zeros = cursor.skip_zeros()
        if cursor.skip_tags():
            if bare and resumes(0):  # Streams carry tags between their frames.
                continue
            return
        if cursor.at_end() or starts_another():
            return
        junk = chain(silence(zeros), cursor.pieces(not zeros), cursor.until(stops, also=sync))
        yield from (piece for piece in junk if member.kind not in _UNINDEXED)
        member.lost += cursor.position - start
        if member.damage is None and not cursor.at_end() and resumes(0):
            member.damage = given if member.kind in _UNINDEXED else start - member.start


def _is_another(kind: str | None, member: Member) -> bool:
    """Whether a signature of this kind starts another file."""
    return bool(kind) and not (kind == member.kind and kind in _REPEATING)


def _walk(size_of: UnitSize, sync: bytes, member: Member) -> Iterator[bytes]:
    """Walks a format whose signature lies in its first unit."""
    yield from member.exactly(size_of(member.cursor, 0) or 1)
    yield from _units(member, size_of, sync)


def _frame(kind: str, cursor: Cursor, offset: int) -> int:
    head = cursor.peek(FRAME_HEAD, offset)
    return FRAMES[kind](head) if len(head) == FRAME_HEAD else 0


def _mpeg_audio(member: Member) -> Iterator[bytes]:
    """Walks MPEG audio until its version or layer changes, which would confuse FFmpeg's clock."""
    form = member.cursor.peek(2)[1] | 1  # The last bit only says whether there is a checksum.

    def size_of(cursor: Cursor, offset: int) -> int:
        size = _frame("mp3", cursor, offset)
        return size if size and cursor.peek(2, offset)[1] | 1 == form else 0

    return _walk(size_of, b"\xff", member)


def _transport_stream(kind: str, member: Member) -> Iterator[bytes]:
    """Walks MPEG-TS until its tables list other tracks, which FFmpeg would not switch to."""
    lead, known = 4 if kind == "m2ts" else 0, dict[bytes, object]()
    # This matches a row of packets, up to the next table of programs.
    others = re.compile(rb"(?s)(?:.{%d}G(?!@\0).{187})*" % lead)

    def size_of(cursor: Cursor, offset: int) -> int:
        if cursor.peek(3, offset + lead) == b"G@\0":
            packets = (cursor.peek(188, offset + at) for at in (lead, 188 + 2 * lead))
            if any(known.setdefault(key, value) != value for key, value in _tables(*packets)):
                return 0
        size = _frame(kind, cursor, offset)
        return size and size + cursor.match(others, offset + size)

    return _walk(size_of, b"(?=.{%d}G)" % lead, member)


def _tables(first: bytes, second: bytes) -> Iterator[tuple[bytes, object]]:
    """Yields what a packet with the table of programs lists, and then what the next one maps."""
    for packet, table in (first, b"\0"), (second, b"\2"):
        if not re.match(rb"(?s)G[@-_].[\x10-\x1f]\0" + table, packet):
            return
        section = packet[13 : 4 + int.from_bytes(packet[6:8]) % 1024]
        if packet is first:
            yield b"", section
            continue
        tracks, at = [], 4 + int.from_bytes(section[2:4]) % 1024
        while at < len(section):
            tracks.append(section[at : at + 3])  # its codec and its id
            at += 5 + int.from_bytes(section[at + 3 : at + 5]) % 1024
        yield packet[8:10], tracks


def _box(cursor: Cursor, offset: int) -> int:
    head = cursor.peek(16, offset)
    if not re.match(rb"(?s)....[\w \xa9]{4}", head):
        return 0
    size, large = int.from_bytes(head[:4]), head[4:8] in _LARGE_BOXES
    if large and not size:  # It goes on to the end.
        return ENDLESS
    size = int.from_bytes(head[8:]) if size == 1 else size
    return size if 8 <= size < (ENDLESS if large else 1 << 24) else 0


def _element(cursor: Cursor, offset: int) -> int:
    """Sizes a Matroska element. A segment or cluster may have no size, so its header counts."""
    head = cursor.peek(12, offset)
    if not (found := _ELEMENT.match(head)) or not head[found.end() :].strip(b"\0"):
        return 0
    width = 9 - head[found.end()].bit_length()
    header = found.end() + width
    if width > 8 or len(head) < header:
        return 0
    size = int.from_bytes(head[found.end() : header]) - (1 << 7 * width)
    return header if found[0] in (_SEGMENT, _CLUSTER) else header + size


def _matroska(member: Member) -> Iterator[bytes]:
    cursor = member.cursor
    yield from member.exactly(_element(cursor, 0) or 1)
    if cursor.peek(4) == _SEGMENT and (width := _element(cursor, 0) - 4) > 0:
        cursor.skip(4 + width)
        yield _SEGMENT + ((2 << 7 * width) - 1).to_bytes(width)  # This size means "unknown".
    yield from _units(member, _element, re.escape(_CLUSTER))


def _page(cursor: Cursor, offset: int) -> bytes:
    """Returns the Ogg page at an offset if its checksum is right, and otherwise no bytes."""
    head = cursor.peek(27, offset)
    if len(head) < 27 or not head.startswith(b"OggS"):
        return b""
    page = cursor.peek(27 + head[26] + sum(cursor.peek(head[26], offset + 27)), offset)
    # Ogg's CRC is zlib's with the bits in reverse order, and neither end inverted.
    blanked = (page[:22] + bytes(4) + page[26:]).translate(_REVERSED_BITS)
    crc = (zlib.crc32(blanked, 0xFFFFFFFF) ^ 0xFFFFFFFF).to_bytes(4).translate(_REVERSED_BITS)
    return page if crc == page[22:26] else b""


def _ogg(member: Member) -> Iterator[bytes]:
    ended = False

    def size_of(cursor: Cursor, offset: int) -> int:
        nonlocal ended
        page = _page(cursor, offset)
        ended = bool(page[5] & _OGG_LAST_PAGE) if page else ended
        return len(page)

    while file_kind(member.cursor.peek(HEAD)) == "ogg":  # Each track has a first page of its own.
        yield from member.exactly(size_of(member.cursor, 0) or 1)
    yield from _units(member, size_of, b"OggS")
    member.is_cut |= not ended


def _riff_chunk(cursor: Cursor, offset: int) -> int:
    """Sizes an AVI chunk. A crash leaves a list's size wrong, so only its header counts."""
    head = cursor.peek(12, offset)
    if re.match(rb"(?s)RIFF....AVI[ X]|LIST....(?:movi|rec )", head):
        return 12
    size = int.from_bytes(head[4:8], "little")
    return 8 + size + size % 2 if re.match(rb"(?s)[\w ]{4}...[\0-\x08]", head) else 0


def _flv_tag(cursor: Cursor, offset: int) -> int:
    head = cursor.peek(11, offset)
    if head.startswith(b"FLV"):
        return 13
    return 15 + int.from_bytes(head[1:4]) if re.match(rb"(?s)[\x08\x09\x12].{7}\0\0\0", head) else 0


def _wavpack_block(cursor: Cursor, offset: int) -> int:
    head = cursor.peek(8, offset)
    return 8 + int.from_bytes(head[4:], "little") if re.match(rb"(?s)wvpk...\0", head) else 0


def _program_packet(cursor: Cursor, offset: int) -> int:
    """Sizes a packet of an MPEG program stream, with the few zeros that may come before it."""
    head = cursor.peek(HEAD, offset)
    if not (found := re.match(rb"(?s)\0{2,32}\x01(?:(\xb9)|\xba(.).{7}|[\xbb-\xff](..))", head)):
        return 0
    if found[2] and found[2][0] >> 6 == 1:  # MPEG-2's pack header is longer, and may be stuffed.
        return found.end() + 2 + (int.from_bytes(head[found.end() + 1 : found.end() + 2]) & 7)
    return found.end() + int.from_bytes(found[3] or b"")


def _amr(member: Member) -> Iterator[bytes]:
    magic = next(each for each in _AMR_FRAMES if member.cursor.peek(len(each)) == each)

    def size_of(cursor: Cursor, offset: int) -> int:
        (first,) = cursor.peek(1, offset) or b"\0"
        return _AMR_FRAMES[magic][first >> 3] if first and not first & 0x83 else 0

    yield member.cursor.take(len(magic))
    yield from _units(member, size_of, rb"[\x04-\x7c]", row=8)


def _asf(member: Member) -> Iterator[bytes]:
    cursor = member.cursor
    size = int.from_bytes(cursor.peek(8, 16), "little")
    yield (header := cursor.take(min(size, _LONGEST_ASF_HEADER) or 1))
    properties = header.partition(_ASF_PROPERTIES)[2]
    packet_size = int.from_bytes(properties[84:88], "little")
    if cursor.peek(8) == _ASF_DATA:
        data = cursor.take(50)
        yield data[:16] + bytes(8) + data[24:]  # This size means "unknown".
    flags = cursor.peek(1)  # All packets start with the same flags for error correction, if any.

    def size_of(cursor: Cursor, offset: int) -> int:
        head = cursor.peek(24, offset)
        if head.startswith(b"$E\x08\0"):  # This ends a broadcast.
            return 12
        if head.startswith(_ASF_INDEXES):
            return int.from_bytes(head[16:], "little")
        return packet_size if head and (head[:1] == flags or max(head[:1], flags) < b"\x80") else 0

    yield from _units(member, size_of, rb"\x82\0\0")


def _flac(member: Member) -> Iterator[bytes]:
    """Walks FLAC. Its frames state no sizes, but the last one's checksum shows where it ends."""
    cursor, tail, last = member.cursor, bytearray(), False
    yield cursor.take(4)
    while not (last or member.is_cut):
        head = cursor.peek(4) or b"\x80"
        last = head[0] >= 0x80
        yield from member.exactly(4 + int.from_bytes(head[1:]))
    if not cursor.at_end() and not flac.frame_at(cursor.peek(16)):
        member.damage = 0
    for piece in cursor.until(cursor.at_start):
        tail += piece
        del tail[: -flac.LONGEST_FRAME]
        yield piece
    if frame := flac.last_frame(bytes(tail)):
        member.lost += frame.stray if frame.stray >= SHORTEST else 0
        member.is_cut |= not frame.is_whole
    else:
        member.lost += len(tail.strip(b"\0"))


def unwalked(member: Member) -> Iterator[bytes]:
    """The rarer formats are taken to go on until another file or a tag starts."""
    cursor = member.cursor
    yield from cursor.pieces(_NESTED_HEADERS if member.kind in ("mxf", "nut", "rm", "wtv") else 1)
    yield from cursor.until(lambda at: _is_another(cursor.kind(at), member) or cursor.at_tag(at))


_FRAME_SYNCS = {"aac": b"\xff", "ac3": b"\x0b\x77", "loas": b"V"}
WALKS: dict[str | None, Walk] = {
    **{x: partial(_walk, partial(_frame, x), sync) for x, sync in _FRAME_SYNCS.items()},
    **{x: partial(_transport_stream, x) for x in ("mpegts", "m2ts")},
    "amr": _amr,
    "asf": _asf,
    "avi": partial(_walk, _riff_chunk, rb"\d\d(?:wb|dc)|idx1"),
    "flac": _flac,
    "flv": partial(_walk, _flv_tag, rb"[\x08\x09]\0.{6}\0\0\0"),
    "matroska": _matroska,
    "mov": partial(_walk, _box, rb"(?=....(?:moof|moov|mdat))"),
    "mp3": _mpeg_audio,
    "mpeg": partial(_walk, _program_packet, rb"\0\0\x01\xba"),
    "ogg": _ogg,
    "wv": partial(_walk, _wavpack_block, b"wvpk"),
}
