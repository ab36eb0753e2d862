"""A span of a recording, read without going through all that comes before it."""

import math
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from voxloom.stream.audio.sources import AudioFile, DamageError, Samples, naming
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
        self._rate, self._channels, self._depth = audio.rate, audio.channels, audio.depth
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._position = threading.Lock()  # Spans may be read by several threads.
        weakref.finalize(self, self._file.close)
        remarks: list[str] = []
        self._fault, self._intact = "", math.inf  # what is wrong after so many seconds
        try:
            with collecting(remarks):
                self._file.writelines(block.tobytes() for block in audio.blocks(exact=True))
        except AudioError as error:
            self._fault = str(error).removeprefix(f"{audio.name}: ")
            self._intact = error.intact if isinstance(error, DamageError) else 0.0
        self._file.flush()
        self._size = self._file.tell()
        self._remarks = [remark.removeprefix(f"{audio.name}: ") for remark in remarks]

    def open(self, name: str, span: Span) -> AudioFile:
        """Opens the recording at the start of a span, unless a fault may touch that span."""
        if self._fault and (span.end is None or span.end > self._intact):
            raise AudioError(f"{name}: in the whole recording: {self._fault}")

        def decode(frames: int) -> Iterator[Samples]:
            for remark in self._remarks:
                warn(f"{name}: in the whole recording: {remark}")
            width = np.dtype(self._depth.dtype).itemsize * self._channels
            for at in range(round(span.start * self._rate) * width, self._size, frames * width):
                with self._position:
                    self._file.seek(at)
                    data = self._file.read(frames * width)
                yield np.frombuffer(data, self._depth.dtype).reshape(-1, self._channels)

        return AudioFile(name, self._rate, self._channels, decode, depth=self._depth)


def _within(whole: AudioFile, span: Span) -> AudioFile:
    """Limits a recording, which stands at the start of a span, to that span."""
    (start, end, channel), name, rate = span, whole.name, whole.rate
    length = None if end is None else round(end * rate) - round(start * rate)

    def decode(frames: int) -> Iterator[Samples]:
        count = 0
        if channel is not None:
            whole.check_channel(channel)
        for block in whole.decode(min(frames, length or frames)):
            block = block if length is None else block[: length - count]
            count += len(block)
            yield block if channel is None else block[:, [channel]]
            if count == length:
                return
        if start and not count:
            raise AudioError(f"{name}: the recording ends before this span starts")
        if length and length - count > _OVERRUN * rate:
            ends = start + count / rate
            raise AudioError(f"{name}: the recording ends at {ends:.3f} s, inside this span")

    channels = whole.channels if channel is None else 1
    return replace(whole, channels=channels, decode=decode, length=length, seek=None)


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
            if audio.seek and not costly:
                decode = audio.seek(round(span.start * audio.rate))
                return _within(replace(audio, decode=decode, resources=resources.pop_all()), span)
            if len(_latest) == _KEPT:
                del _latest[next(iter(_latest))]
            _latest[key] = _Decoded(audio)
        return _within(_latest[key].open(name, span), span)
