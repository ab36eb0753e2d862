"""Resize, by the nearest element or by straight lines."""

from collections.abc import Callable

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph import limits
from voxloom.engine.graph.cells import Array
from voxloom.engine.operators.call import Call, Value, axis_of, lowers

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}


def _by_axis(call: Call, position: int) -> dict[int, float]:
    rank = call[0].ndim
    axes = [axis_of(axis, rank) for axis in call.attribute("axes", range(rank))]
    return dict(zip(axes, call.constant(position).tolist(), strict=True))


def scales(call: Call) -> dict[int, float]:
    if not call.has(3):
        return _by_axis(call, 2)
    return {axis: size / call[0].shape[axis] for axis, size in _by_axis(call, 3).items()}


@lowers("Resize")
def _resize(call: Call) -> Value:
    x, mode = call.tensor(), call.attribute("mode", "nearest")
    stretches = call.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    if mode not in ("nearest", "linear") or call.attribute("antialias", 0) or not stretches:
        raise ModelError("only plain nearest and linear resizing are supported")
    for axis, scale in scales(call).items():
        old = x.shape[axis]
        new = int(_by_axis(call, 3)[axis] if call.has(3) else np.float32(old * scale))
        limits.check_size((new, x.size // old))
        places = np.clip(_places(call, old, new, scale), 0, old - 1)
        if mode == "nearest":
            rule = call.attribute("nearest_mode", "round_prefer_floor")
            if rule == "simple":  # ONNX Runtime's rule before opset 11
                rule = "ceil" if scale < 1 else "floor"
            x = x.move(np.take, _ROUNDINGS[rule](places).astype(int), axis)
        elif scale != 1:
            low, high = (x.move(np.take, f(places).astype(int), axis) for f in (np.floor, np.ceil))
            x = low + (high - low) * (places % 1).reshape(-1, *[1] * (x.ndim - axis - 1))
    return x


def _places(call: Call, old: int, new: int, scale: float) -> Array:
    """Find where on the old axis each element of the new one lies."""
    steps = np.arange(new, dtype=np.float32)  # as other runtimes have it, which decides ties
    match call.attribute("coordinate_transformation_mode", "half_pixel"):
        case "pytorch_half_pixel" | "align_corners" if new == 1:
            return steps
        case "half_pixel" | "pytorch_half_pixel":
            return (steps + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return (steps + 0.5) / scale - 0.5 + (old - new / scale) / 2
        case "align_corners":
            return steps * (old - 1) / (new - 1)
        case "asymmetric":
            return steps / scale
        case other:
            raise ModelError(f"coordinate mode {other!r} is not supported")
