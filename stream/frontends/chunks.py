"""Chunks of frames, for networks that take many at once and then move on by fewer.

A step's input is all the samples of a chunk, and its frames are computed side by side. Those that
two chunks share are computed twice, which costs far less than such a network and needs no state.
"""

from dataclasses import replace
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.stream.frontends.base import Frame, Framing

MAX_SAMPLES = 1 << 18
_LAST_POSITION = 1 << 24  # float32 counts exactly up to here

_Frames = Annotated[int, Meta(ge=1, le=1024)]


class Chunk(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    frames: _Frames
    step: _Frames
    tail_ms: Annotated[float, Meta(ge=0, le=10_000)] = 0  # of silence, after a stream's end

    def __post_init__(self) -> None:
        if self.step > self.frames:
            raise ValueError(f"step ({self.step}) cannot exceed frames ({self.frames})")

    def framing(self, each: Framing, rate: int) -> Framing:
        size, hop = (self.frames - 1) * each.hop + each.size, self.step * each.hop
        if max(size, hop) > MAX_SAMPLES:
            raise ValueError(
                f"frontend.chunk comes to {max(size, hop):,} samples, "
                f"and the limit is {MAX_SAMPLES:,}"
            )
        tail = round(self.tail_ms * rate / 1000)
        return replace(each, size=size, hop=hop, count=lambda n: -(-(n + tail) // hop) if n else 0)

    def split(self, whole: Frame, each: Framing) -> Frame:
        """Give the frames along a first axis. Whatever the edge, silence follows the stream."""
        samples, starts = whole.samples, np.arange(self.frames)[:, None] * each.hop
        if each.edge != "zero":
            samples = samples.builder.where(whole.filled > np.arange(samples.size), samples, 0)
        return Frame(samples[starts + np.arange(each.size)], whole.filled - starts)

    def position(self, b: Builder) -> Tensor:
        """Count the frames before this chunk."""
        before = b.memory("frontend/position", np.zeros(1))
        b.write("frontend/position", b.map("min", before + self.step, _LAST_POSITION))
        return before
