"""All that a search reads: a model's transitions, graphs and words, mapped from the cache."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxloom.engine import ModelError
from voxloom.engine.errors import blame
from voxloom.engine.graph.cells import Array
from voxloom.stream.recognition import (
    beam,
    graphs,
    openfst,
    phrases,
    texts,
    transitions,
    vocabulary,
)
from voxloom.stream.recognition.cache import kept, sealed
from voxloom.stream.recognition.graphs import Grammar, Graph
from voxloom.stream.recognition.settings import Search
from voxloom.stream.recognition.vocabulary import Vocabulary

Files = dict[str, Path]  # by the keys that name them

_FILES = "graph", "transitions", "grammar", "disambiguation", "words"
_NUMBERS = itertools.count(1)


class Choice(NamedTuple):
    """What a stream listens for."""

    grammar: Grammar
    number: int  # tells it from all others, in the search's cache
    missing: tuple[str, ...] = ()  # words of the phrases that the model lacks


class Language:
    """Raises ModelError, which names the file."""

    def __init__(self, settings: Search, locate: Callable[[str], Path]) -> None:
        files = {key: locate(name) for key in _FILES if (name := getattr(settings, key))}
        derived = kept(files, lambda: _derived(files))
        known, self.graph, self._grammar, self.vocabulary, self._labels = derived
        self.choice = functools.lru_cache(64)(self._choice)

        begin, outside = list[int](), list(settings.silence_phones or ())
        if settings.word_boundaries:
            with blame(path := locate(settings.word_boundaries)):
                begin, outside = transitions.word_boundaries(path)
        silent = outside if settings.silence_phones is None else settings.silence_phones
        self.marks_words = bool(begin)
        self.transitions = np.zeros(len(known.columns), beam.TRANSITION)
        self.transitions["column"] = known.columns
        self.transitions["silent"] = np.isin(known.phones, silent)
        for phones, mark in (begin, beam.WORD_BEGINS), (outside, beam.PAUSE_BEGINS):
            self.transitions["mark"][np.isin(known.phones, phones) & (known.opens != 0)] = mark

    def _choice(self, listed: tuple[str, ...]) -> Choice:
        """For a list of phrases, or with none the model's own grammar. Raises ValueError."""
        if not listed:
            return Choice(self._grammar, next(_NUMBERS))
        if not len(self.graph.reaches):
            raise ValueError(
                "phrases need a model with HCLr.fst and Gr.fst: this one's grammar is fixed in HCLG"
            )
        split = [phrase.split() for phrase in listed]
        labels = {word: self._label(word) for word in dict.fromkeys(itertools.chain(*split))}
        missing = tuple(word for word, label in labels.items() if label is None)
        if len(missing) == len(labels):
            raise ValueError(f"the model has no word of the phrases: {named(missing)}")
        known = [[label for word in words if (label := labels[word])] for words in split]
        return Choice(sealed(phrases.grammar(known)), next(_NUMBERS), missing)

    def _label(self, word: str) -> phrases.Label | None:
        place = self.vocabulary.find(word)
        if place is None or not self._labels[place]:
            return None
        return int(self._labels[place]), int(self.vocabulary.ids[place])


def named(words: tuple[str, ...]) -> str:
    more = f" and {len(words) - 20} more" * (len(words) > 20)
    return ", ".join(repr(word[:40]) for word in words[:20]) + more if words else "they are blank"


def _derived(files: Files) -> tuple[transitions.Transitions, Graph, Grammar, Vocabulary, Array]:
    with blame(files["transitions"]):
        known = transitions.read(files["transitions"])
    disambiguation = []
    if path := files.get("disambiguation"):
        with blame(path):
            disambiguation = texts.integers(" ".join(texts.lines_of(path)))
    with blame(path := files["graph"]):
        fst = openfst.read(path)
        graph = graphs.graph(fst, len(known.columns), disambiguation, "grammar" in files)
    grammar = phrases.grammar([])
    if "grammar" in files:
        with blame(path := files["grammar"]):
            grammar = graphs.grammar(fst := openfst.read(path))
        grammar = beam.with_aheads(sealed(graph), sealed(grammar))

    # As in Vosk, the graph's own words come first: a look-ahead graph has renumbered them.
    if not fst.symbols and "words" not in files:
        raise ModelError(f"{path} has no table of words, and there is no words.txt")
    with blame(source := path if fst.symbols else files["words"]):
        words = Vocabulary.of(fst.symbols or vocabulary.read(source))
        used = fst.arcs[fst.arcs["word"] != 0]
        if len(unknown := used["word"][~np.isin(used["word"], words.ids)]):
            raise ModelError(f"it lacks word {unknown[0]}, which {path.name} uses")
    # A word's label in the graph is its id, unless the grammar turns the one into the other.
    labels = words.ids * (used["label"] == used["word"]).all()
    labels[words.ids.searchsorted(used["word"])] = used["label"]
    return known, graph, grammar, words, labels
