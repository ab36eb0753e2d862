"""`time=`: a model that takes a whole sequence, turned into one that takes a frame a step.

The walk follows the time axis from op to op. Whatever it cannot show to be exact, it refuses.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.lowering.inputs import Inputs
from voxloom.engine.formats.lowering.stepwise import declare
from voxloom.engine.formats.lowering.streaming_walk import StreamingWalk
from voxloom.engine.formats.options import Options
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.graph.cells import Cells
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.graph.timing import EVERY_STEP
from voxloom.engine.operators.body import ParsedModel
from voxloom.engine.operators.streaming.lengths import Length, symbolic
from voxloom.engine.operators.streaming.values import Ending, Latest, Stream, Timed


def build(source: ParsedModel, inputs: Inputs, options: Options) -> Graph:
    # Only a graph whose flush takes steps pays for watching for the end.
    graph = _build(StreamingWalk(source), inputs, options)
    return _build(StreamingWalk(source, flushed=True), inputs, options) if graph.tail else graph


def follow(
    walk: StreamingWalk, inputs: Inputs, outputs: Sequence[str]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The inputs that have no time axis, and the values of the outputs."""
    fed = declare(walk, inputs.shapes)
    for name in fed:
        walk.history.timeline.unique(name)  # no memory may take the name of a state
    streams = {name: Stream(fed[name], Length(), EVERY_STEP, n) for name, n in inputs.time.items()}
    values = walk.main({**fed, **streams, **inputs.constants}, outputs)
    return {name: x for name, x in fed.items() if name not in streams}, values


def _build(walk: StreamingWalk, inputs: Inputs, options: Options) -> Graph:
    names, history = options.outputs or walk.source.body.outputs, walk.history
    wanted = dict.fromkeys([*names, *(options.states or {}).values()])
    others, values = follow(walk, inputs, list(wanted))
    states = walk.recurrences.adopt(others)
    if options.states is not None:
        _check_states(options.states, states, values)

    outputs = {name: values[name] for name in names}
    if options.outputs is None:
        outputs = _per_frame(outputs, walk.recurrences.finals)
    timed: dict[str, Timed] = {}
    for name, x in outputs.items():
        with walk.b.layer(name):
            x = history.settled(name, x) if isinstance(x, Stream) else x
            timed[name] = history.ending_in_time(name, _checked(name, x))
    if len({x.length for x in timed.values()}) > 1:
        raise ModelError("the outputs have different numbers of frames: choose some with outputs=")
    latest = max(timed.values(), key=lambda x: x.clock)
    clock = latest.clock._replace(surplus=latest.end - latest.clock.delay)
    if (clock.delay or clock.end) and (loose := others.keys() - states.keys()):
        raise ModelError(
            f"the model looks ahead, so input {min(loose)!r}, which has no time axis, "
            "must be fixed with constants="
        )
    frames = {name: history.delayed(name, x, latest.clock).frame for name, x in timed.items()}
    return history.timeline.finish({name: walk.b.tensor(x) for name, x in frames.items()}, clock)


def _per_frame(outputs: Mapping[str, Any], finals: Sequence[Cells]) -> dict[str, Any]:
    """Without the final states and caches that exporters add, unless there is nothing else."""
    held = np.concatenate([np.zeros(0, np.int64), *(cells.ravel() for cells in finals)])

    def is_state(x: Any) -> bool:
        final = isinstance(x, Latest) and isinstance(x.frame, Tensor)
        return final and bool(np.isin(x.frame.cells, held).all())

    timed = {name: x for name, x in outputs.items() if isinstance(x, Timed)}
    return {name: x for name, x in timed.items() if not is_state(x)} or timed or dict(outputs)


def _checked(name: str, x: Any) -> Timed:
    if isinstance(x, Ending):
        raise ModelError(f"output {name!r} needs the unbounded future: {x.reason}")
    if not isinstance(x, Timed):
        fault = "is the length of the sequence" if symbolic(x) else "does not depend on time"
        raise ModelError(f"output {name!r} {fault}")
    return x


def _check_states(
    given: Mapping[str, str], found: Mapping[str, Cells], values: Mapping[str, Any]
) -> None:
    for name in found.keys() - given.keys():
        raise ModelError(f"a recurrence starts from input {name!r}: name it in states or constants")
    for name, output in given.items():
        x = values[output]
        cells = (
            x.frame.cells.ravel() if isinstance(x, Latest) and isinstance(x.frame, Tensor) else ()
        )
        if name not in found or not np.array_equal(cells, found[name]):
            raise ModelError(
                f"with time=, a state goes into a recurrence and comes out of it, "
                f"which {name!r} and {output!r} do not"
            )
