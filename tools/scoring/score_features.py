"""`voxloom score` with a model file: its options and its report."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from voxloom.engine import Model, ModelError
from voxloom.engine.formats.loading import format_of
from voxloom.engine.storage import writing_to
from voxloom.stream.corpus.job import Input
from voxloom.tools.common import options, printable
from voxloom.tools.inputs.matrices import Table, is_source, parse_source
from voxloom.tools.inputs.recordings import Inputs, script_of
from voxloom.tools.inputs.utterances import Features, input_options, utterances
from voxloom.tools.options.networks import (
    LOAD_OPTIONS,
    files_of,
    is_pipeline,
    load_options,
    open_model,
)
from voxloom.tools.options.precision import Precision
from voxloom.tools.output.archives import Target, open_archive
from voxloom.tools.peers.deviation import Deviation
from voxloom.tools.scoring.batches import Job, scored

FEATURE_OPTIONS = ["others", "period", "reference", "tolerance", *LOAD_OPTIONS]
_COMMON_OPTIONS = [
    "arguments",
    "model",
    "scores",
    "style",
    *(each.name for each in fields(Precision)),
]

feature_options = options(
    input_options,
    click.option(
        "--reference",
        metavar="ARCHIVE",
        callback=lambda _, __, text: None if text is None else parse_source(text),
        help="Print how far the scores are from these.",
    ),
    click.option(
        "--tolerance",
        type=click.FloatRange(0),
        metavar="E",
        help="Fail if a score is further than this from the reference.",
    ),
    load_options,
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
                if option.name in LOAD_OPTIONS:
                    advice = "with audio, a manifest sets up the network"
                raise click.UsageError(f"{option.opts[-1]} is for features; {advice}")
    if features and is_pipeline(model):
        raise click.UsageError(f"features need --model to name a model file, which {model} is not")
    if not features and _is_model_file(model):
        raise click.UsageError(
            f"{model} is a model file, which takes features (ark:FILE, scp:FILE or FILE.npz). "
            "For audio, give a manifest that names it and a front end"
        )
    return features


def _is_model_file(name: str) -> bool:
    if is_pipeline(name) or not Path(name).is_file():
        return False
    try:
        return bool(format_of(Path(name)))
    except ModelError:
        return False


def score_features(
    arguments: Sequence[str],
    path: str,
    scores: Target | None,
    style: str | None,
    precision: Precision,
    given: Mapping[str, Any],
) -> int:
    """Do as the values of `feature_options` say. Returns the exit status."""
    features = Features([*map(parse_source, arguments)], given["others"], given["period"] or 1)
    reference, tolerance = given["reference"], given["tolerance"]
    if tolerance is not None and reference is None:
        raise click.UsageError("--tolerance needs --reference")
    if style not in (None, "table", "jsonl"):
        raise click.UsageError("features give no events: --format is table or jsonl")
    sources = [*features.sources, *([reference] if reference else [])]
    if sum(source.path is None for source in sources) > 1:
        raise click.UsageError("only one archive can come from standard input")
    inputs = Inputs([Input(str(source), source.path or "-") for source in sources])
    inputs.protect(scores.paths if scores else [])

    loading = {name: given[name] for name in LOAD_OPTIONS}
    model = open_model(path, loading)
    assert isinstance(model, Model)
    inputs.guard(*files_of(path, model, loading), *precision.files)
    if len(model.outputs) > 1 and not given["outputs"]:
        listed = ", ".join(map(repr, model.outputs))
        raise click.UsageError(f"the model has the outputs {listed}: choose with --output-layer")
    model = precision.of_model(model, given["others"], given["period"])
    stream = utterances(features, model.inputs, inputs)
    references = Table(reference, inputs) if reference else None
    report = _Report(style == "jsonl", bool(reference), piped=bool(scores and not scores.path))
    with open_archive(scores) if scores else nullcontext() as archive:
        for job in scored(model, stream, references, archive, inputs):
            report.add(job)
            if tolerance is not None and not (worst := job.deviation.largest) <= tolerance:
                inputs.fail(f"{job.key}: max error {worst:.3g} is more than {tolerance:g}")
    report.end()
    if references and (keys := references.unused()):
        named = ", ".join(keys[:5]) + (f" and {len(keys) - 5:,} more" if len(keys) > 5 else "")
        warnings.warn(f"{references.source}: not compared, having no scores: {named}", stacklevel=2)
    return int(bool(inputs.failures))


class _Report:
    """A line for each utterance as it ends, and one for them all."""

    def __init__(self, jsonl: bool, compared: bool, piped: bool) -> None:
        self._jsonl, self._piped = jsonl, piped
        self._figures = list(Deviation().figures()) if compared else []
        self._count = self._frames = self._rows = 0
        self._deviation = Deviation()

    def add(self, job: Job) -> None:
        figures = {} if job.reference is None else job.deviation.figures()
        if self._jsonl:
            named = {
                n.replace(" ", "_"): x if math.isfinite(x) else None for n, x in figures.items()
            }
            self._print(
                json.dumps({"id": job.key, "frames": job.frames, "rows": job.rows, **named})
            )
        else:
            if not self._count:
                self._line(["frames", "rows", *self._figures], "utterance", dim=True)
            self._numbers(job.frames, job.rows, figures, printable(job.key))
        self._count += 1
        self._frames += job.frames
        self._rows += job.rows
        self._deviation.add(job.deviation)

    def end(self) -> None:
        if self._count > 1 and not self._jsonl:
            figures = self._deviation.figures() if self._deviation.values else {}
            self._numbers(self._frames, self._rows, figures, f"all {self._count:,} utterances")

    def _numbers(self, frames: int, rows: int, figures: Mapping[str, float], label: str) -> None:
        errors = (f"{figures[name]:.3e}" if figures else "-" for name in self._figures)
        self._line([str(frames), str(rows), *errors], label)

    def _line(self, cells: list[str], label: str, dim: bool | None = None) -> None:
        row = "".join(f" {cell:>{8 if n < 2 else 14}}" for n, cell in enumerate(cells))
        self._print(click.style(f"{row}  {label}", dim=dim) if dim else f"{row}  {label}")

    def _print(self, line: str) -> None:
        """Scores on standard output push a comparison to standard error, and silence the rest."""
        if self._figures or not self._piped:
            with writing_to("standard output"):
                click.echo(line, err=self._piped)
