"""Layers that make constants or only move data."""

import math

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.openvino.markup import Attributes
from voxloom.engine.formats.openvino.translation import LayerCall, both, legacy, modern
from voxloom.engine.formats.openvino.weights import dtype_of
from voxloom.engine.operators.call import Value, axis_of


@both("Const", inputs=0)
def _constant(call: LayerCall) -> Value:
    if len(call.layer.blobs) != 1:
        raise ModelError(f"it must have one blob, not {len(call.layer.blobs)}")
    ((name, blob),) = call.layer.blobs.items()
    if call.layer.legacy:
        return call.once("shaped", lambda: call.blob(name, *call.shape))
    shape = call.data.integers("shape", list(call.shape))
    # An empty constant is given a byte all the same.
    values = (blob if math.prod(shape) else blob._replace(size=0)).read()
    if values.size != math.prod(shape):
        raise ModelError(f"it has {values.size:,} values, but needs shape {tuple(shape)}")
    return call.once("shaped", lambda: values.reshape(shape))


@both("Range", inputs=3)
def _range(call: LayerCall) -> Value:
    dtype = dtype_of(call.data["output_type"]) if "output_type" in call.data else None
    return call.emit("Range", *(x if dtype is None else call.cast(x, dtype) for x in call.inputs))


@legacy("Reshape", "Flatten", "Squeeze", "Unsqueeze", inputs=(1, 2))
def _reshape_to_port(call: LayerCall) -> Value:
    if call[0].size != math.prod(call.shape):
        raise ModelError(f"an input of shape {call[0].shape} cannot take the shape {call.shape}")
    return call.reshape(call[0], call.shape)


@modern("Reshape", inputs=2)
def _reshape(call: LayerCall) -> Value:
    shape = call[1] if call[1].ndim else call.reshape(call[1], [1])
    return call.emit("Reshape", call[0], shape, allowzero=not call.data.flag("special_zero"))


@modern("Squeeze", inputs=(1, 2))
def _squeeze(call: LayerCall) -> Value:
    x, named = call[0], call.integers(1) if call.has(1) else []
    axes = sorted({axis_of(axis, x.ndim) for axis in named if x.shape[axis] == 1})
    return call.emit("Squeeze", x, axes) if axes or not named else x  # a longer axis stays


@legacy("Permute")
@modern("Transpose", inputs=2)
def _transpose(call: LayerCall) -> Value:
    order = call.data.integers("order") if call.layer.legacy else call.integers(1)
    return call.emit("Transpose", call[0], perm=order or list(range(call[0].ndim))[::-1])


@legacy("Split", "Slice")
def _split_to_ports(call: LayerCall) -> list[Value]:
    axis = call.axis(1)
    return call.split(call[0], [port.dims[axis] for port in call.layer.outputs], axis)


