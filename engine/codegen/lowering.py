"""Lowering turns a graph into the list of kernel calls that makes one step."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from voxloom.engine.codegen.abi import RECORDS, Kernel, KernelCall
from voxloom.engine.codegen.kernels import affine, elementwise, gather, gemv, host, product, reduce
from voxloom.engine.codegen.kernels.transfer import count_steps, lower_load, lower_store, whole_row
from voxloom.engine.codegen.layout import StepLayout
from voxloom.engine.errors import ModelError
from voxloom.engine.graph import nodes
from voxloom.engine.graph.cells import cells_of
from voxloom.engine.graph.formula import FLOAT
from voxloom.engine.graph.limits import MAX_INPUT

_FINITE = float(np.finfo(np.float32).max)


class LoweredStep(NamedTuple):
    calls: list[KernelCall]
    stride: int  # bytes of scratch from one separate stream to the next
    size: int  # bytes of scratch in all


def lower(layout: StepLayout, unwanted: str | None = None) -> LoweredStep:
    """Lower every node, and then the stores. The output named `unwanted` is only checked."""
    if layout.size >= 1 << 31:  # tables hold int32 offsets
        raise ModelError(f"the model is too large: a batch needs {layout.size:,} bytes at once")
    calls = [
        call._replace(layer=layout.graph.nodes[number].layer)
        for number in layout.plan.buffers
        for call in _lower_node(layout, number)
    ]
    return LoweredStep([*calls, *_lower_stores(layout, unwanted)], layout.stride, layout.size)


def _lower_node(layout: StepLayout, number: int) -> list[KernelCall]:
    match node := layout.graph.nodes[number]:
        case nodes.Input():
            port = 1 + list(layout.graph.inputs).index(node.name)
            row = whole_row(cells_of(number, node.size // node.across))
            return [lower_load(layout, row, port, MAX_INPUT, node.across)]
        case nodes.Memory():
            return [lower_load(layout, x, RECORDS, None) for x in layout.records.loads[number]]
        case nodes.Affine() if layout.lanes == layout.streams == 1 and gemv.suits(layout, node):
            return [gemv.lower(layout, number, node)]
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


def _lower_stores(layout: StepLayout, unwanted: str | None) -> Iterator[KernelCall]:
    graph, records = layout.graph, layout.records
    for port, (name, cells) in enumerate(graph.outputs.items(), 1 + len(graph.inputs)):
        yield lower_store(layout, whole_row(cells), None if name == unwanted else port, _FINITE)
    for number, stores in records.stores.items():
        limit = _FINITE if graph.nodes[number].dtype == FLOAT else None
        yield from (lower_store(layout, copies, RECORDS, limit) for copies in stores)
    if records.has_rings:
        yield KernelCall(Kernel(count_steps), (records.steps,), batched=True)
