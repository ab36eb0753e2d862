"""From a graph to the list of calls that makes one step."""

import numpy as np

from voxloom.engine.codegen import batch
from voxloom.engine.codegen.kernels import affine, elementwise, host, lone, reduce, transfer
from voxloom.engine.codegen.layout import Call, Layout
from voxloom.engine.errors import ModelError
from voxloom.engine.graph.formula import FLOAT
from voxloom.engine.graph.limits import MAX_INPUT
from voxloom.engine.graph.nodes import Affine, Constant, Host, Input, Map, Memory, Node, Reduce
from voxloom.engine.runtime.backend import offsets

_FINITE = float(np.finfo(np.float32).max)


def lower(layout: Layout, unwanted: str | None = None) -> list[Call]:
    """The output named `unwanted` is checked, but not stored."""
    graph = layout.graph
    if layout.size >= 1 << 31:  # tables hold int32 offsets
        raise ModelError(f"the model is too large: a batch needs {layout.size:,} bytes at once")
    memories = {name: batch.Port(0, batch.SLOTS, at) for name, at in offsets(graph)[0].items()}
    inputs = {name: batch.Port(i, batch.ROWS) for i, name in enumerate(graph.inputs, 1)}

    def call(number: int, node: Node) -> Call:
        match node:
            case Input():
                return transfer.lower_load(layout, number, inputs[node.name], MAX_INPUT)
            case Memory():
                return transfer.lower_load(layout, number, memories[node.name], None)
            case Affine() if layout.lanes == layout.streams == 1 and lone.suits(layout, node):
                return lone.lower(layout, number, node)
            case Affine():
                return affine.lower(layout, number, node)
            case Map() | Constant():
                return elementwise.lower(layout, number, node)
            case Reduce():
                return reduce.lower(layout, number, node)
            case Host():
                return host.lower(layout, number, node)
        raise TypeError(f"no kernel for {type(node).__name__}")

    calls = [call(number, graph.nodes[number]) for number in layout.plan.buffers]
    for i, (name, cells) in enumerate(graph.outputs.items(), 1 + len(inputs)):
        port = None if name == unwanted else batch.Port(i, batch.ROWS)
        calls.append(transfer.lower_store(layout, cells, port, _FINITE))
    for name, memory in graph.memories.items():
        limit = _FINITE if memory.dtype == FLOAT else None
        calls.append(transfer.lower_store(layout, graph.writes[name], memories[name], limit))
    return calls


def lower_alone(layout: Layout, few: list[Call]) -> list[Call]:
    """The calls for one stream, given those that `lower` made for a few, most of which serve."""
    calls = list(few)
    for i, number in enumerate(layout.plan.buffers):
        if isinstance(node := layout.graph.nodes[number], Affine) and lone.suits(layout, node):
            calls[i] = lone.lower(layout, number, node)
    return calls
