"""Many frames of one stream at once give the bits that they give one by one."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from support import data
from support.graphs import assert_close, assert_same_bits, random_graph, random_inputs, small_lstm
from support.kaldi import CASES
from voxloom.engine import Engine, Model, load
from voxloom.engine.codegen.variants import Variant
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.nodes import Affine
from voxloom.engine.layers.convolution import SlidingWindow, convolve
from voxloom.engine.passes.grouping import PASSING, group_frames
from voxloom.engine.runtime import frame_groups


def stepped(model, inputs):
    engine = Engine(model)
    frames = len(next(iter(inputs.values())))
    rows = [engine.step({k: x[t : t + 1] for k, x in inputs.items()}) for t in range(frames)]
    return {name: np.concatenate([row[name] for row in rows]) for name in model.outputs}, engine


def grouping(model, slots=1):
    model.frame_groups.build()
    assert Variant.GROUPS in model.native.variants or not model.graph.memories
    return Engine(model, slots)


def assert_groups_change_nothing(model):
    inputs = random_inputs(model, 101)
    expected, slow = stepped(model, inputs)
    engine = grouping(model)
    assert_same_bits(engine.run(inputs), expected)
    assert_same_bits(engine.query_state(), slow.query_state())
    assert engine.saturations() == slow.saturations()


@pytest.mark.parametrize("seed", range(300, 316))
def test_random_graphs(seed):
    assert_groups_change_nothing(Model(random_graph(seed)))


@pytest.mark.parametrize("precision", ["int8", "int8x8"])
def test_a_padded_convolution_in_integers(precision):
    b = Builder()
    x, last = b.input("x", (1, 16, 4)), b.memory("last", np.zeros((1, 16, 4)))
    b.write("last", x)
    weights = np.random.default_rng(0).standard_normal((9, 16, 3)).astype(np.float32)
    window = SlidingWindow((3,), (1,), (1,), (2,), (2,))
    model = Model(b.finish({"y": convolve(x + last, weights, None, window)}))
    model = model.quantize(precision, [random_inputs(model, 9)], layers={"*": precision})
    assert_groups_change_nothing(model)


@pytest.mark.parametrize("seed", range(320, 350))
def test_the_grouped_graph_means_the_same_to_the_reference(seed):
    model = Model(random_graph(seed))
    inputs = random_inputs(model, 12)
    grouped = Engine(Model(group_frames([model.optimised], 4)), backend="reference")
    made = grouped.run({name: x.reshape(3, 4, -1) for name, x in inputs.items()})
    del made[PASSING]
    made = {name: y.reshape(12, *y.shape[2:]) for name, y in made.items()}
    assert_close(made, Engine(model, backend="reference").run(inputs))


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_silero(precision):
    model = load(data.silero(), shapes={"input": (1, 576)}, constants={"sr": 16000})
    if precision != "float32":
        model = model.quantize(precision, [{"input": random_inputs(model, 50)["input"] / 100}])
    assert_groups_change_nothing(model)


@pytest.mark.parametrize("first", [3, 4, 5])
def test_a_stream_in_short_runs_gets_groups_that_fit_them(first, monkeypatch):
    monkeypatch.setattr(frame_groups, "_HEAVY", 0)
    model = load(CASES / "tdnn_lstm.raw", subsampling=3)
    frames = 3 * model.native.target.width
    inputs = random_inputs(model, first + 5 * frames)
    expected = Engine(model).run(inputs)
    model.frame_groups.expect(first, frames - 1)
    assert Variant.GROUPS not in model.native.variants
    model.frame_groups.expect(first, frames)
    assert Variant.GROUPS in model.native.variants
    engine, edges = Engine(model), [0, *range(first, first + 6 * frames, frames)]
    runs = [engine.run({k: x[a:b] for k, x in inputs.items()}) for a, b in pairwise(edges)]
    assert_same_bits({k: np.concatenate([x[k] for x in runs]) for k in expected}, expected)


def test_rows_that_overlap_are_read_in_place():
    model = small_lstm(inputs=37)
    rows = sliding_window_view(random_inputs(model, 20)["x"].ravel(), 37)[::5]
    assert_same_bits(grouping(model).run({"x": rows}), stepped(model, {"x": rows.copy()})[0])


def leaky():
    b = Builder()
    x, h = b.input("x", (2,)), b.memory("h", np.zeros(2))
    new = b.affine(x, np.eye(2)) + b.affine(h, np.eye(2) / 2)
    b.write("h", new)
    return Model(b.finish({"y": b.affine(new, np.ones((1, 2)))}))


def test_only_the_recurrence_runs_frame_by_frame():
    nodes = group_frames([leaky().optimised], 8).nodes
    assert [node.across for node in nodes if isinstance(node, Affine)] == [8, *[1] * 8, 8]


def test_a_stream_fails_on_the_same_frame():
    x = np.ones((200, 2))
    x[70, 1] = np.nan
    engine = grouping(leaky(), 2)
    outputs, counts = engine.run_many({"x": np.concatenate([x, x[:70]])}, [1, 0], [200, 70])
    assert (counts.tolist(), engine.failed) == ([70, 70], {1})
    assert outputs["y"][:70].tolist() == outputs["y"][70:].tolist()


def test_a_state_that_is_infinite_for_one_frame_still_fails():
    b = Builder()
    x = b.input("x", (1,))
    y = b.map("tanh", b.memory("m", np.zeros(1)))
    b.write("m", 1 / x)
    rows = np.ones((128, 1))
    rows[5] = 0
    engine = grouping(Model(b.finish({"y": y})))
    assert engine.run_many({"x": rows}, [0], [128])[1].tolist() == [5]


def test_groups_are_built_only_when_they_will_pay():
    model = leaky()
    model.frame_groups.consider(np.array([1000]))
    model.frame_groups.consider(np.array([10**9] * 100))  # they fill the lanes
    assert Variant.GROUPS not in model.native.variants
    model.frame_groups.consider(np.array([2**30, 0]))
    assert Variant.GROUPS in model.native.variants


def test_frames_of_a_model_with_no_memory_share_a_batch_but_fail_in_order():
    b = Builder()
    model = Model(b.finish({"y": b.map("log", b.input("x", (1,)))}))
    x = np.ones((100, 1))
    x[40] = -1
    for backend in "native", "reference":
        _, counts = Engine(model, 2, backend=backend).run_many({"x": x}, [0, 1], [45, 55])
        assert counts.tolist() == [40, 55]


def test_a_delay_line_that_is_longer_than_a_group_and_has_time_last():
    b = Builder()
    line = b.memory("line", np.zeros((64, 40)))
    whole = b.concat([line, b.input("x", (64, 1))], 1)
    b.write("line", whole[:, 1:])
    weights = np.random.default_rng(0).standard_normal((64, 1, 41)).astype(np.float32)
    node = Affine(layer="y", inputs=(whole.cells[:, None],), weights=weights, bias=weights[..., 0])
    model = Model(b.finish({"y": Tensor(b, b.add(node))}))
    assert model.schedule.rings
    assert_groups_change_nothing(model)
