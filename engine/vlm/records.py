"""A model as the records of a `.vlm` header. These are the format: add to them, never change."""

import sys
from typing import Any, Union

import msgspec
import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.custom import CustomLayer
from voxloom.engine.graph import nodes
from voxloom.engine.graph.checks import check
from voxloom.engine.graph.formula import FLOAT, INT, Formula, Term
from voxloom.engine.passes.dead_code import remove_dead_code
from voxloom.engine.precisions import Quantization
from voxloom.engine.runtime.runnable import Runnable
from voxloom.engine.vlm.arrays import ArrayReader, ArrayWriter, Dims, Size, Stored

# A term: operator, type, arguments, value (in hex, since JSON has no infinity) and table.
_Terms = list[tuple[str, str, tuple[int, ...], str, bytes]]


class _NodeRecord(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    layer: str = ""
    inputs: tuple[Stored, ...] = ()
    dtype: str = FLOAT


class _CustomRecord(_NodeRecord, kw_only=True, tag="Custom"):
    kind: str
    name: str
    attributes: dict[str, Any]
    weights: dict[str, Stored]
    constants: dict[int, Stored]
    shapes: tuple[Dims, ...]
    width: Size


# The other records bear the name of a node's class, and add these of its fields: each a name, a
# type and any default. An affine that has scales is an integer one.
_FIELDS: dict[str, list[Any]] = {
    "Constant": [("values", Stored)],
    "Input": [("name", str), ("shape", Dims)],
    "Memory": [("name", str), ("initial", Stored)],
    "Affine": [
        ("weights", Stored),
        ("bias", Stored),
        ("scales", Stored | None, None),
        ("activation", _Terms | None, None),
    ],
    "DynamicAffine": [("weights", Stored), ("bias", Stored), ("scales", Stored)],
    "Map": [("formula", _Terms)],
    "Reduce": [("op", str)],
    "Product": [],
    "Gather": [],
}
_FORMULAS = {"formula", "activation"}
_DTYPES = {"values": (FLOAT, INT), "initial": (FLOAT, INT), "bias": (FLOAT,), "scales": (FLOAT,)}
_RECORDS = {
    name: msgspec.defstruct(name, own, bases=(_NodeRecord,), kw_only=True, tag=True)
    for name, own in _FIELDS.items()
}


class ModelRecord(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    nodes: list[Union[_CustomRecord, *_RECORDS.values()]]  # type: ignore[valid-type]
    outputs: dict[str, Stored]
    writes: dict[str, Stored]
    lookahead: Size
    stride: Size
    ranges: dict[str, tuple[Stored, Stored]]
    quantization: Quantization | None
    surplus: int = 0


def to_record(model: Runnable, arrays: ArrayWriter) -> ModelRecord:
    graph = remove_dead_code(model.graph)
    return ModelRecord(
        [_record(node, arrays) for node in graph.nodes],
        {name: arrays.put(cells) for name, cells in graph.outputs.items()},
        {name: arrays.put(cells) for name, cells in graph.writes.items()},
        graph.lookahead,
        graph.stride,
        {name: (arrays.put(low), arrays.put(high)) for name, (low, high) in model.ranges.items()},
        model.quantization,
        graph.surplus,
    )


def from_record(record: ModelRecord, arrays: ArrayReader) -> Runnable:
    graph = nodes.Graph(
        tuple(_node(node, arrays) for node in record.nodes),
        {name: arrays.get(cells, "int64") for name, cells in record.outputs.items()},
        {name: arrays.get(cells, "int64") for name, cells in record.writes.items()},
        record.lookahead,
        record.stride,
        record.surplus,
    )
    check(graph)
    if record.quantization and not all(s > 0 for s in record.quantization.input_scales.values()):
        raise ModelError("an input's scale is not positive")
    ranges = {name: (arrays.get(a), arrays.get(b)) for name, (a, b) in record.ranges.items()}
    return Runnable(graph, ranges, record.quantization)


def _record(node: nodes.Node, arrays: ArrayWriter) -> msgspec.Struct:
    # msgspec omits a default only if it is the same object, and the cache's strings are copies.
    fields: dict[str, Any] = {"layer": node.layer, "dtype": sys.intern(node.dtype)}
    fields["inputs"] = tuple(map(arrays.put, node.inputs))
    if isinstance(node, nodes.Host):
        if not isinstance(layer := node.function, CustomLayer):
            raise ModelError(f"layer {node.layer!r} is a Python function with no registered type")
        return _CustomRecord(
            **fields,
            kind=layer.type,
            name=layer.name,
            attributes=dict(layer.attributes),
            weights={name: arrays.put(array) for name, array in layer.weights.items()},
            constants={place: arrays.put(array) for place, array in layer.constants.items()},
            shapes=layer.shapes,
            width=node.width,
        )
    kind = "Affine" if isinstance(node, nodes.IntegerAffine) else type(node).__name__
    for name, *_ in _FIELDS[kind]:
        value = getattr(node, name, None)
        if isinstance(value, np.ndarray):
            value = arrays.put(value)
        elif name in _FORMULAS and value:
            value = [(t.op, t.dtype, t.args, float(t.value).hex(), t.table) for t in value]
        fields[name] = value
    return _RECORDS[kind](**fields)


def _node(record: _NodeRecord, arrays: ArrayReader) -> nodes.Node:
    fields: dict[str, Any] = {"layer": record.layer, "dtype": record.dtype}
    fields["inputs"] = tuple(arrays.get(cells, "int64") for cells in record.inputs)
    if isinstance(record, _CustomRecord):
        layer = CustomLayer(
            type=record.kind,
            name=record.name,
            attributes=record.attributes,
            weights={name: arrays.get(stored) for name, stored in record.weights.items()},
            constants={place: arrays.get(stored) for place, stored in record.constants.items()},
            shapes=record.shapes,
        )
        layer.check_registered()
        return nodes.Host(**fields, function=layer, width=record.width)
    kind = type(record).__name__
    for name, *_ in _FIELDS[kind]:
        value = getattr(record, name)
        if isinstance(value, Stored):
            fields[name] = arrays.get(value, *_DTYPES.get(name, ()))
        elif value is not None:
            fields[name] = _formula(value) if name in _FORMULAS else value
    integer = kind == "Affine" and "scales" in fields
    make: type[nodes.Node] = nodes.IntegerAffine if integer else getattr(nodes, kind)
    return make(**fields)


def _formula(terms: _Terms) -> Formula:
    try:
        return tuple(Term(*term[:3], float.fromhex(term[3]), term[4]) for term in terms)
    except (ValueError, OverflowError):
        raise ModelError("a formula holds something that is not a number") from None
