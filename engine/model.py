"""A model, and loading one from a file."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from numpy.typing import ArrayLike

from voxloom.engine.cache import derived
from voxloom.engine.debug.profiling import LayerCost, profile
from voxloom.engine.errors import ModelError, blame
from voxloom.engine.formats.adapt import adapt, file_option
from voxloom.engine.formats.loading import read_model
from voxloom.engine.formats.options import Options
from voxloom.engine.graph.formula import FLOAT
from voxloom.engine.precisions import BYTES, NARROW
from voxloom.engine.runtime.runnable import Runnable


class Model(Runnable):
    """One step of one stream, with its weights. Immutable, and shared by any number of engines."""

    _read_in_float: Callable[[], "Model"] | None = None  # see `identity`

    def quantize(
        self,
        precision: str,
        calibration: Iterable[Mapping[str, ArrayLike]] | None = None,
        *,
        input_scales: Mapping[str, float] | None = None,
        layers: Mapping[str, str] | None = None,
        pwl_segments: int | None = None,
        pwl_max_error: float | None = None,
    ) -> "Model":
        """A new model in "int16", "int8", "int8x8" or "int7x8". Raises ModelError.

        Layers are made wider until its outputs are near to those of float. "float32" gives a file
        that was stored in 8 bits the float weights that its own stand for.

        calibration: utterances, each `{input: (frames, ...)}`. Without it, scales come from the
            file's own statistics or from `input_scales`; "int8x8" needs none of them.
        input_scales: what each input is multiplied by to become int16.
        layers: "float32" or one of those, for the layers that match a name or a `*` pattern.
        pwl_segments: tanh and sigmoid get this many equal segments on each side of 0.
        pwl_max_error: or else the fewest segments that keep tanh's error below this.
        """
        from voxloom.engine.quantize import dynamic, search  # most programs never need these
        from voxloom.engine.quantize.quantize import Quantizer

        if self.quantization and not dynamic.is_dynamic(self.graph):
            raise ModelError(f"the model is already {self.precision}: start from the float one")
        # Tables and 16-bit inputs have fixed scales, which only data can give.
        tabled = pwl_segments is not None or pwl_max_error is not None
        fixed = tabled or not {NARROW, "int8", "int16"}.isdisjoint((layers or {}).values())
        if (
            precision == BYTES
            and calibration is None
            and not (input_scales or self.ranges or fixed)
        ):
            graph, report = derived(dynamic.rounded, self.graph, dict(layers or {}))
            return Model(graph, quantization=report)
        real = Model(derived(dynamic.in_float, self.graph)) if self.quantization else self
        if precision == FLOAT:
            return real
        quantizer = Quantizer(
            real,
            precision,
            calibration,
            input_scales=input_scales,
            layers=layers,
            pwl_segments=pwl_segments,
            pwl_max_error=pwl_max_error,
        )
        return search.for_model(real, quantizer)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.vlm` file, which `load` reads on any CPU."""
        from voxloom.engine import vlm

        vlm.write(Path(path), vlm.Bundle([self]))

    def profile(self, streams: int = 1, seconds: float = 0.5) -> list[LayerCost]:
        """Each layer's operations and time, measured now on compiled code with this batch size."""
        return profile(self.schedule, self.native, streams, seconds)

    def __repr__(self) -> str:
        return f"Model(inputs={self.inputs}, outputs={self.outputs}, states={self.states})"


def load(
    path: str | os.PathLike[str],
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    states: Mapping[str, str] | None = None,
    time: Mapping[str, int] | None = None,
    outputs: Sequence[str] | None = None,
    feature_transform: str | os.PathLike[str] | None = None,
    softmax: bool = True,
    counts: str | os.PathLike[str] | None = None,
    context: Sequence[int] = (0, 0),
    subsampling: int = 1,
    separate_windows: bool = False,
) -> Model:
    """Read a model, whose format is told by its content. Raises ModelError.

    shapes: one stream's input shapes, where the file leaves them open.
    constants: inputs that are fixed now.
    states: inputs that take an output's value from the step before. Inferred if not given.
    time: the time axis of each input of a whole-sequence model, to run it frame by frame.
    outputs: the outputs or inner tensors to compute, in place of the file's outputs.
    feature_transform: another model, through which the first input passes.
    softmax: False drops a final softmax or log-softmax.
    counts: Kaldi's class counts, or a .mdl file with priors. The scores become log-likelihoods.
    context: how many more times to feed the first and last frames; as many outputs are dropped.
    subsampling: keep one output row in this many.
    separate_windows: each step is a window of its own, so recurrences and padding start afresh.
    """
    file = Path(path)
    with blame(file):
        options = Options.checked(shapes, constants, states, time, outputs, separate_windows)
        return _read(file, options, feature_transform, softmax, counts, context, subsampling)


def _read(file: Path, options: Options, feature_transform: object, *adapting: object) -> Model:
    read = read_model(file, options)
    transform, companions = None, read.companions
    if feature_transform is not None:
        before = load(file_option("feature_transform", feature_transform))
        transform, companions = before.graph, companions + before.companions
    model = Model(
        adapt(read.graph, transform, *adapting), read.ranges, read.quantization, companions
    )
    if read.quantization and not options.in_float:
        options = replace(options, in_float=True)
        model._read_in_float = partial(_read, file, options, feature_transform, *adapting)
    return model


def identity(model: Model) -> str:
    """Give the hash by which job folders know a model, in every release.

    An 8-bit file is known by the float weights that it stands for, so it is read again.
    """
    from voxloom.engine import vlm

    known = model._read_in_float() if model._read_in_float else model
    return hashlib.sha256(vlm.canonical(vlm.Bundle([known]))).hexdigest()
