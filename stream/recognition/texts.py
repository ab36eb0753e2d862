"""Opening Kaldi's files, and reading its small text ones: options, and lists of numbers."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from voxloom.engine import ModelError
from voxloom.engine.errors import blame
from voxloom.engine.formats.kaldi.reader import TokenReader, shown
from voxloom.stream.texts import TextError, read_text

# The options that are true or false, which Kaldi also lets one write as 1 or 0.
_SWITCH = re.compile(r"(use|norm|snip|raw|remove|round|htk)_.*|.*_nonsilence")


@contextmanager
def opened(path: Path) -> Iterator[TokenReader]:
    """Begin to read an object. Errors in the block name the file."""
    with blame(path), path.open("rb") as file:
        reader = TokenReader(file)
        reader.begin()
        yield reader


def lines_of(path: Path) -> list[str]:
    try:
        return read_text(path).split("\n")
    except TextError as error:
        raise ModelError(error.cause) from None


def options(path: Path) -> dict[str, Any]:
    """Read a `.conf` file's lines of `--some-name=value`, under names like `some_name`."""
    found = {}
    for number, line in enumerate(lines_of(path), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        if not line.startswith("--"):
            raise ModelError(f"line {number} is not of the form --name=value: {shown(line)}")
        name, equals, value = line[2:].partition("=")
        name = name.strip().lower().replace("-", "_")
        parsed = _value(value.strip()) if equals else True
        found[name] = bool(parsed) if parsed in (0, 1) and _SWITCH.fullmatch(name) else parsed
    return found


def integers(text: str, separator: str | None = None) -> list[int]:
    words = [word.strip() for word in text.split(separator) if word.strip()]
    if wrong := [word for word in words if not (word.isdecimal() and len(word) < 10)]:
        raise ModelError(f"expected whole numbers, but found {shown(wrong[0])}")
    return list(map(int, words))


def _value(text: str) -> bool | int | float | str:
    if text.lower() in ("true", "t", "false", "f"):
        return text.lower().startswith("t")
    try:
        number = float(text)
    except ValueError:
        return text
    return int(number) if number.is_integer() and abs(number) < 1e15 else number
