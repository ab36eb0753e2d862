import gc
import multiprocessing
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.graphs import assert_same_bits, random_inputs, small_lstm
from voxloom.engine import BusyError, Engine, Model
from voxloom.engine.graph.builder import Builder


def recurrent(width=8):
    rng = np.random.default_rng(0)
    b = Builder()
    x, h = b.input("x", (2, 3)), b.memory("h", np.full((1, width), 0.5))
    weights = rng.standard_normal((width, 6 + width)) / 3
    new = b.map("tanh", b.affine(b.concat([x.reshape(1, 6), h], 1), weights))
    b.write("h", new)
    return Model(b.finish({"y": new[:, :2]}))


def simple(make):
    b = Builder()
    return Model(b.finish({"y": make(b, b.input("x", (2,)))}))


MODEL = recurrent()
ROW = np.ones((1, 6), np.float32)


@pytest.fixture(params=["native", "reference"])
def backend(request):
    return request.param


def test_step_gives_fresh_shaped_rows_in_the_order_of_the_slots(backend):
    engine = Engine(MODEL, 4, backend=backend)
    x = random_inputs(MODEL, 2)["x"]
    first = engine.step({"x": x}, [3, 1])["y"]
    kept = first.copy()
    again = engine.step({"x": x[::-1].reshape(2, 6).astype(float)}, (0, 2))["y"]
    assert first.shape == (2, 1, 2)
    assert first.tolist() == kept.tolist() == again[::-1].tolist()
    assert engine.step({"x": x[:0]}, [])["y"].shape == engine.flush(0)["y"].shape == (0, 1, 2)


def test_streams_that_come_and_go_equal_their_solo_runs(backend):
    frames = {name: random_inputs(MODEL, 9, seed)["x"] for seed, name in enumerate("ABCDE")}
    engine, slots = Engine(MODEL, 3, backend=backend), {}
    rows = {name: [] for name in frames}
    for present in "AB", "AB", "AC", "DC", "DCE", "DCE", "C", "C":
        slots = {name: slot for name, slot in slots.items() if name in present}
        for name in sorted(set(present) - set(slots)):
            slots[name] = min({0, 1, 2} - set(slots.values()))
            engine.reset(slots[name])
        x = np.stack([frames[name][len(rows[name])] for name in slots])
        for name, row in zip(slots, engine.step({"x": x}, list(slots.values()))["y"], strict=True):
            rows[name].append(row)
    for name, made in rows.items():
        solo = Engine(MODEL, backend=backend).run({"x": frames[name][: len(made)]})
        assert_same_bits({"y": np.stack(made)}, solo)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e38, -2e30, 1e300])
@pytest.mark.parametrize("streams", [2, 8, 40])
def test_a_bad_value_fails_its_stream_alone(backend, bad, streams):
    clean, engine = (Engine(MODEL, streams, backend=backend) for _ in range(2))
    x = random_inputs(MODEL, streams)["x"].astype(float)
    poisoned = x.copy()
    poisoned[-1, 1, 2] = bad
    for given in poisoned, x:
        y, expected = engine.step({"x": given})["y"], clean.step({"x": x})["y"]
        assert engine.failed == {streams - 1}
        assert np.isnan(y[-1]).all()
        assert y[:-1].tolist() == expected[:-1].tolist()
    engine.reset(streams - 1)
    assert not engine.failed
    fresh = Engine(MODEL, backend=backend).step({"x": ROW})
    assert_same_bits(engine.step({"x": ROW}, [streams - 1]), fresh)


@pytest.mark.parametrize("streams", [1, 32])
@pytest.mark.parametrize("place", [0, 17, 36])
def test_a_state_that_overflows_fails_its_stream(backend, streams, place):
    b = Builder()
    x = b.input("x", (37,))
    b.write("m", b.memory("m", np.ones(37)) * x)
    engine = Engine(Model(b.finish({"y": x[:1]})), streams, backend=backend)
    rows = np.ones((streams, 37))
    rows[-1, place] = 1e30
    engine.step({"x": rows})
    assert not engine.failed
    engine.step({"x": rows})
    assert engine.failed == {streams - 1}


