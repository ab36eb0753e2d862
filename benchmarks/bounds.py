"""The two things that bound this core's speed: its arithmetic, and its reading of memory."""

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from benchmarks.timing import race
from voxloom.engine import Model
from voxloom.engine.codegen import ir, jit
from voxloom.engine.codegen.arena import LINE, aligned
from voxloom.engine.codegen.kernels.arithmetic import Arithmetic, of
from voxloom.engine.codegen.target import host
from voxloom.engine.graph.cells import node_of
from voxloom.engine.graph.nodes import Affine, Graph, IntegerAffine, Memory, weight_bytes
from voxloom.engine.passes.grouping import group_frames

_SUMS, _ROUNDS = 12, 20_000  # enough independent sums to hide every CPU's latency
_RUNS = 4  # places that are read side by side, which is quicker than one
_READ = 16 << 20  # bytes in a call, at least


def of_step(model: Model, streams: int) -> dict[str, float]:
    """The least seconds a frame, if a step reads its weights and its streams' state just once."""
    graphs = model.schedule.phases or [model.schedule.whole]
    read = sum(weight_bytes(graph.nodes) + streams * _state_read(graph) for graph in graphs)
    return {"arithmetic": _arithmetic(model), "memory": _reading(read // len(graphs)) / streams}


def of_file(model: Model) -> dict[str, float]:
    """A recurrence reads its weights for every frame, and other layers once for a frame group."""
    graphs, lanes = model.schedule.phases or [model.schedule.whole], host().lanes
    read = sum(x.weights.nbytes for x in group_frames(graphs, lanes).nodes if isinstance(x, Affine))
    return {"arithmetic": _arithmetic(model), "memory": _reading(read // (lanes * len(graphs)))}


def flops(like: IntegerAffine | None = None) -> float:
    """Operations a second, from multiply-adds in the registers: of floats, or like a node's."""
    kind = of(like, host()) if like else Arithmetic()
    taken = _timed(_sums, (kind,), LINE * (_SUMS + kind.together), _ROUNDS)
    return _SUMS * host().width * 2 * kind.together * (like.per_cell if like else 1) / taken


def _arithmetic(model: Model) -> float:
    integer = (node for node in model.graph.nodes if isinstance(node, IntegerAffine))
    return model.schedule.operations / flops(max(integer, key=lambda x: x.per_cell, default=None))


def _state_read(graph: Graph) -> int:
    cells = np.unique(np.concatenate([[0], *(x.ravel() for n in graph.nodes for x in n.inputs)]))
    return 4 * int(np.array([isinstance(n, Memory) for n in graph.nodes])[node_of(cells)].sum())


def _reading(size: int) -> float:
    """Seconds for so many bytes, from whichever cache they fit in."""
    size += LINE * _RUNS - size % (LINE * _RUNS)
    return _timed(_reads, (), size, -(-_READ // size))


def _sums(f: ir.Function, kind: Arithmetic) -> None:
    (data, _, rounds), vector = f.parameters, kind.input.times(f.target.width)
    loaded = data.fields(*[vector] * (_SUMS + kind.together))
    sums, factors = [ir.Variable(start) for start in loaded[:_SUMS]], loaded[_SUMS:]
    with f.loop(0, rounds):
        for total in sums:
            total.value = kind.add_cells(total.value, factors, [total.value] * kind.together)
    for i, total in enumerate(sums):
        data.put(i * vector.lanes, total.value)


def _reads(f: ir.Function) -> None:
    (data, size, rounds), vector = f.parameters, ir.I32.times(f.target.width)
    run, sums = size // _RUNS, [ir.Variable(f.constant(vector, 0)) for _ in range(_RUNS)]
    with f.loop(0, rounds):
        with f.loop(0, run, LINE) as offset:
            for i, total in enumerate(sums):
                for x in data.at(run * i + offset).fields(*[vector] * (LINE // vector.size)):
                    total.value ^= x
        for i, total in enumerate(sums):
            data.put(i * vector.lanes, total.value)


def _timed(
    write: Callable[..., None], options: tuple[object, ...], size: int, rounds: int
) -> float:
    """Seconds a round of a function of some memory, its size and a number of rounds."""
    write(f := ir.Function("bound", host(), [ir.POINTER, ir.I64, ir.I64]), *options)
    library, memory = jit.Library(ir.module([f]), host()), aligned(size)
    memory[:] = 0  # so that each page is a real one
    code = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *[ctypes.c_int64] * 2)(library.address(f.name))
    return race({0: functools.partial(code, memory.ctypes.data, size, rounds)}, 0.1)[0] / rounds
