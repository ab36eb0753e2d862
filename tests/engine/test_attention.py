"""Products of two tensors, rows picked by index, and caches that stay where they are."""

from pathlib import Path

import numpy as np
import pytest

from support.graphs import assert_close, assert_same_bits, random_inputs
from voxloom.engine import Engine, Model, load
from voxloom.engine.codegen.records import RecordPlan
from voxloom.engine.graph.builder import Builder
from voxloom.engine.layers.linear import matmul
from voxloom.engine.layers.norms import softmax


def attention(heads=2, chunk=1, past=40, size=24, axes=(0, 1, 2), newest_first=False):
    """The caches hold `(heads, past, size)`, with their axes in this order."""
    rng, b = np.random.default_rng(0), Builder()
    x = b.input("x", (chunk, 10))
    q, *news = (
        b.affine(x, rng.normal(0, 0.3, (3 * heads * size, 10)))
        .reshape(chunk, 3, heads, size)
        .transpose(1, 2, 0, 3)
    )
    joined = []
    for name, new in zip("kv", news, strict=True):
        initial = rng.normal(size=(heads, past, size)).transpose(axes)
        cache = b.memory(name, initial).transpose(*np.argsort(axes))
        joined.append(b.concat([new, cache] if newest_first else [cache, new], axis=1))
        kept = joined[-1][:, :past] if newest_first else joined[-1][:, chunk:]
        b.write(name, kept.transpose(*axes))
    shares = softmax(matmul(b, q, joined[0].transpose(0, 2, 1)))
    return Model(b.finish({"y": matmul(b, shares, joined[1])}))


def assert_right_in_every_variant(model, steps):
    crowd, alone, reference = Engine(model, 70), Engine(model), Engine(model, backend="reference")
    for step in range(steps):
        slots = [0, *range(69, 0, -1)][: [1, 3, 21, 70][step % 4]]  # so their rings differ
        inputs = random_inputs(model, len(slots), step)
        first = {name: x[:1] for name, x in inputs.items()}
        made = alone.step(first)
        assert_same_bits({name: y[:1] for name, y in crowd.step(inputs, slots).items()}, made)
        assert_close(made, reference.step(first), 1e-4)
    assert_same_bits(crowd.query_state(0), alone.query_state())
    assert_close(alone.query_state(), reference.query_state())


CASES = {
    "a frame": {},
    "a chunk that does not divide the cache": {"chunk": 7, "past": 75},
    "time first": {"axes": (1, 0, 2), "chunk": 2},
    "time last": {"axes": (0, 2, 1)},
    "time last, a chunk": {"axes": (0, 2, 1), "chunk": 3},
    "newest first": {"newest_first": True},
    "too small for rings": {"past": 9, "size": 5},
}


@pytest.mark.parametrize("case", CASES)
def test_attention_over_a_cache(case):
    assert_right_in_every_variant(attention(**CASES[case]), 48)


@pytest.mark.parametrize("case", list(CASES)[:4])
def test_a_cache_is_not_copied(case):
    model = attention(**CASES[case])
    records = RecordPlan(model.optimised, model.schedule.rings, 1)
    assert not any(cells.size for cells in records.loaded.values())
    new = 2 * 24 * CASES[case].get("chunk", 1)
    assert [cells.size for cells in records.graph.writes.values()] == [new, new]


def test_frame_groups_and_a_moved_state_change_no_bit():
    model, twin = attention(), attention()
    frames, engine = random_inputs(model, 150), Engine(model)
    expected = engine.run(frames)
    twin.frame_groups.build()
    first, second = Engine(twin), Engine(twin)
    start = first.run({"x": frames["x"][:71]})["y"]
    second.run({"x": frames["x"][:5]})
    second.set_state(0, first.query_state())
    rest = second.run({"x": frames["x"][71:]})["y"]
    assert_same_bits({"y": np.concatenate([start, rest])}, expected)
    assert_same_bits(second.query_state(), engine.query_state())


@pytest.mark.parametrize("seed", range(8))
def test_products_of_any_shape_and_order(seed):
    rng, b = np.random.default_rng(seed), Builder()
    groups, rows, outputs, taps = (int(rng.choice([1, 2, 3, 9, 17, 40])) for _ in range(4))
    x, y = b.input("x", (groups, rows, taps)), b.input("y", (groups, outputs, taps))
    y = [y, y.reshape(groups, taps, outputs).transpose(0, 2, 1), y[:, ::-1, ::-1]][seed % 3]
    made = b.product(x, y)
    assert_right_in_every_variant(Model(b.finish({"z": made[:, seed % 2 * rows // 2 :]})), 4)


def test_the_graph_grows_with_the_operands_and_not_with_the_arithmetic():
    b = Builder()
    x = b.input("x", (500, 500))
    graph = b.finish({"y": matmul(b, x, x)})
    assert sum(cells.size for _, cells in graph.reads()) == 3 * x.size


def picking(constant):
    b = Builder()
    table = np.arange(35.0).reshape(7, 5)
    rows = b.tensor(table) if constant else b.input("one", ()) * table
    return Model(b.finish({"y": b.gather(rows, b.input("index", (2,)))})), table


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("streams", [6, 70])
def test_rows_are_picked_by_index_and_a_wrong_one_fails_its_stream(backend, constant, streams):
    model, table = picking(constant)
    index = np.random.default_rng(0).integers(0, 7, (streams, 2)).astype(np.float32)
    index[:4, 1] = -1, 7, 0.5, 1e20
    engine = Engine(model, streams, backend=backend)
    made = engine.step({"index": index} | ({} if constant else {"one": np.ones(streams)}))["y"]
    assert engine.failed == {0, 1, 2, 3}
    assert np.array_equal(made[4:], table[index[4:].astype(int)])


def tapped_line(rows, width):
    """The taps reach every row of a delay line, and the newest, which is not yet in it."""
    b = Builder()
    x, line = b.input("x", (width,)), b.memory("line", np.zeros((rows, width)))
    line = b.concat([line, x[None]])
    b.write("line", line[1:])
    taps = b.map("floor", b.map("abs", b.map("sin", x[:3] * 9)) * (rows + 0.99))
    return Model(b.finish({"y": b.gather(line, taps)}))


@pytest.mark.parametrize(("rows", "width"), [(40, 37), (4, 3)])
def test_a_delay_line_is_tapped_where_it_lies(rows, width):
    model, twin = tapped_line(rows, width), tapped_line(rows, width)
    assert_right_in_every_variant(model, 48)
    assert not RecordPlan(model.optimised, model.schedule.rings, 1).loaded[2].size or rows < 5
    twin.frame_groups.build()
    frames = random_inputs(model, 150)
    assert_same_bits(Engine(twin).run(frames), Engine(model).run(frames))


def test_a_file_of_version_2(tmp_path):
    model = attention(past=9, size=8)
    frames = random_inputs(model, 12)
    model.save(tmp_path / "new.vlm")
    stored = Path(__file__).with_name("version2") / "attention.vlm"
    assert stored.read_bytes()[8] == 2
    for path in tmp_path / "new.vlm", stored:
        assert_same_bits(Engine(load(path)).run(frames), Engine(model).run(frames))
