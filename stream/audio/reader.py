"""The one loop that reads audio: from a source's blocks to mono streams, a turn at a time."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from voxloom.engine.graph.limits import MAX_INPUT
from voxloom.engine.structs import MAX_LEVEL
from voxloom.stream.audio.files import AudioFile
from voxloom.stream.audio.mistakes import WRONG_SCALE
from voxloom.stream.audio.mixing import Mixer
from voxloom.stream.audio.sources import Samples
from voxloom.stream.errors import AudioError

Channel = int | Literal["mix", "split"]


class Reader:
    """A turn has an array for each stream. A source that fails ends early, and has an `error`.

    A live source gives whatever has come, where any other fills its turns.
    """

    def __init__(
        self, audio: AudioFile, channel: Channel | None, live: bool = False, block: int = 1 << 15
    ) -> None:
        self.name, self.rate, self._live = audio.name, audio.rate, live
        self.streams = audio.channels if channel == "split" else 1
        self.ended = False
        self.error: AudioError | None = None
        self._held = deque[Samples]()  # of (streams, frames)
        blocks = _at_full_scale(audio.blocks(block), audio.name)
        if channel == "split":
            self._blocks = (np.ascontiguousarray(each.T) for each in blocks)
        elif channel not in (None, "mix") or audio.channels == 1:
            picked = 0 if channel is None or channel == "mix" else channel
            self._blocks = (each[None] for each in _picked(blocks, audio.name, picked))
        else:
            mixer = Mixer(audio.rate, audio.channels)
            self._blocks = (each[None] for each in mixer.mix_all(blocks) if len(each))

    def take(self, size: int) -> Samples:
        """The next turn, as (streams, up to `size` frames)."""
        held, enough = sum(block.shape[1] for block in self._held), 1 if self._live else size
        while held < enough and self._read():
            held += self._held[-1].shape[1]
        self.ended = held < enough
        parts = []
        while size and self._held:
            block = self._held.popleft()
            if block.shape[1] > size:
                self._held.appendleft(block[:, size:])
            parts.append(block[:, :size])
            size -= parts[-1].shape[1]
        if len(parts) == 1:  # a large block is not worth copying
            return parts[0]
        return np.concatenate(parts or [np.empty((self.streams, 0), np.float32)], axis=1)

    def turns(self, size: int) -> Iterator[Samples]:
        """All the turns that hold audio. After the last, any error is raised."""
        while not self.ended:
            if (turn := self.take(size)).size:
                yield turn
        if self.error:
            raise self.error

    def _read(self) -> bool:
        try:
            self._held.append(next(self._blocks))
        except StopIteration:
            return False
        except AudioError as error:
            self.error = error
            return False
        return True


def _at_full_scale(blocks: Iterator[Samples], name: str) -> Iterator[Samples]:
    """Stops before the first frame that is too loud. A mix could hide it from the stream."""
    for block in blocks:
        if not (block.max(initial=0) <= MAX_LEVEL and block.min(initial=0) >= -MAX_LEVEL):
            loud = ((abs(block) > MAX_LEVEL) & (abs(block) < MAX_INPUT)).any(axis=1)
            if loud.any():  # If not, the stream will name a value that fits no scale.
                yield block[: loud.argmax()]
                raise AudioError(f"{name}: {WRONG_SCALE}")
        yield block


def _picked(blocks: Iterable[Samples], name: str, channel: int) -> Iterator[Samples]:
    for block in blocks:
        if not 0 <= channel < (count := block.shape[1]):
            raise AudioError(f"{name}: no channel {channel}: it has {count}, counted from 0")
        yield np.ascontiguousarray(block[:, channel])
