"""Online i-vectors, on the schedule of Kaldi's `ivector-extract-online2`.

Each frame is shared out among a few Gaussians, which adds to the terms of a linear system. Every
`period` frames a few steps of conjugate gradients bring the i-vector towards its solution.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.recognition.compiling import inline, kernel

_ITERATIONS = 15


class Extractor(NamedTuple):
    lda: Array  # a row for each spliced feature, and perhaps one of offsets
    gaussians: Array
    linear: Array  # for each Gaussian: what a frame adds to the right side, for each feature
    quadratic: Array  # for each Gaussian: what a frame adds to the matrix's lower triangle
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

    def state(self, width: int, revisable: int) -> np.dtype:
        """Give the type of a stream's state, in which `revisable` frames can change weight."""
        span, kept = self.left + 1 + self.right, max(revisable, self.period)
        fields = [
            ("ivector", "<f8", self.size),
            ("linear", "<f8", self.size),
            ("quadratic", "<f8", self.quadratic.shape[1]),
            ("total", "<f8", (1,)),  # of the shares
            ("spliced", "<f4", (2, span * width)),  # the latest frames, raw and normalised
            ("frames", "<f4", (kept, self.lda.shape[1])),  # a ring, as are the rest
            ("shares", "<f4", (kept, self.num_gselect, 2)),  # Gaussians and their posteriors
            ("weights", "<f4", (kept,)),  # with which the frames are in the sums
        ]
        return np.dtype(fields, align=True)

    def until_due(self, frames: int) -> int:
        """Count the frames that a stream still needs before its next estimate."""
        return max(self.right - frames, (self.right - frames) % self.period) + 1

    def since_due(self, frames: int) -> int:
        """Count the frames that a stream has had since its last estimate."""
        return frames if frames <= self.right else (frames - self.right - 1) % self.period

    def observe(self, state: Any, first: int, raw: Array, normalised: Array) -> None:
        """Take the features that follow a stream's `first` earlier frames."""
        _observe(self, _State(*state.item()), first, raw, normalised, self._scratch())

    def estimate(self, state: Any, frames: int, weights: Array) -> None:
        """Update the i-vector after `frames` frames. The weights run from the newest frame back."""
        own, system = _State(*state.item()), np.empty((self.size + 3, self.size))
        _estimate(self, own, frames - self.right, weights[self.right :], self._scratch(), system)

    def _scratch(self) -> Array:
        return np.empty(self.lda.shape[1] + self.gaussians.shape[1])


class _State(NamedTuple):
    ivector: Array
    linear: Array
    quadratic: Array
    total: Array
    spliced: Array
    frames: Array
    shares: Array
    weights: Array


@kernel
def _observe(
    model: Extractor, state: _State, first: int, raw: Array, normalised: Array, scratch: Array
) -> None:
    x = scratch[: model.lda.shape[1]]
    for row in range(len(raw)):
        _splice(state.spliced[0], raw[row], first + row == 0)
        _splice(state.spliced[1], normalised[row], first + row == 0)
        if first + row >= model.right:
            place = (first + row - model.right) % len(state.frames)
            _transform(model.lda, state.spliced[0], x)
            for i in range(len(x)):
                state.frames[place, i] = x[i]
            _transform(model.lda, state.spliced[1], x)
            _posteriors(model, x, scratch[len(x) :], state.shares[place])
            state.weights[place] = 0


@kernel
def _estimate(
    model: Extractor, state: _State, frames: int, weights: Array, scratch: Array, system: Array
) -> None:
    """Each Gaussian's matrices are read once, for all the frames whose weights have changed."""
    x, totals = scratch[: model.lda.shape[1]], scratch[model.lda.shape[1] :]
    count, kept = min(len(weights), len(state.frames), frames), len(state.frames)
    totals[:] = 0
    for age in range(count):
        place = (frames - 1 - age) % kept
        for k in range(model.num_gselect if weights[age] != state.weights[place] else 0):
            if state.shares[place, k, 1] and 0 <= state.shares[place, k, 0] < len(totals):
                totals[int(state.shares[place, k, 0])] = 1
    for g in range(len(totals)):
        if not totals[g]:
            continue
        x[:], total = 0, 0.0
        for age in range(count):
            place = (frames - 1 - age) % kept
            for k in range(model.num_gselect if weights[age] != state.weights[place] else 0):
                if state.shares[place, k, 0] == g:
                    share = np.float64(state.shares[place, k, 1])
                    share *= weights[age] - state.weights[place]
                    _add(x, state.frames[place], share)
                    total += share
        for i in range(len(x)):
            _add(state.linear, model.linear[g, i], x[i])
        _add(state.quadratic, model.quadratic[g], total)
        state.total[0] += total
    for age in range(count):
        state.weights[(frames - 1 - age) % kept] = weights[age]
    _solve(model, state, system)


@inline
def _add(total: Array, values: Array, factor: Any) -> None:
    """All sums here are of this kind, which runs across the lanes with no change of order."""
    for i in range(len(total)):
        total[i] += factor * values[i]


@inline
def _dot(a: Array, b: Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@inline
def _splice(frames: Array, new: Array, is_first: bool) -> None:
    kept = 0 if is_first else len(frames) - len(new)
    for i in range(kept):
        frames[i] = frames[i + len(new)]
    for at in range(kept, len(frames), len(new)):
        for i in range(len(new)):
            frames[at + i] = new[i]


@inline
def _transform(matrix: Array, x: Array, result: Array) -> None:
    result[:] = 0
    for i in range(len(matrix)):
        _add(result, matrix[i], np.float64(x[i]) if i < len(x) else 1.0)


@inline
def _posteriors(model: Extractor, x: Array, scores: Array, shares: Array) -> None:
    """Find the likeliest Gaussians and their posteriors, as `VectorToPosteriorEntry` does."""
    scores[:] = 0
    _add(scores, model.gaussians[-1], 1.0)
    for i in range(len(x)):
        _add(scores, model.gaussians[i], x[i])
        _add(scores, model.gaussians[len(x) + i], x[i] * x[i])
    top, total, count = 0.0, 0.0, 0
    for _ in range(len(shares)):
        best, highest = 0, -math.inf
        for g in range(len(scores)):
            if scores[g] > highest:
                best, highest = g, scores[g]
        top = top if count else highest
        share = math.exp(highest - top)
        if not share > model.min_post:
            break
        shares[count, 0], shares[count, 1], scores[best] = best, share, -math.inf
        total, count = total + share, count + 1
    least = model.min_post * total
    while count > 1 and shares[count - 1, 1] < least:
        total, count = total - shares[count - 1, 1], count - 1
    for k in range(len(shares)):
        shares[k, 1] = shares[k, 1] * model.posterior_scale / total if k < count else 0.0


@inline
def _solve(model: Extractor, state: _State, system: Array) -> None:
    x, size = state.ivector, len(state.ivector)
    matrix, residual, direction, product = system[:size], system[-1], system[-2], system[-3]
    # Past `max_count` the prior grows with the data, so that a long stream looks like a short one.
    prior = max(state.total[0] / model.max_count, 1.0) if model.max_count else 1.0
    for i in range(size):
        for j in range(i + 1):
            matrix[i, j] = matrix[j, i] = state.quadratic[i * (i + 1) // 2 + j]
        matrix[i, i] += prior
    x[0] += model.prior
    _transform(matrix, x, product)
    for i in range(size):
        direction[i] = residual[i] = state.linear[i] - product[i] + (i == 0) * prior * model.prior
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
    x[0] -= model.prior
