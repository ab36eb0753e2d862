"""The files that libsndfile reads exactly, and can seek in: FLAC, ADPCM, ALAC and the like."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import soundfile

from voxloom.stream.audio import wav
from voxloom.stream.audio.headers import Header
from voxloom.stream.audio.sources import (
    BLOCK_BYTES,
    DamageError,
    Decoder,
    Depth,
    Samples,
    UnreadableError,
    cut_short,
    stands_in,
)
from voxloom.stream.errors import AudioError

# libsndfile mends the length of a file that is cut short, and admits it only in its log.
_LOGGED_FRAMES = re.compile(r"(?:Frames|Cols)\s*: (\d+)")
_LOGGED_BYTES = re.compile(r"(?:BODY :|Data length) (\d+) \(?should be (\d+)")
_RARE = ("AVR", "MAT4", "MAT5", "MPC2K")  # the formats whose log has such a count
_PROBE = 4096  # bytes of silence, which make a header a file


class SoundFile(Decoder):
    def __init__(self, file: bytes | int, name: str) -> None:
        """`file` is a path or a descriptor, which is left where it stood unless it is taken."""
        with ExitStack() as undo:
            if isinstance(file, int):
                undo.callback(os.lseek, file, os.lseek(file, 0, os.SEEK_CUR), os.SEEK_SET)
                os.lseek(file, 0, os.SEEK_SET)
                file = os.dup(file)  # libsndfile closes one that it cannot read
            try:
                sound = undo.enter_context(soundfile.SoundFile(file))
            except soundfile.LibsndfileError as error:
                raise UnreadableError from error
            if sound.format == "OGG" or sound.subtype.startswith("MPEG"):  # it may stop half way
                raise UnreadableError
            undo.pop_all()
        self._sound, self._name, self._count = sound, name, 0
        self.rate, self.channels = int(sound.samplerate), int(sound.channels)
        self.depth = _sample_format(sound.subtype)
        self.length: int = int(sound.frames)
        self._seekable = sound.seekable()
        sound.seekable = lambda: False  # or soundfile would seek after each read

    def seek(self, frame: int) -> bool:
        if not self._seekable or stands_in(self.length):
            return False
        try:
            self._count = self._sound.seek(min(frame, self._sound.frames))
        except soundfile.LibsndfileError as error:
            raise AudioError(f"{self._name}: cut short before {frame / self.rate:.3f} s") from error
        return True

    def blocks(self, frames: int) -> Iterator[Samples]:
        rate = self.rate
        frames = min(frames, BLOCK_BYTES // (4 * self.channels))  # a read that fails is lost whole
        dtype = np.dtype(self.depth.dtype).name
        try:
            while len(block := self._sound.read(frames, dtype, always_2d=True)):
                self._count += len(block)
                yield block
        except soundfile.LibsndfileError as error:
            cause = str(error.error_string).removeprefix("Error : ").rstrip(".")
            raise self._damage(
                f"cut short or damaged after {self._count / rate:.3f} s: {cause}"
            ) from error
        log = self._sound.extra_info
        counts = [
            self.length,
            *map(int, _LOGGED_FRAMES.findall(log) * (self._sound.format in _RARE)),
        ]
        if self._count < max(counts) and not stands_in(max(counts)):
            raise self._damage(cut_short(self._count / rate, max(counts) / rate))
        if any(int(announced) > int(held) for announced, held in _LOGGED_BYTES.findall(log)):
            raise self._damage(f"cut short after {self._count / rate:.3f} s")

    def close(self) -> None:
        self._sound.close()

    def _damage(self, cause: str) -> DamageError:
        return DamageError(f"{self._name}: {cause}", self._count / self.rate)


def layout_of(header: Header) -> wav.Layout | None:
    """How to read the samples of AIFF, CAF, AU or SPHERE. None if they are compressed."""
    with tempfile.TemporaryFile() as file:  # In memory, a damaged header would print tracebacks.
        file.write(header.rewritten(_PROBE) + bytes(_PROBE))
        file.seek(0)
        try:
            info = soundfile.info(os.dup(file.fileno()))
        except soundfile.LibsndfileError:
            return None
    rate, channels, stored = info.samplerate, info.channels, _sample_format(info.subtype)
    if encoding := {"ULAW": "mulaw", "ALAW": "alaw"}.get(info.subtype):
        return wav.encoded(rate, channels, encoding)
    if info.subtype == "PCM_S8":
        return wav.Layout(rate, channels, 1, _signed_bytes, stored)
    if info.subtype.startswith(("PCM", "FLOAT", "DOUBLE")):
        return wav.linear(rate, channels, stored, "<" if info.endian == "LITTLE" else ">")
    return None


def _signed_bytes(data: bytes) -> Samples:
    return np.frombuffer(data, np.int8).astype(np.float32) / np.float32(128)


def _sample_format(subtype: str) -> Depth:
    if lossless := re.fullmatch(r"(?:D?PCM|ALAC|DWVW)_[SU]?(\d+)", subtype):
        return Depth("integer", int(lossless[1]))
    bits = {"FLOAT": 32, "DOUBLE": 64}.get(subtype)
    return Depth("float", bits) if bits else Depth()
