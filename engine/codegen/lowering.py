"""From a graph to the list of calls that makes one step."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from voxloom.engine.codegen import abi as batch
from voxloom.engine.codegen.kernels import (
    affine,
    elementwise,
    gather,
    host,
    product,
    reduce,
    transfer,
)
from voxloom.engine.codegen.kernels import gemv as lone
from voxloom.engine.codegen.layout import Call, Kernel, Layout
from voxloom.engine.errors import ModelError
from voxloom.engine.graph import nodes
from voxloom.engine.graph.cells import cells_of
from voxloom.engine.graph.formula import FLOAT
from voxloom.engine.graph.limits import MAX_INPUT

_FINITE = float(np.finfo(np.float32).max)


class Step(NamedTuple):
    calls: list[Call]
    layers: list[str | None]  # for which each call works; None for the stores
    stride: int  # bytes of scratch from one stream to the next, if they lie apart
    size: int  # bytes of scratch in all


def lower(layout: Layout, unwanted: str | None = None) -> Step:
    """The output named `unwanted` is checked, but not stored."""
    if layout.size >= 1 << 31:  # tables hold int32 offsets
        raise ModelError(f"the model is too large: a batch needs {layout.size:,} bytes at once")
    graph = layout.graph
    work = [(call, graph.nodes[n].layer) for n in layout.plan.buffers for call in _node(layout, n)]
    stores = list(_stores(layout, unwanted))
    calls = [*(call for call, _ in work), *stores]
    layers = [*(layer for _, layer in work), *[None] * len(stores)]
    return Step(calls, layers, layout.stride, layout.size)


def _node(layout: Layout, number: int) -> list[Call]:
    match node := layout.graph.nodes[number]:
        case nodes.Input():
            port = batch.Port(1 + list(layout.graph.inputs).index(node.name), batch.ROWS)
            row = transfer.whole(cells_of(number, node.size // node.across))
            return [transfer.lower_load(layout, row, port, MAX_INPUT, node.across)]
        case nodes.Memory():
            loads = layout.records.loads[number]
            return [transfer.lower_load(layout, runs, batch.RECORDS, None) for runs in loads]
        case nodes.Affine() if layout.lanes == layout.streams == 1 and lone.suits(layout, node):
            return [lone.lower(layout, number, node)]
        case nodes.Affine():
            return [affine.lower(layout, number, node)]
        case nodes.Product():
            return [product.lower(layout, number, node)]
        case nodes.Gather():
            return [gather.lower(layout, number, node)]
        case nodes.Map() | nodes.Constant():
            return [elementwise.lower(layout, number, node)]
        case nodes.Reduce():
            return [reduce.lower(layout, number, node)]
        case nodes.Host():
            return [host.lower(layout, number, node)]
    raise TypeError(f"no kernel for {type(node).__name__}")


def _stores(layout: Layout, unwanted: str | None) -> Iterator[Call]:
    graph, records = layout.graph, layout.records
    for i, (name, cells) in enumerate(graph.outputs.items(), 1 + len(graph.inputs)):
        port = None if name == unwanted else batch.Port(i, batch.ROWS)
        yield transfer.lower_store(layout, transfer.whole(cells), port, _FINITE)
    for number, stores in records.stores.items():
        limit = _FINITE if graph.nodes[number].dtype == FLOAT else None
        yield from (transfer.lower_store(layout, runs, batch.RECORDS, limit) for runs in stores)
    if records.turns:
        yield Call(Kernel(transfer.count_steps, ()), (records.steps,), takes_all=True)
