"""An ONNX file as plain data. Nothing outside this module knows of protobuf."""

import graphlib
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.onnx.older import upgraded
from voxloom.engine.graph import limits
from voxloom.engine.graph.cells import Array
from voxloom.engine.operators.body import (
    OPSET,
    AttributeReference,
    Body,
    LocalFunction,
    Op,
    ParsedModel,
    ValueInfo,
    dtype_of,
)

MIN_OPSET = 7
MAX_BYTES = 1 << 31  # protobuf's own limit; it also bounds all external weights together
_STANDARD = ("", "ai.onnx")


def read_proto(path: Path) -> onnx.ModelProto:
    if path.stat().st_size >= MAX_BYTES:
        raise ModelError("the file is too large: an ONNX file holds less than 2 GiB")
    model = onnx.ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except (DecodeError, UnicodeDecodeError):
        raise ModelError("not a readable ONNX model: the file is truncated or damaged") from None
    return model


def parse(path: Path) -> ParsedModel:
    model = read_proto(path)
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD]
    if not model.graph.output or not model.opset_import:
        raise ModelError("the file is truncated or damaged: it lacks outputs or an opset")
    opset = max(versions, default=OPSET)
    if opset < MIN_OPSET:
        raise ModelError(f"opset {opset} is too old: export the model with {MIN_OPSET} or later")
    reader = _ProtoReader(path.parent, opset)
    functions = {_type(f.domain, f.name): reader.function(f) for f in model.functions}
    body = reader.body(model.graph)
    return ParsedModel(body, opset, functions, tuple(reader.companions))


class _ProtoReader:
    def __init__(self, folder: Path, opset: int) -> None:
        self._folder, self._opset = folder, opset
        self._external_bytes = 0
        self.companions: dict[Path, None] = {}  # in the order of first use

    def body(self, graph: onnx.GraphProto) -> Body:
        if graph.sparse_initializer:
            raise ModelError("sparse weights are not supported")
        weights = {_text(tensor.name): self._array(tensor) for tensor in graph.initializer}
        inputs = tuple(map(_value_info, graph.input))
        ops = self._ops(graph.node)
        return Body(inputs, tuple(_text(value.name) for value in graph.output), weights, ops)

    def function(self, function: onnx.FunctionProto) -> LocalFunction:
        ops = self._ops(function.node)
        body = Body(tuple(map(ValueInfo, function.input)), tuple(function.output), {}, ops)
        return LocalFunction(body, {a.name: self._attribute(a) for a in function.attribute_proto})

    def _ops(self, nodes: Iterable[onnx.NodeProto]) -> tuple[Op, ...]:
        return _ordered([op for node in nodes for op in upgraded(self._op(node), self._opset)])

    def _op(self, node: onnx.NodeProto) -> Op:
        inputs, outputs = tuple(map(_text, node.input)), tuple(map(_text, node.output))
        name = _text(node.name) or next(filter(None, outputs), "")
        attributes = {_text(a.name): self._attribute(a) for a in node.attribute}
        return Op(name, _type(node.domain, node.op_type), inputs, outputs, attributes)

    def _attribute(self, attribute: AttributeProto) -> Any:
        if attribute.ref_attr_name:
            return AttributeReference(attribute.ref_attr_name)
        match attribute.type:
            case AttributeProto.TENSOR:
                return self._array(attribute.t)
            case AttributeProto.GRAPH:
                return self.body(attribute.g)  # protobuf bounds the depth
            case AttributeProto.STRING:
                return _text(attribute.s)
            case AttributeProto.STRINGS:
                return [_text(text) for text in attribute.strings]
            case AttributeProto.INT | AttributeProto.INTS:
                return helper.get_attribute_value(attribute)
            case AttributeProto.FLOAT | AttributeProto.FLOATS:
                return helper.get_attribute_value(attribute)
        return None

    def _array(self, tensor: TensorProto) -> Array:
        try:
            limits.check_size(tensor.dims, limits.MAX_WEIGHTS)
            dtype = dtype_of(tensor.data_type)
            if dtype is None:
                raise ModelError(f"its type, number {tensor.data_type}, is not supported")
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.raw_data = self._external(tensor)
                tensor.data_location = TensorProto.DEFAULT
            with np.errstate(all="ignore"):
                return numpy_helper.to_array(tensor).astype(dtype, copy=False)
        except ModelError as error:
            raise ModelError(f"tensor {tensor.name!r}: {error}") from None
        except (ValueError, TypeError) as error:
            raise ModelError(f"tensor {tensor.name!r} is damaged: {error}") from None

    def _external(self, tensor: TensorProto) -> bytes:
        entries = {entry.key: _text(entry.value) for entry in tensor.external_data}
        name, offset = entries.get("location", ""), int(entries.get("offset", 0))
        file = (self._folder / name).resolve()
        if not file.is_relative_to(self._folder.resolve()):
            raise ModelError(f"its weights file {name!r} lies outside the model's folder")
        if not file.is_file():
            raise ModelError(f"its weights file {name!r} is missing: put it beside the model")
        size = math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        if not 0 <= offset <= file.stat().st_size - size:
            raise ModelError(f"its weights file {name!r} is truncated")
        self._external_bytes += size
        if self._external_bytes > MAX_BYTES:
            raise ModelError("the model is too large: its weights pass 2 GiB")
        self.companions[file] = None
        with file.open("rb") as stream:
            stream.seek(offset)
            return stream.read(size)


def _text(value: str | bytes) -> str:
    """protobuf hands over a name as bytes when it is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def _type(domain: str, name: str) -> str:
    return _text(name) if domain in _STANDARD else f"{_text(domain)}.{_text(name)}"


def _value_info(value: onnx.ValueInfoProto) -> ValueInfo:
    kind = value.type.tensor_type
    dims = tuple(d.dim_value if d.dim_value > 0 else _text(d.dim_param) for d in kind.shape.dim)
    ranked = kind.HasField("shape")
    return ValueInfo(_text(value.name), dtype_of(kind.elem_type), dims if ranked else None)


def _ordered(ops: Sequence[Op]) -> tuple[Op, ...]:
    """Sort the ops. The file's own order stays if it is valid: it keeps related work together."""
    makers: dict[str, int] = {}
    for number, op in enumerate(ops):
        for name in filter(None, op.outputs):
            if makers.setdefault(name, number) != number:
                raise ModelError(f"{op}: another node also makes its output {name!r}")
    before = {n: [makers[name] for name in op.reads if name in makers] for n, op in enumerate(ops)}
    if all(maker < number for number, own in before.items() for maker in own):
        return tuple(ops)
    try:
        return tuple(ops[number] for number in graphlib.TopologicalSorter(before).static_order())
    except graphlib.CycleError as error:
        culprit = ops[error.args[1][0]]
        raise ModelError(f"{culprit}: it depends on its own output, in a cycle") from None
