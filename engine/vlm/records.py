"""A model as the records of a `.vlm` header. These are the format: add to them, never change."""

import sys
from typing import Any

import msgspec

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


class _Node(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, tag=True):
    layer: str = ""
    inputs: tuple[Stored, ...] = ()
    dtype: str = FLOAT


class Constant(_Node, kw_only=True):
    values: Stored


class Input(_Node, kw_only=True):
    name: str
    shape: Dims


class Memory(_Node, kw_only=True):
    name: str
    initial: Stored


class Affine(_Node, kw_only=True):
    weights: Stored
    bias: Stored
    scales: Stored | None = None  # of an integer affine
    activation: _Terms | None = None


class Map(_Node, kw_only=True):
    formula: _Terms


class Reduce(_Node, kw_only=True):
    op: str


class Product(_Node, kw_only=True):
    """Since version 2, as `Gather` is."""


class Gather(_Node, kw_only=True):
    pass


class Custom(_Node, kw_only=True):
    kind: str
    name: str
    attributes: dict[str, Any]
    weights: dict[str, Stored]
    constants: dict[int, Stored]
    shapes: tuple[Dims, ...]
    width: Size


Record = Constant | Input | Memory | Affine | Map | Reduce | Product | Gather | Custom


class ModelRecord(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    nodes: list[Record]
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


def _record(node: nodes.Node, arrays: ArrayWriter) -> Record:
    put = arrays.put
    # msgspec omits a default only if it is the same object, and the cache's strings are copies.
    common: dict[str, Any] = {"layer": node.layer, "dtype": sys.intern(node.dtype)}
    common["inputs"] = tuple(map(put, node.inputs))
    match node:
        case nodes.Constant():
            return Constant(**common, values=put(node.values))
        case nodes.Input():
            return Input(**common, name=node.name, shape=node.shape)
        case nodes.Memory():
            return Memory(**common, name=node.name, initial=put(node.initial))
        case nodes.Affine():
            return Affine(
                **common,
                weights=put(node.weights),
                bias=put(node.bias),
                scales=put(node.scales) if isinstance(node, nodes.IntegerAffine) else None,
                activation=_terms(node.activation) if node.activation else None,
            )
        case nodes.Map():
            return Map(**common, formula=_terms(node.formula))
        case nodes.Reduce():
            return Reduce(**common, op=node.op)
        case nodes.Product():
            return Product(**common)
        case nodes.Gather():
            return Gather(**common)
        case nodes.Host(function=CustomLayer() as layer):
            return Custom(
                **common,
                kind=layer.type,
                name=layer.name,
                attributes=dict(layer.attributes),
                weights={name: put(array) for name, array in layer.weights.items()},
                constants={place: put(array) for place, array in layer.constants.items()},
                shapes=layer.shapes,
                width=node.width,
            )
    raise ModelError(f"layer {node.layer!r} is a Python function with no registered type")


def _node(record: Record, arrays: ArrayReader) -> nodes.Node:
    get = arrays.get
    common: dict[str, Any] = {"layer": record.layer, "dtype": record.dtype}
    common["inputs"] = tuple(get(cells, "int64") for cells in record.inputs)
    match record:
        case Constant():
            return nodes.Constant(**common, values=get(record.values, FLOAT, INT))
        case Input():
            return nodes.Input(**common, name=record.name, shape=record.shape)
        case Memory():
            return nodes.Memory(**common, name=record.name, initial=get(record.initial, FLOAT, INT))
        case Affine():
            common |= {"weights": get(record.weights), "bias": get(record.bias, FLOAT)}
            common["activation"] = _formula(record.activation) if record.activation else None
            if record.scales is None:
                return nodes.Affine(**common)
            return nodes.IntegerAffine(**common, scales=get(record.scales, FLOAT))
        case Map():
            return nodes.Map(**common, formula=_formula(record.formula))
        case Reduce():
            return nodes.Reduce(**common, op=record.op)
        case Product():
            return nodes.Product(**common)
        case Gather():
            return nodes.Gather(**common)
        case Custom():
            layer = CustomLayer(
                type=record.kind,
                name=record.name,
                attributes=record.attributes,
                weights={name: get(stored) for name, stored in record.weights.items()},
                constants={place: get(stored) for place, stored in record.constants.items()},
                shapes=record.shapes,
            )
            layer.check_registered()
            return nodes.Host(**common, function=layer, width=record.width)


def _terms(formula: Formula) -> _Terms:
    return [(t.op, t.dtype, t.args, float(t.value).hex(), t.table) for t in formula]


def _formula(terms: _Terms) -> Formula:
    try:
        return tuple(Term(*term[:3], float.fromhex(term[3]), term[4]) for term in terms)
    except (ValueError, OverflowError):
        raise ModelError("a formula holds something that is not a number") from None
