"""A loaded model."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from voxloom.engine.debug.profiling import LayerCost, profile
from voxloom.engine.graph import piecewise
from voxloom.engine.graph.cells import Array, Shape
from voxloom.engine.graph.nodes import SATURATIONS, Graph
from voxloom.engine.passes import optimise
from voxloom.engine.quantize.report import Quantization
from voxloom.engine.runtime.backend import Backend
from voxloom.engine.runtime.frame_groups import FrameGroups
from voxloom.engine.runtime.reference import Reference

if TYPE_CHECKING:
    from voxloom.engine.codegen.program import Program


class Model:
    """One step of one stream, with its weights. Immutable, and shared by any number of engines."""

    def __init__(
        self,
        graph: Graph,
        ranges: Mapping[str, tuple[Array, Array]] | None = None,
        quantization: Quantization | None = None,
        companions: Iterable[Path] = (),
    ) -> None:
        self._companions = tuple(companions)  # files of weights that its own file refers to
        self.quantization = quantization
        self.graph = graph
        self.ranges = dict(ranges or {})  # layers' least and greatest outputs, if the file says

    @property
    def inputs(self) -> dict[str, Shape]:
        return {name: node.shape for name, node in self.graph.inputs.items()}

    @property
    def outputs(self) -> dict[str, Shape]:
        return {name: cells.shape for name, cells in self.graph.outputs.items()}

    @property
    def states(self) -> dict[str, Shape]:
        memories = self.graph.memories.items()
        return {name: node.initial.shape for name, node in memories if SATURATIONS not in name}

    @property
    def lookahead(self) -> int:
        """How many later input frames an output waits for."""
        return self.graph.lookahead

    @property
    def stride(self) -> int:
        """Input frames for each output."""
        return self.graph.stride

    @property
    def precision(self) -> str:
        return self.quantization.precision if self.quantization else "float32"

    @property
    def input_scales(self) -> dict[str, float]:
        """A quantised model also takes int16 inputs: the real values times these."""
        return dict(self.quantization.input_scales) if self.quantization else {}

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
        """A new model with "int16" or "int8" weights. Raises ModelError.

        calibration: utterances, each `{input: (frames, ...)}`. Without it, scales come from the
            file's own statistics or from `input_scales`.
        input_scales: what each input is multiplied by to become int16.
        layers: "float32", "int16" or "int8" for the layers that match a name or a `*` pattern.
        pwl_segments: tanh and sigmoid get this many equal segments on each side of 0.
        pwl_max_error: or else the fewest segments that keep tanh's error below this.
        """
        from voxloom.engine.quantize.quantize import quantize  # which runs engines, and so needs us

        table = piecewise.design(pwl_segments, pwl_max_error)
        return quantize(self, precision, calibration, input_scales or {}, layers or {}, table)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.vlm` file, which `load` reads on any CPU."""
        from voxloom.engine.formats import vlm

        vlm.write(Path(path), vlm.Bundle([self]))

    def profile(self, streams: int = 1, seconds: float = 0.5) -> list[LayerCost]:
        """Each layer's operations and time, measured now on compiled code with this batch size."""
        return profile(self._optimised, self._native, streams, seconds)

    def __repr__(self) -> str:
        return f"Model(inputs={self.inputs}, outputs={self.outputs}, states={self.states})"

    @cached_property
    def _optimised(self) -> Graph:
        return optimise(self.graph)

    @cached_property
    def _native(self) -> "Program":
        from voxloom.engine.codegen.program import Program  # LLVM is slow to import

        return Program(self._optimised)

    @cached_property
    def _frame_groups(self) -> FrameGroups:
        return FrameGroups(self._optimised, self._native)

    def _backend(self, name: str) -> Backend:
        if name == "native":
            return self._native
        if name == "reference":
            return Reference(self.graph)
        raise ValueError(f"backend must be 'native' or 'reference', not {name!r}")
