"""Graphs as the search reads them: checked, and laid out in flat arrays.

A `Graph` turns transition ids into words. It is either a whole HCLG, or an HCL whose words a
`Grammar` has yet to weigh.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voxloom.engine import ModelError
from voxloom.engine.graph.cells import Array
from voxloom.stream import ragged
from voxloom.stream.recognition.openfst import Fst, Reach

# A state's arcs with no label lie from `first`, and the others from `middle` to the next state's
# `first`. So one more state closes the list, and its `middle` holds the number of the start.
STATE = np.dtype([("first", "<i4"), ("middle", "<i4"), ("final", "<f4"), ("reach", "<i4")])
# States with the same words ahead share a reach. Its ranges end where the next one's begin.
REACH = np.dtype([("first", "<i4"), ("can_end", "<i4")])


class Graph(NamedTuple):
    states: Array
    arcs: Array  # one that has no word, and enters another reach, has `~reach` in place of a word
    reaches: Array  # empty for a whole HCLG
    ranges: Array


class Grammar(NamedTuple):
    states: Array
    arcs: Array  # each state's are sorted by label
    labels: Array  # of the arcs, close together for searching
    mass: Array  # the sum of the probabilities of all earlier arcs
    widest: int = -1  # the state with the most arcs, to which all others back off
    aheads: Array = np.zeros(0, np.float32)  # that state's look-ahead for each reach, if kept


def graph(fst: Fst, transitions: int, disambiguation: Sequence[int], composed: bool) -> Graph:
    arcs = fst.arcs.copy()
    arcs["label"][np.isin(arcs["label"], disambiguation)] = 0
    if (highest := arcs["label"].max(initial=0)) >= transitions:
        raise ModelError(
            f"it uses transition {highest}, but the acoustic model has {transitions - 1}: "
            "they are not of one model, or its disambiguation symbols are not listed "
            "in disambig_tid.int"
        )
    is_epsilon = arcs["label"] == 0
    refuse_loops(fst, is_epsilon & (arcs["word"] == 0) if composed else is_epsilon)
    states, arcs = _laid_out(fst, arcs, ~is_epsilon)
    if not composed:
        return Graph(states, arcs, np.zeros(0, REACH), np.zeros((0, 2), np.int32))
    if fst.reach is None:
        raise ModelError("to take a grammar, it must be an FST of type 'olabel_lookahead'")
    states["reach"][:-1], reaches, ranges = _shared(fst.reach, arcs["next"])
    entered = states["reach"][arcs["next"]]
    narrows = (entered != states["reach"][:-1].repeat(fst.counts)) & (arcs["word"] == 0)
    arcs["word"][narrows] = ~entered[narrows]
    return Graph(states, arcs, reaches, ranges)


def grammar(fst: Fst) -> Grammar:
    states, arcs = _laid_out(fst, fst.arcs, fst.arcs["label"])
    # The sums only guide pruning, so the limits just keep rounding from hiding an arc.
    probabilities = np.exp(-arcs["weight"].astype(np.float64).clip(-2, 25))
    return Grammar(states, arcs, arcs["label"].copy(), np.append(0, probabilities.cumsum()))


def _laid_out(fst: Fst, arcs: Array, keys: Array) -> tuple[Array, Array]:
    """Sort each state's arcs by their keys, which are 0 for arcs with no label."""
    owners = np.arange(len(fst.counts)).repeat(fst.counts)
    states = np.zeros(len(fst.counts) + 1, STATE)
    states["first"][1:] = fst.counts.cumsum()
    states["middle"] = states["first"] + np.bincount(owners[keys == 0], minlength=len(states))
    states["final"][:-1], states["middle"][-1] = fst.finals, fst.start
    owners <<= 32  # One key sorts far faster than `np.lexsort` sorts two.
    owners |= keys
    return states, arcs.take(owners.argsort(kind="stable"))


def refuse_loops(fst: Fst, chosen: Array) -> None:
    """Raise if the chosen arcs, which take no frame, form a loop: a search would never leave it."""
    from scipy.sparse import csgraph, csr_matrix  # A cached model is spared this slow import.

    size = len(fst.counts)
    sources, targets = np.arange(size).repeat(fst.counts)[chosen], fst.arcs["next"][chosen]
    edges = csr_matrix((np.ones(len(sources)), (sources, targets)), (size, size))
    components, _ = csgraph.connected_components(edges, connection="strong")
    if components < size or (sources == targets).any():
        raise ModelError("it has a loop of arcs that have no label")


def _shared(reach: Reach, entered: Array) -> tuple[Array, Array, Array]:
    """Give each state's reach, the reaches, and their ranges. A 64-bit hash finds equal ones.

    They are numbered as the arcs enter them, so that a state finds its next ones side by side.
    """
    mixed = reach.ranges.view(np.uint64)[:, 0].copy()
    for factor in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 1:  # SplitMix64's multipliers
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(factor)
    starts, ends = ragged.starts(reach.counts), reach.counts.cumsum()
    sums = np.append(np.uint64(0), mixed.cumsum())
    hashes = sums[ends] - sums[starts]
    _, chosen, numbers = np.unique(hashes, return_index=True, return_inverse=True)
    firsts = np.full(len(chosen), len(entered))
    np.minimum.at(firsts, numbers[entered], np.arange(len(entered)))
    order = firsts.argsort(kind="stable")
    chosen, numbers = chosen[order], order.argsort()[numbers]
    counts = reach.counts[chosen]
    ranges = reach.ranges[ragged.ramps(starts[chosen], counts)]
    reaches = np.zeros(len(chosen) + 1, REACH)
    reaches["first"][1:] = counts.cumsum()
    final = (ranges[:, 0] <= reach.final) & (reach.final < ranges[:, 1])
    reaches["can_end"][np.arange(len(chosen)).repeat(counts)[final]] = 1
    return numbers, reaches, ranges
