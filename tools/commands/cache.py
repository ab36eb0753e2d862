"""`voxloom cache`: show what the cache holds, and clear it."""

import sys
from contextlib import suppress
from pathlib import Path

import click

from voxloom.engine.folders import Kind
from voxloom.engine.storage import home
from voxloom.stream import housekeeping
from voxloom.stream.stages import hugging_face
from voxloom.stream.texts import printable
from voxloom.tools.common import describe, report
from voxloom.tools.output.table import print_table

_KINDS: dict[Kind, str] = {
    "code": "machine code, compiled again when needed",
    "mapped": "large models as prepared for running, made again when needed",
    "unpacked": "files out of models' archives, unpacked again when needed",
    "weights": "models that were downloaded, converted or placed by hand",
}
# A running program has all that it needs of the other kinds, or makes it again.
_READ_LATE = "unpacked", "weights"


@click.group(invoke_without_command=True, subcommand_metavar="[clear [KIND]...]")
@click.pass_context
def command(context: click.Context) -> None:
    """Show where the cache is and what it holds. VOXLOOM_HOME moves it.

    \b
    Examples:
      voxloom cache
      voxloom cache clear
      voxloom cache clear weights
    """
    if context.invoked_subcommand:
        return
    click.echo(f"The cache is {printable(str(home()))}\n")
    rows = [("kind", "size", "holds")]
    for kind, content in _KINDS.items():
        rows.append((kind, _megabytes(sum(map(_size, housekeeping.files(kind)))), content))
    print_table(rows, "<><")
    _show_hugging_face()


@command.command(short_help="Clear these kinds, or all but the weights.")
@click.argument("kinds", metavar="[KIND]...", nargs=-1, type=click.Choice(list(_KINDS)))
@click.option("-y", "--yes", is_flag=True, help="Clear the weights without asking.")
def clear(kinds: tuple[Kind, ...], yes: bool) -> None:
    """Clear code, mapped, unpacked or weights. With no KIND, clear all but the weights.

    Only Voxloom's own files are removed. The unpacked files and the weights stay while a server or
    a job is running, and the exit status is then 1.
    """
    if "weights" in kinds and not yes:
        warning = "Weights come back only by a download, also those that were placed by hand."
        click.confirm(f"{warning} Clear them?", abort=True, err=True)
    chosen = [kind for kind in _KINDS if (kind in kinds if kinds else kind != "weights")]
    cleared = [_clear(kind) for kind in chosen]
    if not kinds:
        click.echo("The weights stay: `voxloom cache clear weights` clears them")
    if "weights" in kinds:
        _show_hugging_face()
    if not all(cleared):
        sys.exit(1)


def _clear(kind: Kind) -> bool:
    """Remove the files of one kind, and say whether all have gone."""
    paths, freed, errors = list(housekeeping.files(kind)), 0, list[OSError]()
    if paths and kind in _READ_LATE and housekeeping.is_in_use():
        report("error", f"{kind} is not cleared, as a running server or job may need it")
        return False
    for path in paths:
        size = _size(path)
        try:
            housekeeping.remove(kind, path)
            freed += size
        except OSError as error:
            errors.append(error)
    click.echo(f"Cleared {_megabytes(freed)} of {kind}")
    if errors:
        report("error", f"{kind} keeps {len(errors):,} of its files: {describe(errors[0])}")
    return not errors


def _show_hugging_face() -> None:
    if found := hugging_face.cached():
        click.echo(
            "\nThese lie in Hugging Face's own cache. Other programs share it, so Voxloom does not "
            "clear it:\ndelete a model's folder to remove it.\n"
        )
        rows = [(name, _megabytes(size), folder) for name, size, folder in found]
        print_table([("model", "size", "folder"), *rows], "<><")


def _size(path: Path) -> int:
    with suppress(OSError):  # Another process may have removed it.
        return path.stat().st_size
    return 0


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
