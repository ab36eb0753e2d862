"""`voxloom score`: run a pipeline over recordings, or a model over features."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from voxloom.stream.corpus.job import Channel
from voxloom.stream.outputs import clean_up
from voxloom.tools.common import printable, report
from voxloom.tools.inputs.recordings import audio_options, expand, raw_format
from voxloom.tools.options.networks import files_of
from voxloom.tools.options.pipelines import load_pipeline, pipeline_options
from voxloom.tools.options.precision import Precision, precision_options
from voxloom.tools.output.archives import Target
from voxloom.tools.output.events import FORMATS, Printer, format_option
from voxloom.tools.output.recordings import saving_options
from voxloom.tools.plot import timelines
from voxloom.tools.scoring.corpus import Outputs, Sharing, score_audio, sharing_options
from voxloom.tools.scoring.score_features import (
    FEATURE_OPTIONS,
    feature_options,
    score_features,
    wants_features,
)

# What a name with one of these suffixes was meant for.
_OTHER_OUTPUTS = {
    "--scores": ("npz", "ark"),
    "--audio": ("wav", "flac", "rf64"),
    "--plot": ("png", "svg", "pdf"),
}


@click.command()
@click.argument("arguments", metavar="INPUT...", nargs=-1, required=True)
@format_option(default="table")
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(dir_okay=False, readable=False, allow_dash=True, path_type=Path),
    callback=lambda _, __, path: None if path == Path("-") else path,
    help="Write the events here. A suffix such as .rttm chooses the format.",
)
@saving_options
@timelines.option
@pipeline_options
@precision_options
@audio_options
@sharing_options
@feature_options
def command(
    arguments: tuple[str, ...],
    style: str | None,
    output: Path | None,
    scores: Target | None,
    audio: str | None,
    picture: str | None,
    model: str,
    settings: dict[str, object],
    precision: Precision,
    channel: Channel,
    rate: int | None,
    encoding: str | None,
    raw_channels: int | None,
    track: int | None,
    allow_commands: bool,
    **rest: Any,
) -> None:
    """Run a model on audio, and print what it finds.

    An INPUT is an audio file, a folder, a list of paths (NAME.txt or @FILE), a wav.scp, or - for
    standard input. One that fails is reported and the rest go on; the exit status is then 1.

    With a model file, an INPUT holds features: ark:FILE, ark:-, scp:FILE or FILE.npz. The options
    from --input on are for those.

    \b
    Examples:
      voxloom score call.wav
      voxloom score call.wav --plot call.png
      voxloom score calls/ --threshold 0.6 --output calls.rttm --resume
      voxloom score call.wav --channel split --scores call.npz
      voxloom score noisy.wav --model dtln --audio clean.wav
      arecord -t raw -f S16_LE -r 8000 | voxloom score - --rate 8000
      voxloom score ark:feats.ark --model final.nnet --scores ark:out.ark
    """
    raw = raw_format(rate, encoding, raw_channels)
    piped_scores = scores is not None and scores.path is None and output is None
    if piped_scores and style:
        raise click.UsageError("--format and --scores ark:- cannot share standard output")
    given = {name: rest.pop(name) for name in FEATURE_OPTIONS}
    if wants_features(arguments, model):
        sys.exit(score_features(arguments, model, scores, style, precision, given))
    sharing, where = Sharing.take(rest), Outputs(output, scores, audio)
    inputs = expand(arguments, where.made_before(sharing), track, allow_commands)
    where.check(inputs, sharing)
    style = style or _style_of(output)
    pictures = timelines.plan(picture, inputs, sharing.share(inputs.found))
    pipeline = load_pipeline(model, settings, rest)
    if where.replaces:  # asked first, since the networks of every rate have to be loaded
        inputs.guard(*files_of(model, pipeline, {}), *precision.files)
    pipeline = precision.of_pipeline(pipeline)
    if audio is not None and not pipeline.makes_audio:
        raise click.UsageError(f"{pipeline.name} makes no audio: --audio needs a model like dtln")
    if not (pipeline.subject or scores or audio or picture):
        wanted = "--audio" if pipeline.makes_audio else "--scores"
        report("note", f"{printable(pipeline.name)} gives no events: {wanted} saves what it makes")

    kind = Printer if piped_scores else FORMATS[style]
    printer = partial(kind, pipeline.subject, len(inputs.found) > 1 or channel == "split")
    score_audio(pipeline, inputs, raw, channel, sharing, where, printer)
    if sharing.resume:
        clean_up(pictures)
    timelines.draw(pictures, pipeline, raw, channel)
    if inputs.failures:
        sys.exit(1)


def _style_of(output: Path | None) -> str:
    """The format that a file's name asks for."""
    suffix = output.suffix[1:].lower() if output else ""
    kind = "ark" if str(output).startswith(("ark:", "ark,")) else suffix
    for option, kinds in _OTHER_OUTPUTS.items():
        if kind in kinds:
            raise click.UsageError(f"--output is for events: for {output}, use {option}")
    return "jsonl" if suffix == "json" else suffix if suffix in FORMATS else "table"
