"""Operators that make constants or only move data. Nearly all of them cost nothing at run time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import limits
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.graph.cells import Array, Shape
from voxloom.engine.layers.convolution import pad
from voxloom.engine.layers.linear import matmul
from voxloom.engine.operators.call import Call, Value, axis_of, is_whole, lowers, move

_LARGEST_TABLE = 1 << 23  # elements. A gather has a cell for each, so more have to be weights.


def _check_size(x: Value, shape: Any) -> None:
    """A result may be as large as the weights that it is cut from, but not grow past a tensor."""
    limits.check_size(shape, max(limits.MAX_TENSOR, x.size))


@lowers("Constant")
def _constant(call: Call) -> Value:
    for name in "value", "value_int", "value_ints", "value_float", "value_floats":
        value = np.asarray(call.attribute(name, None))
        if value.dtype.kind not in "OU":
            return value.astype(np.int64) if "int" in name else value
    raise ModelError("only dense constants of numbers are supported")


@lowers("ConstantOfShape")
def _filled(call: Call) -> Value:
    shape = call.constant(0).tolist()
    limits.check_size(shape)
    return np.full(shape, call.attribute("value", np.zeros(1, np.float32)).reshape(()))


@lowers("Range")
def _range(call: Call) -> Value:
    start, end, step = (call.constant(position).item() for position in range(3))
    count = max(math.ceil((end - start) / step), 0)
    limits.check_size([count])
    return np.asarray(start + np.arange(count) * step, call.constant(0).dtype)


@lowers("Shape")
def _shape(call: Call) -> Value:
    return np.array(call[0].shape[call.attribute("start", 0) : call.attribute("end", None)], int)


@lowers("Size")
def _size(call: Call) -> Value:
    return np.array(call[0].size)


def new_shape(call: Call, old: Sequence[Any]) -> list[Any]:
    """Return a Reshape's shape, with each 0 replaced by the old length."""
    copies = not call.attribute("allowzero", 0)
    return [old[i] if copies and n == 0 else n for i, n in enumerate(call.constant(1).tolist())]


@lowers("Reshape")
def _reshape(call: Call) -> Value:
    return move(call[0], np.reshape, new_shape(call, call[0].shape))


