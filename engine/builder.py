"""The documented home of the builder, for those who write layers and front ends."""

from voxloom.engine.graph.builder import Builder, Tensor

__all__ = ["Builder", "Tensor"]
