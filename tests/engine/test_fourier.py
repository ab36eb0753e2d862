import numpy as np
import pytest

from voxloom.engine import Engine, Model, ModelError
from voxloom.engine.graph.builder import Builder
from voxloom.engine.layers.fourier import irfft, rfft

LENGTHS = [*range(1, 50), 64, 97, 121, 200, 255, 256, 320, 400, 441, 512, 514, 1024, 1103, 2048]


def graph(transform, shape):
    b = Builder()
    return b.finish({"y": transform(b, b.input("x", shape))})


def run(transform, x, backend="reference"):
    model = Model(graph(transform, x.shape[1:]))
    return Engine(model, backend=backend).run({"x": x})["y"]


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def pairs(spectrum):
    return np.stack([spectrum.real, spectrum.imag], -1)


def assert_rounding_error(actual, expected):
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= 3e-7 * np.linalg.norm(expected)


@pytest.mark.parametrize("n", LENGTHS)
def test_forward_matches_numpy(n):
    x = noise(2, 3, n)
    assert_rounding_error(run(rfft, x), pairs(np.fft.rfft(x.astype(float))))


@pytest.mark.parametrize("n", LENGTHS)
def test_inverse_matches_numpy_and_ignores_the_same_imaginary_parts(n):
    x = noise(2, 3, n // 2 + 1, 2)
    expected = np.fft.irfft(x.astype(float) @ [1, 1j], n)
    assert_rounding_error(run(lambda b, x: irfft(b, x, n), x), expected)


@pytest.mark.parametrize(("size", "n"), [(400, 512), (1103, 512), (5, 64), (30, 7)])
def test_window_comes_before_padding_or_cutting(size, n):
    x, window = noise(2, 2, 3, size), np.hamming(size)
    expected = pairs(np.fft.rfft(x * window, n))
    assert_rounding_error(run(lambda b, x: rfft(b, x, n, window), x), expected)


@pytest.mark.parametrize("n", [400, 512, 2048])
def test_compiled_transforms_are_as_exact(n):
    x = noise(20, n)
    spectrum = pairs(np.fft.rfft(x.astype(float)))
    assert_rounding_error(run(rfft, x, "native"), spectrum)
    assert_rounding_error(run(lambda b, x: irfft(b, x, n), spectrum, "native"), x)


def test_512_points_take_about_20k_multiply_adds():
    for built in graph(rfft, (512,)), graph(lambda b, x: irfft(b, x, 512), (257, 2)):
        assert sum(node.operations for node in built.nodes) // 2 <= 21_000


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda b, x: rfft(b, x, 0), "at least one point"),
        (lambda b, x: rfft(b, x, 65521), "small prime factors"),
        (lambda b, x: irfft(b, x, 16), r"has shape \(9, 2\)"),
    ],
)
def test_refusals(transform, message):
    with pytest.raises(ModelError, match=message):
        graph(transform, (8, 2))