def test_run_many_gives_the_rows_before_a_failure(backend):
    x = random_inputs(MODEL, 7)["x"]
    x[2, 0, 0] = np.nan
    engine = Engine(MODEL, 2, backend=backend)
    outputs, counts = engine.run_many({"x": x}, [1, 0], [4, 3])
    assert (counts.tolist(), engine.failed) == ([2, 3], {1})
    assert len(outputs["y"]) == 5
    assert np.isfinite(outputs["y"]).all()


@pytest.mark.parametrize("streams", [1, 32])
def test_denormals_are_flushed_and_the_callers_flags_restored(streams):
    engine = Engine(simple(lambda b, x: x * np.array([1e30, 1e-20])), streams)
    y = engine.step({"x": np.tile(np.array([1e-40, 1e-20], np.float32), (streams, 1))})["y"]
    assert not y.any()
    assert (np.float32(1e-20) * np.float32(1e-20)).view(np.int32) != 0
    assert np.float32(1e-40) * np.float32(1e30) > 0


def test_engines_share_weights_and_start_no_threads():
    model = recurrent(width=1000)  # 4 MB
    Engine(model, 200).step({"x": ROW}, [0])
    threads = threading.active_count()
    tracemalloc.start()
    try:
        engine = Engine(model, 200)
        engine.step({"x": np.ones((200, 6), np.float32)})
        assert tracemalloc.get_traced_memory()[1] < 200 * 1000 * 4 + 200_000
    finally:
        tracemalloc.stop()
    assert threading.active_count() == threads


@pytest.mark.parametrize(
    ("inputs", "slots", "error", "message"),
    [
        ({"x": ROW}, [2], ValueError, "no slot 2"),
        ({"x": ROW}, [-1], ValueError, "no slot -1"),
        ({"x": ROW}, [0.0], TypeError, "whole numbers"),
        ({"x": ROW}, [True], TypeError, "whole numbers"),
        ({"x": ROW}, [2**70], TypeError, "whole numbers"),
        ({"x": ROW}, 0, TypeError, "a list"),
        ({"x": np.ones((2, 6))}, [1, 1], ValueError, "slot 1 is given more than once"),
        ({"x": ROW}, None, ValueError, "1 rows, but 2"),
        ({"x": ROW[:, :5]}, [0], ValueError, r"rows of shape \(2, 3\)"),
        ({"x": ROW.reshape(1, 3, 2)}, [0], ValueError, "rows of shape"),
        ({"x": 1.0}, [0], ValueError, "rows of shape"),
        ({"x": ROW.astype(np.int16)}, [0], TypeError, "is int16"),
        ({"x": ROW.astype(complex)}, [0], TypeError, "is complex"),
        ({"y": ROW}, [0], ValueError, r"inputs are \['x'\]"),
        (ROW, [0], TypeError, "must be a dict"),
    ],
)
def test_wrong_calls_raise_and_change_nothing(inputs, slots, error, message):
    engine = Engine(MODEL, 2)
    with pytest.raises(error, match=message):
        engine.step(inputs, slots)
    both = {"x": np.ones((2, 6))}
    assert_same_bits(engine.step(both), Engine(MODEL, 2).step(both))


def test_state_is_copied_out_and_set_whole_or_not_at_all():
    engine = Engine(MODEL, 2)
    state = engine.query_state(0)
    assert {name: x.shape for name, x in state.items()} == MODEL.states
    state["h"][:] = 0
    for wrong in {**state, "c": 0.0}, {"h": np.zeros(7)}:
        with pytest.raises(ValueError, match="state"):
            engine.set_state(0, wrong)
    assert (engine.query_state(0)["h"] == 0.5).all()
    engine.set_state(1, {"h": np.full(8, np.nan)})
    assert engine.failed == {1}


@pytest.mark.parametrize("streams", [1, 20, 33])
def test_a_host_call_runs_between_compiled_parts(backend, streams):
    model = simple(lambda b, x: b.host(lambda v: v[0].cumsum(1), [(x * 2)[::-1]], 2) + x)
    x = random_inputs(model, streams)["x"]
    y = Engine(model, streams, backend=backend).step({"x": x})["y"]
    assert y.tolist() == ((x * 2)[:, ::-1].cumsum(1) + x).tolist()
    assert len(model.graph.parts()) == 2


