"""An affine whose weights are a windowed Fourier basis becomes an FFT.

Models that were exported with their STFT inside have it as a convolution. It is recognised by its
values alone: every row must be one window times the cosine or sine of a bin.
"""

import numpy as np

from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array, Cells
from voxloom.engine.graph.nodes import Affine, Graph, Node
from voxloom.engine.layers.fourier import rfft
from voxloom.engine.passes.rewrite import rewrite

_SHORTEST = 64
_TOLERANCE = 3e-7  # of the largest weight: what rounding a true basis to float32 can leave


def use_fft(graph: Graph) -> Graph:
    candidates = (node for node in graph.nodes if type(node) is Affine and not node.activation)
    bases = {node.weights_id: node.weights for node in candidates}
    found = {key: basis for key, weights in bases.items() if (basis := _as_basis(weights))}

    def visit(b: Builder, _: int, node: Node) -> Cells:
        if not isinstance(node, Affine) or node.activation or node.weights_id not in found:
            return b.add(node)
        n, window, bins, parts, signs = found[node.weights_id]
        with b.layer(node.layer):
            y = rfft(b, Tensor(b, node.inputs[0][0]), n, window)[:, bins, parts]
            shifted: Tensor = y * signs + node.bias[0]  # folding drops a 1 and a 0
            return shifted.cells.ravel()

    return rewrite(graph, visit) if found else graph


def _as_basis(weights: Array) -> tuple[int, Array, Array, Array, Array] | None:
    """The length and window; and each row's bin, part (0 real, 1 imaginary) and sign."""
    groups, outputs, taps = weights.shape
    if groups > 1 or min(outputs, taps) < _SHORTEST:
        return None
    rows = weights[0]
    # No row exceeds the window, which is itself the row of bin 0.
    window = np.abs(rows).max(axis=0)
    slack = _TOLERANCE * float(window.max())
    is_window = np.abs(np.abs(rows) - window).max(axis=1) <= slack
    if not slack or not is_window.any():
        return None
    window = max(rows[is_window], key=lambda row: abs(row.sum())).astype(np.float64)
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
            return n, window, best // 2, best % 2, signs
    return None
