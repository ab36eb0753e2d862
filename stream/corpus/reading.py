"""Reading many files side by side, a round at a time. A file that ends makes room for the next."""

import zlib
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain

import numpy as np

from voxloom.engine import system
from voxloom.stream.audio.far_end import FarEndReader
from voxloom.stream.audio.reader import ChannelReader, Tap
from voxloom.stream.audio.sources import Depth, Samples
from voxloom.stream.corpus.job import Item, JobSettings
from voxloom.stream.errors import AudioError, collecting

SLOTS = 64
_DESCRIPTORS = 8  # that a file in progress may take, with its outputs
_ROUND = 1 << 20  # samples that the streams share: the fewer they are, the longer their chunks
_LONGEST_CHUNK = 1 << 18
# Split channels all end with the chunk in which one fails, so its size is fixed.
_SPLIT_CHUNK = 1 << 15


@dataclass(frozen=True)
class Chunk:
    """What is read of one input in one round."""

    source: "OpenInput"
    samples: Sequence[Samples]  # for each stream; with a far end, that is a second column
    last: bool
    channels: Sequence[Samples] = ()  # that make up the mix, if they are wanted too


class OpenInput:
    """An input being read. If that fails, it ends early and has an `error`."""

    def __init__(self, item: Item, settings: JobSettings) -> None:
        self.item = item
        self.rate, self.streams = 0, 1  # The rate stays 0 if it cannot be opened.
        self.channels = 0  # that are read besides the mix, so that the audio keeps them
        self.length: int | None = None
        self.depth = Depth()
        self.checksum = 0 if item.command else None
        self.error: str | None = None
        self.notices: list[str] = []
        self.abandoned = False  # set by the scorer, when the rest is of no use
        self._resources = ExitStack()
        self._reader: ChannelReader | None = None
        self._tap: Tap | None = None
        self._far_end: FarEndReader | None = None
        try:
            with collecting(self.notices):
                audio, self._far_end = item.open_with_far_end(settings.raw, self._resources)
        except AudioError as error:
            self.error = str(error)
            return
        self.depth = audio.depth
        mono = item.mono or item.far_end or audio.channels == 1
        if item.denoised and settings.channel == "mix" and not mono:
            self._tap, self.channels = Tap(audio), audio.channels
            audio = self._tap.audio
        self._reader = ChannelReader(audio, settings.channel, item.live)
        self.rate, self.length, self.streams = audio.rate, audio.length, self._reader.streams

    def take(self, size: int) -> Chunk:
        if not (reader := self._reader):
            return Chunk(self, [np.empty(0, np.float32)], True)
        with collecting(self.notices):
            samples = reader.take(size)
        if reader.error:
            self.error = str(reader.error)
        if self.checksum is not None:
            self.checksum = zlib.crc32(samples.T.tobytes(), self.checksum)
        if self._far_end:
            return self._with_far_end(samples, self._far_end, reader.ended)
        return Chunk(self, [*samples], reader.ended, [*self._tap.take()] if self._tap else ())

    def _with_far_end(self, samples: Samples, far_end: FarEndReader, last: bool) -> Chunk:
        try:
            with collecting(self.notices):
                played = far_end.take(samples.shape[1])
        except AudioError as error:
            self.error = str(error)
            return Chunk(self, [row[:0] for row in samples], True)
        return Chunk(self, [np.column_stack([row, played]) for row in samples], last)

    def close(self) -> None:
        self._resources.close()


def rounds(items: Iterable[Item], settings: JobSettings) -> Generator[list[Chunk]]:
    """Read a chunk of each open file. Another is opened whenever under `SLOTS` streams are."""
    slots = max(system.open_files(SLOTS * _DESCRIPTORS) // _DESCRIPTORS, 1)
    # The spans of a recording go together, since they may share one decoding of it.
    recordings: dict[str, list[Item]] = {}
    for each in items:
        recordings.setdefault(each.path, []).append(each)
    waiting, sources = chain.from_iterable(recordings.values()), list[OpenInput]()
    try:
        while True:
            streams = sum(source.streams + source.channels for source in sources)
            while streams < slots and (item := next(waiting, None)):
                sources.append(OpenInput(item, settings))
                streams += sources[-1].streams + sources[-1].channels
            if not sources:
                return
            share = min(_ROUND // streams, _LONGEST_CHUNK)
            chunks = [each.take(share if each.streams == 1 else _SPLIT_CHUNK) for each in sources]
            yield chunks
            # One that the scorer has just abandoned is not read again, as its pipe may be silent.
            for chunk in chunks:
                if chunk.last or chunk.source.abandoned:
                    sources.remove(chunk.source)
                    chunk.source.close()
    finally:
        for source in sources:
            source.close()


def ahead(coming: Generator[list[Chunk]]) -> Generator[list[Chunk]]:
    """Give the same rounds, each decoded by a thread while the one before is scored."""
    with closing(coming), ThreadPoolExecutor(1) as thread:
        future = thread.submit(next, coming, None)
        while chunks := future.result():
            future = thread.submit(next, coming, None)
            yield chunks


def checksum(item: Item, settings: JobSettings) -> int | None:
    """Read an input for the checksum that scoring it now would end with."""
    with closing(OpenInput(item, settings)) as source:
        while not source.take(_LONGEST_CHUNK).last:
            pass
        return None if source.error else source.checksum
