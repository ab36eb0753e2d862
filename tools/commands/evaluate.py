"""`voxloom evaluate`: compare the speech or the words that a model finds with a reference."""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import click
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import Pipeline
from voxloom.stream.corpus.entries import End, Update
from voxloom.stream.corpus.job import JobSettings
from voxloom.stream.corpus.run import Job
from voxloom.stream.errors import warn
from voxloom.stream.texts import TextError, printable
from voxloom.tools.common import report
from voxloom.tools.inputs.references import SILENCES, SpeechTimes
from voxloom.tools.inputs.word_references import Transcripts
from voxloom.tools.options.audio import Reading, audio_options
from voxloom.tools.options.headings import FIXED_POINT, READING, SEGMENTS, GroupedCommand
from voxloom.tools.options.networks import files_of
from voxloom.tools.options.overwrite import overwrite_option
from voxloom.tools.options.pipelines import load_pipeline, pipeline_options
from voxloom.tools.options.precision import Precision, precision_options
from voxloom.tools.options.speakers import is_channel_given, speakers_option, split
from voxloom.tools.output.clips import seconds_option
from voxloom.tools.output.sinks import Sink, Started
from voxloom.tools.output.table import print_table
from voxloom.tools.plot import timelines
from voxloom.tools.scoring.corpus import run_job
from voxloom.tools.scoring.detection import Errors, Segments, compare, decode
from voxloom.tools.scoring.error_rates import Counting
from voxloom.tools.scoring.outputs import Outputs
from voxloom.tools.scoring.sharing import jobs_option

THRESHOLDS = (0.01, 0.02, *(step / 20 for step in range(1, 20)), 0.98, 0.99)
_OVERRUN = 0.5  # seconds by which a reference may outlast its audio without a warning


@click.command(cls=GroupedCommand, headings=[SEGMENTS, READING, FIXED_POINT])
@click.argument("arguments", metavar="INPUT...", nargs=-1, required=True)
@click.option(
    "--reference",
    "truth",
    metavar="REF",
    type=click.Path(exists=True, path_type=Path),
    multiple=True,
    required=True,
    help="For speech, an RTTM, Audacity's labels or a TextGrid. For words, also plain text, "
    "Kaldi's text, a NeMo manifest, subtitles, CTM, CSV or a dialogue. Or a folder of them. "
    "May be repeated.",
)
@seconds_option("--collar", 0, "Leave out so much time, centred on each edge in the reference.")
@click.option("--tier", "tiers", metavar="NAME", multiple=True, help="Read only these tiers.")
@click.option(
    "--ignore",
    "ignored",
    metavar="LABEL",
    multiple=True,
    help="A label that is no speech, or a word to leave out. May be repeated.  "
    f"[default for speech: {', '.join(SILENCES)}]",
)
@speakers_option
@click.option("--normalize", is_flag=True, help="Compare words without case, punctuation or tags.")
@click.option("--sweep", is_flag=True, help="Print the errors at every threshold that is tried.")
@click.option("--plot", "picture", metavar="FILE", help="Draw them, to a .png, .svg or .pdf file.")
@click.option(
    "-f", "--format", "style", type=click.Choice(["table", "jsonl"]), help="[default: table]"
)
@pipeline_options
@precision_options
@audio_options
@jobs_option
@overwrite_option
def command(
    arguments: tuple[str, ...],
    truth: tuple[Path, ...],
    collar: float | None,
    tiers: tuple[str, ...],
    ignored: tuple[str, ...],
    speakers: tuple[str, ...],
    normalize: bool,
    sweep: bool,
    picture: str | None,
    style: str | None,
    model: str,
    settings: dict[str, object],
    precision: Precision,
    reading: Reading,
    jobs: int | None,
    **decoder: Any,
) -> None:
    """Measure a model's errors against a reference.

    A speech detector gets its missed speech, its false alarms and its best threshold. A recogniser
    gets its word and character error rates.

    Inputs are as for `voxloom score`. Each is paired with the reference that has its id.

    \b
    Examples:
      voxloom evaluate call.wav --reference labels.txt
      voxloom evaluate calls/ --reference calls.rttm --collar 0.25 --plot sweep.png
      voxloom evaluate data/test --reference data/test/text --model vosk:FOLDER
      voxloom evaluate call.wav --reference call.txt --speakers Agent,Customer -m whisper:base
    """
    inputs = reading.inputs(arguments)
    if picture is not None:
        timelines.check(Path(picture))
    pipeline = precision.of_pipeline(load_pipeline(model, settings, decoder))
    name, words = printable(pipeline.name), pipeline.subject == "words"
    if pipeline.subject not in ("speech", "words"):
        raise click.UsageError(f"{name} finds no speech segments or words to evaluate")
    if words and (collar or sweep or picture):
        raise click.UsageError(f"{name} gives words: --collar, --sweep and --plot are for speech")
    if normalize and not words:
        raise click.UsageError(f"{name} gives no words to --normalize")
    if speakers and not words:
        raise click.UsageError(f"{name} gives no words to compare with those of --speakers")
    reading = split(reading) if speakers and not isinstance(reading.channel, int) else reading

    labels = {label.casefold() for label in ignored or (() if words else SILENCES)}
    sink: Counting | _Comparing
    try:
        if words:
            said = Transcripts(truth, inputs, reading.channel, tiers, speakers)
            if not (speakers or is_channel_given()) and said.state_channels(inputs.found):
                said.channel = "split"
            sink = Counting(said, labels, normalize)
        else:
            speech = SpeechTimes(truth, inputs, reading.channel, tiers, labels)
            sink = _Comparing(pipeline, speech, collar or 0, sweep, picture)
        inputs.lists += [*sink.references.files, *files_of(model, pipeline, {})]
        inputs.protect([Path(picture)] if picture else [])
        known = [each for each in inputs.found if sink.references.covers(each)]
        wanted = JobSettings(reading.raw, sink.references.channel, scores=not words)
        run_job(Job(pipeline, wanted, known, jobs=jobs), inputs, Outputs(), [sink])
        sink.show(jsonl=style == "jsonl")
    except TextError as error:
        inputs.fail(error)
    if inputs.failures:
        sys.exit(1)


