"""These check what callers give the engine, so that native code sees only what is safe."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.backend import RingView
from voxloom.engine.graph.cells import Array, Shape

FLOAT32 = np.dtype(np.float32)


def positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return int(value)


def slots(given: Sequence[int] | Array, available: int) -> tuple[Array, set[int]]:
    """Check slot numbers, and give them as a new array and as a set."""
    array = _integers("slots", given)
    numbers = array.tolist()
    distinct = set(numbers)
    if numbers and (min(numbers) < 0 or max(numbers) >= available):
        wrong = next(slot for slot in numbers if not 0 <= slot < available)
        raise ValueError(f"there is no slot {wrong}: this engine has slots 0 to {available - 1}")
    if len(distinct) != len(numbers):
        raise ValueError(f"slot {np.bincount(array).argmax()} is given more than once")
    return array, distinct


def counts(given: Sequence[int] | Array, streams: int) -> Array:
    array = _integers("counts", given)
    if len(array) != streams or ((array < 0) | (array >= 1 << 31)).any():
        raise ValueError(f"counts must be {streams} numbers of frames, one for each slot")
    return array


class InputChecker:
    """This checks a model's inputs, and gives them in its order as float32 with contiguous rows."""

    def __init__(self, shapes: Mapping[str, Shape], scales: Mapping[str, float]) -> None:
        self.shapes, self._scales = shapes, scales
        self._forms = [(name, (shape, (math.prod(shape),))) for name, shape in shapes.items()]

    def checked(self, given: Mapping[str, ArrayLike], count: int | None) -> list[Array]:
        """Each input must have `count` rows or, if that is None, as many as the first."""
        if type(given) is not dict and not isinstance(given, Mapping):
            raise TypeError(f"inputs must be a dict with the keys {list(self.shapes)}")
        if given.keys() != self.shapes.keys():
            raise ValueError(f"the model's inputs are {list(self.shapes)}, not {list(given)}")
        arrays = []
        for name, forms in self._forms:
            array = np.asarray(given[name])
            if array.dtype is not FLOAT32 or not (array.flags.c_contiguous or _flat_rows(array)):
                if name in self._scales and array.dtype == np.int16:
                    array = array / self._scales[name]
                array = _converted(f"input {name!r}", array, FLOAT32)
            shape = array.shape
            if not shape or shape[1:] not in forms:
                raise ValueError(
                    f"input {name!r} has shape {shape}: give rows of shape {forms[0]}, "
                    f"or flat rows of {forms[1][0]}"
                )
            if count is not None and shape[0] != count:
                raise ValueError(f"input {name!r} has {shape[0]} rows, but {count} are needed")
            count = shape[0]
            arrays.append(array)
        return arrays


def state(
    memories: Mapping[str, Array | RingView], given: Mapping[str, ArrayLike]
) -> dict[str, Array]:
    """Check one slot's new values for some of these `(slots, *shape)` memories."""
    if not isinstance(given, Mapping):
        raise TypeError(f"state must be a dict with keys from {list(memories)}")
    values = {}
    for name, value in given.items():
        if name not in memories:
            raise ValueError(f"the model has no state {name!r}: it has {list(memories)}")
        shape = memories[name].shape[1:]
        array = _converted(f"state {name!r}", np.asarray(value), memories[name].dtype)
        if array.shape not in (shape, (math.prod(shape),)):
            raise ValueError(f"state {name!r} has shape {shape}, not {array.shape}")
        values[name] = array.reshape(shape)
    return values


def _flat_rows(array: Array) -> bool:
    """Say whether each row is contiguous. Rows may overlap, as windows on audio do."""
    return array.ndim == 2 and array.strides[1] == array.itemsize


def _integers(name: str, given: Sequence[int] | Array) -> Array:
    array = np.asarray(given)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a list of whole numbers, not {given!r}")
    return array.astype(np.int64)


def _converted(what: str, array: Array, dtype: np.dtype[np.generic]) -> Array:
    if array.dtype.kind != dtype.kind:  # int16 samples taken for floats would be 32,768 too loud
        raise TypeError(f"{what} is {array.dtype}, but the model takes {dtype}")
    with np.errstate(over="ignore"):
        return np.array(array, dtype, order="C")
