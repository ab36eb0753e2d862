"""`voxloom score --plot`: which pictures to make, and gathering them from a job's results."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click

from voxloom.stream import AudioError, Pipeline, outputs
from voxloom.stream.audio.reader import Channel, ChannelReader
from voxloom.stream.audio.sources import AudioFile, Samples
from voxloom.stream.corpus.entries import End, Update
from voxloom.stream.corpus.job import Input
from voxloom.stream.corpus.run import Job
from voxloom.stream.corpus.scratch import scratch_folder
from voxloom.stream.errors import collecting, warn
from voxloom.stream.extras import MissingExtraError
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.output import recordings
from voxloom.tools.output.sinks import Sink, Started
from voxloom.tools.plot.sketch import Sketch

MAX_STREAMS = 16  # in one picture
_SUFFIXES = (".png", ".svg", ".pdf")

option = click.option(
    "--plot",
    "picture",
    metavar="OUT",
    help="Draw the waveform, scores and events, or a denoiser's spectrograms, to a .png, .svg or "
    ".pdf file, or one picture for each input to a folder/.",
)


def plan(output: str | None, inputs: Inputs, chosen: Sequence[Input]) -> dict[str, Path]:
    """The picture of each input's id. A wrong call is refused here, before any work is done."""
    if output is None:
        return {}
    path = Path(output)
    if output in ("", "-"):
        raise click.UsageError("--plot needs the name of a file or folder")
    if recordings.is_folder(output):
        paths = recordings.in_folder(output, inputs, ".png")
        pictures = {each.id: paths[each.id] for each in chosen}
    elif len(chosen) > MAX_STREAMS:
        raise click.UsageError(f"a picture holds {MAX_STREAMS} inputs: give --plot a folder/")
    else:
        pictures = {each.id: path for each in chosen}
    if any(each.live for each in chosen):
        raise click.UsageError("--plot reads its input again, so save the pipe to a file first")
    if recordings.is_folder(output):
        inputs.claim([], [*pictures.values()])
    else:
        inputs.protect([path])
    for picture in dict.fromkeys(pictures.values()):
        check(picture)
    return pictures


def check(path: Path) -> None:
    """Refuse a picture that could not be drawn."""
    if path.suffix.lower() not in _SUFFIXES:
        raise click.UsageError(f"--plot writes {', '.join(_SUFFIXES)}")
    try:
        importlib.import_module("voxloom.tools.plot.figure")
    except MissingExtraError as error:
        raise click.UsageError(f"--plot: {error}") from None


def prepare(job: Job, pipeline: Pipeline, stack: ExitStack) -> Job:
    """The job, made to keep what is drawn: the scores, and the audio that a denoiser makes."""
    job = replace(job, drawn=not all(stage.makes_audio for stage in pipeline.stage_list))
    if job.sounds or not pipeline.makes_audio:
        return job
    folder = stack.enter_context(scratch_folder(shared=bool(job.scheduler)))
    sounds = {x.id: folder / f"{n}.rf64" for n, x in enumerate(job.inputs)}
    outputs.rule().scratch = str(folder)
    # The mix is enough, unless the same audio is also to be cut.
    return replace(
        job, sounds=sounds, mono=job.mono if job.cutting and job.cutting.cleaned else True
    )


class Drawing(Sink):
    """Sketches the results as they pass, and adds the audio of each input that ends well."""

    def __init__(
        self, pictures: dict[str, Path], pipeline: Pipeline, job: Job, inputs: Inputs
    ) -> None:
        self._pictures, self._pipeline, self._job, self._inputs = pictures, pipeline, job, inputs

    def open(self, stack: ExitStack) -> None:
        self._undrawn = dict.fromkeys(self._pictures.values())
        self._path: Path | None = None  # the picture being gathered
        self._panels: list[Sketch] = []
        self._streams = 0  # of that picture, shown or not
        if self._job.resume:
            outputs.clean_up(self._undrawn)
        stack.push(lambda failure, *_: None if failure else self._finish())

    def begin(self, started: Started) -> None:
        if self._path != self._pictures[started.input.id]:
            self._draw()
        self._started, self._path = started, self._pictures[started.input.id]
        names, channel = [started.input.name], self._job.settings.channel
        if channel != "mix":
            numbers = range(len(started.ids)) if channel == "split" else [channel]
            names = [f"{names[0]}, channel {number}" for number in numbers]
        shown = [] if started.recalled else names[: MAX_STREAMS - len(self._panels)]
        self._new = [Sketch(name, started.rate, self._pipeline.makes_audio) for name in shown]

    def take(self, entry: Update) -> None:
        if entry.stream < len(self._new):
            last = [stage.name for stage in self._pipeline.stage_list if stage.gives_scores][-1:]
            scores = {} if entry.scores is None else dict.fromkeys(last, entry.scores)
            self._new[entry.stream].take(entry.others | scores, entry.events)

    def end(self, end: End) -> None:
        if self._started.recalled:
            del self._undrawn[self._pictures[self._started.input.id]]
        if end.error or self._started.recalled:
            return
        each, settings = self._started.input, self._job.settings
        try:
            with collecting([]):  # scoring has given the warnings
                for sketch, samples in self._read(each.open(settings.raw), settings.channel):
                    sketch.hear(samples)
                if self._pipeline.makes_audio:
                    made = Input(each.id, self._job.sounds[each.id]).open()
                    heard: Channel = "split" if settings.channel == "split" else "mix"
                    for sketch, samples in self._read(made, heard):
                        sketch.hear_output(samples)
        except AudioError as error:
            self._inputs.fail(f"{self._path} leaves out {error}")
            return
        self._panels += self._new
        self._streams += len(self._started.ids)

    def _read(self, audio: AudioFile, channel: Channel) -> Iterator[tuple[Sketch, Samples]]:
        with audio:
            for chunk in ChannelReader(audio, channel).chunks(1 << 15) if self._new else ():
                yield from zip(self._new, chunk, strict=False)

    def _draw(self) -> None:
        from voxloom.tools.plot import figure

        if (path := self._path) and self._panels:
            if self._streams > MAX_STREAMS:
                shown = f"shows the first {MAX_STREAMS} of {self._streams} streams"
                warn(f"{path} {shown}")
            figure.save(path, lambda: figure.draw(self._pipeline, self._panels), self._started.done)
            del self._undrawn[path]
        self._panels, self._streams = [], 0

    def _finish(self) -> None:
        self._draw()
        for path in self._undrawn:
            warn(f"{path} is not drawn, as its audio failed")
