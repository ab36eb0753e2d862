"""An affine whose weights are a windowed Fourier basis becomes an FFT.

Models that were exported with their STFT inside have it as a convolution. It is recognised by its
values alone: every row must be one window times the cosine or sine of a bin. Where the cosines
and the sines are two convolutions of one signal, they share one FFT.
"""

from typing import NamedTuple

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array, Cells
from voxloom.engine.graph.nodes import Affine, Graph, Node
from voxloom.engine.layers.fourier import rfft
from voxloom.engine.passes.rewrite import rewrite

_SHORTEST = 64
_TOLERANCE = 3e-7  # of the largest weight: what rounding a true basis to float32 can leave


class _Basis(NamedTuple):
    points: int
    window: Array
    places: Array  # of each row in the spectrum, whose real and imaginary parts alternate
    signs: Array


def use_fft(graph: Graph) -> Graph:
    candidates = (node for node in graph.nodes if type(node) is Affine and not node.activation)
    bases = {node.weights_id: node.weights for node in candidates}
    windows = [window for each in bases.values() if (window := _window(each)) is not None]
    found = {
        key: basis
        for key, weights in bases.items()
        for window in windows
        if (basis := _as_basis(weights, window))
    }
    spectra: dict[tuple[int, bytes, bytes], Tensor] = {}

    def visit(b: Builder, _: int, node: Node) -> Cells:
        if not isinstance(node, Affine) or node.activation or node.weights_id not in found:
            return b.add(node)
        n, window, places, signs = found[node.weights_id]
        with b.layer(node.layer):
            x = node.inputs[0][0]
            if (key := (n, window.tobytes(), x.tobytes())) not in spectra:
                spectra[key] = rfft(b, Tensor(b, x), n, window)
            y = spectra[key].reshape(len(x), -1)[:, places]
            shifted: Tensor = y * signs + node.bias[0]  # folding drops a 1 and a 0
            return shifted.cells.ravel()

    return rewrite(graph, visit) if found else graph


def _window(weights: Array) -> Array | None:
    """The row that no other exceeds, as the cosine of bin 0 is. Sines alone have none."""
    if len(weights) > 1 or min(weights.shape[1:]) < _SHORTEST:
        return None
    rows = weights[0]
    largest = np.abs(rows).max(axis=0)
    is_window = np.abs(np.abs(rows) - largest).max(axis=1) <= _TOLERANCE * largest.max()
    if not largest.any() or not is_window.any():
        return None
    return np.asarray(max(rows[is_window], key=lambda row: abs(row.sum())), np.float64)


def _as_basis(weights: Array, window: Array) -> _Basis | None:
    groups, outputs, taps = weights.shape
    rows, slack = weights[0], _TOLERANCE * float(np.abs(window).max())
    if groups > 1 or outputs < _SHORTEST or taps != len(window) or not rows.any():
        return None
    if (np.abs(rows) > np.abs(window) + slack).any():
        return None
    for n in {taps, 1 << (taps - 1).bit_length(), 2 * outputs - 2, outputs - 2}:
        if not taps <= n <= 4 * taps:
            continue
        spectra = np.fft.rfft(rows * window, n)
        strengths = np.stack([spectra.real, spectra.imag], axis=-1).reshape(outputs, -1)
        # Dividing by each basis row's own norm makes the best match the true one.
        angles = 2 * np.pi / n * (np.outer(np.arange(n // 2 + 1), np.arange(taps)) % n)
        basis = (np.stack([np.cos(angles), -np.sin(angles)], axis=1) * window).reshape(-1, taps)
        best = np.abs(strengths / np.maximum(np.linalg.norm(basis, axis=1), slack)).argmax(axis=1)
        best[np.abs(rows).max(axis=1) <= slack] = 1  # the sine of bin 0, which is zero
        signs = np.where((strengths[np.arange(outputs), best] < 0) & (best != 1), -1, 1)
        if np.abs(basis[best] * signs[:, None] - rows).max() <= slack:
            return _Basis(n, window, best, signs)
    return None
