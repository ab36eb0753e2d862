"""`voxloom compile`: write a model or a whole pipeline as one `.vlm` file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from voxloom.engine import Model
from voxloom.engine.formats import vlm
from voxloom.stream import Pipeline
from voxloom.tools.common import printable, set_option
from voxloom.tools.inputs.matrices import Source
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.inputs.utterances import input_options
from voxloom.tools.options.networks import files_of, load_options, open_model
from voxloom.tools.options.precision import Precision, precision_options


@click.command()
@click.argument("model")
@click.argument("more", metavar="[INPUT]...", nargs=-1)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write. By default, the model's name with .vlm, in this folder.",
)
@precision_options
@input_options
@load_options
@set_option
def command(
    model: str,
    more: tuple[str, ...],
    output: Path | None,
    precision: Precision,
    others: dict[str, Source],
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
    output = output or Path(f"{Path(model).stem.replace(':', '-')}.vlm")
    source = open_model(model, loading, settings)
    Inputs(lists=[*files_of(model, source, loading), *precision.files]).protect([output])
    _check_replaceable(output)

    result: Model | Pipeline
    if isinstance(source, Pipeline):
        result = precision.of_pipeline(source)
    else:
        result = precision.of_model(source, others, period)
    result.save(output)
    kind = "pipeline" if isinstance(result, Pipeline) else "network"
    about = f"{result.precision} {kind}, {output.stat().st_size / 1e6:.2f} MB"
    click.echo(f"Wrote {printable(str(output))}: {about}", err=True)


def _check_replaceable(output: Path) -> None:
    """A slip of the hand must not cost another model."""
    if output.is_file():
        with output.open("rb") as file:
            if not vlm.MAGIC.startswith(file.read(len(vlm.MAGIC))):
                raise click.UsageError(f"{output} exists and is no .vlm file, so it is left alone")
