"""Turning real numbers into integers and back, exactly. `shrunk` spares most activations this."""

from typing import Any

import ml_dtypes
import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.graph.cells import Array
from voxloom.engine.layers.activations import clip
from voxloom.engine.operators.body import Op, dtype_of
from voxloom.engine.operators.call import Call, Value, as_whole, lowers, move


def integer_range(op: Op, zero: Array | None) -> tuple[int, int]:
    """Return the least and the greatest result of a QuantizeLinear."""
    code = op.attributes.get("output_dtype")
    dtype: Any = zero.dtype if zero is not None else dtype_of(code) if code else np.uint8
    if dtype in (None, np.float32):
        raise ModelError("it quantises to a type that is not supported")
    ends = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call,unused-ignore]
    return int(ends.min), int(ends.max)


def _real(value: Value) -> Value:
    return value if isinstance(value, Tensor) else value.astype(np.float32)


def _spread(call: Call, position: int) -> Value:
    """Shape a scale or a zero point to broadcast with the data."""
    value = _real(call[position]) if call.has(position) else np.zeros((), np.float32)
    if value.size == 1:
        return move(value, np.squeeze)
    axis = call.axis(1)
    if block := call.attribute("block_size", 0):
        return move(value, np.take, np.arange(call[0].shape[axis]) // block, axis)
    return value.reshape(-1, *[1] * (call[0].ndim - axis - 1)) if value.ndim == 1 else value


@lowers("QuantizeLinear")
def _quantise(call: Call) -> Value:
    low, high = integer_range(call.op, call.optional(2))
    steps, zero = _real(call[0]) / _spread(call, 1), _spread(call, 2)
    if isinstance(steps, Tensor):
        return as_whole(clip(call.b.map("round", steps) + zero, low, high))
    return np.asarray(np.clip(np.rint(steps) + zero, low, high), np.int32)


@lowers("DequantizeLinear")
def _dequantise(call: Call) -> Value:
    return (_real(call[0]) - _spread(call, 2)) * _spread(call, 1)


@lowers("DynamicQuantizeLinear")
def _quantise_by_range(call: Call) -> list[Value]:
    b, x = call.b, call.tensor()
    low, high = (b.map(op, 0, b.reduce(op, x.reshape(-1))) for op in ("min", "max"))
    scale = b.where(b.map("equal", low, high), 1, (high - low) / 255)
    zero = b.map("round", clip(-low / scale, 0, 255))
    return [as_whole(clip(b.map("round", x / scale) + zero, 0, 255)), scale, as_whole(zero)]
