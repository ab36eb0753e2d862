"""Finding what would start afresh at every step, because a time axis was given a fixed length."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.lowering import streaming
from voxloom.engine.formats.lowering.inputs import SettledInputs
from voxloom.engine.formats.lowering.walk import Walk
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.operators.body import ParsedModel, every_op
from voxloom.engine.operators.call import Call, Macro
from voxloom.engine.operators.networks import SLIDING, window_of
from voxloom.engine.operators.recurrent import CELLS, initial_states

MAX_AXES = 8  # open axes that are followed through a model, to see if they are time

_SPANNING = {*CELLS, *SLIDING, "Loop", "Scan"}


class MeasuringWalk(Walk):
    """Notes the lengths that recurrences and padding span, by the name of each op."""

    def __init__(self, source: ParsedModel) -> None:
        super().__init__(source)
        self.stateless = Counter[str]()  # steps of the recurrences that start from constants
        self.padded = Counter[str]()  # lengths of the axes that are padded

    def lower(self, call: Call) -> list[Any]:
        results, name, kind = super().lower(call), str(call.op), call.type
        if kind in CELLS and any(isinstance(x, np.ndarray) for x in initial_states(call)):
            self.stateless[name] += call[0].shape[call.attribute("layout", 0)]
        elif kind in SLIDING:
            window = window_of(call)
            axes = zip(call[0].shape[2:], window.before, window.after, strict=True)
            self.padded[name] += sum(length for length, before, after in axes if before or after)
        elif kind == "Pad":
            sizes = zip(call[0].shape, results[0].shape, strict=True)
            self.padded[name] += sum(length for length, padded in sizes if padded > length)
        return results


def check(
    walk: MeasuringWalk, graph: Graph, inputs: SettledInputs, given: Mapping[str, object]
) -> None:
    """Refuse the graph if an op restarts along an open axis. `given` holds the caller's shapes."""
    source, outputs = walk.source, list(graph.outputs)
    bodies = [source.body, *(function.body for function in source.functions.values())]
    ops = [op for body in bodies for op in every_op(body.ops)]
    if not any(isinstance(op, Macro) or op.type in _SPANNING for op in ops):
        return
    # A model that keeps a state was made for steps, so it may mean to pad or loop within one.
    suspects = walk.stateless + (Counter() if graph.memories else walk.padded + walk.rounds)
    for time in inputs.pinned[:MAX_AXES]:
        found, followed = _along(source, inputs, time, outputs)
        if not (found or followed) and suspects and given.keys() & time:
            longer = _spans_when_longer(source, inputs, time, outputs)
            found = [name for name, span in suspects.items() if longer[name] > span]
        if found:
            listed = ", ".join(f'"{name}": {axis}' for name, axis in time.items())
            raise ModelError(
                f"{found[0]} runs along an open axis that has been given a fixed length, so it "
                f"would start afresh at every step. If that axis is time, pass time={{{listed}}}. "
                "If each step is a window of its own, pass separate_windows=True"
            )


def _along(
    source: ParsedModel, inputs: SettledInputs, time: dict[str, int], outputs: Sequence[str]
) -> tuple[list[str], bool]:
    """Stream the axis as far as possible. Return the ops that restart, and whether all streamed."""
    shapes = dict(inputs.shapes)
    for name, axis in time.items():
        shapes[name] = (*shapes[name][:axis], 1, *shapes[name][axis + 1 :])
    walk, followed = streaming.StreamingWalk(source), False
    with contextlib.suppress(ModelError):
        streaming.follow(walk, inputs._replace(shapes=shapes, time=time), outputs)
        followed = True
    return [*map(str, walk.restarting)], followed


def _spans_when_longer(
    source: ParsedModel, inputs: SettledInputs, time: dict[str, int], outputs: Sequence[str]
) -> Counter[str]:
    """Measure each op with a longer axis. This needs no op to be streamable."""
    shapes = dict(inputs.shapes)
    for name, axis in time.items():
        length = shapes[name][axis]
        longer = length * (2 if length > 8 else 8)  # enough to show after a stride
        shapes[name] = (*shapes[name][:axis], longer, *shapes[name][axis + 1 :])
    walk = MeasuringWalk(source)
    try:
        walk.main({**walk.declare(shapes), **inputs.constants}, outputs)
    except ModelError:  # The model takes no other length, so it was made for one window.
        return Counter()
    return walk.stateless + walk.padded + walk.rounds
