"""All that a search reads: a model's transitions, graphs and words, mapped from the cache."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxloom.engine import ModelError
from voxloom.engine.errors import blame
from voxloom.engine.graph.cells import Array
from voxloom.stream.decoders.missing import named
from voxloom.stream.errors import ManifestError
from voxloom.stream.recognition import (
    beam,
    graphs,
    openfst,
    phrases,
    texts,
    trail,
    transitions,
    vocabulary,
)
from voxloom.stream.recognition.cache import kept, read_only
from voxloom.stream.recognition.graphs import Grammar, Graph
from voxloom.stream.recognition.settings import MAX_PHRASE_TEXT, MAX_PHRASE_WORDS, Search
from voxloom.stream.recognition.vocabulary import Vocabulary

Files = dict[str, Path]  # by the keys that name them

UNKNOWN = "[unk]", "<unk>", "<UNK>", "[UNK]"  # In phrases, each means the model's unknown word.

_FILES = "graph", "transitions", "grammar", "disambiguation", "words"
_NUMBERS = itertools.count(1)


class Choice(NamedTuple):
    """What a stream listens for."""

    grammar: Grammar
    number: int  # It tells this grammar from all others in the search's cache.
    missing: tuple[str, ...] = ()  # words of the phrases that the model lacks
    spellings: Mapping[int, str] = {}  # by id, where the phrases spell a word in their own way


class Language:
    """The files that the settings name. Raises ModelError, which names the one at fault."""

    def __init__(self, settings: Search, locate: Callable[[str], Path]) -> None:
        files = {key: locate(name) for key in _FILES if (name := getattr(settings, key))}
        derived = kept(files, lambda: _derived(files))
        known, self.graph, self._grammar, self.vocabulary, self._labels = derived
        self.choice = functools.lru_cache(64)(self._choice)
        self._unknown = next((x for x in self._places(UNKNOWN).tolist() if x >= 0), -1)
        self.unknown_id = int(self.vocabulary.ids[self._unknown]) if self._unknown >= 0 else None

        begin, outside = list[int](), list(settings.silence_phones or ())
        if settings.word_boundaries:
            with blame(path := _boundaries(settings.word_boundaries, locate)):
                begin, outside = transitions.word_boundaries(path, known.phones[1:])
        silent = outside if settings.silence_phones is None else settings.silence_phones
        self.marks_words = bool(begin)
        self.transitions = np.zeros(len(known.columns), beam.TRANSITION)
        self.transitions["column"] = known.columns
        self.transitions["silent"] = np.isin(known.phones, silent)
        for phones, mark in (begin, trail.WORD_BEGINS), (outside, trail.PAUSE_BEGINS):
            self.transitions["mark"][np.isin(known.phones, phones) & (known.opens != 0)] = mark

    def _choice(self, listed: tuple[str, ...]) -> Choice:
        """Compile phrases, or give the model's own grammar if there are none. Raises ValueError."""
        if not listed:
            return Choice(self._grammar, next(_NUMBERS))
        if not len(self.graph.reaches):
            raise ValueError(
                "phrases need a model with HCLr.fst and Gr.fst: this one's grammar is fixed in HCLG"
            )
        counts = _counted(listed)
        places = self._places(words := " ".join(listed).split())
        missing = dict.fromkeys(itertools.compress(words, (places < 0).tolist()))
        spellings = {}
        if self._unknown >= 0 and (aliases := [word for word in UNKNOWN if word in missing]):
            if self._unknown not in places:
                spellings[int(self.vocabulary.ids[self._unknown])] = aliases[0]
            places[np.fromiter(map(aliases.__contains__, words), np.bool_)] = self._unknown
            for word in aliases:
                del missing[word]
        known = places[places >= 0]
        if not len(known) or (missing and (known == self._unknown).all()):
            cause = named([*missing]) or "they are blank"
            raise ValueError(f"the model has no word of the phrases: {cause}")
        ends = np.append(0, (places >= 0).cumsum())[np.cumsum(counts)]
        grammar = phrases.grammar(known, ends, self._labels, self.vocabulary.ids)
        return Choice(read_only(grammar), next(_NUMBERS), tuple(missing), spellings)

    def _places(self, words: Sequence[str]) -> Array:
        """Give each word's index in the vocabulary, or -1 for one that the graph cannot give."""
        places = self.vocabulary.find(words)
        known = np.flatnonzero(places >= 0)
        places[known[self._labels[places[known]] == 0]] = -1
        return places


def _counted(listed: tuple[str, ...]) -> list[int]:
    """Count each phrase's words. Other streams wait while a list compiles, so it has limits."""
    if (size := sum(map(len, listed))) > MAX_PHRASE_TEXT:
        raise ValueError(f"the phrases have {size:,} characters: the limit is {MAX_PHRASE_TEXT:,}")
    if (size := sum(counts := [len(phrase.split()) for phrase in listed])) > MAX_PHRASE_WORDS:
        raise ValueError(f"the phrases have {size:,} words: the limit is {MAX_PHRASE_WORDS:,}")
    return counts


def _boundaries(name: str, locate: Callable[[str], Path]) -> Path:
    try:
        return locate(name)
    except ManifestError as error:
        advice = 'If the model has none, set word_boundaries to "", which makes its times rough'
        raise ManifestError(f"{error}. {advice}") from None


def _derived(files: Files) -> tuple[transitions.Transitions, Graph, Grammar, Vocabulary, Array]:
    known, disambiguation = transitions.read(files["transitions"]), []
    if path := files.get("disambiguation"):
        with blame(path):
            disambiguation = texts.integers(" ".join(texts.lines_of(path)))
            if 0 < min(disambiguation, default=0) < len(known.columns):
                raise ModelError(f"it lists {min(disambiguation)}, which is a transition's id")
    with blame(path := files["graph"]):
        fst = openfst.read(path)
        graph = graphs.graph(fst, len(known.columns), disambiguation, "grammar" in files)
    grammar = phrases.grammar(*np.zeros((4, 0), np.int64))
    if "grammar" in files:
        with blame(path := files["grammar"]):
            grammar = graphs.grammar(fst := openfst.read(path))
            graphs.refuse_loops(fst, fst.arcs["label"] == 0)
        grammar = beam.with_aheads(read_only(graph), read_only(grammar))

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
