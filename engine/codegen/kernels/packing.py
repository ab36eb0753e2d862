"""Packing fits eight vectors of float32 weights in the space of seven, with no bit lost.

Every float from 2^-15 to 2 in size has the same top four bits of exponent, and nearly every weight
is such a float. So each of seven vectors lends those bits to carry a seventh of the eighth vector.
The few rows that hold any other float also get a *patch*: a vector with the bits that differ.
"""

from collections.abc import Iterator

import numpy as np

from voxloom.engine.codegen.ir import F32, I32, Value
from voxloom.engine.graph.cells import Array

VECTORS = 8
_LENT, _USUAL = 0b1111 << 27, 0b0111 << 27


def pack(rows: Array) -> tuple[Array, Array]:
    """Take a vector out of each row of `(8 or more vectors, lanes)`, and give the patches too."""
    bits = np.moveaxis(rows.view(np.uint32), -2, 0)
    lent, usual, eighth = np.uint32(_LENT), np.uint32(_USUAL), bits[VECTORS - 1]
    lenders = [bits[i] & ~lent | _rotated(eighth, _shift(i)) & lent for i in range(VECTORS - 1)]
    patches = [_rotated(bits[i] & lent ^ usual, -_shift(i) % 32) for i in range(VECTORS)]
    stored = np.stack([*lenders, *bits[VECTORS:]], axis=-2)
    return stored.view(np.float32), np.bitwise_or.reduce(patches)


def unpack(row: Value, vectors: int, lanes: int, patch: Value | None) -> Iterator[Value]:
    """Restore a row's vectors one at a time, since there may not be registers for them all."""

    def restored(i: int, bits: Value) -> Value:
        bits = bits & ~_LENT | _USUAL
        if patch is not None:
            bits ^= patch.rotated(_shift(i)) & _LENT
        return bits.bits_as(F32)

    eighth = row.function.constant(I32.times(lanes), 0)
    for i in range(VECTORS - 1):
        bits = row.at(4 * lanes * i).load(eighth.type)
        eighth |= (bits & _LENT).rotated(-_shift(i) % 32)
        yield restored(i, bits)
    yield restored(VECTORS - 1, eighth)
    for i in range(VECTORS - 1, vectors - 1):
        yield row.at(4 * lanes * i).load(F32.times(lanes))


def _shift(i: int) -> int:
    """Say how far left to rotate a word, to bring vector i's four bits to the lent position."""
    return 4 * (i + 1) % 32


def _rotated(bits: Array, left: int) -> Array:
    return np.asarray(bits << np.uint32(left) | bits >> np.uint32(-left % 32))