@dataclass
class _Comparing(Sink):
    """Keeps an input's scores until it ends, and then decodes them at every threshold."""

    pipeline: Pipeline
    references: SpeechTimes
    collar: float
    shows_sweep: bool
    picture: str | None
    files: dict[str, Errors] = field(default_factory=dict)  # at the threshold in use

    def __post_init__(self) -> None:
        settings: Any = self.pipeline.stage_at(self.pipeline.rates[-1]).decoder
        self.own = float(settings.threshold)
        self.sweep = dict.fromkeys(sorted({self.own, *THRESHOLDS}), Errors())

    def begin(self, started: Started) -> None:
        self._started, self._stage = started, self.pipeline.stage_at(started.rate)
        empty = np.empty((0, self._stage.layout.width), np.float32)
        self._scores: list[list[Array]] = [[empty] for _ in started.ids]

    def take(self, entry: Update) -> None:
        if entry.scores is not None:
            self._scores[entry.stream].append(entry.scores)

    def end(self, end: End) -> None:
        for id, pieces in zip(self._started.ids, self._scores, strict=True):
            truth = None if end.error else self.references.truth(self._started.input, id)
            if truth is not None:
                self._add(id, truth, np.concatenate(pieces), end.seconds)

    def _add(self, id: str, truth: Segments, scores: Array, seconds: float) -> None:
        if (last := max((end for _, end in truth), default=0)) > seconds + _OVERRUN:
            told = f"its reference goes on to {last:.2f} s, but only {seconds:.2f} s have audio"
            warn(f"{id}: {told}, and are compared")
        for threshold in self.sweep:
            found = decode(self._stage.decoder, self._stage.layout, threshold, scores, seconds)
            errors = compare(truth, found, seconds, self.collar)
            self.sweep[threshold] += errors
            if threshold == self.own:
                self.files[id] = errors

    def show(self, jsonl: bool) -> None:
        if left_out := self.references.left_out:
            labels = ", ".join(f"{n:,} of {x!r}" for x, n in left_out.most_common())
            report("note", printable(f"these labels count as no speech (see --ignore): {labels}"))
        if not self.files:
            return
        own, sweep, count = self.own, self.sweep, len(self.files)
        # Of equally good thresholds, the best is the nearest to the one in use.
        best = min(sweep, key=lambda x: (round(sweep[x].rate, 9), abs(x - own)))
        if jsonl:
            for id, errors in self.files.items():
                _print_json("file", own, errors, id=id)
            _print_json("total", own, sweep[own])
            for threshold, errors in sweep.items():
                _print_json("sweep", threshold, errors)
            _print_json("best", best, sweep[best])
        else:
            total = [(f"all {count:,}", sweep[own])] if count > 1 else []
            _print_rows("id", [*self.files.items(), *total])
            if self.shows_sweep:
                _print_rows("threshold", [(f"{x:g}", errors) for x, errors in sweep.items()])
            collar = f"a collar of {self.collar:g} s" if self.collar else "no collar"
            error = f"{sweep[own].rate:.2%} at threshold {own:g}"
            click.echo(f"Detection error is {error}, with {collar}.")
            click.echo(f"The best threshold is {best:g}, which gives {sweep[best].rate:.2%}.")
        if self.picture:
            from voxloom.tools.plot import figure

            subject = f"{count:,} recordings" if count > 1 else next(iter(self.files))
            title = f"{self.pipeline.name} on {subject}, collar {self.collar:g} s"
            figure.save(Path(self.picture), lambda: figure.draw_sweep(title, sweep, own, best))


def _print_json(kind: str, threshold: float, errors: Errors, **id: str) -> None:
    figures = asdict(errors) | {"detection_error": errors.rate}
    click.echo(json.dumps({"type": kind, **id, "threshold": threshold, **figures}))


def _print_rows(heading: str, rows: list[tuple[str, Errors]]) -> None:
    cells = [
        [name, *(f"{seconds:.2f} s" for seconds in asdict(errors).values()), f"{errors.rate:.2%}"]
        for name, errors in rows
    ]
    print_table([[heading, "speech", "missed", "false alarm", "error"], *cells], "<>")
    click.echo()
