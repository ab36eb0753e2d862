"""Online i-vectors, on the schedule of Kaldi's `ivector-extract-online2`.

Each frame is shared out among a few Gaussians, which adds to the terms of a linear system. Every
`period` frames a few steps of conjugate gradients bring the i-vector towards its solution.
"""

import math
from typing import NamedTuple

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.recognition.compiling import kernel, part

_ITERATIONS = 15


class Extractor(NamedTuple):
    lda: Array  # a row for each spliced feature, and perhaps one of offsets
    gaussians: Array
    linear: Array  # for each Gaussian: what a frame adds to the right side, for each feature
    quadratic: Array  # and to the matrix's lower triangle
    prior: float  # the mean of the first dimension
    left: int
    right: int
    period: int
    num_gselect: int
    min_post: float
    posterior_scale: float
    max_count: float

    @property
    def size(self) -> int:
        return int(self.linear.shape[2])

    def state(self, width: int) -> np.dtype:
        """Of one stream with frames of `width` features. It starts as zeros."""
        features, span = self.linear.shape[1], self.left + 1 + self.right
        fields = {
            "ivector": (self.size,),
            "linear": (self.size,),
            "quadratic": self.quadratic.shape[1:],
            "total": (1,),  # of the weights
            "spliced": (2, span * width),  # the latest frames, raw and normalised
            "frames": (self.period, features),  # those since the last estimate,
            "shares": (
                self.period,
                self.num_gselect,
                2,
            ),  # each with its Gaussians and their weights
        }
        return np.dtype([(name, "<f8", shape) for name, shape in fields.items()])

    def apply(self, state: np.void, first: int, raw: Array, normalised: Array) -> Array:
        """The latest i-vector at each frame. `first` counts the stream's earlier frames."""
        result, size = np.empty((len(raw), self.size), np.float32), self.size
        scratch = np.empty(len(self.lda.T) + self.gaussians.shape[1]), np.empty((size + 3, size))
        _estimate(self, _State(*state.item()), first, raw, normalised, result, *scratch)
        return result


class _State(NamedTuple):
    ivector: Array
    linear: Array
    quadratic: Array
    total: Array
    spliced: Array
    frames: Array
    shares: Array


@kernel
def _estimate(
    how: Extractor,
    state: _State,
    first: int,
    raw: Array,
    normalised: Array,
    result: Array,
    scratch: Array,
    system: Array,
) -> None:
    features = how.lda.shape[1]
    for row in range(len(raw)):
        _splice(state.spliced[0], raw[row], first + row == 0)
        _splice(state.spliced[1], normalised[row], first + row == 0)
        frame = first + row - how.right
        if frame >= 0:
            place = frame % how.period
            _transform(how.lda, state.spliced[0], state.frames[place])
            _transform(how.lda, state.spliced[1], scratch[:features])
            _share_out(how, scratch[:features], scratch[features:], state.shares[place])
            if not place:
                _accumulate(how, state, scratch[:features])
                _solve(how, state, system)
        for i in range(len(state.ivector)):
            result[row, i] = state.ivector[i]


@part
def _add(total: Array, values: Array, factor: float) -> None:
    """All sums here are of this kind, which runs across the lanes with no change of order."""
    for i in range(len(total)):
        total[i] += factor * values[i]


@part
def _dot(a: Array, b: Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@part
def _splice(frames: Array, new: Array, is_first: bool) -> None:
    kept = 0 if is_first else len(frames) - len(new)
    for i in range(kept):
        frames[i] = frames[i + len(new)]
    for at in range(kept, len(frames), len(new)):
        for i in range(len(new)):
            frames[at + i] = new[i]


@part
def _transform(matrix: Array, x: Array, result: Array) -> None:
    result[:] = 0
    for i in range(len(matrix)):
        _add(result, matrix[i], x[i] if i < len(x) else 1.0)


@part
def _share_out(how: Extractor, x: Array, scores: Array, shares: Array) -> None:
    """The likeliest Gaussians, and their posteriors: Kaldi's `VectorToPosteriorEntry`."""
    scores[:] = 0
    _add(scores, how.gaussians[-1], 1.0)
    for i in range(len(x)):
        _add(scores, how.gaussians[i], x[i])
        _add(scores, how.gaussians[len(x) + i], x[i] * x[i])
    top, total, count = 0.0, 0.0, 0
    for _ in range(len(shares)):
        best, highest = 0, -math.inf
        for g in range(len(scores)):
            if scores[g] > highest:
                best, highest = g, scores[g]
        top = top if count else highest
        share = math.exp(highest - top)
        if not share > how.min_post:
            break
        shares[count, 0], shares[count, 1], scores[best] = best, share, -math.inf
        total, count = total + share, count + 1
    least = how.min_post * total
    while count > 1 and shares[count - 1, 1] < least:
        total, count = total - shares[count - 1, 1], count - 1
    for k in range(len(shares)):
        shares[k, 1] = shares[k, 1] * how.posterior_scale / total if k < count else 0.0


@part
def _accumulate(how: Extractor, state: _State, weighted: Array) -> None:
    """Add the waiting frames, Gaussian by Gaussian, so that each one's matrices are read once."""
    shares, each = state.shares, how.num_gselect
    for first in range(how.period * each):
        g, weight = shares[first // each, first % each, 0], 0.0
        if not (shares[first // each, first % each, 1] and 0 <= g < len(how.linear)):
            continue
        weighted[:] = 0
        for frame in range(first // each, how.period):
            for k in range(each):
                if shares[frame, k, 0] == g and shares[frame, k, 1]:
                    _add(weighted, state.frames[frame], shares[frame, k, 1])
                    weight, shares[frame, k, 1] = weight + shares[frame, k, 1], 0
        for i in range(len(weighted)):
            _add(state.linear, how.linear[int(g), i], weighted[i])
        _add(state.quadratic, how.quadratic[int(g)], weight)
        state.total[0] += weight


@part
def _solve(how: Extractor, state: _State, system: Array) -> None:
    x, size = state.ivector, len(state.ivector)
    matrix, residual, direction, product = system[:size], system[-1], system[-2], system[-3]
    # Past `max_count` the prior grows with the data, so that a long stream looks like a short one.
    prior = max(state.total[0] / how.max_count, 1.0) if how.max_count else 1.0
    for i in range(size):
        for j in range(i + 1):
            matrix[i, j] = matrix[j, i] = state.quadratic[i * (i + 1) // 2 + j]
        matrix[i, i] += prior
    x[0] += how.prior
    _transform(matrix, x, product)
    for i in range(size):
        direction[i] = residual[i] = state.linear[i] - product[i] + (i == 0) * prior * how.prior
    norm = _dot(residual, residual)
    for _ in range(_ITERATIONS):
        if not norm > 1e-24:
            break
        _transform(matrix, direction, product)
        length = _dot(direction, residual) / _dot(direction, product)
        _add(x, direction, length)
        _add(residual, product, -length)
        before, norm = norm, _dot(residual, residual)
        for i in range(size):
            direction[i] = residual[i] + norm / before * direction[i]
    x[0] -= how.prior
