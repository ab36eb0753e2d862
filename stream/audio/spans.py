"""A span of a recording, read without going through all that comes before it."""

import math
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from voxloom.stream.audio.files import AudioFile, naming
from voxloom.stream.audio.sources import DamageError, Decoder, Samples
from voxloom.stream.errors import AudioError, collecting, warn

_KEPT = 4  # decoded recordings, so spans are best read recording by recording
_OVERRUN = 0.5  # seconds by which a span may pass the end, as in Kaldi, since times are rounded


class Span(NamedTuple):
    """A part of a recording, in seconds. Read as audio, its own times start from 0."""

    start: float = 0.0
    end: float | None = None
    channel: int | None = None  # None is all of them


class _Decoded:
    """A recording that cannot seek, in a temporary file that all its spans share."""

    def __init__(self, audio: AudioFile) -> None:
        self.rate, self.channels = audio.rate, audio.channels
        self.depth = audio.depth
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        remarks: list[str] = []
        self.fault, self.intact = "", math.inf  # what is wrong after so many seconds
        try:
            with collecting(remarks):
                self.file.writelines(block.tobytes() for block in audio.blocks(exact=True))
        except AudioError as error:
            self.fault = str(error).removeprefix(f"{audio.name}: ")
            self.intact = error.intact if isinstance(error, DamageError) else 0.0
        self.file.flush()
        self.frame_bytes = np.dtype(self.depth.dtype).itemsize * self.channels
        self.length = self.file.tell() // self.frame_bytes
        self.remarks = [remark.removeprefix(f"{audio.name}: ") for remark in remarks]


class _Replay(Decoder):
    def __init__(self, decoded: _Decoded, name: str, start: float) -> None:
        self.rate, self.channels = decoded.rate, decoded.channels
        self.depth = decoded.depth
        self._decoded, self._name, self._first = decoded, name, round(start * self.rate)

    def blocks(self, frames: int) -> Iterator[Samples]:
        for remark in self._decoded.remarks:
            warn(f"{self._name}: in the whole recording: {remark}")
        size = self._decoded.frame_bytes
        for at in range(self._first, self._decoded.length, frames):
            data = os.pread(self._decoded.file.fileno(), frames * size, at * size)
            yield np.frombuffer(data, self.depth.dtype).reshape(-1, self.channels)


class _Within(Decoder):
    """A span of a decoder that stands at the span's start."""

    def __init__(self, whole: Decoder, span: Span, name: str) -> None:
        self._whole, self._span, self._name = whole, span, name
        self.rate, self.channels = whole.rate, whole.channels if span.channel is None else 1
        self.depth = whole.depth
        if span.end is not None:
            self.length = round(span.end * self.rate) - round(span.start * self.rate)

    def blocks(self, frames: int) -> Iterator[Samples]:
        (start, _, channel), count, has = self._span, 0, self._whole.channels
        if channel is not None and channel >= has:
            raise AudioError(f"{self._name}: no channel {channel}: it has {has}, counted from 0")
        for block in self._whole.blocks(min(frames, self.length or frames)):
            block = block if self.length is None else block[: self.length - count]
            count += len(block)
            yield block if channel is None else block[:, [channel]]
            if count == self.length:
                return
        if start and not count:
            raise AudioError(f"{self._name}: the recording ends before this span starts")
        if self.length and self.length - count > _OVERRUN * self.rate:
            ends = start + count / self.rate
            raise AudioError(f"{self._name}: the recording ends at {ends:.3f} s, inside this span")


_latest: dict[Hashable, _Decoded] = {}  # the oldest first
_lock = threading.Lock()


def open_span(
    key: Hashable, name: str, opened: Callable[[], AudioFile], span: Span, costly: bool
) -> AudioFile:
    """`opened` gives the whole recording, which is the same for as long as `key` is.

    One that is `costly` to open is kept even if it can seek.
    """
    with _lock, naming(name), ExitStack() as resources:
        if key not in _latest:
            audio = resources.enter_context(opened())
            if not costly and audio.decoder.seek(round(span.start * audio.rate)):
                return AudioFile(name, _Within(audio.decoder, span, name), resources.pop_all())
            if len(_latest) == _KEPT:
                del _latest[next(iter(_latest))]
            _latest[key] = _Decoded(audio)
        decoded = _latest[key]
        if decoded.fault and (span.end is None or span.end > decoded.intact):
            raise AudioError(f"{name}: in the whole recording: {decoded.fault}")
        replay = _Replay(decoded, name, span.start)
        return AudioFile(name, _Within(replay, span, name))
