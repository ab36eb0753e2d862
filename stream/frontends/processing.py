"""What any front end can do to its features: normalise, add deltas, splice, stack, subsample."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.timing import Clock, Timeline
from voxloom.stream.frontends import cmvn
from voxloom.stream.frontends.base import Features, Frame, Framing, FrontEnd
from voxloom.stream.frontends.chunks import Chunk
from voxloom.stream.frontends.cmvn import Statistics
from voxloom.stream.frontends.settings import Context, Frames

_Stage = Callable[[Timeline, Tensor, Clock], tuple[Tensor, Clock]]


class Processed(FrontEnd, frozen=True, kw_only=True):
    """A front end that computes `signals` from one frame, then works across frames."""

    cmvn: str | Statistics | None = None  # a file of Kaldi's statistics, or the numbers
    running_cmvn: Annotated[int, Meta(ge=0, le=1_000_000)] = 0  # frames that it remembers
    norm_vars: bool = True
    deltas: Annotated[int, Meta(ge=0, le=4)] = 0
    delta_window: Frames = 2
    splice: tuple[Context, Context] = (0, 0)
    stack: Frames = 1
    subsample: Frames | None = None  # by default `stack`, so that stacks do not overlap
    chunk: Chunk | None = None

    def __post_init__(self) -> None:
        if self.running_cmvn == 1:
            raise ValueError("running_cmvn is a number of frames, such as 300; 1 would leave zeros")
        across = self.running_cmvn, self.deltas, *self.splice, self.stack - 1, self.subsample
        if self.chunk and any(across):
            raise ValueError("chunk goes with no running_cmvn, deltas, splice, stack or subsample")

    def steps(self, rate: int) -> Framing:
        each = self.framing(rate)
        return self.chunk.framing(each, rate) if self.chunk else each

    def signals(self, b: Builder, frame: Frame, rate: int) -> dict[str, Tensor]:
        """Compute the values of a frame, or a chunk's frames. "features" is the one processed."""
        raise NotImplementedError

    def build(
        self, time: Timeline, frame: Frame, rate: int, locate: Callable[[str], Path]
    ) -> Features:
        b = time.builder
        with b.layer("frontend"):
            if self.chunk:
                signals = self.signals(b, self.chunk.split(frame, self.framing(rate)), rate)
                signals["position"] = self.chunk.position(b)
            else:
                signals = self.signals(b, frame, rate)
            x, clock = self._process(time, signals.pop("features"), locate)
            for name, other in signals.items():
                signals[name] = time.delay(f"frontend/{name}", other, Clock(), clock)
        return Features(
            {"features": x, **signals}, Clock(clock.delay, self.subsample or self.stack)
        )

    def _process(
        self, time: Timeline, x: Tensor, locate: Callable[[str], Path]
    ) -> tuple[Tensor, Clock]:
        """Recipes apply global CMVN at different points, and the width of theirs tells which."""
        pending = cmvn.read(locate(self.cmvn)) if isinstance(self.cmvn, str) else self.cmvn
        clock, widths = Clock(), []
        stages: list[_Stage | None] = [None, self._running, self._deltas, self._splice, self._stack]
        for stage in stages:
            if stage:
                x, clock = stage(time, x, clock)
            widths.append(x[0].size if self.chunk else x.size)
            if pending and pending.width in (1, widths[-1]):
                x, pending = pending.normalise(x, self.norm_vars), None
        if pending:
            source = f" ({self.cmvn})" if isinstance(self.cmvn, str) else ""
            raise ValueError(
                f"frontend.cmvn{source} is for {pending.width} features, "
                f"but the front end makes {' or '.join(map(str, dict.fromkeys(widths)))}"
            )
        return x, clock

    def _running(self, time: Timeline, x: Tensor, clock: Clock) -> tuple[Tensor, Clock]:
        if self.running_cmvn:
            x = cmvn.running(time, x, self.running_cmvn, self.norm_vars)
        return x, clock

    def _deltas(self, time: Timeline, x: Tensor, clock: Clock) -> tuple[Tensor, Clock]:
        """Each order is the slope of the one before, whose own ends are repeated."""
        reach, newest = self.delta_window, x
        for _ in range(self.deltas):
            frames, later = time.window("frontend/deltas", newest, clock, reach, reach, "repeat")
            earlier = x[: -len(newest.cells)]
            if earlier.size:
                earlier = time.delay("frontend/statics", earlier, clock, later)
            newest = time.builder.affine(frames.move(np.moveaxis, 0, -1), self._slope[None])[..., 0]
            x, clock = time.builder.concat([earlier, frames[reach], newest]), later
        return x, clock

    @property
    def _slope(self) -> Array:
        """The weights of a linear regression over the delta window."""
        offsets = np.arange(-self.delta_window, self.delta_window + 1)
        return np.asarray(offsets / np.sum(offsets**2))

    def _splice(self, time: Timeline, x: Tensor, clock: Clock) -> tuple[Tensor, Clock]:
        frames, clock = time.window("frontend/splice", x, clock, *self.splice, "repeat")
        return frames.reshape(-1, *x.shape[1:]), clock

    def _stack(self, time: Timeline, x: Tensor, clock: Clock) -> tuple[Tensor, Clock]:
        frames, clock = time.window("frontend/stack", x, clock, 0, self.stack - 1, "repeat")
        return frames.reshape(-1, *x.shape[1:]), clock
