"""An input's own channels, kept while its mix is read."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from voxloom.stream.audio.sources import AudioFile, Samples


class Tap:
    """Read `audio` in place of the file. Its blocks are then kept here too."""

    def __init__(self, file: AudioFile) -> None:
        self._file, self._blocks = file, list[Samples]()
        self.audio = replace(file, decode=self._decode)

    def _decode(self, frames: int) -> Iterator[Samples]:
        for block in self._file.decode(frames):
            self._blocks.append(block)
            yield block

    def take(self) -> Samples:
        """What has been read since the last call, as (channels, frames)."""
        blocks, self._blocks = self._blocks, []
        return np.concatenate(blocks or [np.empty((0, self.audio.channels), np.float32)]).T
