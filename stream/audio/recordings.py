"""The audio that a model makes, written to files."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from voxloom.engine.cells import Array
from voxloom.stream.audio.encodings import as_int16
from voxloom.stream.errors import warn
from voxloom.stream.outputs import open_output

FORMATS = {".wav": "WAV", ".flac": "FLAC", ".rf64": "RF64"}
_MAX_WAV = (1 << 31) - (1 << 20)  # 16-bit samples; a WAV counts its bytes in 32 bits


class Recording:
    """Interleaves channels that arrive each at its own pace."""

    def __init__(self, sound: Any, path: Path) -> None:
        self._sound, self._path = sound, path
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
        self._sound.write(as_int16(block))


@contextmanager
def open_recording(path: Path, rate: int, channels: int) -> Iterator[Recording]:
    """A 16-bit file that appears if the block ends well."""
    import soundfile

    path.parent.mkdir(parents=True, exist_ok=True)
    kind = FORMATS[path.suffix.lower()]
    try:
        # By descriptor: an exception in a file object's callbacks, Ctrl-C included, would be lost.
        with (
            open_output(path) as file,
            soundfile.SoundFile(
                os.dup(file.fileno()), "w", rate, channels, "PCM_16", format=kind
            ) as sound,
        ):
            recording = Recording(sound, path)
            yield recording
    except soundfile.LibsndfileError as error:
        raise OSError(errno.EIO, f"cannot be written: {error.error_string}", path) from error
    if recording.clipped:
        warn(f"{path}: {recording.clipped:,} samples were clipped")
