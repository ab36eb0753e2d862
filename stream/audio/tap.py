"""An input's own channels, kept while its mix is read."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from voxloom.stream.audio.files import AudioFile
from voxloom.stream.audio.sources import Decoder, Samples


class Tap(Decoder):
    """Read `audio` in place of the file. Its blocks are then kept here too."""

    def __init__(self, file: AudioFile) -> None:
        self._whole, self._blocks = file.decoder, list[Samples]()
        self.rate, self.channels, self.length = file.rate, file.channels, file.length
        self.depth = file.depth
        self.audio = replace(file, decoder=self)

    def blocks(self, frames: int) -> Iterator[Samples]:
        for block in self._whole.blocks(frames):
            self._blocks.append(block)
            yield block

    def take(self) -> Samples:
        """What has been read since the last call, as (channels, frames)."""
        blocks, self._blocks = self._blocks, []
        return np.concatenate(blocks or [np.empty((0, self.channels), np.float32)]).T
