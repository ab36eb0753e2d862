"""Saying another format's layer in ONNX's operators, which are lowered as it goes.

So a translation can look at shapes and constants, and all formats share one lowering of each
operation.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from voxloom.engine.graph import limits
from voxloom.engine.operators.body import Op
from voxloom.engine.operators.call import Call, Macro, Value
from voxloom.engine.operators.streaming.values import array_of, is_plain, unsupported

FAR = 1 << 62  # an end of a slice that lies past any axis


def output_op(name: str, reads: Sequence[str]) -> Macro:
    """Give the first of `reads` a name. The others are writes to variables, which must be done."""
    return Macro(name, "output", tuple(reads), (name,), {}, lambda call: [call[0]])


@dataclass(frozen=True)
class MacroCall(Call):
    """A macro with the values of its inputs, from which a translation emits ONNX ops."""

    @classmethod
    def of(cls, call: Call, *own_fields: Any) -> Self:
        return cls(call.b, call.op, call.opset, call.inputs, call.run, call.lower, *own_fields)

    def integers(self, position: int) -> list[int]:
        """Read a constant input as a flat list. Some files keep even shapes as floats."""
        values = self.constant(position).ravel().tolist()
        return [int(n) if isinstance(n, float) else n for n in values]

    def emit_many(self, kind: str, count: int, /, *operands: Any, **attributes: Any) -> list[Value]:
        """Lower an ONNX operator that has `count` results. Operands may be numbers and lists."""
        names = {id(x): name for x, name in zip(self.inputs, self.op.inputs, strict=True)}
        inputs = tuple(names.get(id(x), "") for x in operands)
        op = Op(self.op.name, kind, inputs, (self.op.name,) * count, attributes)
        call = Call(self.b, op, self.opset, [*map(_operand, operands)], self.run, self.lower)
        return self.lower(call)[:count]

    def emit(self, kind: str, /, *operands: Any, **attributes: Any) -> Value:
        return self.emit_many(kind, 1, *operands, **attributes)[0]

    def cast(self, x: Value, dtype: Any) -> Value:
        return self.emit("CastLike", x, np.zeros((), dtype))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.emit("Reshape", x, list(shape), allowzero=1)

    def transpose_matrices(self, x: Value) -> Value:
        return self.emit("Transpose", x, perm=[*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])

    def refuse_time(self) -> None:
        if not all(map(is_plain, self.inputs)):
            raise unsupported("works on the sequence")

    def split(self, x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
        """Cut x into parts along an axis. A size of -1 stands for the rest."""
        sizes = [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
        return self.emit_many("Split", len(sizes), x, sizes, axis=axis)

    def pad_symmetric(self, x: Value, before: Sequence[int], after: Sequence[int]) -> Value:
        """Pad with a mirror image that repeats the edge, which ONNX lacks."""
        for axis, ends in enumerate(zip(before, after, strict=True)):
            if any(ends):
                limits.check_size([x.shape[axis] + sum(ends)])
                places = np.pad(np.arange(x.shape[axis]), ends, "symmetric")
                x = self.emit("Gather", x, places, axis=axis)
        return x

    def strided_slice(self, masks: Sequence[Collection[int]]) -> Value:
        """Slice as TensorFlow does. The inputs are a tensor, starts, ends and perhaps steps.

        The masks hold the entries with no start, with no end, that are an ellipsis, that add an
        axis, and that drop one.
        """
        x, starts, ends = self[0], self.integers(1), self.integers(2)
        steps = self.integers(3) if self.has(3) else [1] * len(starts)
        no_start, no_end, ellipsis, new, shrunk = masks
        cuts, dropped, added = list[tuple[int, ...]](), list[int](), list[int]()
        axis = 0
        for n, (start, end, step) in enumerate(zip(starts, ends, steps, strict=True)):
            if n in ellipsis:
                axis = x.ndim - sum(later not in new for later in range(n + 1, len(starts)))
                continue
            if n in new:
                added.append(axis - len(dropped) + len(added))
                continue
            start = (0 if step > 0 else -1) if n in no_start else start
            if n in shrunk:
                end, step = start + 1 or FAR, 1
                dropped.append(axis)
            elif n in no_end:
                end = FAR if step > 0 else -FAR
            cuts.append((start, end, axis, step))
            axis += 1
        x = self.emit("Slice", x, *zip(*cuts, strict=True)) if cuts else x
        x = self.emit("Squeeze", x, dropped) if dropped else x
        return self.emit("Unsqueeze", x, added) if added else x


def _operand(x: Any) -> Any:
    if isinstance(x, list | tuple | range):
        return array_of(x)
    if isinstance(x, float):
        return np.array(x, np.float32)
    return np.array(x) if isinstance(x, int) else x
