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
from voxloom.stream.recognition.compiling import kernel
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
    widest: int = -1  # the state with the most arcs, to which all others back off,
    aheads: Array = np.zeros(0, np.float32)  # and its look-ahead for each reach, if that is kept


def graph(fst: Fst, transitions: int, disambiguation: Sequence[int], composed: bool) -> Graph:
    arcs = fst.arcs.copy()
    arcs["label"][np.isin(arcs["label"], disambiguation)] = 0
    if (highest := arcs["label"].max(initial=0)) >= transitions:
        raise ModelError(
            f"it uses transition {highest}, but the acoustic model has {transitions - 1}: "
            "they are not of one model, or its disambiguation symbols are not listed "
            "in disambig_tid.int"
        )
    states, arcs = _laid_out(fst, arcs, arcs["label"] != 0)
    refuse_loops(states, arcs, count_words=composed)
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
    """Each state's arcs are sorted by their keys, of which those of unlabelled arcs are 0."""
    owners = np.arange(len(fst.counts)).repeat(fst.counts)
    states = np.zeros(len(fst.counts) + 1, STATE)
    states["first"][1:] = fst.counts.cumsum()
    states["middle"] = states["first"] + np.bincount(owners[keys == 0], minlength=len(states))
    states["final"][:-1], states["middle"][-1] = fst.finals, fst.start
    owners <<= 32
    owners |= keys
    return states, arcs.take(owners.argsort(kind="stable"))


def refuse_loops(states: Array, arcs: Array, count_words: bool) -> None:
    """A search could go round them for ever, between two frames."""
    work = np.zeros((2, len(states) - 1), np.int32)
    if not _sorts(states, arcs, count_words, work[0], work[1]):
        raise ModelError("it has a loop of arcs that have no label")


@kernel
def _sorts(states: Array, arcs: Array, count_words: bool, entering: Array, order: Array) -> bool:
    """Whether the unlabelled arcs put the states in an order: Kahn's algorithm."""
    for state in range(len(order)):
        for a in range(states[state]["first"], states[state]["middle"]):
            entering[arcs[a]["next"]] += not (count_words and arcs[a]["word"])
    done = count = 0
    for state in range(len(order)):
        if not entering[state]:
            order[count] = state
            count += 1
    while done < count:
        for a in range(states[order[done]]["first"], states[order[done]]["middle"]):
            if not (count_words and arcs[a]["word"]):
                entering[arcs[a]["next"]] -= 1
                if not entering[arcs[a]["next"]]:
                    order[count] = arcs[a]["next"]
                    count += 1
        done += 1
    return count == len(order)


def _shared(reach: Reach, entered: Array) -> tuple[Array, Array, Array]:
    """Each state's reach, the reaches, and their ranges. A 64-bit hash tells equal ones.

    They are numbered as the arcs enter them, so that a state finds its next ones side by side.
    """
    mixed = reach.ranges.view(np.uint64)[:, 0].copy()
    for factor in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 1:
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(factor)
    starts, ends = ragged.starts(reach.counts), reach.counts.cumsum()
    sums = np.append(np.uint64(0), mixed.cumsum())
    _, chosen, numbers = np.unique(sums[ends] - sums[starts], True, True)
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
