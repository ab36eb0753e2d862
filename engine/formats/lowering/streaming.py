"""`time=`: a model that takes a whole sequence, turned into one that takes a frame a step.

The walk follows the time axis from op to op. Whatever it cannot show to be exact, it refuses.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.lowering.inputs import SettledInputs
from voxloom.engine.formats.lowering.walk import Walk
from voxloom.engine.formats.options import Options
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.graph.cells import Cells
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.graph.timing import EVERY_STEP
from voxloom.engine.operators.body import Body, Op, ParsedModel
from voxloom.engine.operators.call import LOWERINGS, Call, Value, is_whole
from voxloom.engine.operators.networks import SLIDING
from voxloom.engine.operators.recurrent import CELLS, initial_states
from voxloom.engine.operators.streaming import axes, moves
from voxloom.engine.operators.streaming.delays import DelayLines, own_padding, slide_along_time
from voxloom.engine.operators.streaming.recurrences import Recurrences
from voxloom.engine.operators.streaming.values import (
    NO_PADDING,
    Ending,
    Latest,
    Length,
    NeedsLength,
    Series,
    Timed,
    array_of,
    compute_lengths,
    framed,
    is_plain,
    needs_future,
    symbolic,
    unsupported,
)

_MOVES = {
    "Expand": moves.expand,
    "Flatten": moves.reshape,
    "Pad": moves.pad,
    "Reshape": moves.reshape,
    "Slice": moves.cut,
}


class StreamingWalk(Walk):
    """Lowers each op for one frame. Its values may be series, lengths and last frames."""

    def __init__(self, source: ParsedModel, flushed: bool = False) -> None:
        super().__init__(source)
        self.delays = DelayLines(self.b, flushed)
        self.recurrences = Recurrences(self.delays, super().lower)
        self.restarting: list[Op] = []  # ops that would start afresh if time were cut into steps

    def lower(self, call: Call) -> list[Any]:
        folded = call.type == "If" and isinstance(call[0], np.ndarray)
        if call.op.bodies and not folded:
            call = _sealed(call)
        if call.type == "CastLike" and isinstance(like := call.inputs[1], Timed):
            sample = np.zeros((), np.int64 if is_whole(like.frame) else np.float32)
            call = replace(call, inputs=[call.inputs[0], sample])
        if all(map(is_plain, call.inputs)):
            return super().lower(call)
        has_series = any(isinstance(x, Series) for x in call.inputs)
        for x in call.inputs:
            if isinstance(x, Ending):
                if has_series or call.op.bodies:
                    raise needs_future(f"depends on the end, as {x.reason}")
                return [x] * len(call.op.outputs)
        if has_series:
            return self._on_series(call)
        try:
            return self._without_series(call)
        except NeedsLength:
            if call.op.bodies:
                raise
            return [Ending(f"{call.op} needs the length of the sequence")] * len(call.op.outputs)

    def _without_series(self, call: Call) -> list[Any]:
        """Lower an op on lengths, or on what the end of the sequence gives."""
        if not any(isinstance(x, Latest) for x in call.inputs):
            fills = call.type in ("ConstantOfShape", "Expand")
            makes_series = fills and symbolic(call.inputs[-1])
            return [moves.expand(call)] if makes_series else compute_lengths(call)
        if any(map(symbolic, call.inputs)):
            raise NeedsLength
        call, lead = self.delays.aligned(call)
        results = super().lower(framed(call))
        return [y if isinstance(y, np.ndarray) else replace(lead, frame=y) for y in results]

    def _on_series(self, call: Call) -> list[Any]:
        kind, first = call.type, call.inputs[0]
        if any(isinstance(x, Latest) for x in call.inputs):
            raise needs_future("combines the last frame with earlier ones")
        if kind == "Shape":
            part = slice(call.attribute("start", 0), call.attribute("end", None))
            return [array_of(first.full_shape[part])]
        if kind == "Size":
            return [array_of(math.prod(first.full_shape))]
        if _restarts(call):
            self.restarting.append(call.op)
        if kind in SLIDING:
            return [slide_along_time(self.delays, call)]
        if not _keeps_padding(call):
            call = replace(call, inputs=[self.delays.settled(call.op.name, x) for x in call.inputs])

        if kind in _MOVES:
            return [_MOVES[kind](call)]
        if kind == "Gather" and isinstance(first, Series) and call.axis(0) == first.axis:
            return [moves.last_frame(call.inputs[0], call)]
        series = [x for x in call.inputs if isinstance(x, Series)]
        if kind == "Concat" and call.axis() == series[0].axis:
            return [moves.join(call)]
        if kind in CELLS:
            return self.recurrences.cell(self.delays.aligned(call)[0])
        if any(map(symbolic, call.inputs)):
            raise NeedsLength
        if kind == "Scan":
            return self.recurrences.scan(self.delays.aligned(call)[0])
        if kind not in axes.RULES:
            raise unsupported("works on the sequence")
        if kind == "Squeeze" and not call.setting("axes", 1, None):
            ones = [axis for axis, n in enumerate(first.full_shape) if n == 1]
            if not ones:
                return [first]
            call = replace(call, inputs=[first, np.array(ones)])
        axis = axes.RULES[kind](call)
        call, lead = self.delays.aligned(call)
        return [replace(lead, frame=y, axis=axis % y.ndim) for y in super().lower(framed(call))]


def _restarts(call: Call) -> bool:
    """Whether this is a stateless recurrence or a padded convolution, along time."""
    kind, x = call.type, call.inputs[0]
    if kind == "Scan":
        initial = call.inputs[: -call.attribute("num_scan_inputs")]
    elif kind in CELLS and isinstance(x, Series) and x.axis == call.attribute("layout", 0):
        initial = initial_states(call)
    elif kind in SLIDING and isinstance(x, Series) and x.axis > 1:
        return (x.padding, own_padding(call)) != (NO_PADDING, NO_PADDING)
    else:
        return False
    return any(isinstance(state, np.ndarray) for state in initial)


def _keeps_padding(call: Call) -> bool:
    """Whether the op would leave the padding of its input as it is, so that it can wait."""
    x, *others = call.inputs
    if call.type not in ("Cast", "Clip") or not isinstance(x, Series):
        return call.type in ("Identity", "Squeeze", "Transpose", "Unsqueeze")
    if not all(bound is None or isinstance(bound, np.ndarray) for bound in others):
        return False
    fill = np.array(x.padding.fill or 0, np.float32)
    return bool(np.all(LOWERINGS[call.type](replace(call, inputs=[fill, *others])) == fill))


def _sealed(call: Call) -> Call:
    """Make the call refuse a body that reaches out for the sequence."""

    def run(body: Body, values: Sequence[Value]) -> list[Value]:
        results = call.run(body, values)
        if not all(map(is_plain, results)):
            raise unsupported("reads the whole sequence inside its body")
        return results

    return replace(call, run=run)


def build(source: ParsedModel, inputs: SettledInputs, options: Options) -> Graph:
    # Only a graph whose flush takes steps pays for watching for the end.
    graph = _build(StreamingWalk(source), inputs, options)
    return _build(StreamingWalk(source, flushed=True), inputs, options) if graph.tail else graph


def follow(
    walk: StreamingWalk, inputs: SettledInputs, outputs: Sequence[str]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Walk the model. Return the inputs that have no time axis, and the values of the outputs."""
    fed = walk.declare(inputs.shapes)
    for name in fed:
        walk.delays.timeline.unique(name)  # no memory may take the name of a state
    series = {name: Series(fed[name], Length(), EVERY_STEP, n) for name, n in inputs.time.items()}
    values = walk.main({**fed, **series, **inputs.constants}, outputs)
    return {name: x for name, x in fed.items() if name not in series}, values


