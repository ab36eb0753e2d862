"""Layers that make constants or only move data."""

import math

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.openvino.markup import Attributes
from voxloom.engine.formats.openvino.translation import Site, both, legacy, modern
from voxloom.engine.formats.openvino.weights import dtype_of
from voxloom.engine.operators.call import Value, axis_of


@both("Const", inputs=0)
def _constant(site: Site) -> Value:
    if len(site.layer.blobs) != 1:
        raise ModelError(f"it must have one blob, not {len(site.layer.blobs)}")
    ((name, blob),) = site.layer.blobs.items()
    if site.layer.legacy:
        return site.once("shaped", lambda: site.blob(name, *site.shape))
    shape = site.data.integers("shape", list(site.shape))
    # An empty constant is given a byte all the same.
    values = site.context.weights.read(blob if math.prod(shape) else blob._replace(size=0))
    if values.size != math.prod(shape):
        raise ModelError(f"it has {values.size:,} values, but needs shape {tuple(shape)}")
    return site.once("shaped", lambda: values.reshape(shape))


@both("Range", inputs=3)
def _range(site: Site) -> Value:
    dtype = dtype_of(site.data["output_type"]) if "output_type" in site.data else None
    return site.op("Range", *(x if dtype is None else site.cast(x, dtype) for x in site.inputs))


@legacy("Reshape", "Flatten", "Squeeze", "Unsqueeze", inputs=(1, 2))
def _reshape_to_port(site: Site) -> Value:
    if site[0].size != math.prod(site.shape):
        raise ModelError(f"an input of shape {site[0].shape} cannot take the shape {site.shape}")
    return site.reshape(site[0], site.shape)


@modern("Reshape", inputs=2)
def _reshape(site: Site) -> Value:
    shape = site[1] if site[1].ndim else site.reshape(site[1], [1])
    return site.op("Reshape", site[0], shape, allowzero=not site.data.flag("special_zero"))


@modern("Squeeze", inputs=(1, 2))
def _squeeze(site: Site) -> Value:
    x, named = site[0], site.integers(1) if site.has(1) else []
    axes = sorted({axis_of(axis, x.ndim) for axis in named if x.shape[axis] == 1})
    return site.op("Squeeze", x, axes) if axes or not named else x  # a longer axis stays


@legacy("Permute")
@modern("Transpose", inputs=2)
def _transpose(site: Site) -> Value:
    order = site.data.integers("order") if site.layer.legacy else site.integers(1)
    return site.op("Transpose", site[0], perm=order or list(range(site[0].ndim))[::-1])


@legacy("Split", "Slice")
def _split_to_ports(site: Site) -> list[Value]:
    axis = site.axis("axis", 1)
    sizes = [port.dims[axis] for port in site.layer.outputs]
    return site.ops("Split", len(sizes), site[0], sizes, axis=axis)


