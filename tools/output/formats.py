"""The formats that `--format` names."""

from collections.abc import Callable

import click

from voxloom.tools.common import Command
from voxloom.tools.output import events
from voxloom.tools.output.dialogue import Dialogue
from voxloom.tools.output.events import Printer

FORMATS: dict[str, type[Printer]] = {
    "table": events.Table,
    "jsonl": events.Jsonl,
    "csv": events.Csv,
    "rttm": events.Rttm,
    "audacity": events.Audacity,
    "segments": events.Segments,
    "srt": events.Srt,
    "vtt": events.Vtt,
    "textgrid": events.TextGrid,
    "ctm": events.Ctm,
    "text": events.Text,
    "dialogue": Dialogue,
}
_SUFFIXES = dict.fromkeys(("table", "audacity", "text", "dialogue"), ".txt") | {
    "textgrid": ".TextGrid"
}


def suffix_of(style: str) -> str:
    """The suffix of a file in this format, where each source has its own."""
    return _SUFFIXES.get(style, f".{style}")


def printer_for(style: str, sources: int, advice: str) -> type[Printer]:
    """Look up a format, and refuse it if it cannot hold so many sources."""
    if FORMATS[style].single_source and sources > 1:
        raise click.UsageError(f"a file of {style} holds one recording: {advice}")
    return FORMATS[style]


def format_option(default: str) -> Callable[[Command], Command]:
    """Make `--format`. `default` is only for the help: the command is given None."""
    text = f"How events are printed.  [default: {default}]"
    return click.option("-f", "--format", "style", type=click.Choice(list(FORMATS)), help=text)
