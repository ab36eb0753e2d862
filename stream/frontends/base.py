"""What a front end is: a way to cut audio into frames, and a graph from a frame to features."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from voxloom.engine.graph.builder import Tensor
from voxloom.engine.graph.timing import Clock, Timeline


@dataclass(frozen=True)
class Framing:
    """Frame j is the `size` samples from sample `j * hop - lead` of the stream."""

    size: int
    hop: int
    lead: int
    count: Callable[[int], int]  # the frames of a stream of n samples; 0 for none
    edge: Literal["zero", "mirror", "reflect"] = "zero"  # outside the stream: 0, cba|abc or cb|abc
    channels: int = 1  # 2 if each sample of the microphone is followed by one of the far end

    @property
    def least(self) -> int:
        """The first frame waits for so many samples: those that it shows reversed, if any."""
        return {"zero": 1, "mirror": self.lead, "reflect": self.lead + 1}[self.edge]


@dataclass(frozen=True)
class Frame:
    """The inputs of a step. The frames of a chunk have one more axis, which comes first."""

    samples: Tensor  # (size,), full scale being 1
    filled: Tensor  # (): how many of them, from the first, come before the end of the stream


@dataclass(frozen=True)
class Features:
    """Named values on one clock. "features" is always there, and is what a network is fed."""

    signals: dict[str, Tensor]
    clock: Clock = field(default_factory=Clock)


class FrontEnd(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A front end's settings, as a manifest's `[frontend]` table gives them."""

    def framing(self, rate: int) -> Framing:
        raise NotImplementedError

    def steps(self, rate: int) -> Framing:
        """Say which samples each step of the graph takes."""
        return self.framing(rate)

    def build(
        self, time: Timeline, frame: Frame, rate: int, locate: Callable[[str], Path]
    ) -> Features:
        """Add the front end's nodes. `locate` finds a file that the settings name."""
        raise NotImplementedError
