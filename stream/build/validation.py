"""Tables of settings: merging them, and checking them with errors that say what to write."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

T = TypeVar("T")

_TOML_WORDS = {"`object`": "a table", "`array`": "a list", "`str`": "text", " | null": ""}


def suggestion(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    close = close or [choice for choice in choices if word and choice.startswith(word.lower())]
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices[:40])}"


def plain(table: Mapping[str, object]) -> Any:
    """A table written in Python, as TOML would give it: no paths, NumPy values or number keys."""

    def convert(value: object) -> object:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        raise ValueError(f"{value!r} cannot be a setting")

    return msgspec.to_builtins(dict(table), str_keys=True, enc_hook=convert)


def merged(base: Any, changes: Any) -> Any:
    """`base` with `changes` laid over it. A list's items are changed by number, from 0."""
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
    """`table` with the values at some dotted paths replaced."""
    for path, value in settings.items():
        for key in reversed(path.split(".")):
            value = {key: value}
        table = merged(table, value)
    return table


def checked(table: object, kind: type[T], where: str = "") -> T:
    """`table` as a struct. Raises ValueError, naming the key under `where`."""
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
    path = path.rstrip("`")
    key, expected = (where + path).lstrip("."), _types_at(kind, path)
    prefix = f"{key}." if key else ""
    if found := re.fullmatch("Object contains unknown field `(.*)`", problem, re.DOTALL):
        names = [each.encode_name for each in _fields(expected)]
        fix = suggestion(found[1], names) if names else "it takes no settings"
        raise ValueError(f"unknown key '{prefix}{found[1]}': {fix}")
    if found := re.fullmatch("Object missing required field `(.*)`", problem):
        raise ValueError(f"the key '{prefix}{found[1]}' is missing")
    if found := re.fullmatch("Invalid enum value '?(.*?)'?", problem):
        words = [str(x) for t in expected if isinstance(t, inspect.LiteralType) for x in t.values]
        raise ValueError(f"{key} cannot be {found[1]!r}: {suggestion(found[1], words)}")
    for word, ours in _TOML_WORDS.items():
        problem = problem.replace(word, ours)
    problem = problem[:1].lower() + problem[1:].replace("`", "")
    raise ValueError(f"{key}: {problem}" if key else problem)


def typed(table: Mapping[str, object], kinds: Mapping[str, type[T]], where: str) -> T:
    """`table` as the struct that its key "type" picks."""
    rest = dict(table)
    name = rest.pop("type", None)
    if name is None:
        raise ValueError(f"the key '{where}.type' is missing: choose from {', '.join(kinds)}")
    if not isinstance(name, str) or name not in kinds:
        raise ValueError(f"{where}.type cannot be {name!r}: {suggestion(str(name), kinds)}")
    return checked(rest, kinds[name], where)


def _types_at(kind: type, path: str) -> list[inspect.Type]:
    """What a value may be at one of msgspec's paths, such as ".files[...].url"."""
    types = _options(inspect.type_info(kind))
    for name in re.findall(r"\.(\w+)|\[[^]]*]", path):
        inner = [each.type for each in _fields(types) if each.encode_name == name]
        if not name:
            inner += [t.value_type for t in types if isinstance(t, inspect.DictType)]
            inner += [t.item_type for t in types if isinstance(t, inspect.CollectionType)]
        types = [option for each in inner for option in _options(each)]
    return types


def _options(kind: inspect.Type) -> list[inspect.Type]:
    return list(kind.types) if isinstance(kind, inspect.UnionType) else [kind]


def _fields(types: list[inspect.Type]) -> list[inspect.Field]:
    return [each for t in types if isinstance(t, inspect.StructType) for each in t.fields]
