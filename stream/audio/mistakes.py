"""Two mistakes in raw audio that would otherwise only give wrong results."""

import re
import struct

from voxloom.stream.errors import AudioError

HEAD = 1024  # bytes at the start of a stream that `check_start` may ask for
INT16_SCALE = (
    "its floats go far beyond the full scale of 1, so results will be wrong; "
    "if they are at int16 scale, divide them by 32768"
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
_EXTENSIBLE = 0xFFFE  # the real format then comes later
# The high bytes of floats below 32, which no filter's overshoot reaches, and of NaN and infinity
_USUAL = bytes(high for high in range(256) if not 0x42 <= high & 0x7F < 0x7F)


def check_start(head: bytes, rate: int, encoding: str) -> bool:
    """Refuse the start of a file, but for a WAV of just such samples. Says if `head` was enough."""
    advice = "decode it first, or give the whole file to score()"
    for name, signature in _CONTAINERS.items():
        if re.match(signature, head, re.DOTALL):
            raise AudioError(f"it was fed {name} file, not raw {encoding} samples: {advice}")
    if not re.match(rb"(RIFF|RF64)....WAVE", head, re.DOTALL):
        return len(head) >= _SIGNATURE
    if not (found := re.search(rb"fmt ....(.{26})", head, re.DOTALL)):
        return len(head) >= HEAD
    tag, channels, own_rate, bits, later_tag = struct.unpack("<HHI6xH8xH", found[1])
    kind = _WAV_FORMATS.get((later_tag if tag == _EXTENSIBLE else tag, bits), "another encoding")
    if (channels, own_rate, kind) != (1, rate, encoding):
        layout = "mono" if channels == 1 else f"{channels} channels"
        raise AudioError(
            f"it was fed a WAV file ({kind}, {own_rate} Hz, {layout}), "
            f"not raw {encoding} samples at {rate} Hz: {advice}"
        )
    return True


def too_loud(floats: bytes, offset: int = 0) -> bool:
    """Whether float32 look as if at int16 scale. They begin at this byte of their stream."""
    return bool(floats[3 - offset % 4 :: 4].translate(None, _USUAL))
