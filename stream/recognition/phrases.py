"""The grammar of a list of phrases. It has the weights that Vosk gives one."""

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.recognition import graphs
from voxloom.stream.recognition.openfst import ARC, Fst

_BACK_OFF = 0.5


def grammar(places: Array, ends: Array, labels: Array, ids: Array) -> graphs.Grammar:
    """Make a bigram model, in which words come in any order, but preferably that of a phrase.

    `places` has the phrases' words in turn, as indices into their `labels` in the graph and their
    `ids` in the vocabulary. `ends` says where in `places` each phrase ends.
    """
    # State 0 lies between phrases. The others are the words, in the order in which they first come,
    # which snapshots rely on.
    words, firsts, ranks = np.unique(
        np.insert(places, np.append(0, ends), -1), return_index=True, return_inverse=True
    )
    order = firsts.argsort()
    words, path, size = words[order], order.argsort()[ranks], len(words)
    before, after = path[:-1], path[1:]
    keys = np.append(after, (before * size + after)[before != 0])  # the unigrams, and the bigrams
    pairs, counts = np.unique(keys, return_counts=True)
    sources, targets = np.divmod(pairs, size)
    weights = -np.log((1 - _BACK_OFF) * counts / np.bincount(sources, counts)[sources])

    finals, last = np.full(size, np.inf), targets == 0
    finals[sources[last]] = weights[last]
    sources, targets, weights = sources[~last], targets[~last], weights[~last]
    arcs = np.zeros(len(targets), ARC)
    arcs["label"], arcs["word"] = labels[words[targets]], ids[words[targets]]
    arcs["weight"], arcs["next"] = weights, targets

    back_off, others = np.array((0, 0, -np.log(_BACK_OFF), 0), ARC), np.arange(1, size)
    arcs = np.insert(arcs.view("V16"), sources.searchsorted(others), back_off.view("V16")).view(ARC)
    arc_counts = np.bincount(np.append(sources, others), minlength=1)
    return graphs.grammar(Fst(0, finals, arc_counts, arcs))
