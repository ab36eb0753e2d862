"""What the commands share: how they fail, and the options that mean the same in each."""

import functools
import inspect
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

ERASE_LINE = "\r\x1b[2K"


def _expected_errors() -> tuple[type[Exception], ...]:
    """Bad input causes these, and any other is a bug. They are imported late, for `--help`."""
    from voxloom.engine.errors import ModelError
    from voxloom.stream.errors import AudioError, ManifestError, StreamError
    from voxloom.stream.extras import MissingExtraError

    return (AudioError, ManifestError, MissingExtraError, ModelError, OSError, StreamError)


def describe(error: object) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def report(kind: str, message: object) -> None:
    """Print an error or a warning on standard error."""
    from voxloom.stream.texts import printable  # late, for `--help`

    lines = (printable(line) for line in describe(message).split("\n"))
    erase = ERASE_LINE if sys.stderr and sys.stderr.isatty() else ""  # a meter may be there
    click.echo(f"{erase}voxloom: {kind}: " + "\n".join(lines), err=True)


@contextmanager
def plain_failures() -> Iterator[None]:
    """Turn warnings and expected errors into plain lines, and signals into an orderly exit."""
    if sys.stdout is None:
        raise click.UsageError("standard output is closed: send it to /dev/null instead")
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            yield
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except _expected_errors() as error:
        from voxloom.engine.system import is_closed_pipe
        from voxloom.stream.errors import ManifestError

        if is_closed_pipe(error):
            _abandon_output()
            sys.exit(141)  # as a shell reports a death by SIGPIPE
        report("error", error)
        try:
            sys.stdout.flush()
        except OSError:
            _abandon_output()
        sys.exit(2 if isinstance(error, ManifestError) else 1)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _show_warning(message: object, *_: object, **__: object) -> None:
    report("warning", str(message).replace("\n", "\\n"))


def _abandon_output() -> None:
    """Python flushes standard output as it exits, and would complain a second time."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def options(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Make one decorator of several click options."""

    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def option_group(
    name: str, make: Callable[..., object], *decorators: Callable[[Any], Any]
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Pass these options' values to `make` by name, and give the command its result as `name`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def grouped(**values: object) -> None:
            own = {key: values.pop(key) for key in inspect.signature(make).parameters}
            command(**values, **{name: make(**own)})

        return options(*decorators)(grouped)

    return decorate
