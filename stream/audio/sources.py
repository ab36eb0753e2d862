"""The bytes of a file or a pipe, which may be several recordings joined end to end."""

import fcntl
import io
import os
import re
import shutil
import sys
import tempfile
import termios
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxloom.stream.errors import AudioError

Samples = NDArray[np.float32]

BLOCK_BYTES = 1 << 16

_ID3 = rb"ID3[\x02-\x04]\0[\0\x10\x40\x80\xc0][\0-\x7f]{4}"
_MP3_FRAME = rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]"
# How files begin, in enough bytes that compressed audio does not hold them by chance. They are
# compiled when they are used, which for a WAV is never.
_STARTS = {
    "aiff": rb"FORM....AIF[FC]",
    "amr": rb"#!AMR[-\n]",
    "asf": rb"0&\xb2u\x8ef\xcf\x11",
    "au": rb"\.snd\0\0..{5}\0\0\0[\x01-\x1b]",
    "caf": rb"caff\0\x01\0\0",
    "flac": rb"fLaC[\0\x80]\0\0\x22",
    "flv": rb"FLV\x01[\x01\x04\x05]\0\0\0\x09",
    "matroska": rb"\x1aE\xdf\xa3.{1,8}B[\x82\x86]",
    "mov": rb"\0\0\0.ftyp",
    "mp3": _ID3 + rb"[A-Z\0]|\xff[\xe2-\xfb].{2,4}\0{7,32}(?:Xing|Info|VBRI)",
    "nistsphere": rb"NIST_1A\n",
    "ogg": rb"OggS\0\x02\0{8}",
    "tta": rb"TTA1\x01\0.\0[\x08\x10\x18]\0",
    "wav": rb"RIFF....WAVE",
    "wv": rb"wvpk.{5}\x04\0.{5}\0{4}.{5}[\x08-\x0f\x18-\x1f\x88-\x8f\x98-\x9f]",
}
_OTHER_STARTS = (
    *(_ID3, rb"(?:RIFF|RIFX|RF64|BW64|FORM)....[ -Z]{4}"),
    rb"OggS|fLaC|riff\.|\.snd\0|NIST_|FLV\x01",
)
_LONGEST_START = 48
_SHORTEST_PART = 512  # Each track of an Ogg file has a first page of its own.


class SampleFormat(NamedTuple):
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
    sample_format = SampleFormat()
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


class ByteSource:
    """Counts from where the file stood. A pipe keeps what it gives until it is told to `forget`."""

    def __init__(self, file: IO[bytes], seekable: bool) -> None:
        self._file, self._read = file, getattr(file, "read1", file.read)
        self._kept: IO[bytes] = tempfile.SpooledTemporaryFile(BLOCK_BYTES)  # noqa: SIM115
        self.seekable, self._keeping = seekable, not seekable
        self._origin = file.tell() if seekable else 0

    def read1(self, size: int) -> bytes:
        """Whatever has come, up to `size` bytes. Empty only at the end."""
        if not self.seekable and (data := self._kept.read(size)):
            return data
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
        file.seek(offset + self._origin * (whence == os.SEEK_SET), whence)
        return file.tell() - self._origin

    def size(self) -> int | None:
        """Of the whole, unless it is a pipe."""
        if not self.seekable:
            return None
        here, end = self.seek(0, os.SEEK_CUR), self.seek(0, os.SEEK_END)
        self.seek(here)
        return end

    def forget(self) -> None:
        """Nothing will be read twice."""
        self._keeping = False

    def restart(self, unread: bytes = b"") -> None:
        """Count from here, less the last bytes read, as if a file began there."""
        if self.seekable:
            self._origin += self.seek(-len(unread), os.SEEK_CUR)
            return
        unread += self._kept.read()
        self._kept.truncate(self._kept.seek(0))
        self._kept.write(unread)
        self._kept.seek(0)
        self._keeping = True

    def on_disk(self) -> int:
        """The descriptor of a file that holds just this: a temporary copy, unless it is one."""
        self.seek(0)
        plain = isinstance(getattr(self._file, "raw", self._file), io.FileIO)
        if not (plain and self.seekable and not self._origin):
            self._kept.seek(0, os.SEEK_END)
            if self._file is not self._kept:
                shutil.copyfileobj(self._file, self._kept)
            self._kept.flush()
            self._file, self._read, self._origin = self._kept, self._kept.read, 0
            self.seekable, self._keeping = True, False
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


