"""`voxloom compile`: write a model or a whole pipeline as one `.vlm` file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from voxloom.engine import vlm
from voxloom.stream import Pipeline, outputs
from voxloom.stream.texts import printable
from voxloom.tools.inputs.matrices import MatrixSource
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.inputs.utterances import input_options
from voxloom.tools.options.headings import FEATURES, MODEL_FILES, GroupedCommand
from voxloom.tools.options.networks import files_of, load_options, open_model
from voxloom.tools.options.overwrite import overwrite_option
from voxloom.tools.options.precision import Precision, precision_options
from voxloom.tools.options.settings import set_option


@click.command(cls=GroupedCommand, headings=[FEATURES, MODEL_FILES])
@click.argument("model")
@click.argument("more", metavar="[INPUT]...", nargs=-1)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write. By default, the model's name with .vlm, in this folder.",
)
@overwrite_option
@precision_options
@input_options
@load_options
@set_option
def command(
    model: str,
    more: tuple[str, ...],
    output: Path | None,
    precision: Precision,
    others: dict[str, MatrixSource],
    period: int | None,
    settings: dict[str, object],
    **loading: Any,
) -> None:
    """Write MODEL as a .vlm file, which loads on any CPU without its source.

    A model file gives a network. A catalogue name or a manifest gives a whole pipeline, for
    --model. INPUTs after --calibrate are more calibration data.

    \b
    Examples:
      voxloom compile silero-vad -o vad.vlm
      voxloom compile dtln --precision int16 --calibrate noisy/*.wav
      voxloom compile final.nnet --no-softmax --precision int8 --calibrate ark:feats.ark
    """
    if more and not precision.calibrate:
        raise click.UsageError(f"{more[0]} follows no --calibrate; to name the result, use -o")
    precision = replace(precision, calibrate=(*precision.calibrate, *more))
    path = output or Path(f"{Path(model).stem.replace(':', '-')}.vlm")
    if outputs.is_special(path):
        raise click.UsageError(f"{printable(str(path))} is not a regular file")
    source = open_model(model, loading, settings)
    inputs = Inputs(lists=[*files_of(model, source, loading), *precision.files])
    # A slip of the hand must not cost a model, so naming it is not enough.
    if not vlm.is_vlm(path):
        inputs.protect([], [path])
    elif output:
        inputs.protect([path])
    else:  # It is judged at the end, since it may have the very bytes that are made.
        inputs.claim([], [path])

    result = precision.of(source, others, period)
    with outputs.drafting(path) as draft:
        result.save(draft)
    kind = "pipeline" if isinstance(result, Pipeline) else "network"
    about = f"{result.precision} {kind}, {path.stat().st_size / 1e6:.2f} MB"
    click.echo(f"Wrote {printable(str(path))}: {about}", err=True)
