"""What every decoder reads from, a `ByteSource`, and what it gives, an `AudioFile`."""

import io
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Literal, NamedTuple, Protocol, Self, cast

import numpy as np
from numpy.typing import NDArray

from voxloom.engine import system
from voxloom.stream.errors import AudioError

Samples = NDArray[np.float32]
# Given a number of frames, it yields arrays of (up to so many, channels), then raises any fault.
Decode = Callable[[int], Iterator[Samples]]

BLOCK_BYTES = 1 << 16


class Depth(NamedTuple):
    """What it takes to store a recording's samples as finely as the recording does."""

    kind: Literal["integer", "float", "lossy"] = "lossy"
    bits: int = 16  # A lossy codec, such as MP3, ADPCM or G.711, counts as 16.

    @property
    def dtype(self) -> type:
        """The narrowest float that holds such samples exactly."""
        return np.float64 if self.bits > (32 if self.kind == "float" else 24) else np.float32


@dataclass
class AudioFile:
    """An open source of audio, which can be read once."""

    name: str
    rate: int
    channels: int
    decode: Decode
    length: int | None = None  # frames, as far as can be told without reading them
    depth: Depth = field(default_factory=Depth)
    seek: Callable[[int], Decode] | None = None  # if it can start at a frame, exactly and at once
    has_tracks: bool = False
    resources: ExitStack = field(default_factory=ExitStack)

    def blocks(self, size: int = 1 << 15, exact: bool = False) -> Iterator[Samples]:
        """Yields arrays of (frames, channels) with up to `size` samples, full scale being 1.

        They are float32, unless they must be `exact` and the recording's samples need float64.
        A source that is cut short or damaged gives what it has, and then raises AudioError.
        """
        dtype = self.depth.dtype if exact else np.float32
        with naming(self.name):
            for block in self.decode(max(size // self.channels, 1)):
                if block.dtype != dtype:
                    with np.errstate(all="ignore"):  # A value that overflows fails its stream.
                        block = block.astype(dtype)
                yield block

    def check_channel(self, channel: int) -> None:
        if not 0 <= channel < self.channels:
            has = f"it has {self.channels}, counted from 0"
            raise AudioError(f"{self.name}: no channel {channel}: {has}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.resources.close()


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Turns the system's errors into an AudioError that names the input."""
    try:
        yield
    except OSError as error:
        raise AudioError(f"{name}: {error.strerror or error}") from error


class UnreadableError(AudioError):
    """No audio could be decoded, though another way of reading may find some."""


class DamageError(AudioError):
    """A recording is not whole. Its audio is right for the first `intact` seconds."""

    def __init__(self, message: str, intact: float = 0.0) -> None:
        super().__init__(message)
        self.intact = intact


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class ByteSource:
    """A file or a pipe, from where it stands. A pipe keeps what it gives, so it can be rewound."""

    def __init__(
        self, file: Readable, seekable: bool, resources: ExitStack, size: int | None = None
    ) -> None:
        """A file that can seek may be made to end after `size` bytes."""
        self._file, self._read = cast(IO[bytes], file), getattr(file, "read1", file.read)
        self._kept = resources.enter_context(tempfile.SpooledTemporaryFile(BLOCK_BYTES))  # noqa: SIM115
        self.seekable, self._keeping = seekable, not seekable
        self._origin, self._size = self._file.tell() if seekable else 0, size

    def read1(self, size: int) -> bytes:
        """Returns whatever has come, up to `size` bytes. It is empty only at the end."""
        if not self.seekable and (data := self._kept.read(size)):
            return data
        if self._size is not None:
            size = max(min(size, self._size - self.tell()), 0)
        data = self._read(size) or b""
        if self._keeping:
            self._kept.write(data)
        return data

    def read_at(self, offset: int, size: int) -> bytes:
        """Waits for `size` bytes or for the end, and leaves the source at its start."""
        self.seek(offset)
        data = b""
        while len(data) < size and (more := self.read1(size - len(data))):
            data += more
        self.seek(0)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        file = self._file if self.seekable else self._kept
        if whence == os.SEEK_END and self._size is not None:
            offset, whence = self._size + offset, os.SEEK_SET
        file.seek(self._origin + offset if whence == os.SEEK_SET else offset, whence)
        return self.tell()

    def tell(self) -> int:
        return (self._file if self.seekable else self._kept).tell() - self._origin

    def size(self) -> int | None:
        """Returns the size of the whole source, or None for a pipe."""
        if not self.seekable:
            return None
        here, end = self.tell(), self.seek(0, os.SEEK_END)
        self.seek(here)
        return end

    def window(self, start: int, size: int, resources: ExitStack) -> "ByteSource":
        """Makes a source of its own from a stretch of this one, which must be able to seek."""
        self.seek(start)
        is_all = not start and size == self.size()
        return self if is_all else ByteSource(self._file, True, resources, size)

    def forget(self) -> None:
        """Stops keeping what a pipe gives, since nothing more will be read twice."""
        self._keeping = False

    def on_disk(self) -> int:
        """Returns the descriptor of a file with just these bytes, which may be a temporary copy."""
        self.seek(0)
        is_file = isinstance(getattr(self._file, "raw", self._file), io.FileIO)
        is_all = self.seekable and not self._origin and self._size is None
        if not (is_file and is_all) and self._file is not self._kept:
            self.forget()
            self._kept.seek(0, os.SEEK_END)
            self._kept.writelines(iter(lambda: self.read1(BLOCK_BYTES), b""))
            self._kept.flush()
            self._file, self._read, self._origin = self._kept, self._kept.read, 0
            self.seekable, self._size = True, None
        return self._file.fileno()

    @property
    def may_wait(self) -> bool:
        """Whether reading a few more packets could mean waiting for a writer."""
        if not self.seekable:
            with suppress(OSError, AttributeError):
                return system.bytes_waiting(self._file) < BLOCK_BYTES // 8
        return not self.seekable


def stands_in(size: int) -> bool:
    """Whether this is a size that writers put when they cannot seek back to give the real one.

    Some take their header off it, or round it to whole frames.
    """
    usual = (2_000_000_000, 0x7F000000, 1 << 31, 1 << 32)
    return size >= 1 << 62 or any(abs(size - value) <= 1 << 17 for value in usual)


def cut_short(held: float, announced: float) -> str:
    return f"cut short: it holds {held:.3f} s of the {announced:.3f} s that its header announces"
