"""What a front end is: a way to cut audio into frames, and a graph from a frame to features.

Any front end can then normalise its features, add deltas, splice, stack and subsample.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.timing import EVERY_STEP, Clock, Timeline
from voxloom.stream.frontends import cmvn
from voxloom.stream.frontends.cmvn import Statistics
from voxloom.stream.frontends.settings import Context, Frames


@dataclass(frozen=True)
class Framing:
    """Frame j is the `size` samples from sample `j * hop - lead` of the stream."""

    size: int
    hop: int
    lead: int
    count: Callable[[int], int]  # the frames of a stream of n samples; 0 for none
    edge: Literal["zero", "mirror", "reflect"] = "zero"  # outside the stream: 0, cba|abc or cb|abc

    @property
    def least(self) -> int:
        """The first frame waits for so many samples: those that it shows reversed, if any."""
        return {"zero": 1, "mirror": self.lead, "reflect": self.lead + 1}[self.edge]


class Frame(NamedTuple):
    """The inputs of a step."""

    samples: Tensor  # (size,), full scale being 1
    filled: Tensor  # (): how many of them, from the first, come before the end of the stream


class Features(NamedTuple):
    """Named values on one clock. "features" is always there, and is what a network is fed."""

    signals: dict[str, Tensor]
    clock: Clock


class FrontEnd(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A front end's settings, as a manifest's `[frontend]` table gives them.

    Stored fingerprints hold the names of a subclass and of its fields, so these must not change.
    """

    cmvn: str | Statistics | None = None  # a file of Kaldi's statistics, or the numbers
    running_cmvn: Annotated[int, msgspec.Meta(ge=0, le=1_000_000)] = 0  # frames that it remembers
    norm_vars: bool = True
    deltas: Annotated[int, msgspec.Meta(ge=0, le=4)] = 0
    delta_window: Frames = 2
    splice: tuple[Context, Context] = (0, 0)
    stack: Frames = 1
    subsample: Frames | None = None  # by default `stack`, so that stacks do not overlap

    def __post_init__(self) -> None:
        if self.running_cmvn == 1:
            raise ValueError("running_cmvn is a number of frames, such as 300; 1 would leave zeros")

    def framing(self, rate: int) -> Framing:
        raise NotImplementedError

    def signals(self, b: Builder, frame: Frame, rate: int) -> dict[str, Tensor]:
        """The values of one frame; "features" is the one to be processed."""
        raise NotImplementedError

    def build(
        self, time: Timeline, frame: Frame, rate: int, locate: Callable[[str], Path]
    ) -> Features:
        """Add the front end's nodes. `locate` finds a file that the settings name."""
        with time.builder.layer("frontend"):
            signals = self.signals(time.builder, frame, rate)
            x, clock = self._process(time, signals.pop("features"), locate)
            for name, other in signals.items():
                signals[name] = time.delay(f"frontend/{name}", other, EVERY_STEP, clock)
        stride = self.subsample or self.stack
        return Features({"features": x, **signals}, Clock(clock.delay, stride))

    def _process(
        self, time: Timeline, x: Tensor, locate: Callable[[str], Path]
    ) -> tuple[Tensor, Clock]:
        """Recipes apply global CMVN at different points, and the width of theirs tells which."""
        pending = cmvn.read(locate(self.cmvn)) if isinstance(self.cmvn, str) else self.cmvn
        widths = []

        def normalised(x: Tensor) -> Tensor:
            nonlocal pending
            widths.append(x.size)
            if pending and pending.width in (1, x.size):
                x, pending = pending.normalise(x, self.norm_vars), None
            return x

        x = normalised(x)
        if self.running_cmvn:
            x = cmvn.running(time, x, self.running_cmvn, self.norm_vars)
        x, clock = self._deltas(time, x, EVERY_STEP)
        for name, reach in ("splice", self.splice), ("stack", (0, self.stack - 1)):
            frames, clock = time.window(f"frontend/{name}", normalised(x), clock, *reach, "repeat")
            x = frames.reshape(-1, *x.shape[1:])
        x = normalised(x)
        if pending:
            source = f" ({self.cmvn})" if isinstance(self.cmvn, str) else ""
            raise ValueError(
                f"frontend.cmvn{source} is for {pending.width} features, "
                f"but the front end makes {' or '.join(map(str, dict.fromkeys(widths)))}"
            )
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
