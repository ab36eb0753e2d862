"""Kaldi's online CMVN: a sliding window, which global statistics top up while it is short."""

from pathlib import Path
from typing import Annotated, NamedTuple, Self

import msgspec
import numpy as np

from voxloom.engine import ModelError
from voxloom.engine.graph.cells import Array
from voxloom.stream.frontends import cmvn
from voxloom.stream.recognition.compiling import kernel


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An `online_cmvn.conf`."""

    cmn_window: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 600
    global_frames: Annotated[int, msgspec.Meta(ge=0, le=10_000)] = 200
    speaker_frames: int = 600  # A stream has no earlier utterances of its speaker to borrow from.
    norm_means: bool = True
    norm_vars: bool = False
    skip_dims: str | int = ""


class Normaliser(NamedTuple):
    moments: Array  # the global mean, above the mean square
    window: int
    global_frames: int
    means: bool
    variances: bool

    @classmethod
    def read(cls, path: Path, options: Options, width: int) -> Self:
        statistics = cmvn.read(path)
        if statistics.width != width:
            raise ModelError(f"{path} is for {statistics.width} features, but there are {width}")
        mean, deviation = np.array(statistics.mean), np.array(statistics.std)
        moments = np.array([mean, deviation**2 + mean**2])
        sizes = options.cmn_window, options.global_frames
        return cls(moments, *sizes, options.norm_means, options.norm_vars)

    def state(self) -> np.dtype:
        """Of one stream, which starts as zeros."""
        width = self.moments.shape[1]
        return np.dtype(
            [("sums", "<f8", (2, width)), ("past", "<f4", (self.window, width))], align=True
        )

    def apply(self, state: np.void, first: int, features: Array) -> Array:
        """`first` counts the stream's earlier frames."""
        result = np.empty_like(features)
        _normalise(self, state["sums"], state["past"], first, features, result)
        return result


@kernel
def _normalise(
    how: Normaliser, sums: Array, past: Array, first: int, features: Array, result: Array
) -> None:
    for row in range(len(features)):
        oldest, count = past[(first + row) % how.window], min(first + row + 1, how.window)
        borrowed = min(how.window - count, how.global_frames)
        for d in range(features.shape[1]):
            new, old = np.float64(features[row, d]), np.float64(oldest[d])
            oldest[d] = features[row, d]
            sums[0, d] += new - old
            sums[1, d] += new * new - old * old
            mean = (sums[0, d] + borrowed * how.moments[0, d]) / (count + borrowed)
            if how.means:
                new -= mean
            if how.variances:
                square = (sums[1, d] + borrowed * how.moments[1, d]) / (count + borrowed)
                new /= np.sqrt(max(square - mean * mean, 1e-20))
            result[row, d] = new
