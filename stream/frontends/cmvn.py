"""Mean and variance normalisation, with fixed statistics or running ones."""

import io
from pathlib import Path

import msgspec
import numpy as np

from voxloom.engine.formats.kaldi.reader import TokenReader
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.timing import Timeline
from voxloom.stream.errors import ManifestError
from voxloom.stream.frontends.settings import Finite, Positive

_MAX_BYTES = 4 << 20
_KALDI_FLOOR = 1e-20  # of the variance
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
        flat = x.reshape(-1, self.width) - np.array(self.mean)
        return (flat * (1 / np.array(self.std)) if variance else flat).reshape(*x.shape)


def read(path: Path) -> Statistics:
    """Read what Kaldi's `compute-cmvn-stats` writes: sums and a count, above sums of squares."""
    with path.open("rb") as file:
        content = file.read(_MAX_BYTES + 1)
    try:
        if len(content) > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES >> 20} MiB")
        reader = TokenReader(io.BytesIO(content))
        reader.begin()
        if not reader.next_byte():
            raise ValueError("expected one matrix, but it is empty")
        if not reader.binary and not reader.at_array():  # an archive, with a key first
            reader.key()
            reader.begin()
        rows = reader.array().astype(float)
        if reader.next_byte():
            raise ValueError("its matrix is not alone")
        return _statistics(rows)
    except ValueError as error:
        raise ManifestError(f"{path}: not Kaldi's CMVN statistics: {error}") from None


def _statistics(rows: Array) -> Statistics:
    if len(rows) != 2 or rows.shape[1] < 2:
        raise ValueError(f"expected 2 rows of sums, but the matrix has shape {rows.shape}")
    if not (np.abs(rows) < 1e100).all():
        raise ValueError("it holds NaN, infinity or a number too large to be a sum")
    count = rows[0, -1]
    if count < 1:
        raise ValueError(f"its count of frames is {count:g}")
    mean, square = rows[:, :-1] / count
    std = np.sqrt(np.maximum(square - mean**2, _KALDI_FLOOR))
    return Statistics(mean=tuple(mean.tolist()), std=tuple(std.tolist()))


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
