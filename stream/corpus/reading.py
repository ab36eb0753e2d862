"""Reading many files side by side, a round at a time. A file that ends makes room for the next."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from voxloom.stream.audio.wav import Samples
from voxloom.stream.corpus.job import Item, Settings, stream_blocks
from voxloom.stream.errors import AudioError, collecting

SLOTS = 64
_DESCRIPTORS = 8  # that a file in progress may take, with its outputs
_ROUND = 1 << 20  # samples that the streams share: the fewer they are, the longer their turns
_LONGEST_TURN = 1 << 18
# The events of split channels are listed turn by turn, so their turns cannot depend on the company.
_SPLIT_TURN = 1 << 15


@dataclass(frozen=True)
class Turn:
    source: "OpenInput"
    samples: Sequence[Samples]  # for each stream
    last: bool


class OpenInput:
    """An input being read. If that fails, it ends early and has an `error`."""

    def __init__(self, item: Item, settings: Settings) -> None:
        self.item = item
        self.rate, self.streams = 0, 1  # The rate stays 0 if it cannot be opened.
        self.length: int | None = None
        self.error: str | None = None
        self.notices: list[str] = []
        self.abandoned = False  # set by the scorer, when the rest is of no use
        self._held = deque[Sequence[Samples]]()
        self._resources = ExitStack()
        self._blocks: Iterator[Sequence[Samples]] = iter(())
        try:
            with collecting(self.notices):
                audio = self._resources.enter_context(item.open(settings.raw))
        except AudioError as error:
            self.error = str(error)
            return
        self.rate, self.length = audio.rate, audio.length
        self.streams = audio.channels if settings.channel == "split" else 1
        self._blocks = stream_blocks(audio, settings.channel)

    def take(self, size: int) -> Turn:
        """The next `size` samples of each stream, or whatever a live source has."""
        if self.item.live:
            ended = not self._read()
            size = len(self._held[0][0]) if self._held else 0
        else:
            held = sum(len(block[0]) for block in self._held)
            while held <= size and self._read():
                held += len(self._held[-1][0])
            ended = held <= size
        parts: list[Sequence[Samples]] = [[np.empty(0, np.float32)] * self.streams]
        while size and self._held:
            block = self._held.popleft()
            if len(block[0]) > size:
                self._held.appendleft([samples[size:] for samples in block])
            parts.append([samples[:size] for samples in block])
            size -= len(parts[-1][0])
        return Turn(self, [np.concatenate(own) for own in zip(*parts, strict=True)], ended)

    def close(self) -> None:
        self._resources.close()

    def _read(self) -> bool:
        try:
            with collecting(self.notices):
                self._held.append(next(self._blocks))
        except StopIteration:
            return False
        except AudioError as error:
            self.error = str(error)
            return False
        return True


def rounds(items: Iterable[Item], settings: Settings) -> Generator[list[Turn]]:
    """A turn for each open file. Another is opened whenever under `SLOTS` streams are."""
    slots = max(min(SLOTS, os.sysconf("SC_OPEN_MAX") // _DESCRIPTORS), 1)
    waiting, sources = iter(items), list[OpenInput]()
    try:
        while True:
            streams = sum(source.streams for source in sources)
            while streams < slots and (item := next(waiting, None)):
                sources.append(OpenInput(item, settings))
                streams += sources[-1].streams
            if not sources:
                return
            share = min(_ROUND // streams, _LONGEST_TURN)
            turns = [
                source.take(share if source.streams == 1 else _SPLIT_TURN) for source in sources
            ]
            sources = []
            for turn in turns:
                if turn.last or turn.source.abandoned:
                    turn.source.close()
                else:
                    sources.append(turn.source)
            yield turns
    finally:
        for source in sources:
            source.close()


def ahead(coming: Generator[list[Turn]]) -> Generator[list[Turn]]:
    """The same rounds, each decoded by a thread while the one before is scored."""
    with closing(coming), ThreadPoolExecutor(1) as thread:
        following = thread.submit(next, coming, None)
        while turns := following.result():
            following = thread.submit(next, coming, None)
            yield turns
