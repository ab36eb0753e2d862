"""A TFLite file as plain data. Nothing outside this module knows of FlatBuffers."""

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tflite

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import limits
from voxloom.engine.graph.cells import Array, Shape

MAX_BYTES = 1 << 31  # of the file, and of all that is made of it: its parts can be shared
MAX_TABLES = 200_000  # tensors, operators and the like
MAX_RANK = 8


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


_OPERATORS, _OPTIONS = _names(tflite.BuiltinOperator), _names(tflite.BuiltinOptions)
_TYPES = _names(tflite.TensorType)
_NUMBERS = ("FLOAT", "INT8", "INT16", "INT32", "INT64", "UINT", "BOOL")


class Grid(NamedTuple):
    """The values that a quantised tensor can take: from `low` to `high` times `step`."""

    step: float
    low: int
    high: int


@dataclass(frozen=True, eq=False)
class TensorInfo:
    """One of the file's tensors. Those that are quantised count as the floats that they mean."""

    name: str
    key: str  # unique in the file, as names need not be
    type: str
    dtype: np.dtype[Any] | None  # None: not of real numbers
    shape: Shape  # with -1 for an open axis
    grid: Grid | None
    values: Array | None  # of a constant, or those from which a variable starts
    variable: bool


class OperatorInfo(NamedTuple):
    type: str
    inputs: list[TensorInfo | None]  # None: left out
    outputs: list[TensorInfo]
    options: dict[str, Any]  # by the names in the schema, as in "StrideW"


class Subgraph(NamedTuple):
    tensors: list[TensorInfo]
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    operators: list[OperatorInfo]


class ModelFile(NamedTuple):
    subgraphs: list[Subgraph]  # the first is the model
    inputs: dict[str, TensorInfo]  # by their names in its signature, if it has one
    outputs: dict[str, TensorInfo]


def parse(path: Path) -> ModelFile:
    if path.stat().st_size >= MAX_BYTES:
        raise ModelError("the file is too large: a TFLite file must hold less than 2 GiB")
    try:
        return _FlatReader(path.read_bytes()).file()
    except ModelError:
        raise
    except (struct.error, TypeError, ValueError, LookupError, OverflowError):  # stray offsets
        raise ModelError("not a readable TFLite model: the file is truncated or damaged") from None


