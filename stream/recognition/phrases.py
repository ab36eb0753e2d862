"""The grammar of a list of phrases. It has the weights that Vosk gives one."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from voxloom.stream.recognition import graphs
from voxloom.stream.recognition.openfst import ARC, Fst

Label = tuple[int, int]  # a word's label in the graph, and its id in the vocabulary
_EDGE = 0, 0  # before and after a phrase
_BACK_OFF = 0.5


def grammar(phrases: Iterable[Sequence[Label]]) -> graphs.Grammar:
    """A bigram model: the words can come in any order, but those of the phrases are preferred."""
    following = defaultdict[Label, Counter[Label]](Counter, {_EDGE: Counter()})
    for phrase in phrases:
        for word, after in pairwise([_EDGE, *phrase, _EDGE]):
            following[_EDGE][after] += 1
            if word != _EDGE:
                following[word][after] += 1
    states = {word: number for number, word in enumerate(following)}
    finals, counts, arcs = np.full(len(states), np.inf), [], []
    for word, counted in following.items():
        own, total = [] if word == _EDGE else [(0, 0, -math.log(_BACK_OFF), 0)], counted.total()
        for after, count in counted.items():
            weight = -math.log((1 - _BACK_OFF) * count / total)
            if after == _EDGE:
                finals[states[word]] = weight
            else:
                own.append((*after, weight, states[after]))
        arcs += own
        counts.append(len(own))
    return graphs.grammar(Fst(0, finals, np.array(counts), np.array(arcs, ARC)))
