"""Audio written to WAV, RF64 and FLAC files, with any number of channels and at any depth."""

import errno
import os
import stat
import struct
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.engine.storage import writing_to
from voxloom.stream.audio.sources import AudioFile, Depth, Samples
from voxloom.stream.errors import AudioError, warn
from voxloom.stream.outputs import open_output

GATED_CHANNELS = (
    "a gated denoiser would keep other stretches of each channel: "
    "give --mono, or pick one with --channel"
)
FORMATS = ".wav", ".flac", ".rf64"
# These hold a copy of the input's picture too. Each has the name of FFmpeg's muxer.
VIDEOS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}

_UNKNOWN = 0xFFFFFFFF  # a size that is too large for its field, or cannot be filled in later
_MAX_WAV = _UNKNOWN - (1 << 20)  # bytes of samples
_CHUNK = 1 << 22
_FLAC_BITS = {8: "PCM_S8", 16: "PCM_16", 24: "PCM_24"}
_FLAC_CHANNELS, _FLAC_RATE = 8, 655_350

Writer = Callable[[Array], object]  # of (frames, channels), as `OutputDepth.stored` gives them


class OutputDepth(NamedTuple):
    """How a file stores a sample."""

    bits: int = 16
    floats: bool = False

    @classmethod
    def chosen(cls, asked: str | None, own: Depth) -> "OutputDepth":
        """Take the depth asked for, as bits or "float", or else the least that holds the input."""
        if asked:
            return cls(32, True) if asked == "float" else cls(int(asked))
        if own.kind == "float" or own.bits > 32:
            return cls(32 if own.bits <= 32 else 64, True)
        return cls(-(-own.bits // 8) * 8)

    def stored(self, samples: Array) -> Array:
        """Floats are kept. Integers are rounded, clipped, and put in the top bits of int32."""
        if self.floats:
            return samples.astype(f"<f{self.bits // 8}")
        scale = 1 << (self.bits - 1)
        exact = samples.astype(np.float64) if self.bits > 24 else samples
        whole = np.rint(exact * scale).clip(-scale, scale - 1).astype("<i4")
        return np.asarray(whole << (32 - self.bits))


class Recording:
    """Interleaves channels that arrive each at its own pace."""

    def __init__(self, write: Writer, channels: int, depth: OutputDepth) -> None:
        self._write, self._depth = write, depth
        self._held: list[Array] = [np.empty(0, np.float32)] * channels
        self.frames = self.clipped = 0

    def append(self, channel: int, samples: Array) -> None:
        self._held[channel] = np.concatenate([self._held[channel], samples])
        if ready := min(map(len, self._held)):
            self.write(np.stack([held[:ready] for held in self._held], axis=1))
            self._held = [held[ready:] for held in self._held]

    def write(self, block: Array) -> None:
        """Add an array of (frames, channels)."""
        self.frames += len(block)
        if not self._depth.floats:
            self.clipped += int(np.count_nonzero(abs(block) > 1))
        self._write(self._depth.stored(block))


@contextmanager
def open_recording(
    path: Path,
    rate: int,
    channels: int,
    depth: OutputDepth = OutputDepth(),  # noqa: B008 (it is immutable)
    done: bool = False,
) -> Iterator[Recording]:
    """Open a file that appears if the block ends well. Raises AudioError for an unfit format."""
    suffix = path.suffix.lower()
    if suffix == ".flac":
        _check_flac(path, rate, channels, depth)
    writer = _flac if suffix == ".flac" else partial(_Wav, large=suffix == ".rf64")
    output = open_output(path, done, parents=True)
    with output as file, writer(file, rate, channels, depth) as write:
        yield (recording := Recording(write, channels, depth))
        if suffix == ".flac" and not recording.frames:  # libsndfile would not even write a header.
            raise AudioError(f"{path} cannot be empty, and there are no samples: write a .wav")
    if recording.clipped:
        warn(f"{path}: {recording.clipped:,} samples were clipped, which --bits float avoids")


class Spool:
    """Audio that is recorded to be read again, in a file with no name that no kill can leave."""

    def __init__(self, beside: Path, rate: int, channels: int, depth: Depth) -> None:
        # The temporary folder may be held in memory.
        self._folder = next(folder for folder in beside.parents if folder.is_dir())
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self.recording = Recording(self._write, channels, OutputDepth(32, floats=True))
        self.audio = AudioFile(str(beside), rate, channels, self._read, depth=depth)
        self.audio.resources.enter_context(self._file)

    def _write(self, block: Array) -> None:
        with writing_to(self._folder):
            self._file.write(block.tobytes())
            self._file.flush()

    def _read(self, frames: int) -> Iterator[Samples]:
        self._file.seek(0)
        while data := self._file.read(4 * frames * self.audio.channels):
            yield np.frombuffer(data, "<f4").reshape(-1, self.audio.channels)


class _Wav:
    """Writes a WAV, which becomes an RF64 file when it outgrows the 4 GB that a WAV can count.

    libsndfile cannot do that, and would date a file of floats, so that no two runs agree.
    """

    def __init__(
        self, file: BinaryIO, rate: int, channels: int, depth: OutputDepth, large: bool
    ) -> None:
        self._file, self._depth, self._large = file, depth, large
        self._regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        self._frame, self._size = channels * depth.bits // 8, 0
        speed, tag = min(rate * self._frame, _UNKNOWN), 3 if depth.floats else 1
        self._format = struct.pack("<HHIIHH", tag, channels, rate, speed, self._frame, depth.bits)

    def __enter__(self) -> Writer:
        self._file.write(self._header(None))
        return self._write

    def __exit__(self, failure: object, *_: object) -> None:
        if self._regular and not failure:
            self._file.write(b"\0" * (self._size % 2))
            self._file.seek(0)
            self._file.write(self._header(self._size))

    def _write(self, block: Array) -> None:
        if not self._depth.floats:
            block = block.reshape(-1, 1).view(np.uint8)[:, 4 - self._depth.bits // 8 :]
            block = block ^ 0x80 if self._depth.bits == 8 else block  # WAV's bytes are unsigned.
        self._file.write(block.tobytes())
        self._size += block.nbytes
        if self._size > _MAX_WAV and self._regular and not self._large:
            self._enlarge()

    def _enlarge(self) -> None:
        """Move the samples up, to make room for the longer header."""
        old, self._large = len(self._header(None)), True
        new = len(self._header(None))
        for at in reversed(range(0, self._size, _CHUNK)):
            self._file.seek(old + at)
            data = os.read(self._file.fileno(), min(_CHUNK, self._size - at))
            self._file.seek(new + at)
            self._file.write(data)
        self._file.seek(new + self._size)

    def _header(self, size: int | None) -> bytes:
        def chunk(name: bytes, body: bytes) -> bytes:
            return name + struct.pack("<I", len(body)) + body

        def short(count: int) -> bytes:
            return struct.pack("<I", _UNKNOWN if size is None or self._large else count)

        data = size or 0
        frames, chunks = data // self._frame, chunk(b"fmt ", self._format)
        if self._depth.floats:
            chunks = chunk(b"fmt ", self._format + bytes(2)) + chunk(b"fact", short(frames))
        chunks += b"data" + short(data)
        whole = 4 + len(chunks) + data + data % 2
        if not (self._large and self._regular):
            return b"RIFF" + short(whole) + b"WAVE" + chunks
        sizes = chunk(b"ds64", struct.pack("<QQQI", whole + 36, data, frames, 0))
        return b"RF64" + short(whole) + b"WAVE" + sizes + chunks


def _check_flac(path: Path, rate: int, channels: int, depth: OutputDepth) -> None:
    if depth.floats or depth.bits not in _FLAC_BITS:
        samples = f"{depth.bits}-bit {'floats' if depth.floats else 'samples'}"
        raise AudioError(f"{path} cannot hold {samples}: write a .wav, or give --bits 24")
    if channels > _FLAC_CHANNELS or rate > _FLAC_RATE:
        raise AudioError(f"{path} cannot hold {channels} channels at {rate} Hz: write a .wav")


@contextmanager
def _flac(file: BinaryIO, rate: int, channels: int, depth: OutputDepth) -> Iterator[Writer]:
    import soundfile

    # It gets a descriptor, as an exception or Ctrl-C in a file object's callbacks would be lost.
    with _explaining(file):
        descriptor, subtype = os.dup(file.fileno()), _FLAC_BITS[depth.bits]
        sound = soundfile.SoundFile(descriptor, "w", rate, channels, subtype, format="FLAC")
    try:
        yield _explaining(file)(sound.write)
    finally:
        with _explaining(file):
            sound.close()
    _check_room(file)  # libsndfile says nothing if the last frame did not fit.


@contextmanager
def _explaining(file: BinaryIO) -> Iterator[None]:
    """Turns libsndfile's errors into the system's."""
    import soundfile

    try:
        yield
    except soundfile.LibsndfileError as error:
        _check_room(file)  # libsndfile calls a full disk a "System error".
        raise OSError(errno.EIO, f"cannot be written: {error.error_string}", file.name) from error


def _check_room(file: BinaryIO) -> None:
    """Raise the system's own error if the file cannot grow."""
    status = os.fstat(file.fileno())
    if stat.S_ISREG(status.st_mode):
        with writing_to(file.name):
            os.lseek(file.fileno(), 0, os.SEEK_END)
            os.write(file.fileno(), b"\0")
            os.ftruncate(file.fileno(), status.st_size)
