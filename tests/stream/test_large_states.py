"""Slots of megabytes: what they cost before, during and after use."""

import numpy as np

from support.memory import resident
from support.pipelines import assert_same, bursts, write_large
from voxloom.engine import Engine, Model
from voxloom.engine.graph.builder import Builder
from voxloom.stream import Pipeline
from voxloom.stream.results import joined

FLOATS = 1 << 18  # a megabyte
SLOTS = 100_000  # more megabytes than a machine has
USED = 100


def test_an_engine_pays_only_for_the_slots_in_use():
    b = Builder()
    x, h = b.input("x", (1,)), b.memory("h", np.full(FLOATS, 0.5))
    b.write("h", new := b.map("add", h, x))
    model = Model(b.finish({"y": new[-1:]}))
    slots, ones = np.arange(SLOTS - USED, SLOTS), {"x": np.ones((USED, 1), np.float32)}
    Engine(model, USED).step(ones)  # so that its code and scratch are there
    before = resident()
    engine = Engine(model, SLOTS)
    assert (engine.failed, engine.saturations()) == (frozenset(), {})
    assert resident() < before + (30 << 20)
    assert (engine.query_state(7)["h"] == 0.5).all()
    for expected in 1.5, 2.5:
        assert (engine.step(ones, slots)["y"] == expected).all()
    engine.step({"x": [[np.nan]]}, [8])
    assert engine.failed == {8}
    full = resident()
    engine.reset([8, *slots[1:]])
    assert resident() < full - (USED << 19)
    assert engine.failed == frozenset()
    assert engine.step(ones, slots)["y"].ravel().tolist() == [3.5] + [1.5] * (USED - 1)


def test_a_hub_gives_closed_slots_back_and_leaves_their_neighbours_alone(tmp_path):
    pipeline, audio = Pipeline.load(write_large(tmp_path, FLOATS)), bursts(3)
    expected, before = pipeline.score(audio, 8000), resident()
    with pipeline.hub(SLOTS) as hub:
        streams = [hub.open(n) for n in range(USED)]
        assert (full := resident()) < before + (2 * USED << 20)
        stream = streams.pop(USED // 2)
        first = stream.run(audio[:7000])
        for other in streams:
            other.abort()
        assert resident() < full - (USED << 19)
        for each in stream, hub.open("copy", snapshot=stream.snapshot()):
            each.feed(audio[7000:])
            assert_same(joined([first, each.finish()]), expected)
    assert expected.events
