"""Lowering turns a graph into the list of kernel calls that makes one step."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from voxloom.engine.codegen.abi import RECORDS, Kernel, KernelCall
from voxloom.engine.codegen.kernels import (
    affine,
    depthwise,
    dynamic,
    dynamic_lanes,
    elementwise,
    gather,
    gemv,
    host,
    product,
    reduce,
)
from voxloom.engine.codegen.kernels.transfer import count_steps, lower_load, lower_store, whole_row
from voxloom.engine.codegen.layout import StepLayout
from voxloom.engine.errors import ModelError
from voxloom.engine.graph import nodes
from voxloom.engine.graph.cells import cells_of
from voxloom.engine.graph.formula import FLOAT
from voxloom.engine.graph.limits import MAX_INPUT
from voxloom.engine.passes.chaining import Section

_FINITE = float(np.finfo(np.float32).max)


class LoweredStep(NamedTuple):
    calls: list[KernelCall]
    stride: int  # bytes of scratch from one separate stream to the next
    streams: int  # the most that may be separate
    size: int  # bytes of scratch in all


def lower(layout: StepLayout, unwanted: str | None = None) -> LoweredStep:
    """Lower every section, and then the outputs. The one named `unwanted` is only checked."""
    if layout.size >= 1 << 31:  # tables hold int32 offsets
        raise ModelError(f"the model is too large: a batch needs {layout.size:,} bytes at once")
    graph, records, calls = layout.graph, layout.records, list[KernelCall]()
    if records.has_rings:
        calls.append(KernelCall(Kernel(count_steps, (layout.lanes,)), (records.steps,), True))
    for section in records.sections:
        calls += _lower_section(layout, section)
    for port, (name, cells) in enumerate(graph.outputs.items(), 1 + len(graph.inputs)):
        wanted = None if name == unwanted else port
        calls.append(lower_store(layout, whole_row(cells), wanted, _FINITE))
    return LoweredStep(calls, layout.stride, layout.streams, layout.size)


def _lower_section(layout: StepLayout, section: Section) -> Iterator[KernelCall]:
    for number in filter(layout.plan.buffers.__contains__, section.nodes):
        node = layout.graph.nodes[number]
        # Where a chunk's own values outweigh the weights, those are what must stay in the cache.
        light = nodes.weight_bytes([node]) <= 4 * node.size
        in_turn = layout.records.chained and (bool(section.memories) or light)
        for call in _lower_node(layout, number):
            yield call._replace(layer=node.layer, batched=call.batched and not in_turn)
    for number in section.memories:
        limit = _FINITE if layout.graph.nodes[number].dtype == FLOAT else None
        yield from (lower_store(layout, x, RECORDS, limit) for x in layout.records.stores[number])


def _lower_node(layout: StepLayout, number: int) -> list[KernelCall]:
    match node := layout.graph.nodes[number]:
        case nodes.Input():
            port = 1 + list(layout.graph.inputs).index(node.name)
            row = whole_row(cells_of(number, node.size // node.across))
            return [lower_load(layout, row, port, MAX_INPUT, node.across)]
        case nodes.Memory():
            return [lower_load(layout, x, RECORDS, None) for x in layout.records.loads[number]]
        case nodes.DynamicAffine() if layout.lanes > 1:
            return dynamic_lanes.lower(layout, number, node)
        case nodes.DynamicAffine():
            return dynamic.lower(layout, number, node)
        case nodes.Affine() if number in layout.plan.places:
            return [depthwise.lower(layout, number, node)]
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
