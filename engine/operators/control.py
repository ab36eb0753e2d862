"""Branches and loops. A step has no control flow, so they are folded or unrolled."""

from collections.abc import Sequence

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import limits
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.operators.call import Call, Value, lowers, move, typed_like

MAX_ROUNDS = 10_000


@lowers("If")
def _branch(call: Call) -> list[Value]:
    test, bodies = call[0], [call.attribute("then_branch"), call.attribute("else_branch")]
    if not isinstance(test, Tensor):
        return call.run(bodies[0 if test.item() else 1], [])
    results = []
    for yes, no in zip(*(call.run(body, []) for body in bodies), strict=True):
        if yes.shape != no.shape:
            raise ModelError(
                f"its branches give shapes {yes.shape} and {no.shape}, so its condition must be "
                "known when the model is loaded: fix the input behind it with constants="
            )
        results.append(typed_like(yes, call.b.where(test.reshape(), yes, no)))
    return results


def _stacked(call: Call, parts: Sequence[Value], axis: int = 0) -> Value:
    limits.check_size([sum(part.size for part in parts)])
    return typed_like(parts[0], call.together(parts, lambda *arrays: np.stack(arrays, axis)))


def check_rounds(count: int) -> None:
    if not 0 < count <= MAX_ROUNDS:
        raise ModelError(f"a loop inside one step must run from 1 to {MAX_ROUNDS:,} times")


@lowers("Loop")
def _loop(call: Call) -> list[Value]:
    most = call.constant(0).item() if call.has(0) else None
    going: Value = call.constant(1) if call.has(1) else np.array(True)
    carried = [call[position] for position in range(2, len(call.inputs))]
    rounds: list[list[Value]] = []
    if most is not None and not call.has(1) and most > MAX_ROUNDS:
        check_rounds(most)
    while most is None or len(rounds) < most:
        if isinstance(going, Tensor):
            raise ModelError("when it stops depends on the data; only a fixed count is supported")
        if not going.item():
            break
        check_rounds(len(rounds) + 1)
        test, *rest = call.run(call.attribute("body"), [np.array(len(rounds)), going, *carried])
        going = test if call.has(1) else going
        carried = rest[: len(carried)]
        rounds.append(rest[len(carried) :])
    if len(call.op.outputs) > len(carried):
        check_rounds(len(rounds))
    return [*carried, *(_stacked(call, parts) for parts in zip(*rounds, strict=True))]


def scan_settings(call: Call, side: str, count: int) -> list[tuple[int, int]]:
    """Read the axis and the step, 1 or -1, of each scanned "input" or "output"."""
    axes = call.attribute(f"scan_{side}_axes", [0] * count)
    backward = call.attribute(f"scan_{side}_directions", [0] * count)
    return [(axis, -1 if back else 1) for axis, back in zip(axes, backward, strict=True)]


@lowers("Scan")
def _scan(call: Call) -> list[Value]:
    count = call.attribute("num_scan_inputs")
    if not 0 < count <= len(call.inputs):
        raise ModelError(f"it cannot scan {count} of its {len(call.inputs)} inputs")
    carried, scanned = call.values[:-count], call.values[-count:]
    sequences = [
        (x, move(x, np.moveaxis, axis, 0)[::step])
        for x, (axis, step) in zip(scanned, scan_settings(call, "input", count), strict=True)
    ]
    lengths = {frames.shape[0] for _, frames in sequences}
    if len(lengths) > 1:
        raise ModelError(f"its sequences differ in length: {sorted(lengths)}")
    check_rounds(*lengths)
    rounds = []
    for frame in range(*lengths):
        current = [typed_like(x, frames[frame, ...]) for x, frames in sequences]
        results = call.run(call.attribute("body"), [*carried, *current])
        carried = results[: len(carried)]
        rounds.append(results[len(carried) :])
    settings = scan_settings(call, "output", len(rounds[0]))
    outputs = zip(zip(*rounds, strict=True), settings, strict=True)
    return [*carried, *(_stacked(call, parts[::step], axis) for parts, (axis, step) in outputs)]
