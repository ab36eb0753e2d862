"""A subsampled model computes only what its outputs need, whatever phase its streams are in."""

import numpy as np
import pytest

from support.graphs import assert_close, assert_same_bits, random_inputs
from voxloom.engine import Engine, Model
from voxloom.engine.formats.adapt import adapt
from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.nodes import Affine
from voxloom.engine.graph.timing import Clock, Timeline


def tdnn(stride, offsets, width=24, recurrent=False, context=(0, 0)):
    """Each layer reads its input at three frames, so many apart."""
    rng = np.random.default_rng(0)
    time = Timeline(b := Builder())
    x, clock = b.input("x", (width,)), Clock()
    for number, offset in enumerate(offsets):
        frames, clock = time.window(f"layer{number}", x, clock, offset, offset, "zero")
        weights = rng.normal(0, 1 / np.sqrt(3 * width), (width, 3 * width))
        x = b.map("tanh", b.affine(frames[::offset].reshape(-1), weights))
    if recurrent:
        past = b.memory("past", np.zeros((stride, width)))
        x = b.map("tanh", x + b.affine(past[0], rng.normal(0, 0.1, (width, width))))
        b.write("past", time.when(clock, b.concat([past[1:], x[None]]), past))
    return Model(adapt(time.finish({"y": x}, clock), None, True, None, context, stride))


def causal(stride, layers=3, width=520):
    """Its delay lines are long enough to be rings."""
    rng = np.random.default_rng(1)
    time = Timeline(b := Builder())
    x = b.input("x", (width,))
    for number in range(layers):
        frames, _ = time.window(f"layer{number}", x, Clock(), 3, 0, "repeat")
        narrow = b.affine(frames[::3].reshape(-1), rng.normal(0, 0.05, (32, 2 * width)))
        x = b.map("tanh", b.affine(narrow, rng.normal(0, 0.2, (width, 32))))
    return Model(adapt(time.finish({"y": x}), None, True, None, (0, 0), stride))


MODELS = {
    "tdnn": lambda: tdnn(3, [1, 3, 3]),
    "recurrent": lambda: tdnn(2, [1, 2], recurrent=True, context=(2, 1)),
    "rings": lambda: causal(3),
    "rings, every frame": lambda: causal(1, layers=4),
    "int8": lambda: (model := causal(3)).quantize("int8", [random_inputs(model, 30)]),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    model = MODELS[request.param]()
    assert len(model.schedule.phases) == model.stride
    return model


def whole(engine, frames, slot=0):
    return {"y": np.concatenate([engine.run(frames, slot)["y"], engine.flush(slot)["y"]])}


def test_results_are_the_references(model):
    frames = random_inputs(model, 41)
    tolerance = 2e-3 if model.quantization else 2e-5
    expected = whole(Engine(model, backend="reference"), frames)
    assert_close(whole(Engine(model), frames), expected, tolerance)


def test_streams_in_every_phase_get_the_bits_that_they_get_alone(model):
    rng, streams = np.random.default_rng(2), 300
    frames = random_inputs(model, 40)["x"]
    alone, crowd = Engine(model), Engine(model, streams)
    expected = alone.run({"x": frames})["y"]
    fed, made = np.zeros(streams, int), [[] for _ in range(streams)]
    while (fed < 40).any():
        counts = np.minimum(rng.integers(0, 9, streams), 40 - fed)
        rows = np.concatenate([frames[n : n + count] for n, count in zip(fed, counts, strict=True)])
        outputs, given = crowd.run_many({"x": rows}, range(streams), counts)
        for own, part in zip(made, np.split(outputs["y"], given.cumsum()), strict=False):
            own.append(part)
        fed += counts
    assert {np.concatenate(own).tobytes() for own in made} == {expected.tobytes()}
    assert_same_bits(crowd.query_state(299), alone.query_state())


def test_frame_groups_and_a_moved_state_change_no_bit(model):
    frames, engine = random_inputs(model, 250), Engine(model)
    expected, state = engine.run(frames), engine.query_state()
    twin = Model(model.graph)
    twin.frame_groups.build()
    first, second = Engine(twin), Engine(twin)
    start = first.run({"x": frames["x"][:131]})["y"]
    second.set_state(0, first.query_state())
    rest = second.run({"x": frames["x"][131:]})["y"]
    assert_same_bits({"y": np.concatenate([start, rest])}, expected)
    assert_same_bits(second.query_state(), state)


@pytest.mark.parametrize("frame", [0, 99, 100, 101])
def test_a_bad_frame_fails_its_stream_there_in_any_phase(model, frame):
    x = random_inputs(model, 2 * 180)["x"]
    x[frame] = np.nan
    engine = Engine(model, 2)
    _, counts = engine.run_many({"x": x}, [0, 1], [180, 180])
    rows = [len(range(model.lookahead, n, model.stride)) for n in (frame, 180)]
    assert (counts.tolist(), engine.failed) == (rows, {0})


def test_each_layer_runs_as_often_as_it_is_needed():
    def runs(model):
        return sum(isinstance(n, Affine) for graph in model.schedule.phases for n in graph.nodes)

    assert runs(tdnn(3, [1, 3, 3])) == 3
    assert runs(tdnn(3, [3, 1, 3])) == 3 + 1 + 1
    assert runs(MODELS["int8"]()) == sum(
        isinstance(node, Affine) for node in MODELS["int8"]().optimised.nodes
    )


def test_saturations_are_still_counted():
    model = MODELS["int8"]()
    engine, frames = Engine(model), random_inputs(model, 30)
    engine.run(frames)
    assert not engine.saturations()
    engine.run({"x": frames["x"] * 100})
    assert engine.saturations()
