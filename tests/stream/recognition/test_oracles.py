"""The search and the i-vectors, against what Kaldi's own programs gave (see cases/make.py)."""

import itertools
import json
import math

import msgspec
import numpy as np
import pytest

from support import tones
from support.tones import CASES, seeded
from voxloom.stream import Pipeline
from voxloom.stream.recognition import beam, extractor, normalising, trail
from voxloom.stream.recognition.search import Searcher
from voxloom.stream.recognition.settings import Ivector

KALDI = json.loads((CASES / "results.json").read_text("utf-8"))
FEATURES = seeded(1, 305, 8, 20)


def searcher(pipeline, seconds=1, **changes):
    """By default, its words' times are in frames."""
    stage = pipeline.stage_at(tones.RATE)
    changes = {"beam": 1000, "acoustic_scale": 1, "endpoints": (), "partial_ms": 0} | changes
    language = stage.decoder.loaded(stage.layout).language
    settings = msgspec.structs.replace(stage.decoder, **changes)
    width = language.transitions["column"].max() + 1
    return Searcher(language, seconds, beam.Work.blank(), settings), width


@pytest.mark.parametrize("graph", ["composed", "plain-grammar", "const", "vector", "nnet1"])
def test_the_best_path_is_kaldis(tmp_path, graph):
    if graph == "nnet1":
        pipeline, cases = Pipeline.load(CASES / "nnet1.toml"), KALDI["classic"]
    else:
        pipeline, cases = Pipeline.load(tones.copy(tmp_path / "m", graph)), KALDI["chain"]
    assert sum(len(case["words"]) for case in cases) > 20
    for case in cases:
        search, width = searcher(pipeline)
        assert not list(search.search(seeded(case["seed"], case["rows"], width, 3)))
        assert search.cost() == pytest.approx(case["cost"], abs=2e-3)
        words = [[x.text, x.start, x.end] for event in search.finish() for x in event.words]
        assert words == case["words"]


@pytest.mark.parametrize(
    ("changes", "most"),
    [
        ({}, 1000),
        ({"max_active": 10, "min_active": 0}, 40),
        ({"beam": 1, "min_active": 0}, 5),
        ({"beam": 1, "min_active": 60}, 250),
    ],
)
def test_pruning_bounds_the_tokens(changes, most):
    (search, width), counts = searcher(tones.pipeline(), **changes), []
    for row in seeded(3, 100, width, 3):
        list(search.search(row[None]))
        counts.append(len(search.utterance.tokens) // beam.TOKEN.itemsize)
    assert most / 8 < np.mean(counts) < most


@pytest.mark.parametrize("seed", range(4))
def test_confidences_and_alternatives_are_those_of_all_paths(tmp_path, seed):
    """In each of four frames, both states have an arc to both of the next, with its own word."""
    random = np.random.default_rng(seed)
    ids = np.array([random.permutation(12)[:4] + 1 for _ in range(4)]).reshape(8, 2)
    costs = random.uniform(0, 2, (8, 2))
    states = [[(1, ids[s, n], costs[s, n], s // 2 * 2 + 2 + n) for n in (0, 1)] for s in range(8)]
    pipeline = Pipeline.load(tones.with_graph(tmp_path / "m", *states, [], []))
    spelling = dict(x.split()[::-1] for x in (CASES / "words.txt").read_text("utf-8").splitlines())
    weights = {}
    for turns in itertools.product((0, 1), repeat=4):
        arcs = np.add((0, *turns[:-1]), (0, 2, 4, 6)), turns
        weights[tuple(spelling[str(id)] for id in ids[arcs])] = math.exp(-costs[arcs].sum() / 2)
    ranked, total = sorted(weights, key=weights.get, reverse=True), sum(weights.values())

    search, width = searcher(pipeline, alternatives=100)
    assert not list(search.search(seeded(seed, 4, width, 3)))
    (event,) = search.finish()
    assert [x.text for x in event.alternatives] == [*map(" ".join, ranked)]
    shares = [weights[path] / total for path in ranked]
    assert [x.confidence for x in event.alternatives] == pytest.approx(shares, abs=1e-5)
    chances = (np.array(ranked) == ranked[0]).T @ shares
    assert [x.confidence for x in event.words] == pytest.approx(chances, abs=1e-5)


def test_a_trail_that_outgrows_its_room_keeps_fewer_rivals():
    (search, width), sizes = searcher(tones.pipeline(), 0.03, max_active=200), []
    for rows in np.split(seeded(0, 3000, width, 1), 10):
        list(search.search(rows))
        sizes.append(len(search.utterance.steps) // trail.STEP.itemsize)
    assert search.utterance.lattice_beam < trail.BEAM
    assert max(sizes) < 50_000


def ivectors(settings, weights):
    cmvn, ivector = extractor.read(settings, (CASES / "model").joinpath, 8)
    normalised = cmvn.apply(np.zeros(1, cmvn.state())[0], 0, FEATURES)
    state, at = np.zeros(1, ivector.state(8, 100))[0], 0
    while (end := at + ivector.until_due(at)) <= len(FEATURES):
        ivector.observe(state, at, FEATURES[at:end], normalised[at:end])
        ivector.estimate(state, at := end, weights(end))
        yield state["ivector"].copy()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ivectors", Ivector(folder="ivector", max_count=0, period=10)),
        ("ivectors, limited", Ivector(folder="ivector", max_count=5, period=24, num_gselect=3)),
    ],
)
def test_ivectors_are_kaldis(name, settings):
    found = list(ivectors(settings, lambda _: np.ones(100, "f")))
    assert np.abs(KALDI[name]).max() > 0.5
    np.testing.assert_allclose(found, KALDI[name], atol=1e-3, rtol=0)


def test_frames_that_turn_out_to_be_silence_are_taken_back():
    def weights(when):
        def latest(frames):
            numbers = frames - 1 - np.arange(100)
            return (~((numbers >= 100) & (numbers < 140) & (frames > when))).astype("f")

        return latest

    settings = Ivector(folder="ivector", period=10)
    known, revised, never = (list(ivectors(settings, weights(x)))[-1] for x in (0, 170, 999))
    assert np.abs(known - revised).max() < 1e-3 < 0.05 < np.abs(known - never).max()


def test_online_cmvn_is_kaldis():
    options = normalising.CmvnOptions(cmn_window=60, global_frames=20, norm_vars=True)
    cmvn = normalising.Normaliser.read(CASES / "model/ivector/global_cmvn.stats", options, 8)
    found = cmvn.apply(np.zeros(1, cmvn.state())[0], 0, FEATURES)
    np.testing.assert_allclose(found[::16], KALDI["cmvn"], atol=1e-4)
