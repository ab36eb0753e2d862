"""This is the dynamic affine for interleaved streams, each of which is rounded in its own lane.

Nothing is transposed: a cell of every stream makes a vector, and each weight is broadcast.
"""

import numpy as np

from voxloom.engine.codegen.abi import Kernel, KernelCall, KernelFunction
from voxloom.engine.codegen.ir import F32, I32, Fields, Value, Variable
from voxloom.engine.codegen.kernels import arithmetic
from voxloom.engine.codegen.kernels.dynamic import AHEAD, Range, Rounding
from voxloom.engine.codegen.layout import StepLayout, tiled
from voxloom.engine.codegen.maths import activated
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.formula import Formula
from voxloom.engine.graph.nodes import DynamicAffine
from voxloom.engine.structs import Struct

_ARGUMENTS = Struct("rows outputs cells sources* constants* weights* result workspace")
_TALLEST = 12  # outputs in a tile


def dynamic_lanes(
    f: KernelFunction, lanes: int, per_cell: int, height: int, activation: Formula | None
) -> None:
    a, width = f.arguments.record(_ARGUMENTS), f.target.width
    packed, parts = f.scratch.at(a.workspace), range(0, lanes, width)
    add = arithmetic.add_bytes if per_cell == 4 else arithmetic.BYTE_PAIRS.add
    cells, outputs = a.cells, a.outputs
    with f.loop(0, a.rows) as row:
        roundings = [_pack(f, a, row, lanes, lane, per_cell) for lane in parts]
        result = f.scratch.at(a.result + row * outputs * (4 * lanes))
        with f.loop(0, outputs, height) as first:
            weights, constants = a.weights.at(first * cells * 4), a.constants.at(first * 12)
            totals = (constants.item(3 * o, I32).splat(width) for o in range(height))
            sums = [[Variable(each.lowest * total) for each in roundings] for total in totals]
            with f.loop(0, cells) as cell:
                xs = [packed.item(cell * lanes + lane, I32.times(width)) for lane in parts]
                (own := weights.at(cell * (4 * height))).at(AHEAD).prefetch()
                for w, output in zip(own.fields(*[I32] * height), sums, strict=True):
                    for x, total in zip(xs, output, strict=True):
                        total.value = add(total.value, x, w.splat(width))
            place = result.at(first.min(outputs - height) * (4 * lanes))
            for o, output in enumerate(sums):
                scale, bias = (x.splat(width) for x in constants.at(12 * o + 4).fields(F32, F32))
                for lane, total, each in zip(parts, output, roundings, strict=True):
                    y = total.value.convert("sitofp", F32) * scale * each.step + bias
                    place.put(o * lanes + lane, activated(y, activation))


def _pack(
    f: KernelFunction, a: Fields, row: Value, lanes: int, lane: int, per_cell: int
) -> Rounding:
    """Round a row of one vector of streams, and store its cells in the workspace."""
    width, cells, bits = f.target.width, a.cells, 32 // per_cell
    sources, packed = a.sources.at(row * cells * (4 * per_cell)), f.scratch.at(a.workspace)

    def read(cell: Value) -> list[Value]:
        offsets = sources.at(cell * (4 * per_cell)).fields(*[I32] * per_cell)
        return [f.scratch.at(offset).item(lane, F32.times(width)) for offset in offsets]

    found = Range(f, width)
    with f.loop(0, cells) as cell:
        for x in read(cell):
            found.include(x)
    rounding = found.rounding(per_cell, width, per_lane=True)
    with f.loop(0, cells) as cell:
        whole, *others = (rounding.steps(x) & ((1 << bits) - 1) for x in read(cell))
        for i, steps in enumerate(others, 1):
            whole |= steps << bits * i
        packed.put(cell * lanes + lane, whole)
    return rounding


def lower(layout: StepLayout, number: int, node: DynamicAffine) -> list[KernelCall]:
    (groups, rows, outputs), target, lanes = node.shape, layout.target, layout.lanes
    per_cell = 4 if arithmetic.multiplies_bytes(target, target.width) else 2
    vectors, spare = lanes // target.width, -node.weights.shape[2] % per_cell
    height = min((target.registers - vectors - 2) // vectors, _TALLEST, outputs)
    tiles = tiled(outputs, height)

    def in_tiles() -> Array:
        weights = np.pad(node.weights, ((0, 0), (0, 0), (0, spare))).astype(f"i{4 // per_cell}")
        return layout.table(np.ascontiguousarray(weights).view(np.int32)[:, tiles].swapaxes(2, 3))

    weights = layout.weights.in_order(node, "lanes", in_tiles)
    sources = layout.address(np.pad(node.inputs[0], ((0, 0), (0, 0), (0, spare)), "edge"))
    totals = node.weights.sum(axis=2, dtype=np.int32).view(np.float32)
    constants = np.stack([totals, node.scales, node.bias], axis=2).view(np.int32)[:, tiles]
    kernel, calls = Kernel(dynamic_lanes, (lanes, per_cell, height, node.activation)), []
    for group in range(groups):
        arguments = _ARGUMENTS.words(
            rows=rows,
            outputs=outputs,
            cells=weights.shape[2],
            sources=layout.table(sources[group]),
            constants=layout.table(constants[group]),
            weights=weights[group],
            result=layout.start(number) + group * rows * outputs * 4 * lanes,
            workspace=layout.workspace(weights.shape[2] * 4 * lanes),
        )
        calls.append(KernelCall(kernel, tuple(arguments)))
    return calls
