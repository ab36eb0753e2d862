"""Two mistakes in raw audio that would otherwise only give wrong results."""

import re
import struct

from voxloom.engine.structs import MAX_LEVEL
from voxloom.stream.errors import AudioError

HEAD = 1024  # bytes at the start of a stream that `check_start` may ask for
WRONG_SCALE = (
    f"its floats go beyond {MAX_LEVEL}, where full scale is 1: divide them by 32768 if they are "
    "at int16 scale, or by 2147483648 if at int32 scale"
)

_SIGNATURE = 12  # bytes, at most
_CONTAINERS = {
    "a WebM or Matroska": rb"\x1a\x45\xdf\xa3",
    "an Ogg": rb"OggS\0\x02",
    "a FLAC": rb"fLaC[\0\x80]",
    "an MP3": rb"ID3[\x02-\x04]\0",
    "an MP4": rb"....(ftyp|moof|styp)",
    "an AIFF": rb"FORM....AIF",
    "a CAF": rb"caff\0\x01",
    "an AMR": rb"#!AMR",
    "an AU": rb"\.snd\0",
    "a SPHERE": rb"NIST_1A",
}
_WAV_FORMATS = {(1, 16): "s16le", (3, 32): "f32le", (6, 8): "alaw", (7, 8): "mulaw"}
_EXTENSIBLE = 0xFFFE  # With this tag, the real one comes later in the chunk.
_ANY_FILE = re.compile(b"|".join([*_CONTAINERS.values(), rb"(RIFF|RF64)....WAVE"]), re.DOTALL)


def check_start(head: bytes, rate: int, encoding: str) -> bool:
    """Refuses any file but a WAV of just such samples. Returns whether `head` was enough."""
    if not _ANY_FILE.match(head):  # One match settles it, as thousands of calls may begin at once.
        return len(head) >= _SIGNATURE
    advice = "decode it first, or give the whole file to score()"
    for name, signature in _CONTAINERS.items():
        if re.match(signature, head, re.DOTALL):
            raise AudioError(f"it was fed {name} file, not raw {encoding} samples: {advice}")
    if not (found := re.search(rb"fmt ....(.{26})", head, re.DOTALL)):
        return len(head) >= HEAD
    tag, channels, own_rate, bits, later_tag = struct.unpack("<HHI6xH8xH", found[1])
    kind = _WAV_FORMATS.get((later_tag if tag == _EXTENSIBLE else tag, bits), "another encoding")
    # Read as floats, even a header that fits would be far beyond full scale.
    if (channels, own_rate, kind) != (1, rate, encoding) or kind == "f32le":
        layout = "mono" if channels == 1 else f"{channels} channels"
        raise AudioError(
            f"it was fed a WAV file ({kind}, {own_rate} Hz, {layout}), "
            f"not raw {encoding} samples at {rate} Hz: {advice}"
        )
    return True
