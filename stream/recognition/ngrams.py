"""The states of an n-gram FST, whose file leaves it to the reader to find where each arc leads."""

import numpy as np

from voxloom.engine import ModelError
from voxloom.engine.graph.cells import Array

MAX_ORDER = 16
_DAMAGED = "its tree of histories is damaged"


class Histories:
    """A tree in breadth-first order. A child's history has one more word, an older one."""

    def __init__(self, tree: Array, oldest: Array) -> None:
        """`tree` has "10", and then for each state a one for each of its children and a zero."""
        ones, states = np.flatnonzero(tree), np.arange(len(oldest))
        if len(ones) != len(states) or not tree[0] or tree[1]:
            raise ModelError(_DAMAGED)
        self.parents = ones - states - 1
        self._keys = _keys(self.parents, oldest)[1:]
        ordered = (self.parents < states).all() and (np.diff(self._keys) > 0).all()
        if not ordered or oldest[1:].min() < 0:
            raise ModelError(_DAMAGED)

        self._words: list[Array] = []  # each state's newest word, the one before, ...; or -1
        end = 1
        while end < len(states):
            if len(self._words) + 1 >= MAX_ORDER:
                raise ModelError(f"its n-grams are longer than {MAX_ORDER} words")
            level = slice(end, end := int(self.parents.searchsorted(end)))
            for newer in self._words:
                newer[level] = newer[self.parents[level]]
            self._words.append(np.full(len(states), -1, np.int32))
            self._words[-1][level] = oldest[level]

    def after(self, states: Array, words: Array) -> Array:
        """Find the longest history that is known when each state has been followed by its word."""
        found, growing = np.zeros(len(states), np.int64), np.arange(len(states))
        for older in self._words:
            keys = _keys(found[growing], words)
            at = self._keys.searchsorted(keys).clip(max=len(self._keys) - 1)
            known = self._keys[at] == keys
            growing = growing[known]
            found[growing], words = at[known] + 1, older[states[growing]]
        return found


def _keys(parents: Array, words: Array) -> Array:
    """Make one number of each pair, which sorts by parent and then by word."""
    return np.asarray(parents << 32 | words)
