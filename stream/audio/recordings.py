"""The audio that a model makes, written to files."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.engine.storage import writing_to
from voxloom.stream.audio.encodings import as_int16
from voxloom.stream.errors import warn
from voxloom.stream.outputs import open_output

FORMATS = {".wav": "WAV", ".flac": "FLAC", ".rf64": "RF64"}
_MAX_WAV = (1 << 31) - (1 << 20)  # 16-bit samples; a WAV counts its bytes in 32 bits


class Recording:
    """Interleaves channels that arrive each at its own pace."""

    def __init__(self, sound: Any, file: BinaryIO, path: Path) -> None:
        self._sound, self._file, self._path = sound, file, path
        self._held: list[Array] = [np.empty(0, np.float32)] * sound.channels
        self._written = self.clipped = 0

    def append(self, channel: int, samples: Array) -> None:
        self._held[channel] = np.concatenate([self._held[channel], samples])
        if not (ready := min(map(len, self._held))):
            return
        block = np.stack([held[:ready] for held in self._held], axis=1)
        self._held = [held[ready:] for held in self._held]
        self._written += block.size
        if self._written > _MAX_WAV and self._sound.format == "WAV":
            raise OSError(errno.EFBIG, "a WAV holds 4 GB at most: write .rf64 or .flac", self._path)
        self.clipped += int(np.count_nonzero(abs(block) > 1))
        with _explaining(self._file):
            self._sound.write(as_int16(block) if self._sound.subtype == "PCM_16" else block)


@contextmanager
def open_recording(path: Path, rate: int, channels: int, bits: int = 16) -> Iterator[Recording]:
    """A file that appears if the block ends well."""
    import soundfile

    kind = FORMATS[path.suffix.lower()]
    with open_output(path, parents=True) as file:
        # By descriptor: an exception in a file object's callbacks, Ctrl-C included, would be lost.
        with _explaining(file):
            sound = soundfile.SoundFile(
                os.dup(file.fileno()), "w", rate, channels, f"PCM_{bits}", format=kind
            )
        try:
            recording = Recording(sound, file, path)
            yield recording
        finally:
            with _explaining(file):
                sound.close()
        _check_room(file)  # libsndfile says nothing if a FLAC's last frame did not fit
    if recording.clipped:
        warn(f"{path}: {recording.clipped:,} samples were clipped")


@contextmanager
def _explaining(file: BinaryIO) -> Iterator[None]:
    import soundfile

    try:
        yield
    except soundfile.LibsndfileError as error:
        _check_room(file)  # which it calls a "System error"
        raise OSError(errno.EIO, f"cannot be written: {error.error_string}", file.name) from error


def _check_room(file: BinaryIO) -> None:
    """Raise the system's own error if the file cannot grow."""
    status = os.fstat(file.fileno())
    if stat.S_ISREG(status.st_mode):
        with writing_to(file.name):
            os.pwrite(file.fileno(), b"\0", status.st_size)
            os.ftruncate(file.fileno(), status.st_size)
