import numpy as np
import pytest

from support.graphs import assert_close, random_inputs
from voxloom.engine import Engine, Model
from voxloom.engine.graph.builder import Builder
from voxloom.engine.passes.spectra import use_fft


def basis(taps, n, sign=-1, interleaved=False, window=np.hanning):
    angles = 2 * np.pi * np.outer(np.arange(n // 2 + 1), np.arange(taps)) / n
    parts = np.stack([np.cos(angles), sign * np.sin(angles)], axis=int(interleaved))
    return (parts.reshape(-1, taps) * window(taps) / 8).astype(np.float32)


def graph_of(weights):
    b = Builder()
    return b.finish({"y": b.affine(b.input("x", (3, weights.shape[1])), weights, weights[:, 5])})


@pytest.mark.parametrize(
    "weights",
    [
        basis(256, 256),
        basis(400, 512, window=np.hamming),
        basis(320, 320, sign=1, interleaved=True),
        basis(256, 256, window=np.ones)[:129],
        -basis(200, 200)[::-1],
    ],
    ids=["hann", "padded", "interleaved", "cosines", "reversed"],
)
def test_a_fourier_basis_becomes_a_cheaper_fft(weights):
    graph = graph_of(weights)
    model, x = Model(graph), random_inputs(Model(graph), 2)
    assert_close(Engine(model).run(x), Engine(model, backend="reference").run(x), 3e-6)
    cost = [sum(node.operations for node in g.nodes) for g in (use_fft(graph), graph)]
    assert cost[0] < cost[1] / 2


def test_cosines_and_sines_in_two_layers_share_one_fft():
    b, weights = Builder(), basis(256, 256)
    x = b.input("x", (3, 256))
    split = b.finish({"y": b.concat([b.affine(x, half) for half in np.split(weights, 2)], 1)})
    model, frames = Model(split), random_inputs(Model(split), 2)
    assert_close(Engine(model).run(frames), Engine(model, backend="reference").run(frames), 3e-6)
    assert sum(node.operations for node in model.optimised.nodes) < 3 * weights.size / 4


def test_weights_that_are_only_like_a_basis_stay():
    trained = basis(256, 256)
    trained[40, 100] += 1e-6
    noise = np.random.default_rng(0).standard_normal((130, 128))
    for weights in trained, noise, np.zeros((64, 64)), np.ones((64, 64)) + np.eye(64):
        graph = graph_of(weights)
        assert use_fft(graph) is graph
