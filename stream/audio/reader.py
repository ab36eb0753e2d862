"""The one loop that reads audio: from a source's blocks to chunks of mono streams."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np

from voxloom.engine.graph.limits import MAX_INPUT
from voxloom.engine.structs import MAX_LEVEL
from voxloom.stream.audio.mistakes import WRONG_SCALE
from voxloom.stream.audio.mixing import Mixer
from voxloom.stream.audio.sources import AudioFile, Samples
from voxloom.stream.errors import AudioError

Channel = int | Literal["mix", "split"]


class ChannelReader:
    """Reads chunks with a row for each stream. A source that fails ends early, with an `error`.

    A live source gives whatever has come, where any other fills its chunks.
    """

    def __init__(
        self, audio: AudioFile, channel: Channel | None, live: bool = False, block: int = 1 << 15
    ) -> None:
        self.streams = audio.channels if channel == "split" else 1
        self.ended = False
        self.error: AudioError | None = None
        self._live, self._blocks = live, _as_streams(audio, channel, block)
        self._rest: list[Samples] = []  # of a block that the last chunk ended in

    def take(self, size: int) -> Samples:
        """Reads the next chunk, as an array of (streams, up to `size` frames)."""
        blocks, self._rest = self._rest, []
        count = sum(block.shape[1] for block in blocks)
        try:
            while count < (1 if self._live else size):
                blocks.append(next(self._blocks))
                count += blocks[-1].shape[1]
        except StopIteration:
            self.ended = True
        except AudioError as error:
            self.ended, self.error = True, error
        if (excess := count - size) > 0:
            blocks[-1], self._rest = blocks[-1][:, :-excess], [blocks[-1][:, -excess:]]
        if len(blocks) == 1:  # A large block is not worth copying.
            return blocks[0]
        return np.concatenate(blocks or [np.empty((self.streams, 0), np.float32)], axis=1)

    def chunks(self, size: int) -> Iterator[Samples]:
        """Yields all the chunks that hold audio. After the last, any error is raised."""
        while not self.ended:
            if (chunk := self.take(size)).size:
                yield chunk
        if self.error:
            raise self.error


class Tap:
    """Keeps an input's own channels while its mix is read. Read `audio` in place of the file."""

    def __init__(self, file: AudioFile) -> None:
        self._file, self._blocks = file, list[Samples]()
        self.audio = replace(file, decode=self._decode)

    def _decode(self, frames: int) -> Iterator[Samples]:
        for block in self._file.decode(frames):
            self._blocks.append(block)
            yield block

    def take(self) -> Samples:
        """Returns what has been read since the last call, as (channels, frames)."""
        blocks, self._blocks = self._blocks, []
        return np.concatenate(blocks or [np.empty((0, self.audio.channels), np.float32)]).T


def _as_streams(audio: AudioFile, channel: Channel | None, size: int) -> Iterator[Samples]:
    """Yields blocks of (streams, frames): all the channels, one of them, or their mix."""
    blocks = _at_full_scale(audio.blocks(size), audio.name)
    if channel == "split" or (channel in (None, "mix") and audio.channels == 1):
        yield from (np.ascontiguousarray(block.T) for block in blocks)
    elif channel is None or channel == "mix":
        mixer = Mixer(audio.rate, audio.channels)
        yield from (block[None] for block in mixer.mix_all(blocks) if len(block))
    else:
        for block in blocks:
            audio.check_channel(channel)
            yield np.ascontiguousarray(block[:, channel])[None]


def _at_full_scale(blocks: Iterator[Samples], name: str) -> Iterator[Samples]:
    """Stops before the first frame that is too loud. A mix could hide it from the stream."""
    for block in blocks:
        if not (block.max(initial=0) <= MAX_LEVEL and block.min(initial=0) >= -MAX_LEVEL):
            loud = ((abs(block) > MAX_LEVEL) & (abs(block) < MAX_INPUT)).any(axis=1)
            if loud.any():  # If not, the stream will name a value that fits no scale.
                yield block[: loud.argmax()]
                raise AudioError(f"{name}: {WRONG_SCALE}")
        yield block
