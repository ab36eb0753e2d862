"""The type of an activation."""

from collections.abc import Callable

from voxloom.engine.graph.builder import Tensor

Activation = Callable[[Tensor], Tensor]
