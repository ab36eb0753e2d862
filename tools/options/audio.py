"""The options that say how audio inputs are read."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import click

from voxloom.stream.audio.encodings import ENCODINGS, named
from voxloom.stream.audio.files import RawFormat
from voxloom.stream.audio.reader import Channel
from voxloom.stream.audio.wav import MAX_CHANNELS
from voxloom.stream.errors import StreamError
from voxloom.tools.common import options
from voxloom.tools.inputs.recordings import Inputs, Sift, expand


@dataclass(frozen=True)
class Reading:
    raw: RawFormat | None  # of audio with no header
    channel: Channel
    track: int | None
    allow_commands: bool

    def inputs(self, arguments: Sequence[str], sift: Sift | None = None) -> Inputs:
        return expand(arguments, sift, self.track, self.allow_commands)


def _parse_channel(context: click.Context, parameter: click.Parameter, text: str) -> Channel:
    if text == "mix":
        return "mix"
    if text == "split":
        return "split"
    if not text.isdecimal() or len(text) > 4:
        raise click.BadParameter("give mix, split, or a channel's number counted from 0")
    return int(text)


class _Encoding(click.Choice[str]):
    """An encoding, in any of its usual spellings."""

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return named(value)
        except StreamError as error:
            self.fail(str(error), param, ctx)


encoding_option = functools.partial(click.option, "--encoding", type=_Encoding(ENCODINGS))
_OPTIONS = options(
    click.option(
        "--channel",
        metavar="mix|split|N",
        default="mix",
        show_default=True,
        callback=_parse_channel,
        help="Mix the channels, make a stream of each, or take channel N (from 0).",
    ),
    click.option(
        "--track",
        type=click.IntRange(0),
        metavar="N",
        help="Of a file with several audio tracks, take track N (from 0).  [default: its own]",
    ),
    click.option(
        "--allow-commands",
        is_flag=True,
        help="Run the commands in a wav.scp, which can do anything that you can.",
    ),
    click.option(
        "--rate", type=click.IntRange(1), metavar="HZ", help="Sample rate of audio with no header."
    ),
    encoding_option(help="Its encoding.  [default: s16le]"),
    click.option(
        "--raw-channels",
        type=click.IntRange(1, MAX_CHANNELS),
        metavar="N",
        help="Its interleaved channels.  [default: 1]",
    ),
)


def audio_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command one argument, `reading`, for them all."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        rate, encoding, channels = map(given.pop, ("rate", "encoding", "raw_channels"))
        if not rate and (encoding or channels):
            raise click.UsageError("raw audio needs --rate too")
        raw = RawFormat(rate, encoding or "s16le", channels or 1) if rate else None
        reading = Reading(raw, *map(given.pop, ("channel", "track", "allow_commands")))
        command(reading=reading, **given)

    return _OPTIONS(gathered)
