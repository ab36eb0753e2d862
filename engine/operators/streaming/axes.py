"""Where the time axis goes in an operator that treats each frame alone.

A rule returns the time axis of the result, or refuses. An operator without a rule is refused.
"""

from collections.abc import Callable
from types import ModuleType

from voxloom.engine.operators import elementwise, networks, reductions, resize, spectral
from voxloom.engine.operators.call import LOWERINGS, Call, axis_of, registrar
from voxloom.engine.operators.streaming.values import Series, needs_future, only_series, unsupported

RULES: dict[str, Callable[[Call], int]] = {}
_rule = registrar(RULES)


def _lowered_by(module: ModuleType) -> set[str]:
    return {kind for kind, lowering in LOWERINGS.items() if lowering.__module__ == module.__name__}


@_rule(*_lowered_by(elementwise))
def _broadcast(call: Call) -> int:
    """All series must have time on one axis, counted from the back, and nothing else vary there."""
    places = {(x.axis - x.ndim, x.rows) for x in call.inputs if isinstance(x, Series)}
    if len(places) > 1:
        raise needs_future("combines every frame with every other")
    axis, _ = places.pop()
    for x in call.inputs:
        if x is not None and not isinstance(x, Series) and x.ndim >= -axis and x.shape[axis] != 1:
            raise unsupported(f"has an operand of the fixed length {x.shape[axis]} along time")
    return axis


@_rule("MatMul")
def _matmul(call: Call) -> int:
    x, y = call.inputs
    x_axis, y_axis = (v.axis - v.ndim if isinstance(v, Series) else None for v in (x, y))
    if x_axis == -1 or y_axis == -min(y.ndim, 2):
        raise needs_future("sums over time")
    if (x_axis, y_axis) == (-2, None):
        return -1 if y.ndim == 1 else -2
    if (x_axis, y_axis) == (None, -1):
        return -1
    return _broadcast(call) + int(min(x.ndim, y.ndim) == 1)


@_rule("Gemm")
def _gemm(call: Call) -> int:
    x, y = call.inputs[:2]
    if isinstance(y, Series) or not isinstance(x, Series):
        raise unsupported("has time in its second matrix or its bias alone")
    axis = x.axis - x.ndim
    if call.attribute("transA", 0) and x.ndim > 1:
        axis = {-1: -2, -2: -1}.get(axis, axis)
    if axis == -1:
        raise needs_future("sums over time")
    if isinstance(bias := call.get(2), Series):
        fits = (bias.axis - bias.ndim, bias.rows) == (axis, x.rows)
    else:
        fits = bias is None or bias.ndim < -axis or bias.shape[axis] == 1
    if not fits:
        raise unsupported("has a bias that does not keep time with its input")
    return axis


@_rule("Einsum")
def _einsum(call: Call) -> int:
    terms, result = networks.subscripts(call)
    named = list(zip(terms, call.inputs, strict=True))
    letters = [term[x.axis] for term, x in named if isinstance(x, Series)]
    if len(set(letters)) > 1 or letters[0] not in result:
        raise needs_future("combines frames from all over the sequence")
    if sum(letters[0] in term for term in terms) > len(letters):
        raise unsupported("has an operand of a fixed length along time")
    return result.index(letters[0])


@_rule(*_lowered_by(reductions) - {"BatchNormalization"})
def _reduce(call: Call) -> int:
    x, axes = only_series(call), reductions.spanned(call)
    if x.axis in axes:
        if call.type == "CumSum":
            raise unsupported("accumulates over time")
        raise needs_future("combines all the frames of the sequence")
    if call.type in ("LayerNormalization", "RMSNormalization"):
        return _broadcast(call)
    if call.type == "InstanceNormalization" and x.axis == 1:
        raise unsupported("has time on its channel axis")
    return x.axis if call.attribute("keepdims", 1) else x.axis - sum(n < x.axis for n in axes)


def _apart_from(call: Call, axis: int, fault: str) -> int:
    x = only_series(call)
    if x.axis == axis:
        raise unsupported(fault)
    return x.axis


@_rule("BatchNormalization")
def _batch_norm(call: Call) -> int:
    return _apart_from(call, 1, "has time on its channel axis")


@_rule("QuantizeLinear", "DequantizeLinear")
def _quantise(call: Call) -> int:
    x = only_series(call)
    if call[1].size == 1:
        return x.axis
    return _apart_from(call, call.axis(1), "has a scale for each frame")


@_rule("Split")
def _split(call: Call) -> int:
    return _apart_from(call, call.axis(0), "splits the time axis")


@_rule("SplitToSequence")
def _split_to_sequence(call: Call) -> int:
    time = _apart_from(call, call.axis(0), "unrolls time into a fixed number of frames")
    dropped = not call.has(1) and not call.attribute("keepdims", 1)
    return time + 1 - int(dropped and call.axis(0) < time)


@_rule("SequenceAt")
def _sequence_at(call: Call) -> int:
    return _apart_from(call, 0, "picks frames by their number") - 1


@_rule("DFT")
def _dft(call: Call) -> int:
    _apart_from(call, call[0].ndim - 1, "has time on its last axis")
    return _apart_from(call, spectral.transformed_axis(call), "transforms the time axis")


@_rule("Tile")
def _tile(call: Call) -> int:
    x = only_series(call)
    if call.constant(1)[x.axis] != 1:
        raise needs_future("repeats the sequence")
    return x.axis


@_rule("Resize")
def _resize(call: Call) -> int:
    x = only_series(call)
    if call.has(3) or resize.scales(call).get(x.axis, 1) != 1:
        raise unsupported("resizes time, or to a fixed shape")
    return x.axis


@_rule("Transpose")
def _transpose(call: Call) -> int:
    x = only_series(call)
    order = call.attribute("perm", range(x.ndim)[::-1])
    return [axis_of(axis, x.ndim) for axis in order].index(x.axis)


@_rule("Squeeze")
def _squeeze(call: Call) -> int:
    x = only_series(call)
    axes = [axis_of(axis, x.ndim) for axis in call.setting("axes", 1)]
    if x.axis in axes:
        raise unsupported("drops the time axis, as a model made for one frame does")
    return x.axis - sum(axis < x.axis for axis in axes)


@_rule("Unsqueeze")
def _unsqueeze(call: Call) -> int:
    x, axes = only_series(call), call.setting("axes", 1)
    rank = x.ndim + len(axes)
    added = {axis_of(axis, rank) for axis in axes}
    return [axis for axis in range(rank) if axis not in added][x.axis]


@_rule("Concat")
def _concat(call: Call) -> int:
    if not all(isinstance(x, Series) for x in call.inputs):
        raise unsupported("joins the sequence to a tensor of a fixed length")
    return _broadcast(call)


@_rule("Gather")
def _gather(call: Call) -> int:
    (x, indices), axis = call.inputs, call.axis(0)
    if not isinstance(x, Series):
        return int(axis + indices.axis)
    time = _apart_from(call, axis, "picks frames by their number")
    return time if time < axis else time + call[1].ndim - 1
