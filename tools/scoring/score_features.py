"""`voxloom score` with a model file: its options and its report."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from voxloom.engine import Model, ModelError
from voxloom.engine.formats.loading import format_of
from voxloom.stream.corpus.entries import End, Update
from voxloom.stream.corpus.features import FRAME_RATE
from voxloom.stream.corpus.job import BareNetwork, Input, JobSettings
from voxloom.stream.corpus.matrices import MatrixError
from voxloom.stream.errors import warn
from voxloom.stream.texts import printable
from voxloom.tools.common import options
from voxloom.tools.inputs.matrices import MatrixTable, is_source, parse_source
from voxloom.tools.inputs.recordings import Inputs, script_of, with_matches
from voxloom.tools.inputs.utterances import FeatureSources, input_options
from voxloom.tools.options import networks
from voxloom.tools.options.precision import Precision
from voxloom.tools.output.events import or_null
from voxloom.tools.output.sinks import Sink, Started
from voxloom.tools.output.terminal import echo
from voxloom.tools.peers.deviation import Deviation
from voxloom.tools.scoring.corpus import run_job
from voxloom.tools.scoring.outputs import Outputs
from voxloom.tools.scoring.sharing import Sharing

FEATURE_OPTIONS = ["others", "period", "reference", "tolerance", *networks.LOAD_OPTIONS]
_COMMON_OPTIONS = ["arguments", "model", "scores", "style", "overwrite"]
_COMMON_OPTIONS += [each.name for each in (*fields(Precision), *fields(Sharing))]

feature_options = options(
    input_options,
    click.option(
        "--reference",
        metavar="ARCHIVE",
        type=parse_source,
        help="Print how far the scores are from these.",
    ),
    click.option(
        "--tolerance",
        type=click.FloatRange(0),
        metavar="E",
        help="Fail if a score is further than this from the reference.",
    ),
    networks.load_options,
)


def wants_features(arguments: Sequence[str], model: str) -> bool:
    """Whether the inputs are features. Refuses the options that are for the other kind."""
    sources, context = [*filter(is_source, arguments)], click.get_current_context()
    # An scp lists audio or features: the model tells which.
    features = bool(sources) and (not all(map(script_of, sources)) or _is_model_file(model))
    for option in context.command.params:
        given = context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
        if given and option.name not in _COMMON_OPTIONS:
            if features and option.name not in FEATURE_OPTIONS:
                raise click.UsageError(f"{option.opts[-1]} is for audio, not for features")
            if not features and option.name in FEATURE_OPTIONS:
                advice = "`voxloom features` makes them from audio"
                if option.name in networks.LOAD_OPTIONS:
                    advice = "with audio, a manifest sets up the network"
                raise click.UsageError(f"{option.opts[-1]} is for features; {advice}")
    if features and networks.is_pipeline(model):
        raise click.UsageError(f"features need --model to name a model file, which {model} is not")
    if not features and _is_model_file(model):
        raise click.UsageError(
            f"{model} is a model file, which takes features (ark:FILE, scp:FILE or FILE.npz). "
            "For audio, give a manifest that names it and a front end"
        )
    return features


def _is_model_file(name: str) -> bool:
    if networks.is_pipeline(name) or not Path(name).is_file():
        return False
    try:
        return bool(format_of(Path(name)))
    except ModelError:
        return False


def score_features(
    arguments: Sequence[str],
    path: str,
    where: Outputs,
    style: str | None,
    precision: Precision,
    given: Mapping[str, Any],
) -> int:
    """Score features with the `given` values of `feature_options`. Returns the exit status."""
    features = FeatureSources(
        [*map(parse_source, with_matches(arguments))], given["others"], given["period"] or 1
    )
    reference, tolerance = given["reference"], given["tolerance"]
    if tolerance is not None and reference is None:
        raise click.UsageError("--tolerance needs --reference")
    if style not in (None, "table", "jsonl"):
        raise click.UsageError("features give no events: --format is table or jsonl")
    sources = [*features.sources, *([reference] if reference else [])]
    if sum(source.path is None for source in sources) > 1:
        raise click.UsageError("only one archive can come from standard input")
    inputs = Inputs([Input(str(source), source.path or "-") for source in sources])
    sharing, piped = where.sharing, any(source.piped for source in features.sources)
    if piped and (sharing.shard or sharing.scheduler):
        raise click.UsageError("a pipe cannot be shared out: save its features to a file first")
    where.plan(inputs)

    loading = {name: given[name] for name in networks.LOAD_OPTIONS}
    model = networks.open_model(path, loading)
    assert isinstance(model, Model)
    inputs.guard(*networks.files_of(path, model, loading), *precision.files)
    if len(model.outputs) > 1 and not given["outputs"]:
        listed = ", ".join(map(repr, model.outputs))
        raise click.UsageError(f"the model has the outputs {listed}: choose with --output-layer")
    model = precision.of_model(model, given["others"], given["period"])
    network = features.feeding(model)
    references = MatrixTable(reference, inputs) if reference else None
    # With nothing to share out or to resume, a job's folder would only hold the scores twice.
    shared = sharing.shard or sharing.scheduler or (sharing.jobs or 1) > 1
    at_once = piped or not (shared or where.job_folder)
    coming = features.utterances(inputs, at_once)
    found = [] if at_once else list(coming)
    job = where.job(network, JobSettings(scores=bool(reference)), found)
    if at_once:
        job = replace(job, streamed=coming, folder=None)
    stdout_taken = bool(where.scores and not where.scores.path)
    report = _Report(network, references, tolerance, inputs, style == "jsonl", stdout_taken)
    run_job(job, inputs, where, [report])
    report.total()
    elsewhere = {each.id for each in found} - {each.id for each in job.inputs}  # in other shards
    if references and (keys := [key for key in references.unused() if key not in elsewhere]):
        named = ", ".join(keys[:5]) + (f" and {len(keys) - 5:,} more" if len(keys) > 5 else "")
        warn(f"{references.source}: not compared, having no scores: {named}")
    return int(bool(inputs.failures))


@dataclass
class _Report(Sink):
    """Compares each utterance with its reference, and prints a line for it and one for them all."""

    network: BareNetwork
    references: MatrixTable | None
    tolerance: float | None
    inputs: Inputs
    jsonl: bool
    stdout_taken: bool  # by the scores

    def __post_init__(self) -> None:
        self._figures = list(Deviation().figures()) if self.references else []
        self._count = self._frames = self._rows = 0
        self._all = Deviation()

    def begin(self, started: Started) -> None:
        self._key, self._own, self._at = started.input.id, Deviation(), 0
        try:
            self._expected = self.references.take(self._key).read() if self.references else None
        except MatrixError as error:  # It is scored all the same.
            self._expected = None
            self.inputs.fail(error)

    def take(self, entry: Update) -> None:
        if entry.scores is not None and self._expected is not None:
            expected = self._expected[self._at :][: len(entry.scores)]
            self._at += len(entry.scores)
            if expected.shape == entry.scores.shape:  # else that is reported at the end
                self._own.add_rows(entry.scores, expected)

    def end(self, end: End) -> None:
        if end.error:
            return
        key, frames, figures = self._key, round(end.seconds * FRAME_RATE), {}
        rows, _ = shape = -(-frames // self.network.model.stride), self.network.width
        if self.references and (expected := self._expected) is not None:
            if expected.shape == shape or not (rows or len(expected)):
                figures = self._own.figures()
                self._all.add(self._own)
            else:
                theirs = f"in {self.references.source} {expected.shape}"
                self.inputs.fail(f"{key}: its scores have shape {shape}, but {theirs}")
        self._add(key, frames, rows, figures)
        if figures and self.tolerance is not None and not self._own.largest <= self.tolerance:
            worst = f"max error {self._own.largest:.3g}"
            self.inputs.fail(f"{key}: {worst} is more than {self.tolerance:g}")

    def total(self) -> None:
        if self._count > 1 and not self.jsonl:
            figures = self._all.figures() if self._all.values else {}
            self._row(self._frames, self._rows, figures, f"all {self._count:,} utterances")

    def _add(self, key: str, frames: int, rows: int, figures: Mapping[str, float]) -> None:
        if self.jsonl:
            named = {name.replace(" ", "_"): or_null(x) for name, x in figures.items()}
            self._print(json.dumps({"id": key, "frames": frames, "rows": rows, **named}))
        else:
            if not self._count:
                self._print(_columns("frames", "rows", self._figures, "utterance"), dim=True)
            self._row(frames, rows, figures, printable(key))
        self._count += 1
        self._frames += frames
        self._rows += rows

    def _row(self, frames: int, rows: int, figures: Mapping[str, float], label: str) -> None:
        errors = [f"{figures[name]:.3e}" if figures else "-" for name in self._figures]
        self._print(_columns(frames, rows, errors, label))

    def _print(self, line: str, **style: bool) -> None:
        """Scores on standard output push a comparison to standard error, and silence the rest."""
        if self._figures or not self.stdout_taken:
            echo(line, self.stdout_taken, **style)


def _columns(frames: object, rows: object, figures: Sequence[str], label: str) -> str:
    return f" {frames:>8} {rows:>8}" + "".join(f" {x:>14}" for x in figures) + f"  {label}"