class _FlatReader:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._model = tflite.Model.GetRootAs(content)
        self._tables = self._bytes = 0
        self._buffers = list(self._each(self._model, "Buffers"))
        self._types = [self._type(code) for code in self._each(self._model, "OperatorCodes")]

    def file(self) -> ModelFile:
        tables = self._each(self._model, "Subgraphs")
        subgraphs = [self._subgraph(table, number) for number, table in enumerate(tables)]
        main = subgraphs[0]
        signatures = [x for x in self._each(self._model, "SignatureDefs") if not x.SubgraphIndex()]

        def named(side: str, ports: Sequence[TensorInfo]) -> dict[str, TensorInfo]:
            entries = self._each(signatures[0], side) if signatures else ()
            names = {main.tensors[x.TensorIndex()]: self._text(x.Name()) for x in entries}
            table = {names.get(x) or x.name or x.key: x for x in ports}
            if len(table) < len(set(ports)):
                raise ModelError(f"two of the model's {side.lower()} have the same name")
            return table

        if not main.outputs:
            raise ModelError("the model has no output")
        return ModelFile(subgraphs, named("Inputs", main.inputs), named("Outputs", main.outputs))

    def _subgraph(self, graph: Any, number: int) -> Subgraph:
        tables = enumerate(self._each(graph, "Tensors"))
        tensors = {n: self._tensor(table, f"{number}.{n}") for n, table in tables}

        def listed(table: Any, side: str) -> list[TensorInfo]:
            return [tensors[n] for n in self._vector(table, side)]

        def operator(table: Any) -> OperatorInfo:
            inputs = [None if n == -1 else tensors[n] for n in self._vector(table, "Inputs")]
            kind = self._types[table.OpcodeIndex()]
            return OperatorInfo(kind, inputs, listed(table, "Outputs"), self._options(table))

        operators = [*map(operator, self._each(graph, "Operators"))]
        inputs, outputs = listed(graph, "Inputs"), listed(graph, "Outputs")
        return Subgraph([*tensors.values()], inputs, outputs, operators)

    def _type(self, code: Any) -> str:
        name = _OPERATORS.get(code.BuiltinCode(), f"number {code.BuiltinCode()}")
        return f"custom.{self._text(code.CustomCode())}" if name == "CUSTOM" else name

    def _options(self, operator: Any) -> dict[str, Any]:
        """Read each field of an operator's options, which the schema's classes give as methods."""
        table, name = operator.BuiltinOptions(), _OPTIONS.get(operator.BuiltinOptionsType(), "NONE")
        if table is None or name == "NONE":
            return {}
        options = getattr(tflite, name)()
        options.Init(table.Bytes, table.Pos)
        methods, fields = vars(type(options)), dict[str, Any]()
        for field, method in methods.items():
            if f"{field}AsNumpy" in methods:
                fields[field] = self._vector(options, field)
            elif callable(method) and not field.endswith(("Init", "AsNumpy", "Length", "IsNone")):
                value = method(options)
                fields[field] = self._text(value) if isinstance(value, bytes) else value
        return fields

    def _tensor(self, table: Any, place: str) -> TensorInfo:
        name, kind = self._text(table.Name()), _TYPES.get(table.Type(), f"number {table.Type()}")
        key, shape = f"{name[:100]} (tensor {place})".lstrip(), tuple(self._vector(table, "Shape"))
        stored = np.dtype(kind.lower()) if kind.startswith(_NUMBERS) else None
        try:
            if len(shape) > MAX_RANK:
                raise ModelError(f"it has {len(shape):,} axes, and the limit is {MAX_RANK}")
            values, grid = self._values(table, stored, shape, kind), None
            dtype = np.dtype(np.float32) if kind.startswith("FLOAT") else stored
            scaling = table.Quantization()
            if stored is not None and stored.kind in "iu" and scaling and scaling.ScaleLength():
                dtype = np.dtype(np.float32)
                values, grid = self._dequantised(scaling, values, np.iinfo(stored))
            if table.IsVariable():
                limits.check_size(shape)
                values = np.broadcast_to(np.float32(0), shape)
        except ModelError as error:
            raise ModelError(f"{key}: {error}") from None
        if values is not None:
            self._spend(4 * values.size)
            with np.errstate(all="ignore"):
                values = values.astype(dtype, copy=False)
        shape = tuple(self._vector(table, "ShapeSignature")) or shape
        return TensorInfo(name, key, kind, dtype, shape, grid, values, bool(table.IsVariable()))

    def _values(self, table: Any, dtype: Any, shape: Shape, kind: str) -> Array | None:
        buffer = self._buffers[table.Buffer()]
        if buffer.DataLength():
            data = buffer.DataAsNumpy()
        else:  # newer files can keep weights after the tables
            data = np.frombuffer(self._content, np.uint8, buffer.Size(), buffer.Offset())
        if not data.size and (dtype is None or 0 not in shape):
            return None
        if dtype is None or table.Sparsity():
            raise ModelError(f"{kind if dtype is None else 'sparse'} constants are not supported")
        limits.check_size(shape, limits.MAX_WEIGHTS)
        if data.size != math.prod(shape) * dtype.itemsize:
            raise ModelError(f"it is damaged: {data.size:,} bytes are no {kind} of shape {shape}")
        return np.array(data.view(dtype).reshape(shape))  # a copy is aligned

    def _dequantised(
        self, scaling: Any, values: Array | None, bounds: "np.iinfo[Any]"
    ) -> tuple[Array | None, Grid | None]:
        """Return a constant's real values, or else the grid of what is computed."""
        steps = np.array(self._vector(scaling, "Scale"))
        zeros = np.array(self._vector(scaling, "ZeroPoint") or [0])
        if values is None:
            if steps.size > 1 or not 0 < steps[0] < math.inf:
                raise ModelError("it is computed, so it must have one scale, above zero")
            zero = int(zeros[0])
            return None, Grid(float(steps[0]), bounds.min - zero, bounds.max - zero)
        # A bias may keep the axis of its weights, which it lacks.
        axis = scaling.QuantizedDimension() if values.ndim > 1 and steps.size > 1 else 0
        channels = values.shape[axis : axis + 1] if axis >= 0 else ()
        if {steps.size, zeros.size} - {1, *channels}:
            raise ModelError(f"its {steps.size:,} scale(s) do not fit its shape, {values.shape}")
        along = [-1 if n == axis else 1 for n in range(values.ndim)]
        with np.errstate(all="ignore"):
            return np.asarray((values - zeros.reshape(along)) * steps.reshape(along)), None

    def _each(self, table: Any, field: str) -> Iterator[Any]:
        count = getattr(table, f"{field}Length")()
        self._tables += count
        if self._tables > MAX_TABLES:
            raise ModelError(f"the file is damaged, or too large: it has over {MAX_TABLES:,} parts")
        return map(getattr(table, field), range(count))

    def _vector(self, table: Any, field: str) -> list[Any]:
        if not getattr(table, f"{field}Length")():
            return []
        array = getattr(table, f"{field}AsNumpy")()
        self._spend(64 * array.size)  # as Python's objects
        return list(array.tolist())

    def _text(self, text: bytes | None) -> str:
        self._spend(len(text or b""))
        return (text or b"").decode(errors="backslashreplace")

    def _spend(self, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_BYTES:
            raise ModelError("the model is too large: its tensors come to more than 2 GiB")