def kind_of(head: bytes) -> str | None:
    """Which of the formats that people join these bytes begin."""
    kind = next((kind for kind, start in _STARTS.items() if re.match(start, head, re.S)), None)
    return kind or ("mp3" if re.match(_MP3_FRAME, head) else None)


def is_known(head: bytes) -> bool:
    """Whether these first bytes are surely a header, and not raw samples."""
    return any(re.match(start, head, re.S) for start in (*_OTHER_STARTS, *_STARTS.values()))


def stands_in(size: int) -> bool:
    """Whether this is a size that writers put when they cannot seek back to give the real one.

    Some take their header off it, or round it to whole frames.
    """
    usual = (2_000_000_000, 0x7F000000, 1 << 31, 1 << 32)
    return size >= 1 << 62 or any(abs(size - value) <= 1 << 17 for value in usual)


def _announced_size(source: ByteSource, kind: str | None) -> int:
    """The bytes up to the end of a WAV's or a CAF's samples, or 0."""
    if kind == "wav" and (data := re.search(rb"(?s)data(....)", source.head(256))):
        size = int.from_bytes(data[1], "little")
    elif kind == "caf" and (data := re.search(rb"(?s)data(\0{3}.{5})", source.head(4096))):
        size = int.from_bytes(data[1])
    else:
        return 0
    return 0 if stands_in(size) else data.end() + size


class Part:
    """One of the recordings in a source: it ends where another of its kind begins.

    Each has its own rate, length and encoder delay, which FFmpeg takes from the first alone.
    """

    def __init__(self, source: ByteSource) -> None:
        while re.match(_ID3, head := source.head(256)):
            size = sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1]))
            for left in range(size + (20 if head[5] == 0x10 else 10), 0, -BLOCK_BYTES):
                source.read(min(left, BLOCK_BYTES))
            source.restart()
        self.head, self.kind, self.is_known = head, kind_of(head), is_known(head)
        self.source, self._size = source, _announced_size(source, self.kind)
        self._next = re.compile(_STARTS[self.kind], re.S) if self.kind else None
        self._ahead, self._given = b"", 0
        self._ended = False
        self._tail = bytearray()  # of an Ogg file: enough for its last page

    def read(self, size: int) -> bytes:
        if not self._next:
            self._ahead = self.source.read1(size)
            return self._give(size)
        while not self._ended:
            found = self._next.search(self._ahead, max(_SHORTEST_PART - self._given, 0))
            ready = found.start() if found else len(self._ahead) - _LONGEST_START
            if ready > 0:
                return self._give(min(ready, size))
            more = b"" if found else self.source.read1(max(size - _LONGEST_START, 1))
            self._ahead += more
            self._ended = not more
            if not (found or more):
                return self._give(len(self._ahead))
        return b""

    def _give(self, size: int) -> bytes:
        data, self._ahead = self._ahead[:size], self._ahead[size:]
        self._given += len(data)
        if self.kind == "ogg":
            self._tail += data
            del self._tail[:-BLOCK_BYTES]
        return data

    def is_followed(self) -> bool:
        """Pass over the rest, to see whether another part follows."""
        while self._next and self.read(BLOCK_BYTES):
            pass
        return bool(self._ahead)

    def following(self) -> "Part | None":
        if not self.is_followed():
            return None
        self.source.restart(self._ahead)
        return Part(self.source)

    def is_cut(self) -> bool:
        """Once it is read: whether it lacks its end, where FFmpeg's length would not show that."""
        if self.kind != "ogg" or not self._given:
            return (self._given or self.source.size() or 0) < self._size
        page = self._tail[self._tail.rfind(b"OggS\0") :]
        if len(page) < 27 or not page[5] & 4:
            return True
        return len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
