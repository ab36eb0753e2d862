"""What values reach each affine on real data. Nothing here depends on the utterances' order."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.debug.probe import Probe
from voxloom.engine.errors import ModelError
from voxloom.engine.graph.cells import ZERO, Array, Cells
from voxloom.engine.graph.formula import INT16_MAX
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.runtime import arguments
from voxloom.engine.runtime.runnable import Runnable

Utterance = dict[str, Array]

_SAMPLES = 1024  # frames kept for measuring errors
_SAMPLE_VALUES = 1 << 25


class Observed:
    """The peak of each watched cell over all frames, and its values in some of them."""

    def __init__(self, probe: Probe, cells: Cells, utterances: list[Utterance], kept: int) -> None:
        self._cells = cells
        lengths = [len(next(iter(each.values()))) + probe.tail for each in utterances]
        every = math.ceil(sum(lengths) / max(kept, 1))
        self._peaks, samples = np.zeros(len(self._cells), np.float32), []
        for number, (utterance, length) in enumerate(zip(utterances, lengths, strict=True)):
            left = length  # counted from the end, where the memories have had longest to grow
            for block in probe.run(utterance):
                values = block["watched"]
                if not np.isfinite(values).all():
                    raise ModelError(f"calibration utterance {number + 1} leads to NaN or infinity")
                self._peaks = np.maximum(self._peaks, np.abs(values).max(axis=0))
                samples.append(values[(left - 1) % every :: every].copy())
                left -= len(values)
        self._samples = np.concatenate(samples)

    def peaks(self, cells: Cells) -> Array:
        return np.asarray(self._peaks[np.searchsorted(self._cells, cells)])

    def samples(self, cells: Cells, most: int) -> Iterable[Array]:
        """`(frames, *cells.shape)` arrays of about `most` values."""
        places, count = np.searchsorted(self._cells, cells), max(most // cells.size, 1)
        for first in range(0, len(self._samples), count):
            yield self._samples[first : first + count].take(places, axis=1)


def observe(
    graph: Graph, watched: Sequence[Cells], levels: Sequence[list[Utterance]]
) -> list[Observed]:
    """Watch cells on the calibration data, and then on each copy, of which fewer frames stay."""
    cells = np.unique(np.concatenate([[ZERO], *(x.ravel() for x in watched)]))
    probe, kept = Probe(graph, {"watched": cells}), min(_SAMPLES, _SAMPLE_VALUES // len(cells))
    return [Observed(probe, cells, x, kept // 4 if n else kept) for n, x in enumerate(levels)]


def checked(model: Runnable, calibration: Iterable[Mapping[str, ArrayLike]]) -> list[Utterance]:
    utterances = []
    for number, given in enumerate(
        [calibration] if isinstance(calibration, Mapping) else calibration
    ):
        try:
            rows = arguments.InputChecker(model.inputs, {}).checked(given, None)
        except (TypeError, ValueError) as error:
            raise ModelError(f"calibration utterance {number + 1}: {error}") from None
        utterances.append(dict(zip(model.inputs, rows, strict=True)))
    if not any(len(x) for utterance in utterances for x in utterance.values()):
        raise ModelError("the calibration data has no frames")
    return utterances


def synthetic(model: Runnable, input_scales: Mapping[str, float]) -> list[Utterance]:
    """What stands in for data: seeded noise over each input's stated range, fast and slow."""
    rng, utterance = np.random.default_rng(0), {}
    for name, shape in model.inputs.items():
        if name in model.ranges:
            low, high = np.min(model.ranges[name][0]), np.max(model.ranges[name][1])
        elif name in input_scales:
            low, high = np.array([-0.5, 0.5]) * INT16_MAX / input_scales[name]
        else:
            raise ModelError(
                f"nothing says how large input {name!r} gets: give calibration data, or its scale"
            )
        noise = rng.normal((low + high) / 2, (high - low) / 6, (300, *shape)).clip(low, high)
        utterance[name] = np.concatenate([noise, noise[:20].repeat(10, axis=0)]).astype(np.float32)
    return [utterance]
