"""`voxloom score`: run a pipeline over recordings, or a model over features."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from voxloom.stream import AudioError, Hub, Pipeline, Result, StreamError
from voxloom.stream.audio.files import AudioFile, RawFormat, open_audio
from voxloom.stream.audio.wav import Samples
from voxloom.tools import recordings
from voxloom.tools.archives import Archive, Target, open_archive, target_callback
from voxloom.tools.choice import load_pipeline, pipeline_options, subject
from voxloom.tools.common import printable
from voxloom.tools.events import FORMATS, Printer, format_option
from voxloom.tools.inputs import Channel, Input, Inputs, audio_options, expand, raw_format, streams
from voxloom.tools.score_features import (
    FEATURE_OPTIONS,
    feature_options,
    score_features,
    wants_features,
)
from voxloom.tools.terminal import StatusLine, clock


@click.command()
@click.argument("arguments", metavar="INPUT...", nargs=-1, required=True)
@format_option(default="table")
@click.option(
    "--scores",
    metavar="OUT",
    callback=target_callback,
    help="Save every frame's scores to FILE.npz, ark:FILE or ark,t:FILE.",
)
@click.option(
    "--audio", metavar="OUT", help="Save the audio that the model makes, to a file or a folder."
)
@pipeline_options
@audio_options
@feature_options
def command(
    arguments: tuple[str, ...],
    style: str | None,
    scores: Target | None,
    audio: str | None,
    model: str,
    settings: dict[str, object],
    channel: Channel,
    rate: int | None,
    encoding: str | None,
    raw_channels: int | None,
    **rest: Any,
) -> None:
    """Run a model on audio, and print what it finds.

    An INPUT is an audio file, a folder, a list of paths (NAME.txt or @FILE), or - for standard
    input. One that fails is reported and the rest go on; the exit status is then 1.

    With a model file, an INPUT holds features: ark:FILE, ark:-, scp:FILE or FILE.npz. The options
    from --input on are for those.

    \b
    Examples:
      voxloom score call.wav
      voxloom score calls/ --format rttm --threshold 0.6 > calls.rttm
      voxloom score call.wav --channel split --scores call.npz
      voxloom score noisy.wav --model dtln --audio clean.wav
      arecord -t raw -f S16_LE -r 8000 | voxloom score - --rate 8000
      voxloom score ark:feats.ark --model final.nnet --scores ark:out.ark
    """
    raw = raw_format(rate, encoding, raw_channels)
    piped_scores = scores is not None and scores.path is None
    if piped_scores and style:
        raise click.UsageError("--format and --scores ark:- cannot share standard output")
    given = {name: rest.pop(name) for name in FEATURE_OPTIONS}
    if wants_features(arguments, model):
        sys.exit(score_features(arguments, model, scores, style, given))
    inputs = expand(arguments)
    sounds = {} if audio is None else recordings.plan(audio, inputs)
    inputs.protect([*sounds.values(), *(scores.paths if scores else [])])
    pipeline = load_pipeline(model, settings, rest)
    if audio is not None and not pipeline.makes_audio:
        raise click.UsageError(f"{pipeline.name} makes no audio: --audio needs a model like dtln")

    with ExitStack() as stack:
        archive = stack.enter_context(open_archive(scores)) if scores else None
        kind = Printer if piped_scores else FORMATS[style or "table"]
        printer = kind(subject(pipeline), several=len(inputs.found) > 1 or channel == "split")
        scorer = Scorer(lambda _: pipeline, raw, channel, printer, archive, sounds, stack)
        scorer.score_all(inputs)
    if inputs.failures:
        sys.exit(1)


@dataclass
class Scorer:
    """Scores one input after another. Only those read to the end reach the output files."""

    pipeline_for: Callable[[AudioFile], Pipeline]
    raw: RawFormat | None
    channel: Channel
    printer: Printer
    archive: Archive | None
    sounds: dict[str, Path]
    resources: ExitStack
    status: StatusLine = field(default_factory=lambda: StatusLine(delay=0.5))
    hubs: dict[tuple[Pipeline, int], Hub] = field(default_factory=dict)  # with so many slots
    frames: int = 0  # read from the current input

    def score_all(self, inputs: Inputs) -> None:
        self.resources.callback(self.status.clear)
        for number, item in enumerate(inputs.found, 1):
            try:
                self._score(item, f"{number}/{len(inputs.found)}")
            except AudioError as error:
                inputs.fail(error)

    def _score(self, item: Input, place: str) -> None:
        with open_audio(item.source, self.raw) as audio, ExitStack() as outputs:
            ids, blocks = streams(item, audio, self.channel)
            results = self._results(ids, audio, blocks)
            matrices = recording = None
            if self.archive:  # they are stored as the stack unwinds, the last first
                matrices = {id: outputs.enter_context(self.archive.matrix(id)) for id in ids[::-1]}
            if path := self.sounds.get(item.id):
                opened = recordings.open_recording(path, audio.rate, len(ids))
                recording = outputs.enter_context(opened)

            self.status.clear()
            self.printer.begin(audio.name, ids)
            try:
                for id, result in results:
                    for event in result.events:
                        if event.type != "speech_start":
                            self.status.clear()
                            self.printer.event(id, event)
                    if matrices:
                        matrices[id].append(result.scores)
                    if recording and result.audio is not None:
                        recording.append(ids.index(id), result.audio)
                    if self.status.due:
                        done = clock(self.frames / audio.rate)
                        self.status.show(f"{place}  {done}  {printable(audio.name)}")
            except AudioError:
                self._end(audio, whole=False)
                raise
            self._end(audio, whole=True)

    def _end(self, audio: AudioFile, whole: bool) -> None:
        self.status.clear()
        self.printer.end(self.frames / audio.rate, whole)

    def _results(
        self, ids: list[str], audio: AudioFile, blocks: Iterator[Sequence[Samples]]
    ) -> Iterator[tuple[str, Result]]:
        """Open the streams now, so that a refusal comes before any output."""
        pipeline, slots = key = self.pipeline_for(audio), len(ids)
        if key not in self.hubs:
            self.hubs[key] = self.resources.enter_context(pipeline.hub(slots=slots))
        hub = self.hubs[key]
        try:
            calls = {id: hub.open(id, rate=audio.rate, encoding="f32le") for id in ids}
        except (AudioError, StreamError) as error:
            raise AudioError(f"{audio.name}: {error}") from error
        self.frames = 0

        def run() -> Iterator[tuple[str, Result]]:
            failure = None
            try:
                for block in blocks:
                    self.frames += len(block[0])
                    for call, samples in zip(calls.values(), block, strict=True):
                        call.feed(samples)
                    while news := hub.poll(timeout=0):
                        yield from ((str(id), result) for id, result in news.items())
                        for result in news.values():
                            if result.error:
                                raise AudioError(f"{audio.name}: {result.error}")
            except AudioError as error:
                failure = error
            # Whatever went wrong, what was read is flushed and the slots are freed.
            for id, call in calls.items():
                result = call.finish()
                yield id, result
                if result.error:
                    failure = failure or AudioError(f"{audio.name}: {result.error}")
            if failure:
                raise failure

        return run()
