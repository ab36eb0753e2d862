"""Tables of settings: merging them, and checking them with errors that say what to write."""

import difflib
import math
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

T = TypeVar("T")

_WORDS = {bool: "bool", int: "int", float: "float", str: "text", list: "a list", dict: "a table"}
_FORMS: dict[type, Any] = {
    bool: inspect.BoolType,
    int: inspect.IntType,
    float: inspect.FloatType,
    str: inspect.StrType,
    list: inspect.CollectionType | inspect.TupleType,
    dict: inspect.DictType | inspect.StructType,
}
_BOUNDS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}


def suggestion(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    close = close or [choice for choice in choices if word and choice.startswith(word.lower())]
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices[:40])}"


def plain(table: Mapping[str, object]) -> Any:
    """Make a Python table as TOML would give it, with no paths, NumPy values or number keys."""

    def convert(value: object) -> object:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        raise ValueError(f"{value!r} cannot be a setting")

    return msgspec.to_builtins(dict(table), str_keys=True, enc_hook=convert)


def merged(base: Any, changes: Any) -> Any:
    """Lay `changes` over `base`. A list's items are changed by number, from 0."""
    if not isinstance(changes, Mapping):
        return changes
    if isinstance(base, list):
        numbered = {str(number): item for number, item in enumerate(base)}
        if wrong := changes.keys() - numbered.keys():
            key = min(wrong)
            raise ValueError(f"{key!r} is set on a list: say which item, as in '0.{key}'")
        return list(merged(numbered, changes).values())
    table = dict(base) if isinstance(base, Mapping) else {}
    return table | {key: merged(table.get(key), value) for key, value in changes.items()}


def overridden(table: Any, settings: Mapping[str, object]) -> Any:
    """Replace the values at some dotted paths, in a copy of `table`."""
    for path, value in settings.items():
        for key in reversed(path.split(".")):
            value = {key: value}
        table = merged(table, value)
    return table


def checked(table: object, kind: type[T], where: str = "") -> T:
    """Make a struct of `table`. Raises ValueError, naming the key under `where`."""
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        # msgspec decides, but says why only in prose. So we look for the fault ourselves.
        faults = _faults(table, inspect.type_info(kind), where)
        raise ValueError(next(faults, _at(where, error))) from None


def typed(table: Mapping[str, object], kinds: Mapping[str, type[T]], where: str) -> T:
    """Make of `table` the struct that its key "type" picks."""
    rest = dict(table)
    name = rest.pop("type", None)
    if name is None:
        raise ValueError(f"the key '{where}.type' is missing: choose from {', '.join(kinds)}")
    if not isinstance(name, str) or name not in kinds:
        raise ValueError(f"{where}.type cannot be {name!r}: {suggestion(str(name), kinds)}")
    return checked(rest, kinds[name], where)


def check_limits(own: object, most: Mapping[str, float], least: Mapping[str, float]) -> None:
    """Raises ValueError if a stream's own settings would take the time of other streams."""
    beyond = [f"raise {key} above {x:,g}" for key, x in most.items() if getattr(own, key) > x]
    beyond += [f"lower {key} below {x:,g}" for key, x in least.items() if getattr(own, key) < x]
    if beyond:
        raise ValueError(
            f"a stream cannot {' or '.join(beyond)}, since that would slow the other streams: "
            "set it when loading the pipeline"
        )


def _faults(value: Any, kind: inspect.Type, key: str) -> Iterator[str]:
    """Yield what keeps a value from being of a type, innermost first."""
    if isinstance(value, msgspec.Struct):  # it has been checked before
        return
    options = kind.types if isinstance(kind, inspect.UnionType) else [kind]
    have = list if isinstance(value, tuple) else type(value)
    fitting = [t for t in options if _form(t) is have or (_form(t), have) == (float, int)]
    if not fitting:
        wanted = [_WORDS[form] for t in options if (form := _form(t))]
        if wanted and not (value is None and inspect.NoneType() in options):
            yield _at(key, f"expected {' or '.join(wanted)}, got {_WORDS.get(have, repr(value))}")
        return
    match kind := fitting[0]:
        case inspect.StructType():
            yield from _table_faults(value, kind, f"{key}." if key else "")
            try:
                msgspec.convert(value, kind.cls)
            except msgspec.ValidationError as error:  # each key is sound, but not all together
                yield _at(key, error)
        case inspect.DictType():
            for name, item in value.items():
                yield from _faults(item, kind.value_type, f"{key}.{name}")
        case inspect.TupleType():
            if len(value) != len(kind.item_types):
                yield f"{key}: expected a list of length {len(kind.item_types)}, got {len(value)}"
            for number, (item, own) in enumerate(zip(value, kind.item_types, strict=False)):
                yield from _faults(item, own, f"{key}.{number}")
        case inspect.CollectionType():
            least, most = kind.min_length or 0, kind.max_length or math.inf
            if not least <= len(value) <= most:
                yield f"{key}: expected a list of length {least} to {most}, got {len(value)}"
            for number, item in enumerate(value):
                yield from _faults(item, kind.item_type, f"{key}.{number}")
        case inspect.LiteralType() if value not in kind.values:
            yield f"{key} cannot be {value!r}: {suggestion(str(value), map(str, kind.values))}"
        case inspect.StrType(pattern=str(pattern)) if not re.search(pattern, value):
            yield f"{key}: expected text that matches {pattern}"
        case inspect.IntType() | inspect.FloatType():
            for test, sign in _BOUNDS.items():
                bound = getattr(kind, test)
                if bound is not None and not getattr(operator, test)(value, bound):
                    yield f"{key}: expected {_WORDS[_form(kind)]} {sign} {bound}, got {value}"


def _table_faults(table: dict[str, Any], kind: inspect.StructType, prefix: str) -> Iterator[str]:
    fields = {each.encode_name: each for each in kind.fields}
    for name, value in table.items():
        if name in fields:
            yield from _faults(value, fields[name].type, prefix + name)
        elif kind.forbid_unknown_fields:
            fix = suggestion(name, fields) if fields else "it takes no settings"
            yield f"unknown key '{prefix}{name}': {fix}"
    for name, each in fields.items():
        if each.required and name not in table:
            yield f"the key '{prefix}{name}' is missing"


def _form(kind: inspect.Type) -> Any:
    """Give the class in which TOML gives a value of this type, if there is one."""
    if isinstance(kind, inspect.LiteralType):
        return type(kind.values[0])
    return next((form for form, types in _FORMS.items() if isinstance(kind, types)), None)


def _at(key: str, problem: object) -> str:
    return f"{key}: {problem}" if key else str(problem)


def toml_fault(error: ValueError) -> str:
    """Say what is wrong with a TOML file. A bad escape is nearly always a path from Windows."""
    if str(error).startswith(("Unescaped", "Invalid hex", "Escaped")):
        return f"not valid TOML: {error}: put a path with backslashes in single quotes"
    return f"not valid TOML: {error}"
