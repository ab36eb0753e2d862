"""The model's inputs: their shapes, their time axes, and which are constants."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.options import Options, check_names
from voxloom.engine.graph import limits
from voxloom.engine.graph.cells import Array, Shape
from voxloom.engine.operators.body import Body, Op, ValueInfo

BATCH = re.compile(r"(?i).*batch.*|b|bs|n|(n|num)_?streams?")
_UNNAMED = re.compile(r"(?i)|\?|none|unk_*\d*|[su]\d+|.*_(dim|dynamic_axes)_?\d+")


class SettledInputs(NamedTuple):
    shapes: dict[str, Shape]  # of those that are fed or are states; a time axis has length 1
    constants: dict[str, Array]
    time: dict[str, int]
    pinned: list[dict[str, int]]  # each open axis that could be time, as `time=` would name it


def settle_inputs(
    body: Body, ops: Sequence[Op], wanted: Sequence[str], options: Options
) -> SettledInputs:
    """Fix every input that is read, or say in one message all that the caller has to pass."""
    ports = {port.name: port for port in body.inputs}
    fed = {name: port for name, port in ports.items() if name not in body.weights}
    check_names("constants", options.constants, "input", ports)
    for option in "shapes", "time", "states":
        names = getattr(options, option) or ()
        check_names(option, names, "input", fed)
        for name in options.constants.keys() & names:
            raise ModelError(f"input {name!r} is in both constants and {option}")
    constants = {name: _constant(ports[name], x) for name, x in options.constants.items()}
    read = {*wanted, *(name for op in ops for name in op.reads)}
    read |= {*options.time, *(options.states or ())}
    # With the file's own outputs, its callers feed every input, read or not.
    live = [p for p in fed.values() if p.name not in constants]
    live = [p for p in live if p.name in read or (options.outputs is None and not _is_setting(p))]

    time = {name: _time_axis(fed[name], axis, options) for name, axis in options.time.items()}
    named: dict[int | str, int] = {}  # a name stands for one length throughout the model
    for name, shape in options.shapes.items():
        _check_fit("shapes", fed[name], shape, time.get(name))
        named.update((d, n) for d, n in zip(fed[name].dims or (), shape, strict=False) if d)

    shapes: dict[str, Shape] = {}
    pinned: dict[object, dict[str, int]] = {}
    open_shapes: dict[str, list[int | str]] = {}
    for port in live:
        if port.dtype is None:
            raise ModelError(f"input {port.name!r} is not a tensor of real numbers")
        dims = list(options.shapes.get(port.name) or _guess(port, port is live[0], named))
        if port.name in time:
            dims[time[port.name]] = 1
        if any(isinstance(dim, str) for dim in dims):
            open_shapes[port.name] = dims
            continue
        shapes[port.name] = tuple(map(int, dims))
        for axis, dim in enumerate(port.dims or [""] * len(dims)):
            if isinstance(dim, str) and not BATCH.fullmatch(dim):
                pinned.setdefault(dim or (port.name, axis), {})[port.name] = axis
    given = {*options.shapes, *(options.states or ())}
    settings = [port.name for port in live if _is_setting(port) and port.name not in given]
    if open_shapes or settings:
        raise ModelError(_request(open_shapes, settings, bool(time)))
    return SettledInputs(shapes, constants, time, list(pinned.values()))


def _is_setting(port: ValueInfo) -> bool:
    """A lone integer, such as a sample rate, is a setting far more often than a signal."""
    return port.dtype is not None and port.dtype.kind != "f" and port.dims == ()


def _guess(port: ValueInfo, first: bool, named: Mapping[int | str, int]) -> list[int | str]:
    """Guess the shape, with 1 for a batch axis and a name for any other that is open."""
    if port.dims is None:
        return ["..."]
    dims = [named.get(dim, dim) if isinstance(dim, str) else dim for dim in port.dims]
    alone = sum(isinstance(dim, str) for dim in port.dims) == 1
    for axis, dim in enumerate(dims):
        if isinstance(dim, str):
            # Recurrent states have their batch axis second, after layers or directions.
            usual = axis < len(dims) - 1 and (axis == 0 or (axis == 1 and alone and not first))
            batch = BATCH.fullmatch(dim) or (usual and _UNNAMED.fullmatch(dim))
            dims[axis] = 1 if batch else dim or "?"
    return dims


def _request(shapes: Mapping[str, Sequence[int | str]], settings: list[str], timed: bool) -> str:
    asks = []
    if shapes:
        listed = (f'"{name}": {_written(dims)}' for name, dims in shapes.items())
        asks.append(f"shapes={{{', '.join(listed)}}} with one step's length for each open axis")
    if settings:
        listed = (f'"{name}": ...' for name in settings)
        asks.append(f"constants={{{', '.join(listed)}}}")
    message = f"the file leaves some things open: pass {', and '.join(asks)}"
    for name, dims in shapes.items():
        axes = [axis for axis, dim in enumerate(dims) if isinstance(dim, str) and dim != "..."]
        if len(axes) == 1 and not timed:
            hint = f'time={{"{name}": {axes[0]}}}'
            return f"{message}. If the model takes a whole sequence, pass {hint} for that axis"
    return message


def _written(dims: Sequence[int | str]) -> str:
    return f"({', '.join(str(dim or '?') for dim in dims)}{',' * (len(dims) == 1)})"


def _check_fit(option: str, port: ValueInfo, shape: Shape, free: int | None = None) -> None:
    if port.dims is not None and (
        len(shape) != len(port.dims)
        or any(
            isinstance(dim, int) and dim != n and axis != free
            for axis, (dim, n) in enumerate(zip(port.dims, shape, strict=True))
        )
    ):
        given = f"{option} gives {port.name!r} the shape {shape}"
        raise ModelError(f"{given}, but the file says {_written(port.dims)}")


def _constant(port: ValueInfo, value: Array) -> Array:
    """Convert a value to the input's type. A single number fills the input's shape."""
    typed = value.astype(port.dtype or value.dtype)
    if typed.dtype.kind != "f" and not np.array_equal(typed, value):
        raise ModelError(f"constants[{port.name!r}] does not fit the input's type, {typed.dtype}")
    if not value.ndim and port.dims:
        shape = [dim if isinstance(dim, int) else 1 for dim in port.dims]
        limits.check_size(shape)
        return np.full(shape, typed)
    _check_fit("constants", port, value.shape)
    return typed


def _time_axis(port: ValueInfo, axis: int, options: Options) -> int:
    dims = options.shapes.get(port.name, port.dims)
    if dims is None:
        raise ModelError(f"the file gives {port.name!r} no rank: pass shapes= as well as time=")
    if not -len(dims) <= axis < len(dims):
        raise ModelError(f"time names axis {axis} of {port.name!r}, of shape {_written(dims)}")
    return axis % len(dims)
