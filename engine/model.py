"""A loaded model."""

from collections.abc import Mapping
from functools import cached_property

from voxloom.engine.backend import Backend
from voxloom.engine.cells import Array, Shape
from voxloom.engine.graph import Graph
from voxloom.engine.passes import optimise
from voxloom.engine.reference import Reference


class Model:
    """One step of one stream, with its weights. Immutable, and shared by any number of engines."""

    def __init__(
        self, graph: Graph, ranges: Mapping[str, tuple[Array, Array]] | None = None
    ) -> None:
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
        return {name: node.initial.shape for name, node in self.graph.memories.items()}

    @property
    def lookahead(self) -> int:
        """How many later input frames an output waits for."""
        return self.graph.lookahead

    @property
    def stride(self) -> int:
        """Input frames for each output."""
        return self.graph.stride

    def __repr__(self) -> str:
        return f"Model(inputs={self.inputs}, outputs={self.outputs}, states={self.states})"

    @cached_property
    def _optimised(self) -> Graph:
        return optimise(self.graph)

    @cached_property
    def _native(self) -> Backend:
        from voxloom.engine.codegen.program import Program  # LLVM is slow to import

        return Program(self._optimised)

    def _backend(self, name: str) -> Backend:
        if name == "native":
            return self._native
        if name == "reference":
            return Reference(self.graph)
        raise ValueError(f"backend must be 'native' or 'reference', not {name!r}")
