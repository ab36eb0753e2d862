"""From the arrays of many streams to a result for each."""

import dataclasses
import pickle

import numpy as np
import pytest

from voxloom.stream import Batch, Event, ragged


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3,), (200,)])
@pytest.mark.parametrize("choices", [[0], [1], [2], [0, 1, 2], [1, 40, 300]])
@pytest.mark.parametrize("streams", [0, 1, 300])
def test_split_runs_are_their_own_and_pin_little(shape, choices, streams):
    random = np.random.default_rng(0)
    counts = random.choice(choices, streams).tolist()
    values = random.random((sum(counts), *shape), np.float32)
    expected = np.split(values.copy(), np.cumsum(counts, dtype=int))[:-1]
    runs = ragged.split(values, counts)
    values[:] = -1
    for run, own in zip(runs, expected, strict=True):
        assert np.array_equal(run, own)
        assert run.base is None or run.base.nbytes <= 512
        run[:] = -1


def test_a_batch_gives_a_result_for_each_stream_that_has_anything():
    event, scores = Event("speech_start", 0.0), np.ones((1, 2), np.float32)
    arrays = np.array([1, 0, 0, 0, 0]), scores, np.array([0, 3, 0, 0, 0]), np.ones(3, np.float32)
    results = dict(Batch([*"abcde"], *arrays, {"c": [event]}, {"d": "why"}, {"d": 7}).results())
    found = {
        id: (x.scores.shape, len(x.audio), x.events, x.error, x.final, x.saturations)
        for id, x in pickle.loads(pickle.dumps(results)).items()
    }
    assert found == {
        "a": ((1, 2), 0, [], None, False, 0),
        "b": ((0, 2), 3, [], None, False, 0),
        "c": ((0, 2), 0, [event], None, False, 0),
        "d": ((0, 2), 0, [], "why", True, 7),
    }
    assert results["a"].events is not results["b"].events
    assert dataclasses.replace(results["c"], final=True).events == [event]