def _build(walk: StreamingWalk, inputs: SettledInputs, options: Options) -> Graph:
    names, delays = options.outputs or walk.source.body.outputs, walk.delays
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
            timed[name] = delays.ending_in_time(name, delays.settled(name, _checked(name, x)))
    if len({x.length for x in timed.values()}) > 1:
        raise ModelError("the outputs have different numbers of frames: choose some with outputs=")
    latest = max(timed.values(), key=lambda x: x.clock)
    clock = latest.clock._replace(surplus=latest.end - latest.clock.delay)
    if (clock.delay or clock.end) and (loose := others.keys() - states.keys()):
        raise ModelError(
            f"the model looks ahead, so input {min(loose)!r}, which has no time axis, "
            "must be fixed with constants="
        )
    frames = {name: delays.delayed(name, x, latest.clock).frame for name, x in timed.items()}
    return delays.timeline.finish({name: walk.b.tensor(x) for name, x in frames.items()}, clock)


def _is_final(x: Any) -> bool:
    return isinstance(x, Latest) and isinstance(x.frame, Tensor)


def _per_frame(outputs: Mapping[str, Any], finals: Sequence[Cells]) -> dict[str, Any]:
    """Drop the final states and caches that exporters add, unless there is nothing else."""
    held = np.concatenate([np.zeros(0, np.int64), *(cells.ravel() for cells in finals)])

    def is_state(x: Any) -> bool:
        return _is_final(x) and bool(np.isin(x.frame.cells, held).all())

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
        if not (name in found and _is_final(x) and np.array_equal(x.frame.cells.flat, found[name])):
            raise ModelError(
                f"with time=, a state goes into a recurrence and comes out of it, "
                f"which {name!r} and {output!r} do not"
            )