@lowers("Flatten")
def _flatten(call: Call) -> Value:
    x, axis = call[0], call.attribute("axis", 1)
    return move(x, np.reshape, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@lowers("Squeeze")
def _squeeze(call: Call) -> Value:
    return move(call[0], np.squeeze, tuple(call.setting("axes", 1, ())) or None)


@lowers("Unsqueeze")
def _unsqueeze(call: Call) -> Value:
    return move(call[0], np.expand_dims, tuple(call.setting("axes", 1)))


@lowers("Transpose")
def _transpose(call: Call) -> Value:
    return move(call[0], np.transpose, call.attribute("perm", None))


@lowers("Expand")
def _expand(call: Call) -> Value:
    shape = np.broadcast_shapes(call[0].shape, tuple(call.constant(1).tolist()))
    _check_size(call[0], shape)
    return move(call[0], np.broadcast_to, shape)


@lowers("Tile")
def _tile(call: Call) -> Value:
    repeats = call.constant(1).tolist()
    _check_size(call[0], [n * times for n, times in zip(call[0].shape, repeats, strict=True)])
    return move(call[0], np.tile, repeats)


@lowers("Concat")
def _concat(call: Call) -> Value:
    parts, axis = [x for x in call.values if x.size] or call.values, call.attribute("axis")
    fixed = not any(isinstance(x, Tensor) for x in parts)
    limit = limits.MAX_WEIGHTS if fixed else limits.MAX_TENSOR
    limits.check_size([sum(x.size for x in parts)], limit)
    return call.together(parts, lambda *arrays: np.concatenate(arrays, axis))


@lowers("Split")
def _split(call: Call) -> list[Value]:
    axis, count = call.axis(0), len(call.op.outputs)
    total = call[0].shape[axis]
    share = -(-total // count)
    sizes = call.setting("split", 1, None) or [*[share] * (count - 1), total - share * (count - 1)]
    if sum(sizes) != total or min(sizes) < 0 or len(sizes) != count:
        raise ModelError(f"cannot split an axis of {total} into {count} parts of {sizes}")
    ends = np.cumsum(sizes).tolist()
    lead = (slice(None),) * axis
    return [call[0][*lead, end - size : end] for size, end in zip(sizes, ends, strict=True)]


@lowers("SplitToSequence")
def _split_to_sequence(call: Call) -> Value:
    """A sequence of equal parts is held as one tensor, with the parts along a new first axis."""
    x, axis = call[0], call.axis(0)
    size, *others = set(call.setting("split", 1, [1]))
    if others or size < 1 or x.shape[axis] % size:
        raise ModelError("only sequences of equal parts are supported")
    part = [size] if call.has(1) or call.attribute("keepdims", 1) else []
    parts = x.reshape(*x.shape[:axis], x.shape[axis] // size, *part, *x.shape[axis + 1 :])
    return move(parts, np.moveaxis, axis, 0)


@lowers("SequenceAt")
def _sequence_at(call: Call) -> Value:
    return move(call[0], np.take, call.constant(1).item(), 0)


def slices(call: Call) -> dict[int, tuple[Any, Any, int]]:
    """Return a Slice's start, end and step on each axis that it names."""
    starts, ends = call.setting("starts", 1), call.setting("ends", 2)
    axes = [axis_of(axis, call[0].ndim) for axis in call.setting("axes", 3, range(len(starts)))]
    steps = call.setting("steps", 4, [1] * len(starts))
    return dict(zip(axes, zip(starts, ends, steps, strict=True), strict=True))


@lowers("Slice")
def _slice(call: Call) -> Value:
    return sliced(call[0], slices(call))


def sliced(x: Value, bounds: dict[int, tuple[int, int, int]]) -> Value:
    index = [slice(None)] * x.ndim
    for axis, (start, end, step) in bounds.items():
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def padding(call: Call) -> tuple[Shape, Shape]:
    """Return what a Pad adds before and after each axis."""
    rank, amounts = call[0].ndim, call.setting("pads", 1)
    axes = [axis_of(axis, rank) for axis in call.setting("axes", 3, range(rank))]
    ends = np.zeros((2, rank), np.int64)
    ends[:, axes] = np.reshape(amounts, (2, len(axes)))
    return tuple(ends[0].tolist()), tuple(ends[1].tolist())


@lowers("Pad")
def _pad(call: Call) -> Value:
    return padded(call, *padding(call))


def padded(call: Call, *ends: Shape) -> Value:
    mode = call.attribute("mode", "constant")
    if mode in ("reflect", "edge", "wrap"):
        return move(call[0], pad, *ends, mode=mode)
    if mode != "constant":
        raise ModelError(f"padding mode {mode!r} is not supported")
    fill = call[2] if call.has(2) and call[2].size else np.zeros(())
    # Cropping comes last, since it may reach into what the other end has gained.
    added, cropped = np.maximum(ends, 0).tolist(), np.minimum(ends, 0).tolist()
    return call.together(
        [call[0], fill], lambda x, y: pad(pad(x, *added, constant_values=y.item()), *cropped)
    )


@lowers("ReverseSequence")
def _reverse(call: Call) -> Value:
    axes = call.attribute("batch_axis", 1), call.attribute("time_axis", 0)
    x = move(call[0], np.moveaxis, axes, (0, 1))
    lengths, places = call.constant(1).reshape(x.shape[0], 1), np.arange(x.shape[1])
    picked = x[
        np.arange(x.shape[0])[:, None], np.where(places < lengths, lengths - 1 - places, places)
    ]
    return move(picked, np.moveaxis, (0, 1), axes)


@lowers("Trilu")
def _triangle(call: Call) -> Value:
    keep = np.triu if call.attribute("upper", 1) else np.tril
    return move(call[0], keep, call.constant(1).item() if call.has(1) else 0)


@lowers("DepthToSpace")
def _depth_to_space(call: Call) -> Value:
    (n, _, height, width), block = call[0].shape, call.attribute("blocksize")
    if call.attribute("mode", "DCR") == "DCR":
        x = call[0].reshape(n, block, block, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = call[0].reshape(n, -1, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(n, -1, height * block, width * block)


@lowers("SpaceToDepth")
def _space_to_depth(call: Call) -> Value:
    (n, channels, height, width), block = call[0].shape, call.attribute("blocksize")
    x = call[0].reshape(n, channels, height // block, block, width // block, block)
    order = (0, 3, 5, 1, 2, 4) if call.attribute("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.transpose(*order).reshape(n, -1, height // block, width // block)


def _wrapped(indices: Tensor, length: int) -> Tensor:
    return indices.builder.where(indices < 0, indices + length, indices)


def _one_hot(indices: Tensor, depth: int) -> Tensor:
    limits.check_size((*indices.shape, depth))
    return indices.builder.map("equal", _wrapped(indices, depth)[..., None], np.arange(depth))


@lowers("OneHot")
def _encode(call: Call) -> Value:
    hot = _one_hot(call.tensor(), int(call.constant(1).item()))
    values = call.tensor(2)
    return call.b.where(hot, values[1], values[0]).move(np.moveaxis, -1, call.attribute("axis", -1))


@lowers("Gather")
def _gather(call: Call) -> Value:
    x, indices, axis = call[0], call[1], call.axis(0)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    _check_size(x, shape)
    if not isinstance(indices, Tensor):
        return move(x, np.take, indices, axis)
    if not isinstance(x, Tensor) and x.size > _LARGEST_TABLE:
        hot = _one_hot(indices.reshape(-1), x.shape[axis])
        hot = hot / call.b.reduce("add", hot, keepdims=True)  # 0 / 0 for an index out of range
        tables = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
        return matmul(call.b, hot, tables).reshape(*shape)
    rows = call.tensor().move(np.moveaxis, axis, 0)
    picked = call.b.gather(rows, _wrapped(indices, x.shape[axis]).reshape(-1))
    return picked.move(np.moveaxis, 0, axis).reshape(*shape)


def _along(indices: Array, axis: int) -> tuple[Array, ...]:
    """Index the elements that GatherElements and ScatterElements name."""
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return tuple(grid)


@lowers("GatherElements")
def _gather_elements(call: Call) -> Value:
    _check_size(call[0], (*call[1].shape, *call[0].shape[call[1].ndim :]))
    x, indices, axis = call[0], call[1], call.axis(0)
    if not isinstance(indices, Tensor):
        return x[_along(indices, axis)]
    firsts = np.ravel_multi_index(_along(np.zeros(indices.shape, int), axis), x.shape)
    along, step = _wrapped(indices, x.shape[axis]), math.prod(x.shape[axis + 1 :])
    inside = (along >= 0) * (along < x.shape[axis])
    return call.b.gather(call.tensor().reshape(-1), call.b.where(inside, along * step + firsts, -1))


@lowers("GatherND")
def _gather_nd(call: Call) -> Value:
    x, indices, shared = call[0], call.constant(1), call.attribute("batch_dims", 0)
    _check_size(x, (*indices.shape[:-1], *x.shape[shared + indices.shape[-1] :]))
    batch = np.indices(indices.shape[:-1], sparse=True)[:shared]
    return x[*batch, *np.moveaxis(indices, -1, 0)]


@lowers("ScatterND", "ScatterElements")
def _scatter(call: Call) -> Value:
    x, indices, updates = call[0], call.constant(1), call[2]
    if call.type == "ScatterND":
        index = tuple(np.moveaxis(indices, -1, 0))
        _check_size(x, (*indices.shape[:-1], *x.shape[len(index) :]))
    else:
        index = _along(indices, call.axis(0))
        _check_size(x, (*indices.shape, *x.shape[len(index) :]))
    places = np.arange(x.size).reshape(x.shape)[index].ravel()
    if places.size != updates.size:
        raise ModelError(f"it has {updates.size} updates for {places.size} places")

    def put(target: Array, values: Array) -> Array:
        result = target.copy()
        result.put(places, values)
        return result

    reduction = call.attribute("reduction", "none")
    if reduction == "none":
        return call.together([x, updates], put)
    op = "add" if reduction == "mean" else reduction
    counts = np.bincount(places, minlength=x.size).reshape(x.shape) + 1
    cells, pending = call.tensor().cells.flatten(), call.tensor(2).reshape(-1)
    while places.size:  # a round for each time that a place is named
        chosen, first = np.unique(places, return_index=True)
        cells[chosen] = call.b.map(op, Tensor(call.b, cells[chosen]), pending[first]).cells
        places, pending = np.delete(places, first), pending.move(np.delete, first)
    result = Tensor(call.b, cells.reshape(x.shape))
    if reduction != "mean":
        return result
    return call.b.map("floor", result / counts) if is_whole(x) else result / counts
