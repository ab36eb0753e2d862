"""What every decoder reads from, and what it offers."""

import fcntl
import io
import os
import sys
import tempfile
import termios
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Literal, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from voxloom.stream.errors import AudioError

Samples = NDArray[np.float32]

BLOCK_BYTES = 1 << 16


class Depth(NamedTuple):
    """What it takes to store a recording's samples as finely as the recording does."""

    kind: Literal["integer", "float", "lossy"] = "lossy"
    bits: int = 16  # A lossy codec, such as MP3, ADPCM or G.711, counts as 16.

    @property
    def dtype(self) -> type:
        """The narrowest float that holds such samples exactly."""
        return np.float64 if self.bits > (32 if self.kind == "float" else 24) else np.float32


class Decoder(ABC):
    """Turns the bytes of one family of formats into samples."""

    rate: int
    channels: int
    length: int | None = None  # frames, as far as can be told without reading them
    depth = Depth()
    byte_rate: float | None = None  # if every second takes as many bytes
    has_tracks = False

    @abstractmethod
    def blocks(self, frames: int) -> Iterator[Samples]:
        """Arrays of (up to `frames`, channels). After the last, a fault is raised."""

    def seek(self, frame: int) -> bool:
        """Make `blocks` start there, if that can be done exactly and at once."""
        return False

    def close(self) -> None:  # noqa: B027 (most hold nothing)
        pass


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
    """Counts from where the file stood. A pipe keeps what it gives until it is told to `forget`."""

    def __init__(self, file: Readable, seekable: bool, size: int | None = None) -> None:
        """A file that can seek may be made to end after `size` bytes."""
        self._file, self._read = cast(IO[bytes], file), getattr(file, "read1", file.read)
        self._kept: IO[bytes] = tempfile.SpooledTemporaryFile(BLOCK_BYTES)  # noqa: SIM115
        self.seekable, self._keeping = seekable, not seekable
        self._origin, self._size = self._file.tell() if seekable else 0, size

    def read1(self, size: int) -> bytes:
        """Whatever has come, up to `size` bytes. Empty only at the end."""
        if not self.seekable and (data := self._kept.read(size)):
            return data
        if self._size is not None:
            size = max(min(size, self._size - self.tell()), 0)
        data = self._read(size) or b""
        if self._keeping:
            self._kept.write(data)
        return data

    def read(self, size: int) -> bytes:
        data = b""
        while len(data) < size and (more := self.read1(size - len(data))):
            data += more
        return data

    def head(self, size: int) -> bytes:
        """The first bytes, which are left to be read again."""
        self.seek(0)
        data = self.read(size)
        self.seek(0)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        file = self._file if self.seekable else self._kept
        if whence == os.SEEK_END and self._size is not None:
            offset, whence = self._size + offset, os.SEEK_SET
        file.seek(offset + self._origin * (whence == os.SEEK_SET), whence)
        return self.tell()

    def tell(self) -> int:
        return (self._file if self.seekable else self._kept).tell() - self._origin

    def size(self) -> int | None:
        """Of the whole, unless it is a pipe."""
        if not self.seekable:
            return None
        here, end = self.tell(), self.seek(0, os.SEEK_END)
        self.seek(here)
        return end

    def window(self, start: int, size: int) -> "ByteSource":
        """A stretch of a source that can seek, as a source of its own."""
        self.seek(start)
        return self if not start and size == self.size() else ByteSource(self._file, True, size)

    def forget(self) -> None:
        """Nothing will be read twice."""
        self._keeping = False

    def on_disk(self) -> int:
        """The descriptor of a file that holds just this: a temporary copy, unless it is one."""
        self.seek(0)
        plain = isinstance(getattr(self._file, "raw", self._file), io.FileIO)
        if not (plain and self.seekable and not self._origin and self._size is None):
            self._kept.seek(0, os.SEEK_END)
            self._keeping = False
            if self._file is not self._kept:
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
                waiting = fcntl.ioctl(self._file.fileno(), termios.FIONREAD, bytes(4))
                return int.from_bytes(waiting, sys.byteorder) < BLOCK_BYTES // 8
        return not self.seekable

    def close(self) -> None:
        self._kept.close()


def stands_in(size: int) -> bool:
    """Whether this is a size that writers put when they cannot seek back to give the real one.

    Some take their header off it, or round it to whole frames.
    """
    usual = (2_000_000_000, 0x7F000000, 1 << 31, 1 << 32)
    return size >= 1 << 62 or any(abs(size - value) <= 1 << 17 for value in usual)


def cut_short(held: float, announced: float) -> str:
    return f"cut short: it holds {held:.3f} s of the {announced:.3f} s that its header announces"