@modern("Split", inputs=2)
@modern("VariadicSplit", inputs=3)
def _split(site: Site) -> list[Value]:
    axis, count = axis_of(site.integers(1)[0], site[0].ndim), len(site.layer.outputs)
    total = site[0].shape[axis]
    sizes = site.integers(2) if site.has(2) else [total // site.data.integer("num_splits")] * count
    if len(sizes) != count:
        raise ModelError(f"cannot split an axis of {total} into {count} parts of {sizes}")
    return site.split(site[0], sizes, axis)


@legacy("Crop", inputs=(1, 2))
def _crop(site: Site) -> Value:
    data, holder = site.data, site.layer.holder
    old = [] if holder is None else [*map(Attributes.of, holder.iterfind("crop"))]
    if old:
        axes, starts = ([part.integer(key, 0) for part in old] for key in ("axis", "offset"))
    else:
        axes, starts = data.integers("axis"), data.integers(data.spelling("offset", "crop_begin"))
    if len(axes) != len(starts) or min(starts, default=0) < 0:
        raise ModelError("it needs an offset, not negative, for each axis")
    axes = [axis_of(axis, site[0].ndim) for axis in axes]
    ends = [start + site.shape[axis] for axis, start in zip(axes, starts, strict=True)]
    return site.op("Slice", site[0], starts, ends, axes)


@modern("Slice", inputs=(4, 5))
def _slice(site: Site) -> Value:
    x, starts, ends, steps = site.inputs[:4]
    return site.op("Slice", x, starts, ends, site[4] if site.has(4) else None, steps)


@both("StridedSlice", inputs=(3, 4))
def _strided_slice(site: Site) -> Value:
    def mask(name: str, on: int = 1) -> set[int]:
        return {n for n, bit in enumerate(site.data.integers(f"{name}_mask", [])) if bit == on}

    whole = 0 if site.layer.legacy else 1  # the mark of a bound that is to be ignored
    bounds = [mask("begin", whole), mask("end", whole)]
    return site.strided_slice([*bounds, *map(mask, ["ellipsis", "new_axis", "shrink_axis"])])


@legacy("Tile")
def _tile_axis(site: Site) -> Value:
    repeats = [1] * site[0].ndim
    repeats[axis_of(site.data.integer("axis"), len(repeats))] = site.data.integer("tiles")
    return site.op("Tile", site[0], repeats)


@modern("Tile", inputs=2)
def _tile(site: Site) -> Value:
    x, repeats = site[0], site.integers(1)
    if len(repeats) > x.ndim:
        x = site.op("Unsqueeze", x, range(len(repeats) - x.ndim))
    return site.op("Tile", x, [1] * (x.ndim - len(repeats)) + repeats)


@legacy("Expand", "Broadcast", inputs=2)
def _expand(site: Site) -> Value:
    return site.op("Expand", site[0], site.shape)


@modern("Broadcast", inputs=(2, 3))
def _broadcast(site: Site) -> Value:
    x, shape = site.inputs[:2]
    if site.data.choice("mode", ("numpy", "bidirectional", "explicit"), "numpy") == "explicit":
        x = site.op("Unsqueeze", x, sorted({*range(shape.size)} - {*site.integers(2)}))
    return site.op("Expand", x, shape)


@legacy("Pad")
def _legacy_pad(site: Site) -> Value:
    before, after = site.data.integers("pads_begin"), site.data.integers("pads_end")
    return _padded(site, before, after, site.data.number("pad_value", 0.0))


@modern("Pad", inputs=(3, 4))
def _pad(site: Site) -> Value:
    return _padded(site, site.integers(1), site.integers(2), site[3] if site.has(3) else None)


def _padded(site: Site, before: list[int], after: list[int], fill: Value | float | None) -> Value:
    x = site[0]
    mode = site.data.choice("pad_mode", ("constant", "edge", "reflect", "symmetric"), "constant")
    if not len(before) == len(after) == x.ndim:
        raise ModelError(f"its padding does not fit an input of shape {x.shape}")
    if mode == "symmetric":
        return site.pad_symmetric(x, before, after)
    return site.op("Pad", x, before + after, fill, mode=mode)


@legacy("Gather", inputs=2)
def _legacy_gather(site: Site) -> Value:
    return site.op("Gather", site[0], site.cast(site[1], np.int64), axis=site.axis("axis", 0))


@modern("Gather", inputs=3)
def _gather(site: Site) -> Value:
    if site.data.integer("batch_dims", 0):
        raise ModelError("batch_dims is not supported")
    return site.op("Gather", site[0], site[1], axis=site.integers(2)[0])


@modern("ScatterNDUpdate", inputs=3)
@modern("ScatterElementsUpdate", inputs=4)
def _scatter(site: Site) -> Value:
    forms = {"none": "none", "sum": "add", "prod": "mul", "min": "min", "max": "max"}
    reduction = site.data.pick("reduction", forms, "none")
    if reduction != "none" and not site.data.flag("use_init_val", True):
        raise ModelError("a reduction without use_init_val is not supported")
    if not site.has(3):
        return site.op("ScatterND", *site.inputs, reduction=reduction)
    axis = site.integers(3)[0]
    return site.op("ScatterElements", *site.inputs[:3], axis=axis, reduction=reduction)


@both("ShuffleChannels")
def _shuffle(site: Site) -> Value:
    axis = site.axis("axis", 1)
    groups = np.arange(site[0].shape[axis]).reshape(site.data.integer("group", 1), -1)
    return site.op("Gather", site[0], groups.T.ravel(), axis=axis)


@modern("DepthToSpace", "SpaceToDepth")
def _blocks(site: Site) -> Value:
    modes, kind = {"blocks_first": "DCR"}, "SpaceToDepth"
    if site.layer.kind == "depthtospace":
        modes, kind = modes | {"depth_first": "CRD"}, "DepthToSpace"
    size = site.data.integer("block_size", 1)
    return site.op(kind, site[0], blocksize=size, mode=site.data.pick("mode", modes))


@both("ReverseSequence", inputs=2)
def _reverse(site: Site) -> Value:
    site.refuse_time()
    x, lengths = site[0], site.integers(1)
    time, batch = site.axis("seq_axis", 1), site.axis("batch_axis", 0)
    if time == batch or len(lengths) != x.shape[batch] or max(lengths) > x.shape[time]:
        raise ModelError(f"its lengths do not fit an input of shape {x.shape}")
    return site.op("ReverseSequence", x, lengths, time_axis=time, batch_axis=batch)
