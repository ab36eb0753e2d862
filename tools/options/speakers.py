"""`--speakers`, which names the channels of a call."""

import re
from dataclasses import replace

import click
from click.core import ParameterSource

from voxloom.stream.texts import printable
from voxloom.tools.options.audio import Reading


def _parse(context: click.Context, option: click.Parameter, text: str | None) -> tuple[str, ...]:
    if text is None:
        return ()
    names = tuple(printable(" ".join(name.split())) for name in re.split("[,\uff0c\u3001]", text))
    if not all(names) or re.search("[:\uff1a]", text):
        raise click.BadParameter("give a name with no colon for each channel, as in Agent,Customer")
    if len({name.casefold() for name in names}) < len(names):
        raise click.BadParameter("the names must differ")
    return names


speakers_option = click.option(
    "--speakers",
    metavar="NAMES",
    callback=_parse,
    help="Who is on each channel of a dialogue, in order, as in Agent,Customer.",
)


def is_channel_given() -> bool:
    return click.get_current_context().get_parameter_source("channel") != ParameterSource.DEFAULT


def dialogue_style(style: str | None, speakers: tuple[str, ...]) -> str | None:
    """Names ask for a dialogue, as no other format has them."""
    if speakers and style not in (None, "dialogue"):
        raise click.UsageError(f"--speakers is for --format dialogue, and not for {style}")
    return "dialogue" if speakers else style


def split(reading: Reading) -> Reading:
    """A dialogue has a stream for each channel."""
    if is_channel_given() and reading.channel != "split":
        raise click.UsageError("a dialogue has a speaker on each channel: leave out --channel")
    return replace(reading, channel="split")
