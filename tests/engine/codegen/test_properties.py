"""On random graphs the compiled code equals the reference, and streams are alone."""

import numpy as np
import pytest

from support.graphs import assert_close, assert_same_bits, random_graph, random_inputs
from voxloom.engine import Engine, Model
from voxloom.engine.codegen import program
from voxloom.engine.codegen.costs import StepCosts


def pick(rows, index):
    return {name: x[index] for name, x in rows.items()}


@pytest.fixture(scope="module", params=range(40))
def model(request):
    return Model(random_graph(request.param))


def test_compiled_code_equals_the_reference(model):
    native, reference = Engine(model, 33), Engine(model, 33, backend="reference")
    for step in range(4):
        inputs = random_inputs(model, 33, step)
        assert_close(native.step(inputs), reference.step(inputs))
    for slot in 0, 32:  # one went through each kernel
        assert_close(native.query_state(slot), reference.query_state(slot))


def test_bits_do_not_depend_on_slot_neighbours_batch_or_threads(model):
    rng = np.random.default_rng(1)
    frames = random_inputs(model, 8)
    alone = Engine(model)
    expected = alone.run(frames)
    crowd = Engine(model, 100, threads=2)
    slot = 0
    for t, size in enumerate([1, 2, 5, 8, 31, 35, 64, 100]):
        slots = rng.permutation(100)[:size]
        row = rng.integers(size)
        crowd.set_state(slots[row], crowd.query_state(slot))
        slot = slots[row]
        inputs = random_inputs(model, size, t + 1)
        for name in inputs:
            inputs[name][row] = frames[name][t]
        assert_same_bits(pick(crowd.step(inputs, slots), row), pick(expected, t))
    assert_same_bits(crowd.query_state(slot), alone.query_state(0))


def test_ragged_runs_equal_runs_alone(model):
    counts = np.random.default_rng(2).integers(0, 5, 70)
    inputs = random_inputs(model, counts.sum())
    outputs, made = Engine(model, 70, threads=2).run_many(inputs, np.arange(70)[::-1], counts)
    assert made.tolist() == counts.tolist()
    alone = Engine(model)
    for end, count in zip(counts.cumsum(), counts, strict=True):
        own = slice(end - count, end)
        alone.reset()
        assert_same_bits(pick(outputs, own), alone.run(pick(inputs, own)))


@pytest.mark.parametrize("break_even", [2, 8])
@pytest.mark.parametrize("overflow", [0, 4])
def test_the_cost_model_changes_no_bit(break_even, overflow, monkeypatch):
    graph = random_graph(7)
    inputs = random_inputs(Model(graph), 70)
    inputs["x0"][34] = np.nan
    expected = Engine(Model(graph), 70).step(inputs)
    costs = StepCosts(1, break_even, 2, overflow, True, program.host().lanes)
    monkeypatch.setattr(program, "estimate", lambda *_: costs)
    engine = Engine(Model(graph), 70)
    for size in range(1, 71):
        engine.reset()
        made = engine.step(pick(inputs, slice(size)), range(size))
        assert_same_bits(made, pick(expected, slice(size)))
