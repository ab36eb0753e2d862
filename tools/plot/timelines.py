"""`voxloom score --plot`: which pictures to make, and the pass over the audio that makes them."""

import importlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import click

from voxloom.stream import AudioError, Hub, Pipeline, StreamError
from voxloom.stream.audio.files import RawFormat
from voxloom.stream.corpus.job import Channel, Input, stream_blocks
from voxloom.stream.decoders.base import read_labels
from voxloom.stream.extras import MissingExtraError
from voxloom.stream.outputs import open_output
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.output import recordings
from voxloom.tools.plot.sketch import Sketch

if TYPE_CHECKING:
    from voxloom.tools.plot.figure import Scale

MAX_STREAMS = 16  # in one picture
_SUFFIXES = (".png", ".svg", ".pdf")

option = click.option(
    "--plot",
    "picture",
    metavar="OUT",
    help="Draw the waveform, scores and events, or a denoiser's spectrograms, to a .png, .svg or "
    ".pdf file, or one picture for each input to a folder/.",
)


def plan(output: str | None, inputs: Inputs, chosen: Sequence[Input]) -> dict[Path, list[Input]]:
    """The inputs of each picture. A wrong call is refused here, before any work is done."""
    if output is None:
        return {}
    path = Path(output)
    if output in ("", "-"):
        raise click.UsageError("--plot needs the name of a file or folder")
    if recordings.is_folder(output):
        paths = recordings.in_folder(output, inputs, ".png")
        pictures = {paths[each.id]: [each] for each in chosen}
    elif path.suffix.lower() not in _SUFFIXES:
        raise click.UsageError(f"--plot writes {', '.join(_SUFFIXES)}, or to a folder/")
    elif len(chosen) > MAX_STREAMS:
        raise click.UsageError(f"a picture holds {MAX_STREAMS} inputs: give --plot a folder/")
    else:
        pictures = {path: list(chosen)}
    if any(each.live for each in chosen):
        raise click.UsageError("--plot reads its input again, so save the pipe to a file first")
    inputs.protect(pictures)
    try:
        importlib.import_module("voxloom.tools.plot.figure")
    except MissingExtraError as error:
        raise click.UsageError(f"--plot: {error}") from None
    return pictures


def draw(
    pictures: dict[Path, list[Input]], pipeline: Pipeline, raw: RawFormat | None, channel: Channel
) -> None:
    """Score the inputs again, which gives the same bits, and leave out those that fail."""
    if not pictures:
        return
    from voxloom.tools.plot import figure

    with pipeline.hub(MAX_STREAMS) as hub:
        reader = _Reader(hub, pipeline.makes_audio, raw, channel)
        for path, items in pictures.items():
            sketches: list[tuple[Sketch, Scale]] = []
            total = 0
            for item in items:
                found, count = reader.sketches(item, MAX_STREAMS - len(sketches))
                sketches += [(sketch, _scale(pipeline, sketch.rate)) for sketch in found]
                total += count
            if total > MAX_STREAMS:
                shown = f"shows the first {MAX_STREAMS} of {total} streams"
                warnings.warn(f"{path} {shown}", stacklevel=2)
            if not sketches:
                warnings.warn(f"{path} is not drawn, as its audio failed", stacklevel=2)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with open_output(path) as file:
                figure.save(file, path.suffix[1:].lower(), sketches)


@dataclass
class _Reader:
    hub: Hub
    makes_audio: bool
    raw: RawFormat | None
    channel: Channel

    def sketches(self, item: Input, most: int) -> tuple[list[Sketch], int]:
        """An input's first streams, and how many it has."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._read(item, most)
        except (AudioError, StreamError):  # the first pass has reported it, and the warnings
            return [], 0

    def _read(self, item: Input, most: int) -> tuple[list[Sketch], int]:
        with item.open(self.raw) as audio:
            names = [audio.name]
            if self.channel != "mix":
                numbers = range(audio.channels) if self.channel == "split" else [self.channel]
                names = [f"{audio.name}, channel {number}" for number in numbers]
            sketches = [Sketch(name, audio.rate, self.makes_audio) for name in names[:most]]
            calls = [self.hub.open(sketch, audio.rate) for sketch in sketches]
            try:
                for block in stream_blocks(audio, self.channel) if calls else ():
                    for sketch, call, samples in zip(sketches, calls, block, strict=False):
                        call.feed(samples)
                        sketch.hear(samples)
                    while news := self.hub.poll():
                        for sketch in filter(news.__contains__, sketches):
                            sketch.take(news[sketch])
            finally:
                rests = [call.finish() for call in calls]
        for sketch, rest in zip(sketches, rests, strict=True):
            if rest.error:
                raise AudioError(rest.error)
            sketch.take(rest)
        return sketches, len(names)


def _scale(pipeline: Pipeline, rate: int) -> "Scale":
    from voxloom.tools.plot.figure import Scale

    stage = pipeline.stage_at(rate)
    labels = read_labels(getattr(stage.decoder, "labels", None), stage.layout)
    threshold = getattr(stage.decoder, "threshold", None)
    return Scale(pipeline.name, stage.layout.seconds(1), threshold, labels)
