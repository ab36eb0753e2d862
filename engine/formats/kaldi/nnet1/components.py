"""What each nnet1 component computes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.kaldi.record import Record, split
from voxloom.engine.graph import limits
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.graph.timing import Clock, Timeline
from voxloom.engine.layers.activations import clip, sigmoid, tanh
from voxloom.engine.layers.convolution import SlidingWindow
from voxloom.engine.layers.norms import softmax


class Site(NamedTuple):
    """Where a component that has memories stands."""

    time: Timeline
    name: str
    clock: Clock

    def recall(self, part: str, size: int) -> Tensor:
        return self.time.builder.memory(f"{self.name}/{part}", np.zeros(size))

    def keep(self, part: str, new: Tensor, old: Tensor) -> None:
        self.time.builder.write(f"{self.name}/{part}", self.time.when(self.clock, new, old))


def _affine(record: Record, x: Tensor) -> Tensor:
    weights = record.matrix(0, columns=x.size)
    return x.builder.affine(x, weights, record.vector(1, len(weights)))


def _slide(rows: Tensor, size: int, step: int) -> Tensor:
    """From `(rows, n)` to `(rows, positions, size)`."""
    window = SlidingWindow((size,), (step,), (1,), (0,), (0,))
    return rows[None].move(window.patches)[0]


def _convolution(record: Record, x: Tensor) -> Tensor:
    """Along frequency. Spliced frames are the channels."""
    frames = x.reshape(split(x.size, record.size("<PatchStride>")), -1)
    patches = _slide(frames, record.size("<PatchDim>"), record.size("<PatchStep>"))
    patches = patches.transpose(1, 0, 2).reshape(patches.shape[1], -1)
    filters = record.matrix("<Filters>", columns=patches.shape[1])
    return x.builder.affine(patches, filters, record.vector("<Bias>", len(filters)))


def _pool(op: str, record: Record, x: Tensor) -> Tensor:
    filters = x.reshape(split(x.size, record.size("<PoolStride>")), -1).transpose()
    pools = _slide(filters, record.size("<PoolSize>"), record.size("<PoolStep>"))
    return x.builder.reduce(op, pools.transpose(1, 0, 2))


def _block_softmax(record: Record, x: Tensor) -> Tensor:
    sizes = record.integers("list")
    if sizes.min() < 1 or sizes.sum() != x.size:
        raise ModelError(f"its blocks do not add up to its {x.size} values")
    ends = np.cumsum(sizes)
    return x.builder.concat([softmax(x[a:b]) for a, b in zip(ends - sizes, ends, strict=True)])


def _copy(record: Record, x: Tensor) -> Tensor:
    columns = record.integers("list") - 1
    if columns.min() < 0 or columns.max() >= x.size:
        raise ModelError(f"it copies a column outside 1 to {x.size}")
    return x[columns]


def _parametric_relu(record: Record, x: Tensor) -> Tensor:
    return x * x.builder.where(x < 0, record.vector(1, x.size), record.vector(0, x.size))


def _splice(site: Site, record: Record, x: Tensor) -> tuple[Tensor, Clock]:
    offsets = record.offsets("list")
    left, right = max(-int(offsets.min()), 0), max(int(offsets.max()), 0)
    limits.check_size((offsets.size, x.size))
    frames, clock = site.time.window(site.name, x, site.clock, left, right, "repeat")
    return frames[offsets + left], clock


def _lstm(site: Site, record: Record, x: Tensor) -> tuple[Tensor, Clock]:
    b, cells = x.builder, record.size("<CellDim>")
    forward, recurrent = record.matrix(0, 4 * cells, x.size), record.matrix(1, 4 * cells)
    peep_i, peep_f, peep_o = (record.vector(position, cells) for position in (3, 4, 5))
    projection = record.matrix(6, recurrent.shape[1], cells)
    old_c, old_r = site.recall("c", cells), site.recall("r", len(projection))

    # Two affines, since the one that is no part of the recurrence can take many frames at once.
    gates = b.affine(x, forward, record.vector(2, 4 * cells)) + b.affine(old_r, recurrent)
    gates = gates.reshape(4, cells)
    g, i, f, o = (gates[row] for row in range(4))
    c = tanh(g) * sigmoid(i + old_c * peep_i) + old_c * sigmoid(f + old_c * peep_f)
    if (bound := record.real("<CellClip>", 50)) > 0:
        c = clip(c, -bound, bound)
    r = b.affine(tanh(c) * sigmoid(o + c * peep_o), projection)
    site.keep("c", c, old_c)
    site.keep("r", r, old_r)
    return r, site.clock


def _recurrent(site: Site, record: Record, x: Tensor) -> tuple[Tensor, Clock]:
    b, size = x.builder, record.size("output size")
    weights = np.hstack([record.matrix(0, size, x.size), record.matrix(1, size, size)])
    old = site.recall("h", size)
    h = tanh(b.affine(b.concat([x, old]), weights, record.vector(2, size)))
    site.keep("h", h, old)
    return h, site.clock


# Kaldi reads these names in any case.
FRAMEWISE: dict[str, Callable[[Record, Tensor], Tensor]] = {
    "affinetransform": _affine,
    "lineartransform": lambda record, x: x.builder.affine(x, record.matrix(0, columns=x.size)),
    "addshift": lambda record, x: x + record.vector(0, x.size),
    "rescale": lambda record, x: x * record.vector(0, x.size),
    "convolutionalcomponent": _convolution,
    "maxpoolingcomponent": lambda record, x: _pool("max", record, x),
    "averagepoolingcomponent": lambda r, x: _pool("add", r, x) / r.size("<PoolSize>"),
    "sigmoid": lambda _, x: sigmoid(x),
    "tanh": lambda _, x: tanh(x),
    "parametricrelu": _parametric_relu,
    "softmax": lambda _, x: softmax(x),
    "hiddensoftmax": lambda _, x: softmax(x),
    "blocksoftmax": _block_softmax,
    "lengthnormcomponent": lambda _, x: x / x.builder.map("sqrt", x.builder.reduce("add", x * x)),
    "copy": _copy,
    "dropout": lambda _, x: x,
}
TIMED: dict[str, Callable[[Site, Record, Tensor], tuple[Tensor, Clock]]] = {
    "splice": _splice,
    "lstmprojected": _lstm,
    "lstmprojectedstreams": _lstm,
    "recurrentcomponent": _recurrent,
}
