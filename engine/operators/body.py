"""A model as plain data: bodies of ops, which name the tensors that they read and make."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from voxloom.engine.graph.cells import Array

OPSET = 23  # of the ONNX operators into which other formats are translated


class ValueInfo(NamedTuple):
    """What a file says of one of its inputs."""

    name: str
    dtype: np.dtype[Any] | None = None  # None: not a tensor of numbers
    dims: tuple[int | str, ...] | None = None  # an open axis has its name, or ""; None: any rank


class AttributeReference(NamedTuple):
    """In a function, an attribute whose value the caller gives."""

    name: str


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    type: str
    inputs: tuple[str, ...]  # "" stands for one that is left out
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.type})"

    @property
    def bodies(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @cached_property
    def reads(self) -> list[str]:
        """The names of its inputs, and of the outer tensors that its bodies read."""
        names = [*self.inputs, *(name for body in self.bodies for name in body.captures)]
        return [name for name in names if name]


@dataclass(frozen=True, eq=False)
class Body:
    """The main graph, a branch, a loop's body or a function."""

    inputs: tuple[ValueInfo, ...]
    outputs: tuple[str, ...]
    weights: dict[str, Array]
    ops: tuple[Op, ...]  # each after those that it reads

    @cached_property
    def names(self) -> Collection[str]:
        """The tensors that it holds, in order."""
        made = (name for op in self.ops for name in op.outputs if name)
        return dict.fromkeys([*(port.name for port in self.inputs), *self.weights, *made])

    @cached_property
    def captures(self) -> list[str]:
        read = [*(name for op in self.ops for name in op.reads), *self.outputs]
        return [name for name in dict.fromkeys(read) if name not in self.names]

    def needed(self, outputs: Iterable[str]) -> list[Op]:
        """List the ops that these outputs depend on, in order."""
        wanted, ops = set(outputs), []
        for op in reversed(self.ops):
            if not wanted.isdisjoint(op.outputs):
                wanted.update(op.reads)
                ops.append(op)
        return ops[::-1]


class LocalFunction(NamedTuple):
    body: Body
    defaults: dict[str, Any]


class ParsedModel(NamedTuple):
    body: Body
    opset: int = OPSET
    functions: Mapping[str, LocalFunction] = {}  # by the type of the ops that call them
    companions: tuple[Path, ...] = ()  # the files of its external data


def dtype_of(code: int) -> np.dtype[Any] | None:
    """The type in which values of an ONNX type are held: all floats are float32."""
    if code in (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16):
        return np.dtype(np.float32)
    try:
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        return None
    return dtype if dtype.kind in "biu" or "int" in dtype.name else None


def every_op(ops: Iterable[Op]) -> Iterator[Op]:
    """Yield these ops, and all those in their bodies."""
    pending = list(ops)
    for op in pending:
        yield op
        pending.extend(inner for body in op.bodies for inner in body.ops)
