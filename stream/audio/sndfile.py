"""The files that libsndfile reads exactly, and can seek in: FLAC, AIFF, SPHERE and the like."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack

import soundfile

from voxloom.stream.audio import wav
from voxloom.stream.audio.sources import (
    BLOCK_BYTES,
    Decoder,
    SampleFormat,
    Samples,
    UnreadableError,
    stands_in,
)
from voxloom.stream.errors import AudioError

# libsndfile mends the length of a file that is cut short, and admits it only in its log.
_LOGGED_CUT = re.compile(r"^\s*(?:data|SSND|Data Size|riff)\s*: (\d+) \(should be (\d+)\)", re.M)


class SoundFile(Decoder):
    def __init__(self, file: bytes | int, head: bytes, name: str) -> None:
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
            if sound.format == "WAV" and not sound.frames:  # its size may have been left at 0
                raise UnreadableError
            undo.pop_all()
        self._sound, self._name, self._count = sound, name, 0
        self.rate, self.channels = int(sound.samplerate), int(sound.channels)
        self.sample_format = _sample_format(sound.subtype)
        # libsndfile ignores the length in a SPHERE header.
        sphere = head.startswith(b"NIST") and re.search(rb"sample_count -i (\d+)", head)
        self.length: int = int(sphere[1] if sphere else sound.frames)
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
        name, rate = self._name, self.rate
        frames = min(frames, BLOCK_BYTES // (4 * self.channels))  # a read that fails is lost whole
        try:
            while len(block := self._sound.read(frames, "float32", always_2d=True)):
                self._count += len(block)
                yield block
        except soundfile.LibsndfileError as error:
            cause = str(error.error_string).removeprefix("Error : ").rstrip(".")
            raise AudioError(
                f"{name}: cut short or damaged after {self._count / rate:.3f} s: {cause}"
            ) from error
        if self._count < self.length and not stands_in(self.length):
            raise AudioError(f"{name}: {wav.cut_short(self._count / rate, self.length / rate)}")
        for announced, held in _LOGGED_CUT.findall(self._sound.extra_info):
            if int(announced) > int(held) and not stands_in(int(announced)):
                raise AudioError(f"{name}: cut short after {self._count / rate:.3f} s")

    def close(self) -> None:
        self._sound.close()


def _sample_format(subtype: str) -> SampleFormat:
    if lossless := re.fullmatch(r"(?:D?PCM|ALAC|DWVW)_[SU]?(\d+)", subtype):
        return SampleFormat("integer", int(lossless[1]))
    bits = {"FLOAT": 32, "DOUBLE": 64}.get(subtype)
    return SampleFormat("float", bits) if bits else SampleFormat()
