"""Mean and variance normalisation, with fixed statistics or running ones."""

from pathlib import Path

import msgspec
import numpy as np

from voxloom.engine.builder import Tensor
from voxloom.engine.timing import Timeline
from voxloom.stream.frontends.settings import Finite, Positive

_RUNNING_FLOOR = 1e-4  # of the variance: below it, steady input would be magnified rounding error


class Statistics(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A mean and a standard deviation for each feature, or one for all."""

    mean: Finite | tuple[Finite, ...] = 0.0
    std: Positive | tuple[Positive, ...] = 1.0

    def __post_init__(self) -> None:
        means, deviations = np.size(self.mean), np.size(self.std)
        if not {means, deviations} <= {1, self.width} or not self.width:
            raise ValueError(f"mean has {means} numbers and std has {deviations}")

    @property
    def width(self) -> int:
        return max(np.size(self.mean), np.size(self.std))

    def normalise(self, x: Tensor, variance: bool) -> Tensor:
        flat = x.reshape(-1) - np.array(self.mean)
        return (flat * (1 / np.array(self.std)) if variance else flat).reshape(*x.shape)


def read(path: Path) -> Statistics:
    raise NotImplementedError


def running(time: Timeline, x: Tensor, frames: int, variance: bool) -> Tensor:
    """Normalise by all frames so far, this one included. After `frames`, old ones fade away."""
    b = time.builder
    names = {key: time.unique(f"frontend/{key}") for key in ("count", "mean", "variance")}
    count = b.map("min", b.memory(names["count"], np.zeros(())) + 1, frames)
    share = 1 / count
    mean = b.memory(names["mean"], np.zeros(x.shape))
    surprise = x - mean
    centred = surprise * (1 - share)
    b.write(names["count"], count)
    b.write(names["mean"], mean + surprise * share)
    if not variance:
        return centred
    spread = b.memory(names["variance"], np.zeros(x.shape))
    spread = spread + (surprise * centred - spread) * share  # Welford's update
    b.write(names["variance"], spread)
    return centred / b.map("sqrt", b.map("max", _RUNNING_FLOOR, spread))
