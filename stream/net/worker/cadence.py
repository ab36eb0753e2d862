"""The time scale of a pipeline's work, which a worker's warm-up and its steps follow.

Most models take short frames, and so work on every packet. A large recogniser works only when a
chunk of some hundred milliseconds is whole. Its calls need longer steps to fill a batch, and can
afford them.
"""

from typing import NamedTuple, Self

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.pipeline import Pipeline

PACKET = 0.02  # seconds
SHORT_FRAME = 0.08  # seconds; a longer one is a chunk
_LONGEST_CYCLE = 0.1  # seconds. A result may take two cycles, and must not count as late.


class Cadence(NamedTuple):
    """All of these are in seconds."""

    grain: float = PACKET  # the audio of one call that is worked on at once: a packet or a chunk
    latency: float = 0.0  # the audio that the first chunk needs
    cycle: float = PACKET  # the time from one step to the next, in a full worker

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self:
        stages = (stage.at(pipeline.rates[-1]) for stage in pipeline.stage_list)
        frame, latency = max((x.layout.seconds(1), x.latency) for x in stages)
        if frame <= SHORT_FRAME:
            return cls()
        return cls(frame, latency, min(frame / 3, _LONGEST_CYCLE))

    @property
    def hold(self) -> float:
        """How long a chunk that is due may be held while other audio runs."""
        return self.cycle - PACKET

    def worked(self, start: Array, seconds: Array) -> Array:
        """The audio that is worked on when chunked streams go on from `start` by `seconds`."""
        before, after = (
            np.maximum((x - self.latency) // self.grain, -1) for x in (start, start + seconds)
        )
        return np.asarray((after - before) * self.grain)
