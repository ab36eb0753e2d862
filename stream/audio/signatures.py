"""How audio files and their tags begin, and a quick search for such places in other bytes."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from voxloom.engine.graph.cells import Array

HEAD = 64  # bytes, which hold any signature


class _Signature(NamedTuple):
    """The start of a file or a tag, with enough bytes that audio does not hold it by chance."""

    kind: str  # FFmpeg's name, if it has the format
    anchor: bytes  # two bytes, which are searched for
    after: bytes  # a pattern
    before: bytes = b""  # a pattern, whose length is in `_LEADS`


_FILES = (
    _Signature("wav", b"RI", rb"F[FX]....WAVE"),
    _Signature("wav", b"RF", rb"64....WAVE"),
    _Signature("wav", b"BW", rb"64....WAVE"),
    _Signature("w64", b"ri", rb"ff\.\x91\xcf\x11"),
    _Signature("aiff", b"FO", rb"RM....AIF[FC]"),
    _Signature("au", b".s", rb"nd\0\0..{5}\0\0\0[\x01-\x1b]"),
    _Signature("caf", b"ca", rb"ff\0\x01\0\0"),
    _Signature("nistsphere", b"NI", rb"ST_1A\n"),
    _Signature("amr", b"#!", rb"AMR(?:-WB)?\n"),
    _Signature("ape", b"MA", rb"C .[\x0e\x0f]\0\0\x34\0\0\0"),
    _Signature("asf", b"0&", rb"\xb2u\x8ef\xcf\x11"),
    _Signature("avi", b"RI", rb"FF....AVI "),
    _Signature("dts", b"\x7f\xfe", rb"\x80\x01[\xfc-\xff].{5}"),
    _Signature("flac", b"fL", rb"aC[\0\x80]\0\0\x22"),
    _Signature("flv", b"FL", rb"V\x01[\x01\x04\x05]\0\0\0\x09"),
    _Signature("ircam", b"d\xa3", rb"[\x01-\x04]\0....(?:.\0\0\0.\0|\0\0\0.\0.\0)"),
    _Signature("matroska", b"\x1aE", rb"\xdf\xa3.{1,8}B[\x82\x86]"),
    _Signature("mov", b"ft", rb"yp", before=rb"\0\0\0."),
    _Signature("mpeg", b"\x01\xba", rb"[\x21-\x7f].{7,9}\0\0\x01", before=rb"\0\0"),
    _Signature("mxf", b"+4", rb"\x02\x05\x01\x01\r\x01\x02\x01\x01\x02", before=rb"\x06\x0e"),
    _Signature("nut", b"nu", rb"t/multimedia"),
    _Signature("ogg", b"Og", rb"gS\0\x02\0{8}"),
    _Signature("rm", b".R", rb"MF\0\0\0"),
    _Signature("tta", b"TT", rb"A1\x01\0.\0[\x08\x10\x18]\0"),
    _Signature("voc", b"Cr", rb"eative Voice File"),
    _Signature("wtv", b"\xb7\xd8", rb"\0 7I\xda\x11"),
    _Signature("wv", b"wv", rb"pk.{5}\x04\0.{5}\0{4}.{5}[\x08-\x0f\x18-\x1f\x88-\x8f\x98-\x9f]"),
    _Signature("mp3", b"", rb"\xff[\xe2-\xfb].{2,4}\0{7,32}(?:Xing|Info|VBRI)"),
)
_TAGS = (
    _Signature("id3", b"ID", rb"3[\x02-\x04]\0[\0\x10\x40\x80\xc0][\0-\x7f]{4}"),
    _Signature("ape", b"AP", rb"ETAGEX"),
    _Signature("lyrics", b"LY", rb"RICSBEGIN"),
    _Signature("id3v1", b"TA", rb"G"),
    _Signature("chunk", b"LI", rb"ST....(?:INFO|adtl)"),
    _Signature("chunk", b"id", rb"3 ....ID3"),
    _Signature("chunk", b"ID", rb"3 ....ID3"),
)
_OTHER_HEADERS = rb"(?:RIFF|FORM)....[ -Z]{4}|OggS|fLaC|riff\.|\.snd\0|NIST_|FLV\x01|#!AMR"

# These are in kbit/s, by MPEG version (1 or not) and layer, and start from the index 1.
_MPEG_BIT_RATES = {
    (True, 1): range(32, 449, 32),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (False, 3): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_AC3_BIT_RATES = (*_MPEG_BIT_RATES[True, 3], 384, 448, 512, 576, 640)


def _mpeg_frame(head: bytes) -> int:
    version, layer = head[1] >> 3 & 3, 4 - (head[1] >> 1 & 3)
    bit_rate_code, rate_code, padding = head[2] >> 4, head[2] >> 2 & 3, head[2] >> 1 & 1
    is_mpeg1 = version == 3
    if head[0] != 0xFF or head[1] < 0xE0 or version == 1 or layer == 4:
        return 0
    if bit_rate_code in (0, 15) or rate_code == 3:
        return 0
    bit_rate = 1000 * _MPEG_BIT_RATES[is_mpeg1, layer][bit_rate_code - 1]
    rate = (44100, 48000, 32000)[rate_code] >> (2, 0, 1, 0)[version]
    if layer == 1:
        return 4 * (12 * bit_rate // rate + padding)
    return (72 if layer == 3 and not is_mpeg1 else 144) * bit_rate // rate + padding


def _adts_frame(head: bytes) -> int:
    size, rate_code = int.from_bytes(head[3:6]) >> 5 & 0x1FFF, head[2] >> 2 & 15
    has_sync = head[0] == 0xFF and head[1] & 0xF6 == 0xF0
    return size if has_sync and rate_code < 13 and size > 7 else 0


def _ac3_frame(head: bytes) -> int:
    rate_code, code, version = head[4] >> 6, head[4] & 63, head[5] >> 3
    if head[:2] != b"\x0b\x77" or version > 16:
        return 0
    if version > 10:  # This is E-AC-3.
        return 2 * (int.from_bytes(head[2:4]) % 2048 + 1)
    if rate_code == 3 or code > 37:
        return 0
    words = _AC3_BIT_RATES[code // 2] * 96_000 // (48000, 44100, 32000)[rate_code]
    return 2 * (words + (rate_code == 1 and code % 2))


def _loas_frame(head: bytes) -> int:
    sync, size = divmod(int.from_bytes(head[:3]), 1 << 13)
    return 3 + size if sync == 0x2B7 else 0


# Streams with no header are rows of frames. Each function gives the size of the frame that starts
# with these `FRAME_HEAD` bytes, or 0 if none does.
FRAME_HEAD = 6
FRAMES: dict[str, Callable[[bytes], int]] = {
    "mp3": _mpeg_frame,
    "aac": _adts_frame,
    "ac3": _ac3_frame,
    "loas": _loas_frame,
    "mpegts": lambda head: 188 if head[0] == 0x47 else 0,
    "m2ts": lambda head: 192 if head[4] == 0x47 else 0,
}
_FRAME_ANCHORS = (
    *(b"\xff%c" % second for second in b"\xe2\xe3\xf0\xf1\xf2\xf3\xf5\xf8\xf9\xfa\xfb\xfc\xfd"),
    *(b"\x0b\x77", b"V\xe0", b"V\xe1", b"V\xe2", b"G@"),
)
_ANCHORS = {*_FRAME_ANCHORS, *(each.anchor for each in (*_FILES, *_TAGS) if each.anchor)}
_FAR = range(0x1A, 0xE3)
_NEAR_ANCHORS = [x for x in _ANCHORS if x[0] != 0xFF and not (x[0] in _FAR and x[1] in _FAR)]
_LEADS = {b"ft": [4], b"\x01\xba": [2], b"+4": [2], b"G@": [0, 4]}  # bytes before an anchor
_UNFINISHED = rb"(?s)(?:\0\0\0.?f?|\0\0?\x01?|\x06\x0e?\+?|\xff[\xe2-\xfd]|[%s])\Z" % re.escape(
    bytes({anchor[0] for anchor in _ANCHORS})
)


def _matcher(signatures: tuple[_Signature, ...]) -> Callable[[bytes], str | None]:
    @functools.cache  # A WAV is read without compiling these.
    def pattern() -> re.Pattern[bytes]:
        each = (b"%s%s%s()" % (x.before, re.escape(x.anchor), x.after) for x in signatures)
        return re.compile(b"|".join(each), re.S)

    def kind(head: bytes) -> str | None:
        found = pattern().match(head)
        return signatures[found.lastindex - 1].kind if found and found.lastindex else None

    return kind


# These give the kind of the file or the tag that starts with some bytes, or None.
file_kind, tag_kind = _matcher(_FILES), _matcher(_TAGS)


def is_known(head: bytes) -> bool:
    """Whether these first bytes are surely a header, and not raw samples."""
    return bool(file_kind(head) or tag_kind(head) == "id3" or re.match(_OTHER_HEADERS, head, re.S))


@functools.cache
def _anchor_table() -> Array:
    table = np.zeros(1 << 16, bool)
    table[np.frombuffer(b"".join(_ANCHORS), "<u2")] = True
    return table


def candidates(data: bytes) -> list[int]:
    """Lists in order the places where a file, a tag or a frame may start. Most are false.

    A pattern would take as long to search samples as a model takes to score them.
    """
    values = np.frombuffer(data + bytes(2), np.uint8)
    first, second, third = values[:-2], values[1:-1], values[2:]
    # Comparisons are many times quicker than a table. Few samples have a top byte far from zero.
    far = values - _FAR.start < len(_FAR)
    hits = far[:-2] & far[1:-1]
    hits |= (first == 0xFF) & (second >= 0xE2) & (third - 0x0C < 0xE0)
    for anchor in _NEAR_ANCHORS:
        hits |= (first == anchor[0]) & (second == anchor[1])
    found = hits.nonzero()[0]
    found = found[_anchor_table()[np.ndarray(len(data), "<u2", values, strides=1)[found]]]
    anchors = [(at, data[at : at + 2]) for at in found.tolist()]
    places = {
        at - lead
        for at, anchor in anchors
        for lead in _LEADS.get(anchor, [0])
        if at >= lead and _may_start(data, at - lead, anchor)
    }
    if unfinished := re.search(_UNFINISHED, data[-8:]):
        places.update(range(len(data) - len(unfinished[0]), len(data)))
    return sorted(places)


def _may_start(data: bytes, at: int, anchor: bytes) -> bool:
    """Dismisses most of the anchors that samples hold by chance."""
    if len(head := data[at : at + HEAD]) < HEAD:
        return True
    if anchor not in _FRAME_ANCHORS:
        return bool(file_kind(head) or tag_kind(head))
    if anchor[0] != 0xFF:
        return True
    # A first frame of ADTS is short. A long one would keep a live source waiting for its end.
    size = _mpeg_frame(head) or (0 if head[3] & 0x0F else _adts_frame(head))
    following = data[at + size : at + size + 2]  # It may differ in its flag for a checksum.
    return size > 0 and (
        len(following) < 2 or int.from_bytes(following) | 1 == int.from_bytes(anchor) | 1
    )
