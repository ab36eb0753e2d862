"""Many streams' data in one array: `counts[0]` values of the first stream, then the next's."""

import numpy as np

from voxloom.engine.graph.cells import Array

_SHARED = 512  # bytes that short runs may share, which is about what the objects round them take


def starts(counts: Array) -> Array:
    return np.asarray(counts.cumsum() - counts)


def ramps(firsts: Array, counts: Array) -> Array:
    """Count `first, first + 1, ...` for each stream, up to `count` numbers."""
    return np.asarray(np.arange(counts.sum()) + (firsts - starts(counts)).repeat(counts))


def windows(values: Array, size: int) -> Array:
    """Make a view whose row i is `values[i : i + size]`. Indexing it copies rows quickly."""
    shape = (max(values.size - size + 1, 0), size)
    return np.ndarray(shape, values.dtype, values, strides=(values.itemsize,) * 2)


def copy(target: Array, to: Array, source: Array, at: Array, counts: Array) -> None:
    """Copy `counts[i]` values from `source[at[i]]` on to `target[to[i]]` on.

    This takes one NumPy call for each distinct count, and live packets have few sizes.
    """
    sizes = set(counts.tolist())
    for size in sizes - {0}:
        own = slice(None) if len(sizes) == 1 else counts == size
        windows(target, size)[to[own]] = windows(source, size)[at[own]]


def take(source: Array, at: Array, counts: Array) -> Array:
    """Join the runs of `counts[i]` values that begin at `source[at[i]]`."""
    taken = np.empty(counts.sum(), source.dtype)
    copy(taken, starts(counts), source, at, counts)
    return taken


def split(values: Array, counts: list[int]) -> list[Array]:
    """Copy each stream's values into an array that no other stream's overlaps.

    A view is several times quicker to make than a copy, so short runs are views of small copies.
    """
    if len(counts) < 2:
        return [values.copy()] if counts else []
    runs: list[Array] = []
    most = _SHARED * len(values) // values.nbytes if values.size else len(values)
    if 0 < 2 * counts[0] <= most and counts.count(counts[0]) == len(counts):
        rows, step = values.reshape(len(counts), counts[0], *values.shape[1:]), most // counts[0]
        for at in range(0, len(rows), step):
            runs.extend(rows[at : at + step].copy())
        return runs
    block, start, at = values[:0].copy(), 0, 0  # The last two are where the block and a run begin.
    for count in counts:
        if 2 * count > most:
            runs.append(values[at : at + count].copy())
        else:
            if at + count > start + len(block):
                block, start = values[at : at + most].copy(), at
            runs.append(block[at - start : at - start + count])
        at += count
    return runs


class History:
    """Each slot's last `size` values, zeros at first, and how many it has had."""

    def __init__(self, slots: int, size: int) -> None:
        self.recent = np.zeros((slots, size), np.float32)
        self.seen = np.zeros(slots, np.int64)

    def arrays(self, name: str) -> dict[str, Array]:
        return {f"{name}.recent": self.recent, f"{name}.seen": self.seen}

    def extend(
        self, slots: Array, values: Array, counts: Array, zeros: Array | int = 0
    ) -> tuple[Array, Array]:
        """Add `counts` values to each slot, and then `zeros` zeros.

        Returns the old and new values, and origins: stream i's value p is at `origins[i] + p`.
        """
        size = self.recent.shape[1]
        lengths = size + counts + zeros
        firsts = starts(lengths)
        if len(values) and (counts == counts[0]).all() and not np.any(zeros):  # as live packets are
            parts = self.recent[slots], values.reshape(len(slots), -1)
            rows = np.concatenate(parts, axis=1, dtype=np.float32)
            self.recent[slots], line = rows[:, counts[0] :], rows.reshape(-1)
        else:
            line = np.zeros(lengths.sum(), np.float32)
            windows(line, size)[firsts] = self.recent[slots]
            copy(line, firsts + size, values, starts(counts), counts)
            self.recent[slots] = windows(line, size)[firsts + lengths - size]
        origins = firsts + size - self.seen[slots]
        self.seen[slots] += lengths - size
        return line, origins
