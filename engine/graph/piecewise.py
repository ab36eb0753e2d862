"""tanh in fixed point: a table of knots, joined by straight lines in integer arithmetic.

The table covers 0 to 8 in 512 cells, and the sign is put back afterwards. It rises from exactly 0
to exactly 1, so the function is continuous, monotonic and odd. A design with fewer segments has
its corners on the same grid, so that one look-up serves all designs.
"""

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.cells import Array

ONE = 1 << 14  # the scale of a result
CELLS, CELL_BITS = 512, 9  # an input's upper bits pick the cell, and the lower ones a step in it
STEPS_PER_UNIT = 1 << 15
LAST_STEP = (CELLS << CELL_BITS) - 1
LEAST_ERROR = 2e-4  # that can be asked for; `_SLACK` is half of it

_GRID = np.arange(CELLS + 1)
_TANH = np.tanh(_GRID * (1 << CELL_BITS) / STEPS_PER_UNIT)
_SLACK = 1e-4  # the curve between grid points, and three roundings


def knots(table: bytes) -> Array:
    return np.frombuffer(table, "<i2").astype(np.int64)


def is_table(table: bytes) -> bool:
    if len(table) != 2 * (CELLS + 1):
        return False
    values = knots(table)
    return bool(values[0] == 0 and values[-1] == ONE and (np.diff(values) >= 0).all())


def evaluate(x: Array, table: bytes) -> Array:
    values = knots(table)
    position = np.rint(np.fmin(np.abs(x) * STEPS_PER_UNIT, LAST_STEP)).astype(np.int64)
    cell, step = np.divmod(position, 1 << CELL_BITS)
    rise = (np.diff(values)[cell] * step + (1 << CELL_BITS - 1)) >> CELL_BITS
    return np.where(np.isnan(x), x, np.copysign((values[cell] + rise) / ONE, x))


def design(segments: int | None = None, max_error: float | None = None) -> bytes:
    """The table with equal segments (by default, one a cell), or with the fewest for an error."""
    if max_error is None:
        segments = CELLS if segments is None else segments
        if segments not in (1 << n for n in range(CELLS.bit_length())):
            raise ModelError(f"pwl_segments must be a power of two up to {CELLS}, not {segments}")
        places = _GRID[:: CELLS // segments]
        heights = np.append(_TANH[places[:-1]], 1)
    elif segments is not None:
        raise ModelError("give pwl_segments or pwl_max_error, not both")
    else:
        places, heights = corners(max_error)
    return bytes(np.rint(np.interp(_GRID, places, heights) * ONE).astype("<i2"))


def corners(max_error: float) -> tuple[Array, Array]:
    """The cells and heights of the corners, as few as keep the error within `max_error`.

    tanh is concave here, so a segment is longest when its ends lie as far above the curve, and its
    middle as far below, as is allowed. Taking the longest each time gives the fewest.
    """
    if not LEAST_ERROR <= max_error <= 0.5:
        raise ModelError(f"pwl_max_error must be from {LEAST_ERROR} to 0.5, not {max_error}")
    allowed = max_error - _SLACK
    top = np.minimum(_TANH + allowed, 1)
    top[0] = 0

    def fits(start: int, end: int) -> bool:
        line = np.linspace(top[start], top[end], end - start + 1)
        return bool((_TANH[start : end + 1] - line <= allowed).all())

    places = [0]
    while top[start := places[-1]] < 1:
        places.append(next(end for end in range(CELLS, start, -1) if fits(start, end)))
    return np.array(places), top[places]
