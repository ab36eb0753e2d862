"""The kernel of dynamic affines gives the reference's bits, on every kind of CPU."""

import numpy as np
import pytest

from support.graphs import assert_same_bits, random_inputs
from support.targets import AVX2, AVX_VNNI, DOTPROD, NEON, SSE2, VNNI, assembly, runnable
from voxloom.engine import Engine, Model
from voxloom.engine.codegen import program
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.nodes import DynamicAffine


def dynamic(seed):
    """Give an affine of any shape, whose input is in order, transposed, padded or shuffled."""
    rng, b = np.random.default_rng(seed), Builder()
    groups, rows = rng.integers(1, 3), rng.choice([1, 3, 5, 16, 23])
    taps, outputs = (int(rng.choice([1, 3, 7, 16, 33, 48, 100, 130])) for _ in range(2))
    x = b.input("x", (groups, rows, taps))
    x = [
        x,
        x.reshape(groups, taps, rows).transpose(0, 2, 1),
        x.move(np.pad, ((0, 0), (1, 0), (taps, 0)))[:, :rows, taps // 2 : taps // 2 + taps],
        x[..., rng.permutation(taps)],
    ][seed % 4]
    scales, bias = rng.normal(size=(2, groups, outputs)).astype(np.float32)
    weights = rng.integers(-128, 128, (groups, outputs, taps), np.int8)
    node = DynamicAffine(inputs=(x.cells,), weights=weights, scales=scales, bias=bias)
    return Model(b.finish({"y": Tensor(b, b.add(node))}))


@pytest.mark.parametrize("target", runnable(SSE2, AVX2, AVX_VNNI, VNNI), ids=lambda x: x.cpu)
@pytest.mark.parametrize("seed", range(4))
def test_every_variant_gives_the_bits_of_the_reference(target, seed, monkeypatch):
    monkeypatch.setattr(program, "host", lambda: target)
    model = dynamic(seed + 4 * target.width)
    inputs = random_inputs(model, 40)
    inputs["x"][1], inputs["x"][2], inputs["x"][3] = 0, abs(inputs["x"][2]), -abs(inputs["x"][3])
    expected, engine = Engine(model, 40, backend="reference").step(inputs)["y"], Engine(model, 40)
    for count in 1, 5, 40:
        made = engine.step({"x": inputs["x"][:count]}, range(count))
        assert_same_bits(made, {"y": expected[:count]})


@pytest.mark.parametrize(("target", "instruction"), [(DOTPROD, "sdot"), (NEON, "smlal")])
def test_arm_multiplies_integers_in_vectors(target, instruction):
    assert instruction in assembly(dynamic(4), target)
