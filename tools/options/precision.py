"""These options ask for fixed point, and name the data that calibrates it."""

from collections.abc import Sequence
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
from voxloom.tools.common import option_group
from voxloom.tools.inputs.matrices import MatrixSource, is_source, parse_source
from voxloom.tools.inputs.recordings import Inputs, expand
from voxloom.tools.inputs.utterances import FeatureSources
from voxloom.tools.options.networks import pair_option


@dataclass(frozen=True)
class Precision:
    precision: str | None
    calibrate: tuple[str, ...]
    input_scales: dict[str, float] | None
    layers: dict[str, str] | None
    pwl_segments: int | None
    pwl_max_error: float | None

    def __post_init__(self) -> None:
        if self.precision in (None, "float32") and any([self.calibrate, *self._options().values()]):
            raise click.UsageError("options for fixed point need --precision, such as int16")

    @property
    def files(self) -> list[Path]:
        """These are the files that --calibrate names."""
        named = (parse_source(text).path if is_source(text) else text for text in self.calibrate)
        return [Path(name) for name in named if name]

    def of(
        self, source: Model | Pipeline, others: dict[str, MatrixSource], period: int | None
    ) -> Model | Pipeline:
        if isinstance(source, Pipeline):
            return self.of_pipeline(source)
        return self.of_model(source, others, period)

    def of_pipeline(self, pipeline: Pipeline) -> Pipeline:
        if self._keeps(pipeline):
            return pipeline
        data = recordings(self.calibrate) if self.calibrate else None
        return pipeline.quantize(str(self.precision), data, **self._options())

    def of_model(self, model: Model, others: dict[str, MatrixSource], period: int | None) -> Model:
        if self._keeps(model):
            return model
        data = frames(self.calibrate, model, others, period) if self.calibrate else None
        return model.quantize(str(self.precision), data, **self._options())

    def _keeps(self, source: Model | Pipeline) -> bool:
        """Say whether the source is to keep its precision."""
        return self.precision is None or self.precision == source.precision == "float32"

    def _options(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)[2:]}


def recordings(arguments: Sequence[str]) -> list[str | Path]:
    """List the audio files that these arguments stand for. None of them may be missing."""
    inputs = expand(arguments)
    if inputs.failures or not inputs.found:
        raise AudioError("all the audio is needed, so nothing was done")
    if any(item.source == "-" for item in inputs.found):
        raise click.UsageError("this audio is read more than once, so it must come from files")
    return [item.source for item in inputs.found]


def frames(
    arguments: Sequence[str], model: Model, others: dict[str, MatrixSource], period: int | None
) -> list[dict[str, Array]]:
    """Read the utterances in these archives. None of them may be bad."""
    for text in arguments:
        if not is_source(text):
            raise click.UsageError(
                f"{text} is no archive of features (ark:, scp: or .npz), which a model file "
                "takes. For audio, give a manifest that names the model"
            )
    inputs = Inputs()
    features = FeatureSources([parse_source(text) for text in arguments], others, period or 1)
    network, found = features.feeding(model), []
    for each in features.utterances(inputs, at_once=True):
        try:
            found.append(inputs_of(network, each.id, each.matrices))
        except MatrixError as error:
            inputs.fail(error)
    if inputs.failures:
        raise ModelError("all the features are needed, so nothing was done")
    return found


precision_options = option_group(
    "precision",
    Precision,
    click.option(
        "--precision",
        type=click.Choice(PRECISIONS[::-1]),
        help="The weights' type. Activations are int16, or int8 with x8. int8x8 needs no data.",
    ),
    click.option(
        "--calibrate",
        metavar="INPUT",
        multiple=True,
        help="Audio or features from which scales are chosen. May be repeated.",
    ),
    pair_option(
        "--input-scale",
        "input_scales",
        "INPUT=SCALE",
        float,
        "What an input is multiplied by to become int16.",
    ),
    pair_option(
        "--layer-precision",
        "layers",
        "PATTERN=PRECISION",
        str,
        "Set the precision of the layers that match.",
    ),
    click.option(
        "--pwl-segments", type=int, metavar="N", help="Equal segments for each half of tanh."
    ),
    click.option(
        "--pwl-max-error", type=float, metavar="E", help="Or the fewest segments for this error."
    ),
)
