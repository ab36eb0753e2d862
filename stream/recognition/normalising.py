"""Kaldi's online CMVN: a sliding window, which global statistics top up while it is short."""

from pathlib import Path
from typing import Annotated, NamedTuple, Self

import msgspec
import numpy as np

from voxloom.engine import ModelError
from voxloom.engine.graph.cells import Array
from voxloom.stream.frontends import cmvn
from voxloom.stream.recognition.compiling import kernel


class CmvnOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The options in an `online_cmvn.conf`."""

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
    def read(cls, path: Path, options: CmvnOptions, width: int) -> Self:
        statistics = cmvn.read(path)
        if statistics.width != width:
            raise ModelError(f"{path} is for {statistics.width} features, but there are {width}")
        mean, deviation = np.array(statistics.mean), np.array(statistics.std)
        moments = np.array([mean, deviation**2 + mean**2])
        sizes = options.cmn_window, options.global_frames
        return cls(moments, *sizes, options.norm_means, options.norm_vars)

    def state(self) -> np.dtype:
        """Give the type of one stream's state, which starts as zeros."""
        width = self.moments.shape[1]
        fields = [("sums", "<f8", (2, width)), ("past", "<f4", (self.window, width))]
        return np.dtype(fields, align=True)

    def apply(self, state: np.void, first: int, features: Array) -> Array:
        """Normalise the features that follow a stream's `first` earlier frames."""
        result = np.empty_like(features)
        _normalise(self, state["sums"], state["past"], first, features, result)
        return result


@kernel
def _normalise(
    cmvn: Normaliser, sums: Array, past: Array, first: int, features: Array, result: Array
) -> None:
    for row in range(len(features)):
        oldest, count = past[(first + row) % cmvn.window], min(first + row + 1, cmvn.window)
        borrowed = min(cmvn.window - count, cmvn.global_frames)
        for d in range(features.shape[1]):
            new, old = np.float64(features[row, d]), np.float64(oldest[d])
            oldest[d] = features[row, d]
            sums[0, d] += new - old
            sums[1, d] += new * new - old * old
            mean = (sums[0, d] + borrowed * cmvn.moments[0, d]) / (count + borrowed)
            if cmvn.means:
                new -= mean
            if cmvn.variances:
                square = (sums[1, d] + borrowed * cmvn.moments[1, d]) / (count + borrowed)
                new /= np.sqrt(max(square - mean * mean, 1e-20))
            result[row, d] = new
