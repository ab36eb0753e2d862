"""Reading a recording's far end beside it: from another recording, or from one of its channels."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from voxloom.stream.audio.reader import ChannelReader
from voxloom.stream.audio.resample import Resampler, checked_rate
from voxloom.stream.audio.sources import AudioFile, Samples
from voxloom.stream.errors import AudioError, StreamError

_BLOCK = 1 << 15


class FarEndReader:
    """Gives as many samples as the microphone has. A far end that is too short ends in silence."""

    def __init__(self, blocks: Iterator[Samples] | None = None) -> None:
        self.waiting = deque[Samples]()
        self._blocks = blocks or iter(())

    @classmethod
    def of(cls, audio: AudioFile, rate: int, channel: int | None = None) -> "FarEndReader":
        """Read a recording's mix, or one of its channels, at the microphone's rate."""
        blocks = (samples for (samples,) in ChannelReader(audio, channel).chunks(_BLOCK))
        if audio.rate == rate:
            return cls(blocks)
        try:
            return cls(_resampled(blocks, Resampler(checked_rate(audio.rate), checked_rate(rate))))
        except StreamError as error:
            raise AudioError(f"{audio.name}: {error}") from None

    def take(self, count: int) -> Samples:
        """Raises AudioError once it comes to a fault in its recording."""
        samples, filled = np.zeros(count, np.float32), 0
        while filled < count:
            block = self.waiting.popleft() if self.waiting else next(self._blocks, None)
            if block is None:
                break
            used, rest = np.split(block, [count - filled])
            samples[filled : filled + len(used)] = used
            filled += len(used)
            if len(rest):
                self.waiting.appendleft(rest)
        return samples

    def beside(self, microphone: Samples) -> Samples:
        return np.column_stack([microphone, self.take(len(microphone))])


def without_channel(audio: AudioFile, channel: int, into: FarEndReader | None) -> AudioFile:
    """Give the microphone's channels. As they are read, the far end's goes `into` a reader."""
    audio.check_channel(channel)
    if audio.channels == 1:
        raise AudioError(f"{audio.name}: it has only one channel, so that cannot be the far end")

    def decode(frames: int) -> Iterator[Samples]:
        for block in audio.decode(frames):
            if into:
                into.waiting.append(block[:, channel])
            yield np.delete(block, channel, axis=1)

    return replace(audio, channels=audio.channels - 1, decode=decode, seek=None)


def _resampled(blocks: Iterator[Samples], resampler: Resampler) -> Iterator[Samples]:
    for block in blocks:
        yield resampler.run(block, last=False)
    yield resampler.run(np.zeros(0, np.float32))
