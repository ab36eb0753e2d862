"""`--config` and the VOXLOOM_ variables, which give a service's options their defaults."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

from voxloom.engine.storage import expanded
from voxloom.stream import loading, validation
from voxloom.stream.texts import TextError, printable, read_text
from voxloom.tools.common import describe, report
from voxloom.tools.options.headings import GroupedCommand
from voxloom.tools.options.remote import parse_port

MAX_CONFIG_BYTES = 1 << 20

_PREFIX = "VOXLOOM_"
_SEPARATORS = re.compile("[;\n]")  # Spaces, colons and commas all occur in the names of models.
_SECRETS = "token", "twilio-secret"
_GUARDS = *_SECRETS, "keys", "tls-cert", "tls-key"
_ORIGINS = f"{__name__}.origins"  # a key of the context's `meta`

Options = Mapping[str, click.Option]  # by their keys, which are their long flags without "--"


class _Default(NamedTuple):
    value: object
    origin: str  # as an error names it


class ConfiguredCommand(GroupedCommand):
    """A command whose options may also come from the environment, or else from a TOML file."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        options = [each for each in self.params if isinstance(each, click.Option)]
        self.options = {max(x.opts, key=len).removeprefix("--"): x for x in options}
        self._config = click.Option(
            ["-c", "--config"],
            metavar="FILE",
            envvar=_variable("config"),
            show_envvar=True,
            is_eager=True,
            expose_value=False,
            callback=self._set_defaults,
            help='A TOML file of options, as in log-level = "debug". Variables such as '
            "VOXLOOM_LOG_LEVEL override it, and the command line overrides both.",
        )
        self.params.insert(0, self._config)

    def _set_defaults(self, ctx: click.Context, _: click.Parameter, file: str | None) -> None:
        found = {} if file is None else _from_file(expanded(file), self.options)
        found |= _from_environment(self.options)
        named = {str(self.options[key].name): default for key, default in found.items()}
        ctx.default_map = {name: default.value for name, default in named.items()}
        ctx.meta[_ORIGINS] = {name: default.origin for name, default in named.items()}

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            rest = super().parse_args(ctx, args)
        except click.BadParameter as error:
            name = str(error.param and error.param.name)
            if ctx.get_parameter_source(name) is not ParameterSource.COMMANDLINE:
                error.param_hint = ctx.meta.get(_ORIGINS, {}).get(name)
            raise
        _check_spelling(ctx, {**self.options, "config": self._config})
        return rest


def _variable(key: str) -> str:
    return _PREFIX + key.upper().replace("-", "_")


def _from_environment(options: Options) -> dict[str, _Default]:
    """Click's own reading would part a list at its spaces, and take an empty secret for none."""
    found = {}
    for key, option in options.items():
        if (text := os.environ.get(_variable(key))) == "" and key in _SECRETS:
            found[key] = _Default(text, _variable(key))  # The option's callback refuses it.
        elif text:
            listed = [item for part in _SEPARATORS.split(text) if (item := part.strip())]
            if listed or not option.multiple:
                found[key] = _Default(listed if option.multiple else text, _variable(key))
    return found


def _check_spelling(ctx: click.Context, options: Options) -> None:
    """Tell of a variable that resembles an option which has no value. A guard must not be lost.

    Others are left alone, since they may be another command's or the user's own.
    """
    unset = [
        key
        for key, option in options.items()
        if ctx.get_parameter_source(str(option.name)) is ParameterSource.DEFAULT
    ]
    guards = [key for key in unset if key in _GUARDS]
    for name in os.environ.keys() - map(_variable, options):
        if name.upper().startswith(_PREFIX):
            word = name[len(_PREFIX) :].lower().replace("_", "-")
            bare = word.removesuffix("-file").removeprefix("api-").removeprefix("auth-")
            if close := difflib.get_close_matches(bare, guards, n=1, cutoff=0.8):
                raise click.UsageError(f"{name} is not read: did you mean {_variable(close[0])}?")
            if close := difflib.get_close_matches(word, unset, n=1, cutoff=0.8):
                report("warning", f"{name} is not read: did you mean {_variable(close[0])}?")


def _from_file(path: Path, options: Options) -> dict[str, _Default]:
    """No error shows a value, since it may be a secret."""
    name, found = printable(str(path)), {}
    try:
        for key, value in tomllib.loads(read_text(path, MAX_CONFIG_BYTES)).items():
            if key not in options:
                tables = "tables are not used: " * isinstance(value, dict)
                fix = validation.suggestion(key, options)
                raise ValueError(f"unknown key {key!r}: {tables}{fix}")
            option = options[key]
            items = value if option.multiple and isinstance(value, list) else [value]
            texts = [_text(key, option, item) for item in items]
            if texts := [_anchored(option, text, path.absolute().parent) for text in texts]:
                found[key] = _Default(texts if option.multiple else texts[0], f"{key!r} in {name}")
    except (OSError, TextError) as error:
        raise click.UsageError(printable(describe(error))) from None
    except tomllib.TOMLDecodeError as error:
        raise click.UsageError(f"{name}: {validation.toml_fault(error)}") from None
    except (ValueError, RecursionError) as error:
        raise click.UsageError(f"{name}: {error}") from None
    return found


def _text(key: str, option: click.Option, value: object) -> str:
    """Give a file's value as the command line would. Raises ValueError if its type is wrong."""
    types: tuple[type, ...]
    if option.is_flag:
        types, wanted = (bool,), "true or false"
    elif isinstance(option.type, click.IntRange):
        types, wanted = (int,), "a whole number"
    elif isinstance(option.type, click.FloatRange):
        types, wanted = (int, float), "a number"
    elif option.callback is parse_port:
        types, wanted = (int, str), 'a port, or "HOST:PORT"'
    elif option.multiple:
        types, wanted = (str,), f'a list of texts, as in {key} = ["{option.metavar}"]'
    else:
        types, wanted = (str,), "text in quotes"
    if type(value) not in types:
        raise ValueError(f"{key!r} must be {wanted}")
    if re.search("[\0-\x1f]", str(value).strip("\n")):
        raise ValueError(f"{key!r} has a control character: put backslashes in single quotes")
    return str(value)


def _anchored(option: click.Option, text: str, folder: Path) -> str:
    """Make the paths in an option's text start from the file's folder."""
    if option.name == "models":
        return loading.anchored(text, folder)
    if option.name == "settings" and (match := re.fullmatch(r"([^=]*)=\s*@(.*)", text.strip())):
        return f"{match[1]}=@{folder / expanded(match[2])}"
    is_path = isinstance(option.type, click.Path) or option.metavar == "FOLDER"
    return str(folder / expanded(text)) if is_path else text
