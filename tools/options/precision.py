"""The options that ask for fixed point, and the calibration data that they name."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from voxloom.engine import Model, ModelError
from voxloom.engine.graph.cells import Array
from voxloom.engine.precisions import PRECISIONS
from voxloom.stream import AudioError, Pipeline
from voxloom.stream.corpus.features import inputs_of
from voxloom.stream.corpus.matrices import MatrixError
from voxloom.tools.common import options
from voxloom.tools.inputs.matrices import Source, is_source, parse_source
from voxloom.tools.inputs.recordings import Inputs, expand
from voxloom.tools.inputs.utterances import Features
from voxloom.tools.options.networks import pairs


@dataclass(frozen=True)
class Precision:
    precision: str | None
    calibrate: tuple[str, ...]
    input_scales: dict[str, float] | None
    layers: dict[str, str] | None
    pwl_segments: int | None
    pwl_max_error: float | None

    @property
    def files(self) -> list[Path]:
        """Those that --calibrate names."""
        named = (parse_source(text).path if is_source(text) else text for text in self.calibrate)
        return [Path(name) for name in named if name]

    def of_pipeline(self, pipeline: Pipeline) -> Pipeline:
        if self._leaves(pipeline):
            return pipeline
        data = recordings(self.calibrate) if self.calibrate else None
        return pipeline.quantize(str(self.precision), data, **self._options())

    def of_model(
        self, model: Model, others: dict[str, Source] | None = None, period: int | None = None
    ) -> Model:
        if self._leaves(model):
            return model
        data = frames(self.calibrate, model, others, period) if self.calibrate else None
        return model.quantize(str(self.precision), data, **self._options())

    def _leaves(self, source: Model | Pipeline) -> bool:
        """Whether it is to stay as it is."""
        if self.precision == "float32" != source.precision:
            raise ModelError(f"the model is already {source.precision}: start from the float one")
        return self.precision in (None, "float32")

    def _options(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)[2:]}


def recordings(arguments: Sequence[str]) -> list[str | Path]:
    """The audio files that these arguments stand for. None of them may be missing."""
    inputs = expand(arguments)
    if inputs.failures or not inputs.found:
        raise AudioError("all the audio is needed, so nothing was done")
    if any(item.source == "-" for item in inputs.found):
        raise click.UsageError("this audio is read more than once, so it must come from files")
    return [item.source for item in inputs.found]


def frames(
    arguments: Sequence[str], model: Model, others: dict[str, Source] | None, period: int | None
) -> list[dict[str, Array]]:
    """The utterances in these archives. None of them may be bad."""
    for text in arguments:
        if not is_source(text):
            raise click.UsageError(
                f"{text} is no archive of features (ark:, scp: or .npz), which a model file "
                "takes. For audio, give a manifest that names the model"
            )
    inputs = Inputs()
    features = Features([parse_source(text) for text in arguments], others or {}, period or 1)
    network, found = features.feeding(model), []
    for each in features.utterances(inputs, at_once=True):
        try:
            found.append(inputs_of(network, each.id, each.matrices))
        except MatrixError as error:
            inputs.fail(error)
    if inputs.failures:
        raise ModelError("all the features are needed, so nothing was done")
    return found


_OPTIONS = options(
    click.option(
        "--precision",
        type=click.Choice(PRECISIONS[::-1]),
        help="The weights' type. Activations are int16, or int8 with int8x8.",
    ),
    click.option(
        "--calibrate",
        metavar="INPUT",
        multiple=True,
        help="Audio or features from which scales are chosen. May be repeated.",
    ),
    click.option(
        "--input-scale",
        "input_scales",
        metavar="INPUT=SCALE",
        multiple=True,
        callback=pairs(float),
        help="What an input is multiplied by to become int16.",
    ),
    click.option(
        "--layer-precision",
        "layers",
        metavar="PATTERN=PRECISION",
        multiple=True,
        callback=pairs(str),
        help="Set the precision of the layers that match.",
    ),
    click.option(
        "--pwl-segments", type=int, metavar="N", help="Equal segments for each half of tanh."
    ),
    click.option(
        "--pwl-max-error", type=float, metavar="E", help="Or the fewest segments for this error."
    ),
)


def precision_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command one argument, `precision`, for them all."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        name, *rest = values = [given.pop(each.name) for each in fields(Precision)]
        if name in (None, "float32") and any(rest):
            raise click.UsageError("options for fixed point need --precision int16, int8 or int8x8")
        command(precision=Precision(*values), **given)

    return _OPTIONS(gathered)