@modern("Split", inputs=2)
@modern("VariadicSplit", inputs=3)
def _split(call: LayerCall) -> list[Value]:
    axis, count = axis_of(call.integers(1)[0], call[0].ndim), len(call.layer.outputs)
    total = call[0].shape[axis]
    sizes = call.integers(2) if call.has(2) else [total // call.data.integer("num_splits")] * count
    if len(sizes) != count:
        raise ModelError(f"cannot split an axis of {total} into {count} parts of {sizes}")
    return call.split(call[0], sizes, axis)


@legacy("Crop", inputs=(1, 2))
def _crop(call: LayerCall) -> Value:
    data, holder = call.data, call.layer.holder
    old = [] if holder is None else [*map(Attributes.of, holder.iterfind("crop"))]
    if old:
        axes, starts = ([part.integer(key, 0) for part in old] for key in ("axis", "offset"))
    else:
        axes, starts = data.integers("axis"), data.integers(data.spelling("offset", "crop_begin"))
    if len(axes) != len(starts) or min(starts, default=0) < 0:
        raise ModelError("it needs an offset, not negative, for each axis")
    axes = [axis_of(axis, call[0].ndim) for axis in axes]
    ends = [start + call.shape[axis] for axis, start in zip(axes, starts, strict=True)]
    return call.emit("Slice", call[0], starts, ends, axes)


@modern("Slice", inputs=(4, 5))
def _slice(call: LayerCall) -> Value:
    x, starts, ends, steps = call.inputs[:4]
    return call.emit("Slice", x, starts, ends, call.get(4), steps)


@both("StridedSlice", inputs=(3, 4))
def _strided_slice(call: LayerCall) -> Value:
    def mask(name: str, on: int = 1) -> set[int]:
        return {n for n, bit in enumerate(call.data.integers(f"{name}_mask", [])) if bit == on}

    whole = 0 if call.layer.legacy else 1  # the mark of a bound that is to be ignored
    bounds = [mask("begin", whole), mask("end", whole)]
    return call.strided_slice([*bounds, *map(mask, ["ellipsis", "new_axis", "shrink_axis"])])


@legacy("Tile")
def _tile_axis(call: LayerCall) -> Value:
    repeats = [1] * call[0].ndim
    repeats[axis_of(call.data.integer("axis"), len(repeats))] = call.data.integer("tiles")
    return call.emit("Tile", call[0], repeats)


@modern("Tile", inputs=2)
def _tile(call: LayerCall) -> Value:
    x, repeats = call[0], call.integers(1)
    if len(repeats) > x.ndim:
        x = call.emit("Unsqueeze", x, range(len(repeats) - x.ndim))
    return call.emit("Tile", x, [1] * (x.ndim - len(repeats)) + repeats)


@legacy("Expand", "Broadcast", inputs=2)
def _expand(call: LayerCall) -> Value:
    return call.emit("Expand", call[0], call.shape)


@modern("Broadcast", inputs=(2, 3))
def _broadcast(call: LayerCall) -> Value:
    x, shape = call.inputs[:2]
    if call.data.choice("mode", ("numpy", "bidirectional", "explicit"), "numpy") == "explicit":
        x = call.emit("Unsqueeze", x, sorted({*range(shape.size)} - {*call.integers(2)}))
    return call.emit("Expand", x, shape)


@legacy("Pad")
@modern("Pad", inputs=(3, 4))
def _pad(call: LayerCall) -> Value:
    if call.layer.legacy:
        before, after = call.data.integers("pads_begin"), call.data.integers("pads_end")
        fill = call.data.number("pad_value", 0.0)
    else:
        before, after, fill = call.integers(1), call.integers(2), call.get(3)
    x = call[0]
    mode = call.data.choice("pad_mode", ("constant", "edge", "reflect", "symmetric"), "constant")
    if not len(before) == len(after) == x.ndim:
        raise ModelError(f"its padding does not fit an input of shape {x.shape}")
    if mode == "symmetric":
        return call.pad_symmetric(x, before, after)
    return call.emit("Pad", x, before + after, fill, mode=mode)


@legacy("Gather", inputs=2)
def _legacy_gather(call: LayerCall) -> Value:
    return call.emit("Gather", call[0], call.cast(call[1], np.int64), axis=call.axis(0))


@modern("Gather", inputs=3)
def _gather(call: LayerCall) -> Value:
    if call.data.integer("batch_dims", 0):
        raise ModelError("batch_dims is not supported")
    return call.emit("Gather", call[0], call[1], axis=call.integers(2)[0])


@modern("ScatterNDUpdate", inputs=3)
@modern("ScatterElementsUpdate", inputs=4)
def _scatter(call: LayerCall) -> Value:
    forms = {"none": "none", "sum": "add", "prod": "mul", "min": "min", "max": "max"}
    reduction = call.data.pick("reduction", forms, "none")
    if reduction != "none" and not call.data.flag("use_init_val", True):
        raise ModelError("a reduction without use_init_val is not supported")
    if not call.has(3):
        return call.emit("ScatterND", *call.inputs, reduction=reduction)
    axis = call.integers(3)[0]
    return call.emit("ScatterElements", *call.inputs[:3], axis=axis, reduction=reduction)


@both("ShuffleChannels")
def _shuffle(call: LayerCall) -> Value:
    axis = call.axis(1)
    groups = np.arange(call[0].shape[axis]).reshape(call.data.integer("group", 1), -1)
    return call.emit("Gather", call[0], groups.T.ravel(), axis=axis)


@modern("DepthToSpace", "SpaceToDepth")
def _blocks(call: LayerCall) -> Value:
    modes, kind = {"blocks_first": "DCR"}, "SpaceToDepth"
    if call.layer.kind == "depthtospace":
        modes, kind = modes | {"depth_first": "CRD"}, "DepthToSpace"
    size = call.data.integer("block_size", 1)
    return call.emit(kind, call[0], blocksize=size, mode=call.data.pick("mode", modes))


@both("ReverseSequence", inputs=2)
def _reverse(call: LayerCall) -> Value:
    call.refuse_time()
    x, lengths = call[0], call.integers(1)
    time, batch = call.axis(1, "seq_axis"), call.axis(0, "batch_axis")
    if time == batch or len(lengths) != x.shape[batch] or max(lengths) > x.shape[time]:
        raise ModelError(f"its lengths do not fit an input of shape {x.shape}")
    return call.emit("ReverseSequence", x, lengths, time_axis=time, batch_axis=batch)
