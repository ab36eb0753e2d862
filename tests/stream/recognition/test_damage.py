"""Damaged files and snapshots are refused, or run to an end."""

import random

import numpy as np
import pytest
from fuzz.recognition import AUDIO, TARGETS

from support.tones import RATE, transcripts, with_graph
from voxloom.engine import ModelError
from voxloom.stream import Pipeline

EXTREMES = b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4), b"\0\0\x80\x7f", b"\1", b"9", b""


@pytest.mark.parametrize(("name", "rounds"), [("fst", 10), ("recogniser", 3), ("search", 60)])
def test_damage_meets_no_bug(name, rounds):
    (target, seeds), chance, results = TARGETS[name], random.Random(name), []
    for seed in seeds():
        assert transcripts(target(seed).events) == ["eat a"]
        for _ in range(rounds):
            data, patch = bytearray(seed), chance.choice(EXTREMES)
            at = chance.randrange(1, chance.choice([min(200, len(seed)), len(seed)]))
            data[at : at + (len(patch) or len(seed))] = patch
            results.append(target(bytes(data)))
    assert 0 < results.count(None) < len(results)


@pytest.mark.parametrize(
    ("states", "claimed", "message"),
    [
        ([[(1, 0, 0, 0)]], 1 << 30, "cut short"),
        ([[(1, 0, 0, 0)]], 1 << 40, "claims more than"),
        ([[(1, 0, 0, 1)]], None, "a state that does not exist"),
        ([[(1, 0, np.nan, 0)]], None, "NaN"),
        ([[(1, -1, 0, 0)]], None, "negative label"),
        ([[(99_999, 0, 0, 0)]], None, "uses transition 99999"),
        ([[(0, 0, -1, 1)], [(0, 1, -1, 0)]], None, "loop of arcs"),
        ([[(1, 0, 0, 1)], [(0, 0, 1, 1)]], None, "loop of arcs"),
        ([[(1, 999, 0, 0)]], None, "lacks word 999"),
    ],
)
def test_a_graph_that_cannot_be_searched_is_refused(tmp_path, states, claimed, message):
    with pytest.raises(ModelError, match=message) as error:
        Pipeline.load(with_graph(tmp_path / "m", *states, claimed=claimed))
    assert "HCLG.fst" in str(error.value)


def test_a_search_with_no_room_for_its_paths_fails(tmp_path):
    states = [(1, 0, 0, 1)], [(0, 0, -n / 1e4, 2) for n in range(2100)], [(0, 0, 0, 0)] * 2100
    with Pipeline.load(with_graph(tmp_path / "m", *states)).hub(1) as hub:
        assert "more paths than it can hold" in hub.open(0).run(AUDIO).error


def test_a_graph_whose_paths_all_die_still_ends(tmp_path):
    result = Pipeline.load(with_graph(tmp_path / "m", [(1, 1, 0, 1)], [])).score(AUDIO, RATE)
    assert result.error is None
    assert {*transcripts(result.events)} == {"a"}
