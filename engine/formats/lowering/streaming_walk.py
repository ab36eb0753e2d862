"""Lowering a whole-sequence graph for one frame, while following its time axis."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from voxloom.engine.formats.lowering.walk import Walk
from voxloom.engine.operators.body import Body, Op, ParsedModel
from voxloom.engine.operators.call import LOWERINGS, Call, Value, is_whole
from voxloom.engine.operators.recurrent import CELLS, initial_states
from voxloom.engine.operators.streaming import axes, lengths, moves, sliding
from voxloom.engine.operators.streaming.history import History
from voxloom.engine.operators.streaming.lengths import NeedsLength, array_of, symbolic
from voxloom.engine.operators.streaming.recurrences import Recurrences
from voxloom.engine.operators.streaming.values import (
    NO_PADDING,
    Ending,
    Latest,
    Stream,
    Timed,
    framed,
    is_plain,
    needs_future,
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
    def __init__(self, source: ParsedModel, flushed: bool = False) -> None:
        super().__init__(source)
        self.history = History(self.b, flushed)
        self.recurrences = Recurrences(self.history, super().lower)
        self.forgetful: list[Op] = []  # ops that would start afresh if time were cut into steps

    def lower(self, call: Call) -> list[Any]:
        folded = call.op.type == "If" and isinstance(call[0], np.ndarray)
        if call.op.bodies and not folded:
            call = _sealed(call)
        if call.op.type == "CastLike" and isinstance(like := call.inputs[1], Timed):
            call = replace(call, inputs=[call.inputs[0], _sample(like.frame)])
        if all(map(is_plain, call.inputs)):
            return super().lower(call)
        if any(isinstance(x, Stream) for x in call.inputs):
            return self._on_streams(call)
        try:
            return self._on_the_rest(call)
        except NeedsLength:
            if call.op.bodies:
                raise
            return [Ending(f"{call.op} needs the length of the sequence")] * len(call.op.outputs)

    def _on_the_rest(self, call: Call) -> list[Any]:
        """An op on lengths, or on what the end of the sequence gives."""
        for x in call.inputs:
            if isinstance(x, Ending):
                if call.op.bodies:
                    raise needs_future(f"depends on the end, as {x.reason}")
                return [x] * len(call.op.outputs)
        if not any(isinstance(x, Latest) for x in call.inputs):
            fills = call.op.type in ("ConstantOfShape", "Expand")
            makes_stream = fills and symbolic(call.inputs[-1])
            return [moves.expand(call)] if makes_stream else lengths.compute(call)
        if any(map(symbolic, call.inputs)):
            raise NeedsLength
        call, lead = self._aligned(call)
        return [
            y if isinstance(y, np.ndarray) else replace(lead, frame=y) for y in self._frame(call)
        ]

    def _on_streams(self, call: Call) -> list[Any]:
        kind, first = call.op.type, call.inputs[0]
        for x in call.inputs:
            if isinstance(x, Ending):
                raise needs_future(f"depends on the end, as {x.reason}")
            if isinstance(x, Latest):
                raise needs_future("combines the last frame with earlier ones")
        if kind == "Shape":
            part = slice(call.attribute("start", 0), call.attribute("end", None))
            return [array_of(first.full_shape[part])]
        if kind == "Size":
            return [array_of(math.prod(first.full_shape))]
        if self._forgets(call):
            self.forgetful.append(call.op)
        if kind in sliding.TYPES:
            return [sliding.lower(self.history, call)]
        if not _keeps_padding(call):
            call = replace(call, inputs=[self._unpadded(call, x) for x in call.inputs])

        if kind in _MOVES:
            return [_MOVES[kind](call)]
        if kind == "Gather" and isinstance(first, Stream) and call.axis(0) == first.axis:
            return [moves.last_frame(call.inputs[0], call)]
        streams = [x for x in call.inputs if isinstance(x, Stream)]
        if kind == "Concat" and call.axis() == streams[0].axis:
            return [moves.join(call)]
        if kind in CELLS:
            return self.recurrences.cell(self._aligned(call)[0])
        if any(map(symbolic, call.inputs)):
            raise NeedsLength
        if kind == "Scan":
            return self.recurrences.scan(self._aligned(call)[0])
        if kind not in axes.RULES:
            raise unsupported("works on the sequence")
        if kind == "Squeeze" and not call.integers("axes", 1, None):
            ones = [axis for axis, n in enumerate(first.full_shape) if n == 1]
            if not ones:
                return [first]
            call = replace(call, inputs=[first, np.array(ones)])
        axis = axes.RULES[kind](call)
        call, lead = self._aligned(call)
        return [replace(lead, frame=y, axis=axis % y.ndim) for y in self._frame(call)]

    def _frame(self, call: Call) -> list[Value]:
        return super().lower(framed(call))

    def _unpadded(self, call: Call, x: Any) -> Any:
        return self.history.settled(call.op.name, x) if isinstance(x, Stream) else x

    def _aligned(self, call: Call) -> tuple[Call, Any]:
        """The call with its inputs on one clock, and one of those inputs."""
        timed = self.history.aligned(call.op.name, [x for x in call.inputs if isinstance(x, Timed)])
        rest = iter(timed)
        inputs = [next(rest) if isinstance(x, Timed) else x for x in call.inputs]
        return replace(call, inputs=inputs), timed[0]

    @staticmethod
    def _forgets(call: Call) -> bool:
        """Whether this is a stateless recurrence or a padded convolution, along time."""
        kind, x = call.op.type, call.inputs[0]
        if kind == "Scan":
            initial = call.inputs[: -call.attribute("num_scan_inputs")]
        elif kind in CELLS and isinstance(x, Stream) and x.axis == call.attribute("layout", 0):
            initial = initial_states(call)
        elif kind in sliding.TYPES and isinstance(x, Stream) and x.axis > 1:
            return (x.padding, sliding.own_padding(call)) != (NO_PADDING, NO_PADDING)
        else:
            return False
        return any(isinstance(state, np.ndarray) for state in initial)


def _keeps_padding(call: Call) -> bool:
    """Whether the op would leave the padding of its input as it is, so that it can wait."""
    x, *others = call.inputs
    if call.op.type not in ("Cast", "Clip") or not isinstance(x, Stream):
        return call.op.type in ("Identity", "Squeeze", "Transpose", "Unsqueeze")
    if not all(bound is None or isinstance(bound, np.ndarray) for bound in others):
        return False
    fill = np.array(x.padding.fill or 0, np.float32)
    return bool(np.all(LOWERINGS[call.op.type](replace(call, inputs=[fill, *others])) == fill))


def _sample(value: Value) -> Value:
    """A scalar of the value's type."""
    return np.zeros((), np.int64 if is_whole(value) else np.float32)


def _sealed(call: Call) -> Call:
    """The call, refusing a body that reaches out for the sequence."""

    def run(body: Body, values: Sequence[Value]) -> list[Value]:
        results = call.run(body, values)
        if not all(map(is_plain, results)):
            raise unsupported("reads the whole sequence inside its body")
        return results

    return replace(call, run=run)
