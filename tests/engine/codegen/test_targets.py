"""Code for other CPUs: run where this one can, and otherwise compiled and read."""

import pytest

from support.graphs import assert_close, assert_same_bits, random_graph, random_inputs
from support.targets import AVX2, AVX512, NEON, SSE2, assembly, runnable
from voxloom.engine import Engine, Model
from voxloom.engine.codegen import program

TARGETS = {"mulps": SSE2, "ymm": AVX2, "zmm": AVX512, "fmla\tv": NEON}


@pytest.mark.parametrize("sign", TARGETS)
def test_code_uses_the_vector_unit_and_calls_no_library(sign):
    text = assembly(Model(random_graph(5)), TARGETS[sign])
    assert sign in text
    assert not any(name in text for name in ("malloc", "fmaf", "floorf", "expf"))


@pytest.mark.parametrize("target", runnable(*TARGETS.values()), ids=lambda target: target.cpu)
@pytest.mark.parametrize("seed", range(100, 104))
def test_older_cpus_give_right_results(target, seed, monkeypatch):
    monkeypatch.setattr(program, "host", lambda: target)
    model = Model(random_graph(seed))
    many, one, reference = Engine(model, 32), Engine(model), Engine(model, 32, backend="reference")
    for step in range(3):
        inputs = random_inputs(model, 32, step)
        outputs = many.step(inputs)
        assert_close(outputs, reference.step(inputs))
        first = one.step({name: x[:1] for name, x in inputs.items()})
        assert_same_bits(first, {name: y[:1] for name, y in outputs.items()})
