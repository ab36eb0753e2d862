"""The options that say where an echo canceller finds the audio that was played."""

from dataclasses import dataclass, replace
from pathlib import Path

import click

from voxloom.stream.audio.reader import Channel
from voxloom.stream.corpus.job import FarEndSource
from voxloom.stream.runtime.slots import NO_USE_FOR_FAR_END
from voxloom.tools.common import option_group
from voxloom.tools.inputs.recordings import Inputs


@dataclass(frozen=True)
class FarEndOptions:
    far_end: Path | None
    far_end_channel: int | None

    def __bool__(self) -> bool:
        return self.far_end is not None or self.far_end_channel is not None

    def attach(self, inputs: Inputs, channel: Channel) -> Channel:
        """Give the inputs their far end. Returns `channel`, as counted without the far end's."""
        path, own = self.far_end, self.far_end_channel
        if path and len(inputs.found) > 1:
            raise click.UsageError("--far-end goes with one input: for more, use --far-end-channel")
        if self:
            source = FarEndSource(str(path.absolute()) if path else None, own)
            inputs.found = [replace(each, far_end=source) for each in inputs.found]
        if path:
            inputs.lists.append(path)  # so that no output replaces it
        elif own is not None and isinstance(channel, int):
            if channel == own:
                raise click.UsageError(f"channel {own} cannot be both the microphone and far end")
            return channel - (channel > own)
        return channel

    def check(self, model_takes_it: bool) -> None:
        if self and not model_takes_it:
            raise click.UsageError(NO_USE_FOR_FAR_END)


far_end_options = option_group(
    "played",
    FarEndOptions,
    click.option(
        "--far-end",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        metavar="FILE",
        help="The audio that was played, whose echo a model like dtln-aec:FOLDER cancels.",
    ),
    click.option(
        "--far-end-channel",
        type=click.IntRange(0),
        metavar="N",
        help="Take that from channel N (from 0) of each input, or of --far-end.",
    ),
)
