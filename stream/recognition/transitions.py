"""Kaldi's transition model: what each input label of a graph stands for."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from voxloom.engine.formats.kaldi.reader import KaldiError, TokenReader, shown
from voxloom.engine.graph.cells import Array
from voxloom.stream.recognition.texts import integers, lines_of, opened

MAX_TRANSITIONS = 1 << 22

_Topologies = dict[int, list[list[int]]]  # for each phone and state, where its transitions lead
_PLACES = "begin", "singleton", "internal", "end", "nonword"


class Transitions(NamedTuple):
    """Each array is indexed by transition id, which counts from 1."""

    columns: Array  # of the acoustic scores: Kaldi's pdf ids
    phones: Array
    opens: Array  # whether it is the first of its phone, in a graph whose self-loops come last


def read(path: Path) -> Transitions:
    """Read the transition model with which a `.mdl` file begins."""
    with opened(path) as reader:
        if (first := reader.word()) != "<TransitionModel>":
            raise KaldiError(
                f"it begins with {shown(first)}, not with a transition model: "
                "name the .mdl file that has one in decoder.transitions"
            )
        reader.expect("<Topology>")
        topologies = _binary(reader) if reader.binary else _text(reader)
        if (tag := reader.word()) not in ("<Triples>", "<Tuples>"):
            raise KaldiError(f"expected <Triples> or <Tuples>, but found {shown(tag)}")
        rows = [(0, 0, 0)]
        for _ in range(reader.count()):
            phone, state, forward = reader.count(), reader.count(), reader.count()
            loop = reader.count() if tag == "<Tuples>" else forward
            if state >= len(topologies.get(phone, ())):
                raise KaldiError(f"the topology has no state {state} for phone {phone}")
            for to in topologies[phone][state]:
                rows.append((loop, phone, 0) if to == state else (forward, phone, state == 0))
            if len(rows) > MAX_TRANSITIONS:
                raise KaldiError(f"it has more than {MAX_TRANSITIONS:,} transitions")
        reader.expect(f"</{tag[1:]}")
    return Transitions(*np.array(rows, np.int32).T.copy())


def word_boundaries(path: Path, used: Array) -> tuple[list[int], list[int]]:
    """Read a `word_boundary.int`: the phones that begin a word, and those outside any.

    It must place all the phones that the model uses.
    """
    phones: dict[str, list[int]] = {place: [] for place in _PLACES}
    for number, line in enumerate(lines_of(path), 1):
        match line.split():
            case [phone, place] if place in phones:
                phones[place] += integers(phone)
            case [_, *_]:
                raise KaldiError(f"line {number} is not a phone and one of {', '.join(_PLACES)}")
    if len(absent := np.setdiff1d(used, [x for own in phones.values() for x in own])):
        raise KaldiError(f"it lacks the model's phone {absent[0]}, so it is empty or cut short")
    return phones["begin"] + phones["singleton"], phones["nonword"]


def _binary(reader: TokenReader) -> _Topologies:
    reader.integers()
    entry_of = reader.integers()
    if (count := reader.number().whole) == -1:  # Self-loops have classes of their own.
        count, classes = reader.count(), 2
    else:
        classes = 1

    def state() -> list[int]:
        for _ in range(classes):
            reader.number()
        return [_transition(reader) for _ in range(reader.count())]

    entries = [[state() for _ in range(reader.count())] for _ in range(count or 0)]
    reader.expect("</Topology>")
    return {p: entries[i] for p, i in enumerate(entry_of.tolist()) if 0 <= i < len(entries)}


def _text(reader: TokenReader) -> _Topologies:
    topologies: _Topologies = {}
    states: list[list[int]] = []
    while (word := reader.word()) != "</Topology>":
        if word == "<ForPhones>":
            states = []
            while (word := reader.word()) != "</ForPhones>":
                topologies.update(dict.fromkeys(integers(word), states))
        elif word == "<State>":
            states.append([])
        elif word == "<Transition>" and states:
            states[-1].append(_transition(reader))
    return topologies


def _transition(reader: TokenReader) -> int:
    to = reader.count()
    reader.number()  # Its probability is in the graph already.
    return to