def test_a_host_call_that_raises_reaches_the_caller(backend):
    engine = Engine(simple(lambda b, x: b.host(lambda v: 1 / 0, [x], 2)), backend=backend)
    with pytest.raises(ZeroDivisionError):
        engine.step({"x": np.ones((1, 2))})


def test_a_host_call_that_raises_leaves_no_stream_without_its_step():
    engine = Engine(simple(lambda b, x: b.host(lambda v: 1 / 0, [x], 2)), 256, threads=2)
    with pytest.raises(ZeroDivisionError):
        engine.step({"x": np.ones((256, 2))})
    assert len(engine.failed) == 256


def test_threads_may_share_an_engine_but_not_a_slot():
    entered, leave = threading.Event(), threading.Event()

    def waiting(values):
        if values[0][0, 0]:
            entered.set()
            leave.wait(60)
        return values[0]

    engine = Engine(simple(lambda b, x: b.host(waiting, [x], 2) + x), 2)
    results = []
    slow = threading.Thread(target=lambda: results.append(engine.step({"x": [[1.0, 2.0]]}, [0])))
    slow.start()
    entered.wait(60)
    with pytest.raises(BusyError, match="slot 0"):
        engine.reset(0)
    assert engine.step({"x": [[0.0, 5.0]]}, [1])["y"].tolist() == [[0, 10]]
    leave.set()
    slow.join()
    assert results[0]["y"].tolist() == [[2, 4]]


def test_submit_returns_at_once_and_holds_its_slots():
    leave = threading.Event()
    engine = Engine(simple(lambda b, x: b.host(lambda v: leave.wait(60) * v[0], [x], 2)), 2)
    x = np.ones((1, 2), np.float32)
    future = engine.submit({"x": x}, [1])
    x[:] = 7
    with pytest.raises(BusyError, match="slot 1 is busy"):
        engine.submit({"x": x}, [1])
    with pytest.raises(ValueError, match="rows"):
        engine.submit({"x": x[:0]}, [0])
    leave.set()
    assert future.result(60)["y"].tolist() == [[1, 1]]
    assert engine.step({"x": np.ones((2, 2))})["y"].shape == (2, 2)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own():
    engine, x = Engine(MODEL, 64, threads=2), random_inputs(MODEL, 64)
    expected = engine.submit(x).result(60)["y"]
    engine.reset()

    def work():
        assert engine.submit(x).result(60)["y"].tobytes() == expected.tobytes()

    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def test_helpers_end_with_their_engine():
    before = set(threading.enumerate())
    engine = Engine(MODEL, 96, threads=3)
    engine.step(random_inputs(MODEL, 96))
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == 2
    del engine
    gc.collect()
    for helper in helpers:
        helper.join(60)
    assert not any(helper.is_alive() for helper in helpers)


def test_threads_on_their_own_slots_get_their_solo_results():
    engine, frames = Engine(MODEL, 4), random_inputs(MODEL, 300)["x"]

    def work(slot):
        return [engine.step({"x": frame[None]}, [slot])["y"][0].tolist() for frame in frames]

    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(work, range(4))) == [Engine(MODEL).run({"x": frames})["y"].tolist()] * 4
        )


def test_a_profile_counts_each_layers_operations_and_time():
    costs = {cost.layer: cost for cost in small_lstm().profile(streams=40, seconds=0.01)}
    assert costs["gates"].operations == 2 * 76 * 144
    assert all(cost.seconds > 0 for cost in costs.values())


@pytest.mark.parametrize("hop", [2, 0, -3, 9])
def test_rows_may_overlap_or_lie_apart(backend, hop):
    line = np.random.default_rng(0).standard_normal(2000).astype(np.float32)
    rows = np.lib.stride_tricks.as_strided(line[500:], (70, 6), (4 * hop, 4), writeable=False)
    model = recurrent()
    model.frame_groups.build()
    for call in Engine.step, Engine.run:
        made, expected = (
            call(Engine(model, 70, 1, backend), {"x": x}) for x in (rows, rows.copy())
        )
        assert_same_bits(made, expected)
