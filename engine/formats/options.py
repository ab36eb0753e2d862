"""What a caller of `load` says about a model, checked once for every importer."""

import difflib
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.cells import Array, Shape

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    shapes: dict[str, Shape]
    constants: dict[str, Array]
    states: dict[str, str] | None  # None: infer them
    time: dict[str, int]
    outputs: tuple[str, ...] | None  # None: the file's own
    separate_windows: bool = False
    in_float: bool = False  # whether layers that the file stores in 8 bits get float weights

    @classmethod
    def checked(
        cls,
        shapes: Any,
        constants: Any,
        states: Any,
        time: Any,
        outputs: Any,
        separate_windows: Any,
    ) -> "Options":
        if isinstance(outputs, str):
            outputs = [outputs]
        listed = isinstance(outputs, Sequence) and all(isinstance(name, str) for name in outputs)
        if outputs is not None and not (listed and outputs):
            raise ModelError(f"outputs must be a list of one or more names, not {outputs!r}")
        if not isinstance(separate_windows, bool):
            raise ModelError(f"separate_windows must be True or False, not {separate_windows!r}")
        return cls(
            _table("shapes", shapes, _shape, "a shape of positive whole numbers"),
            _table("constants", constants, _numbers, "a number or an array of numbers"),
            None if states is None else _table("states", states, _name, "an output's name"),
            _table("time", time, operator.index, "an axis's number"),
            None if outputs is None else tuple(dict.fromkeys(outputs)),
            separate_windows,
        )


def check_names(option: str, given: Iterable[str], kind: str, known: Collection[str]) -> None:
    """Refuse a name that the model does not have, and say which it does."""
    for name in given:
        if name not in known:
            near = list(known) if len(known) <= 12 else difflib.get_close_matches(name, known, 5)
            hint = f"; the model has {', '.join(map(repr, near))}" if near else ""
            raise ModelError(f"{option} names {name!r}, which is no {kind}{hint}")


def _table(option: str, given: Any, convert: Callable[[Any], T], wanted: str) -> dict[str, T]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ModelError(f"{option} must map each input's name to {wanted}, not be {given!r}")
    table = {}
    for name, value in given.items():
        try:
            table[name] = convert(value)
        except (TypeError, ValueError):
            raise ModelError(f"{option}[{name!r}] must be {wanted}, not {value!r}") from None
    return table


def _shape(value: Any) -> Shape:
    shape = tuple(map(operator.index, value))
    if any(dim < 1 for dim in shape):
        raise ValueError
    return shape


def _numbers(value: Any) -> Array:
    array = np.array(value)
    if array.dtype.kind not in "biuf":
        raise TypeError
    return array


def _name(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value
