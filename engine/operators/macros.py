"""Saying another format's layer in ONNX's operators, which are lowered as it goes.

So a translation can look at shapes and constants, and all formats share one lowering of each
operation.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from voxloom.engine.graph import limits
from voxloom.engine.operators.body import Op
from voxloom.engine.operators.call import Call, Value
from voxloom.engine.operators.streaming.lengths import array_of
from voxloom.engine.operators.streaming.values import is_plain, unsupported

OPSET = 23  # of the ONNX operators that translations use
FAR = 1 << 62  # an end of a slice that lies past any axis


@dataclass(frozen=True)
class Expansion:
    """A macro, with the values of its inputs."""

    call: Call
    lower: Callable[[Call], list[Any]]

    def __getitem__(self, position: int) -> Value:
        return self.call[position]

    def integers(self, position: int) -> list[int]:
        """A constant input. Some files keep even shapes as floats."""
        values = self.call.constant(position).ravel().tolist()
        return [int(n) if isinstance(n, float) else n for n in values]

    def ops(self, kind: str, count: int, /, *operands: Any, **attributes: Any) -> list[Value]:
        """The `count` results of an ONNX operator. Operands may be numbers and lists."""
        macro = self.call.op
        names = {id(x): name for x, name in zip(self.call.inputs, macro.inputs, strict=True)}
        inputs = tuple(names.get(id(x), "") for x in operands)
        op = Op(macro.name, kind, inputs, (macro.name,) * count, attributes)
        return self.lower(replace(self.call, op=op, inputs=[*map(_operand, operands)]))[:count]

    def op(self, kind: str, /, *operands: Any, **attributes: Any) -> Value:
        return self.ops(kind, 1, *operands, **attributes)[0]

    def cast(self, x: Value, dtype: Any) -> Value:
        return self.op("CastLike", x, np.zeros((), dtype))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.op("Reshape", x, list(shape), allowzero=1)

    def refuse_time(self) -> None:
        if not all(map(is_plain, self.call.inputs)):
            raise unsupported("works on the sequence")

    def split(self, x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
        """A size of -1 stands for the rest."""
        sizes = [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
        return self.ops("Split", len(sizes), x, sizes, axis=axis)

    def pad_symmetric(self, x: Value, before: Sequence[int], after: Sequence[int]) -> Value:
        """A mirror that repeats the edge, which ONNX lacks."""
        for axis, ends in enumerate(zip(before, after, strict=True)):
            if any(ends):
                limits.check_size([x.shape[axis] + sum(ends)])
                places = np.pad(np.arange(x.shape[axis]), ends, "symmetric")
                x = self.op("Gather", x, places, axis=axis)
        return x

    def strided_slice(self, masks: Sequence[Collection[int]]) -> Value:
        """TensorFlow's, of the inputs: a tensor, its starts, its ends and perhaps its steps.

        The masks hold the entries with no start, with no end, that are an ellipsis, that add an
        axis, and that drop one.
        """
        x, starts, ends = self[0], self.integers(1), self.integers(2)
        steps = self.integers(3) if self.call.has(3) else [1] * len(starts)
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
        x = self.op("Slice", x, *zip(*cuts, strict=True)) if cuts else x
        x = self.op("Squeeze", x, dropped) if dropped else x
        return self.op("Unsqueeze", x, added) if added else x


def _operand(x: Any) -> Any:
    if isinstance(x, list | tuple | range):
        return array_of(x)
    if isinstance(x, float):
        return np.array(x, np.float32)
    return np.array(x) if isinstance(x, int) else x
