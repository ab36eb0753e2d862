"""A loaded model."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from numpy.typing import ArrayLike

from voxloom.engine.debug.profiling import LayerCost, profile
from voxloom.engine.runtime.runnable import Runnable


class Model(Runnable):
    """One step of one stream, with its weights. Immutable, and shared by any number of engines."""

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
        """A new model in "int16", "int8" or "int8x8". Raises ModelError.

        Layers are made wider until its outputs are near to those of float.

        calibration: utterances, each `{input: (frames, ...)}`. Without it, scales come from the
            file's own statistics or from `input_scales`.
        input_scales: what each input is multiplied by to become int16.
        layers: "float32" or one of those, for the layers that match a name or a `*` pattern.
        pwl_segments: tanh and sigmoid get this many equal segments on each side of 0.
        pwl_max_error: or else the fewest segments that keep tanh's error below this.
        """
        from voxloom.engine.quantize import search  # most programs never need these
        from voxloom.engine.quantize.quantize import Quantizer

        quantizer = Quantizer(
            self,
            precision,
            calibration,
            input_scales=input_scales,
            layers=layers,
            pwl_segments=pwl_segments,
            pwl_max_error=pwl_max_error,
        )
        return search.alone(self, quantizer)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.vlm` file, which `load` reads on any CPU."""
        from voxloom.engine import vlm

        vlm.write(Path(path), vlm.Bundle([self]))

    def profile(self, streams: int = 1, seconds: float = 0.5) -> list[LayerCost]:
        """Each layer's operations and time, measured now on compiled code with this batch size."""
        return profile(self.schedule, self.native, streams, seconds)

    def __repr__(self) -> str:
        return f"Model(inputs={self.inputs}, outputs={self.outputs}, states={self.states})"
