"""The options that say how audio inputs are read."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import click

from voxloom.stream.audio.encodings import ENCODINGS, named
from voxloom.stream.audio.files import RawFormat
from voxloom.stream.audio.reader import Channel
from voxloom.stream.audio.wav import MAX_CHANNELS
from voxloom.stream.errors import StreamError
from voxloom.tools.common import option_group
from voxloom.tools.inputs.recordings import Inputs, Sift, expand


@dataclass(frozen=True)
class Reading:
    raw: RawFormat | None  # of audio with no header
    channel: Channel
    track: int | None
    allow_commands: bool

    def inputs(self, arguments: Sequence[str], sift: Sift | None = None) -> Inputs:
        return expand(arguments, sift, self.track, self.allow_commands)


def _reading(
    channel: Channel,
    track: int | None,
    allow_commands: bool,
    rate: int | None,
    encoding: str | None,
    raw_channels: int | None,
) -> Reading:
    if not rate and (encoding or raw_channels):
        raise click.UsageError("raw audio needs --rate too")
    raw = RawFormat(rate, encoding or "s16le", raw_channels or 1) if rate else None
    return Reading(raw, channel, track, allow_commands)


def _parse_channel(context: click.Context, parameter: click.Parameter, text: str) -> Channel:
    if text in ("mix", "split"):
        return cast(Channel, text)
    if not text.isdecimal() or len(text) > 4:
        raise click.BadParameter("give mix, split, or a channel's number counted from 0")
    return int(text)


class _EncodingChoice(click.Choice[str]):
    """An encoding, in any of its usual spellings."""

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return named(value)
        except StreamError as error:
            self.fail(str(error), param, ctx)


encoding_option = functools.partial(click.option, "--encoding", type=_EncodingChoice(ENCODINGS))
audio_options = option_group(
    "reading",
    _reading,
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
