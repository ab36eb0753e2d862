"""A runnable holds a graph, and compiles it on first use."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from voxloom.engine import cache
from voxloom.engine.backend import Backend
from voxloom.engine.graph.cells import Array, Shape
from voxloom.engine.graph.nodes import SATURATIONS, Graph
from voxloom.engine.passes import Schedule, schedule
from voxloom.engine.precisions import Quantization
from voxloom.engine.runtime.frame_groups import FrameGroups
from voxloom.engine.runtime.reference import Reference

if TYPE_CHECKING:
    from voxloom.engine.codegen.program import Program


class Runnable:
    """This is what an engine needs of a model. `Model` adds calls that use engines and files."""

    def __init__(
        self,
        graph: Graph,
        ranges: Mapping[str, tuple[Array, Array]] | None = None,
        quantization: Quantization | None = None,
        companions: Iterable[Path] = (),
    ) -> None:
        self.companions = tuple(companions)  # files of weights that its own file refers to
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
        """An output waits for this many later input frames."""
        return self.graph.lookahead

    @property
    def stride(self) -> int:
        """There are this many input frames for each output."""
        return self.graph.stride

    @property
    def precision(self) -> str:
        return self.quantization.precision if self.quantization else "float32"

    @property
    def input_scales(self) -> dict[str, float]:
        """A quantised model also takes int16 inputs: the real values times these."""
        return dict(self.quantization.input_scales) if self.quantization else {}

    @cached_property
    def schedule(self) -> Schedule:
        graph = self.graph
        if cache.is_large(graph):
            return cache.kept(("schedule", graph), lambda: schedule(graph))
        return schedule(graph)

    @property
    def optimised(self) -> Graph:
        return self.schedule.whole

    @cached_property
    def native(self) -> "Program":
        from voxloom.engine.codegen.program import Program  # LLVM is slow to import

        return Program(self.schedule)

    @cached_property
    def frame_groups(self) -> FrameGroups:
        return FrameGroups(self.native)

    def backend(self, name: str) -> Backend:
        if name == "native":
            return self.native
        if name == "reference":
            return Reference(self.graph)
        raise ValueError(f"backend must be 'native' or 'reference', not {name!r}")
