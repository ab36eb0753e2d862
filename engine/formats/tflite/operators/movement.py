"""Operators that make constants or only move data."""

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.tflite.translation import Site, translates
from voxloom.engine.operators.call import Value, axis_of, move
from voxloom.engine.operators.macros import FAR

_TWINS = {
    "BROADCAST_TO": "Expand",
    "EXPAND_DIMS": "Unsqueeze",
    "GATHER_ND": "GatherND",
    "SHAPE": "Shape",
    "TILE": "Tile",
}


@translates(*_TWINS, moves=True)
def _twin(site: Site) -> Value:
    return site.op(_TWINS[site.type], *site.call.values)


@translates("FILL")
def _fill(site: Site) -> Value:
    return site.op("Expand", site[1], site[0])


@translates("ZEROS_LIKE")
def _zeros(site: Site) -> Value:
    zero = np.zeros((), site.operator.outputs[0].dtype)
    return site.op("Expand", zero, site.op("Shape", site[0]))


@translates("RESHAPE", moves=True)
def _reshape(site: Site) -> Value:
    given = site.call.has(1) and site[1].ndim == 1
    shape = site[1] if given else site.call.attribute("NewShape")
    return site.op("Reshape", site[0], shape, allowzero=1)


@translates("SQUEEZE", moves=True)
def _squeeze(site: Site) -> Value:
    return site.op("Squeeze", site[0], site.option("SqueezeDims") or None)


@translates("TRANSPOSE", moves=True)
def _transpose(site: Site) -> Value:
    return site.op("Transpose", site[0], perm=[axis_of(n, site[0].ndim) for n in site.integers(1)])


@translates("CONCATENATION", moves=True)
def _concat(site: Site) -> Value:
    return site.activated(site.op("Concat", *site.call.values, axis=site.option("Axis")))


@translates("PACK", moves=True)
def _stack(site: Site) -> Value:
    axis = site.option("Axis")
    return site.op(
        "Concat", *(site.op("Unsqueeze", x, [axis]) for x in site.call.values), axis=axis
    )


@translates("UNPACK", moves=True)
def _unstack(site: Site) -> list[Value]:
    axis = site.option("Axis")
    parts = site.split(site[0], [1] * len(site.operator.outputs), axis)
    return [site.op("Squeeze", x, [axis]) for x in parts]


@translates("SPLIT", moves=True)
def _split_evenly(site: Site) -> list[Value]:
    (axis,), count = site.integers(0), len(site.operator.outputs)
    return site.split(site[1], [site[1].shape[axis] // count] * count, axis)


@translates("SPLIT_V", moves=True)
def _split(site: Site) -> list[Value]:
    return site.split(site[0], site.integers(1), site.integers(2)[0])


@translates("SLICE", moves=True)
def _slice(site: Site) -> Value:
    starts, sizes = site.integers(1), site.integers(2)
    ends = [FAR if size < 0 else start + size for start, size in zip(starts, sizes, strict=True)]
    return site.op("Slice", site[0], starts, ends)


@translates("STRIDED_SLICE", moves=True)
def _strided_slice(site: Site) -> Value:
    if site.option("Offset"):
        raise ModelError("ends that count from the starts are not supported")
    masks = (site.option(f"{x}Mask") for x in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis"))
    return site.strided_slice([{n for n in range(32) if bits >> n & 1} for bits in masks])


@translates("REVERSE_V2", moves=True)
def _reverse(site: Site) -> Value:
    axes = site.integers(1)
    return site.op("Slice", site[0], [-1] * len(axes), [-FAR] * len(axes), axes, [-1] * len(axes))


@translates("GATHER", moves=True)
def _gather(site: Site) -> Value:
    if site.option("BatchDims"):
        raise ModelError("batch_dims is not supported")
    return site.op("Gather", site[0], site[1], axis=site.option("Axis"))


@translates("DYNAMIC_UPDATE_SLICE", moves=True)
def _update(site: Site) -> Value:
    x, part = site[0], site[1]
    starts = np.clip(site.integers(2), 0, np.subtract(x.shape, part.shape))
    return site.op("ScatterND", x, np.moveaxis(np.indices(part.shape), 0, -1) + starts, part)


def _ends(site: Site, position: int) -> list[list[int]]:
    """The amounts before each axis, and those after."""
    amounts = site.integers(position)
    return [amounts[::2], amounts[1::2]]


@translates("PAD", "PADV2", "MIRROR_PAD", moves=True)
def _pad(site: Site) -> Value:
    before, after = _ends(site, 1)
    if site.option("Mode"):
        return site.pad_symmetric(site[0], before, after)
    mode = "reflect" if site.type == "MIRROR_PAD" else "constant"
    return site.op("Pad", site[0], before + after, site.optional(2), mode=mode)


# These two go round a dilated convolution. Between them, each phase is a batch of its own.


@translates("SPACE_TO_BATCH_ND", moves=True)
def _to_batch(site: Site) -> Value:
    site.refuse_time()
    blocks, (before, after) = site.integers(1), _ends(site, 2)
    x = site.op("Pad", site[0], before + after, None, range(1, len(blocks) + 1))
    for axis, block in reversed(list(enumerate(blocks, 1))):
        x = x.reshape(*x.shape[:axis], -1, block, *x.shape[axis + 1 :])
        x = move(x, np.moveaxis, axis + 1, 0)
        x = x.reshape(-1, *x.shape[2:])
    return x


@translates("BATCH_TO_SPACE_ND", moves=True)
def _to_space(site: Site) -> Value:
    site.refuse_time()
    x, blocks, (before, after) = site[0], site.integers(1), _ends(site, 2)
    for axis, block in enumerate(blocks, 1):
        x = move(x.reshape(block, -1, *x.shape[1:]), np.moveaxis, 0, axis + 1)
        x = x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])
    return site.op("Slice", x, before, [-n or FAR for n in after], range(1, len(blocks) + 1))
