"""Sizes past which a model is refused, before the memory for it is taken."""

import math
from collections.abc import Iterable

from voxloom.engine.errors import ModelError

MAX_TENSOR = 1 << 24  # elements of one stream's tensor
MAX_WEIGHTS = 1 << 28  # elements of one constant
MAX_CELLS = 1 << 26  # elements that a step reads and writes, weights aside
MAX_NODES = 100_000
MAX_LOOKAHEAD = 100_000  # frames
MAX_ROW_SUM = 65_535  # of absolute integer weights: times any int16, it still fits int32
MAX_BYTE_TAPS = 65_536  # of a row whose weights and inputs both have 8 bits, likewise
MAX_INPUT = 1e30  # a larger input fails its stream: one product could overflow float32


def check_size(shape: Iterable[int], limit: int = MAX_TENSOR) -> None:
    """Refuse a shape that is negative or too large. Call this before making the array."""
    dims = tuple(int(dim) for dim in shape)
    if any(dim < 0 for dim in dims):
        raise ModelError(f"shape {dims} has a negative dimension")
    if math.prod(max(dim, 1) for dim in dims) > limit:
        raise ModelError(f"shape {dims} is too large: the limit is {limit:,} elements")
