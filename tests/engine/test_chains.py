"""An encoder's chunks share a batch, whether they are of one stream or of many."""

import numpy as np
import pytest

from support.graphs import assert_close, assert_same_bits, random_graph, random_inputs
from voxloom.engine import Engine, Model, passes
from voxloom.engine.graph.builder import Builder
from voxloom.engine.layers.linear import matmul
from voxloom.engine.layers.norms import softmax
from voxloom.engine.passes import grouping


def encoder(chunk=4, size=40, past=36, taps=7):
    """Give two layers of attention over a cache, each with a causal depthwise convolution."""
    rng, b = np.random.default_rng(0), Builder()

    def dense(x):
        return b.affine(x, rng.normal(0, 0.2, (size, size)), rng.normal(size=size))

    def after(name, new, rows):
        joined = b.concat([b.memory(name, rng.normal(size=(size, rows))).transpose(), new])
        b.write(name, joined[chunk:].transpose())
        return joined

    x = b.input("x", (chunk, size))
    for layer in "ab":
        keys, values = (after(layer + name, dense(x), past) for name in "kv")
        x += matmul(b, softmax(matmul(b, dense(x), keys.transpose())), values)
        line = after(layer + "c", dense(x), taps - 1).transpose()
        windows = line[:, np.arange(chunk)[:, None] + np.arange(taps)]
        y = b.affine(windows, rng.normal(0, 0.3, (size, 1, taps)))[..., 0]
        x = b.map("tanh", x + dense((y * b.map("sigmoid", y)).transpose()))
    return Model(b.finish({"y": x}))


@pytest.fixture(scope="module")
def chained():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grouping, "_MOST_CELLS", 0)
        model = encoder()
        assert model.schedule.chained
    return model


def assert_as_row_by_row(model, plain):
    counts = np.array([41, 0, 1, 7, 2, 20])
    inputs, engine = random_inputs(model, counts.sum()), Engine(model, len(counts))
    outputs, _ = engine.run_many(inputs, range(len(counts)), counts)
    for slot, (end, count) in enumerate(zip(counts.cumsum(), counts, strict=True)):
        alone = Engine(plain)
        for row in (slice(i, i + 1) for i in range(end - count, end)):
            expected = alone.step({name: x[row] for name, x in inputs.items()})
            assert_same_bits({name: y[row] for name, y in outputs.items()}, expected)
        assert_same_bits(engine.query_state(slot), alone.query_state())


def test_an_encoder_equals_the_reference_and_its_own_single_steps(chained):
    frames = random_inputs(chained, 15)
    expected = Engine(chained, backend="reference").run(frames)
    assert_close(Engine(chained).run(frames), expected, 1e-3)
    assert_as_row_by_row(chained, encoder())


@pytest.mark.parametrize("seed", range(4))
def test_any_graph_may_be_chained(seed, monkeypatch):
    plain, model = Model(random_graph(seed)), Model(random_graph(seed))
    monkeypatch.setattr(grouping, "_MOST_CELLS", 0)
    monkeypatch.setattr(passes, "suits_chains", lambda _: True)
    assert model.schedule.chained
    monkeypatch.undo()
    assert_as_row_by_row(model, plain)


@pytest.mark.parametrize("seed", range(2))
def test_a_lone_streams_frames_form_a_chain_where_weights_overflow_the_cache(seed):
    plain, model = Model(random_graph(seed)), Model(random_graph(seed))
    model.native.costs = model.native.costs._replace(chains=True)
    model.native.prepare_chains()
    frames, engine, alone = random_inputs(model, 40), Engine(model), Engine(plain)
    for rows in np.split(np.arange(40), [2, 3, 6, 20]):
        given = {name: x[rows] for name, x in frames.items()}
        assert_same_bits(engine.run(given), alone.run(given))
    assert_same_bits(engine.query_state(), alone.query_state())


def test_a_bad_chunk_spoils_neither_earlier_ones_nor_other_streams(chained):
    frames, engine = random_inputs(chained, 12), Engine(chained, 2)
    expected = [Engine(chained).run({"x": frames["x"][own]})["y"] for own in np.s_[:5, 9:]]
    frames["x"][5, 0, 0] = np.nan
    outputs, counts = engine.run_many(frames, [0, 1], [9, 3])
    assert (counts.tolist(), engine.failed) == ([5, 3], {0})
    assert_same_bits(outputs, {"y": np.concatenate(expected)})
