"""`--set`, which gives a setting as TOML, as plain words, or as the lines of a file."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

import click

from voxloom.engine.storage import expanded
from voxloom.stream.texts import TextError, read_text
from voxloom.tools.common import describe

_PHRASES = "hotwords", "keywords", "phrases"  # These lists need no brackets, and they add up.
# The last two are the commas of Chinese and Japanese.
_SEPARATORS = re.compile("[,\n\uff0c\u3001]")
_MAX_FILE = 1 << 24  # bytes


def _parse(
    context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, object]:
    settings: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not key or not equals:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE")
        value = _lines(expanded(text[1:])) if text.startswith("@") else _value(text)
        name = key.rpartition(".")[2]
        if name in _PHRASES:
            listed = value if isinstance(value, list) else _phrases(key, text, value)
            if text.startswith("@"):
                _check_file(text[1:], name, listed)
            value = [*settings.get(key, ()), *listed]
        settings[key] = value
    return settings


def _value(text: str) -> object:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return text  # a word needs no quotes


def _phrases(key: str, text: str, value: object) -> list[str]:
    """Part a text at its commas and line ends, unless it is in quotes."""
    if isinstance(value, str) and value != text:
        return [value]
    if text.startswith(("[", "{")) or '"' in text:
        forms = f"""'{key}=one phrase, another' or '{key}=["one phrase", "another"]'"""
        raise click.BadParameter(f"{text[:80]!r} is not a list: write {forms}")
    if "/" in text or os.sep in text or text.lower().endswith(".txt"):
        raise click.BadParameter(f"to read the phrases in a file, write {key}=@{text}")
    return [phrase for part in _SEPARATORS.split(text) if (phrase := part.strip())]


def _check_file(path: str, name: str, phrases: list[str]) -> None:
    if not phrases and name != "hotwords":
        raise click.BadParameter(f"{path} has no {name}, so every word would be written")
    if len(phrases) == 1 and _SEPARATORS.search(phrases[0][:-1]):
        advice = "put each on a line of its own, with no commas"
        raise click.BadParameter(f"{path}: its one line may be one phrase or several: {advice}")


def _lines(path: Path) -> list[str]:
    """Blank lines and comments are left out, as in a list of inputs."""
    try:
        lines = [line.strip() for line in read_text(path, _MAX_FILE).split("\n")]
    except (OSError, TextError) as error:
        raise click.BadParameter(describe(error)) from None
    if any("\0" in line for line in lines):
        raise click.BadParameter(f"{path}: it is not UTF-8 text: save it as UTF-8")
    return [line for line in lines if line and not line.startswith("#")]


set_option = click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_parse,
    help="Change a setting, such as threshold=0.6 or hotwords=Thornton,Milton. "
    "KEY=@FILE gives a list of the file's lines. May be repeated.",
)
