"""Matrix products, convolutions and pooling."""

from dataclasses import replace

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.graph.cells import Shape
from voxloom.engine.layers import convolution
from voxloom.engine.layers.convolution import SlidingWindow
from voxloom.engine.layers.linear import einsum, matmul
from voxloom.engine.operators.call import Call, Value, lowers, move

SLIDING = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")


@lowers("MatMul")
def _matmul(call: Call) -> Value:
    return matmul(call.b, call[0], call[1])


@lowers("Einsum")
def _einsum(call: Call) -> Value:
    return einsum(call.b, call.values, *subscripts(call))


def subscripts(call: Call) -> tuple[list[str], str]:
    """Return an Einsum's letters for each input and for the result, with digits for "..."."""
    left, arrow, result = call.attribute("equation").replace(" ", "").partition("->")
    terms, most = [], ""
    for term, x in zip(left.split(","), call.values, strict=True):
        batch = "9876543210"[10 - (x.ndim - len(term) + 3) :] if "..." in term else ""
        terms.append(term.replace("...", batch))
        most = max(most, batch, key=len)
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    return terms, result.replace("...", most)


@lowers("Gemm")
def _gemm(call: Call) -> Value:
    x = call[0]
    if call[1].ndim != 2 or (x.ndim != 2 and call.opset < 29):
        raise ModelError(f"it takes matrices, not shapes {x.shape} and {call[1].shape}")
    x = move(x, np.swapaxes, -1, -2) if call.attribute("transA", 0) and x.ndim > 1 else x
    y = call[1].transpose() if call.attribute("transB", 0) else call[1]
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    bias = None if not call.has(2) else call[2] if beta == 1 else call[2] * beta
    if alpha == 1 and isinstance(y, np.ndarray) and isinstance(bias, np.ndarray) and bias.ndim < 2:
        return call.b.affine(call.b.tensor(x), y.T, bias)
    product = matmul(call.b, x, y)
    product = product if alpha == 1 else product * alpha
    return product if bias is None else product + bias


def window_of(call: Call) -> SlidingWindow:
    """Read the window of a convolution or a pool, and work out its padding."""
    pools = call.type.endswith("Pool")
    kernel = tuple(call.attribute("kernel_shape") if pools else call[1].shape[2:])
    rank, space = len(kernel), call[0].shape[2:]
    if len(space) != rank:
        raise ModelError(f"a kernel of {kernel} does not fit an input of {call[0].shape}")
    mode = call.attribute("auto_pad", "NOTSET") or "NOTSET"
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ModelError(f"padding mode {mode!r} is not supported")
    pads = tuple((mode == "NOTSET" and call.attribute("pads", None)) or [0] * 2 * rank)
    strides, dilations = (
        tuple(call.attribute(key, [1] * rank)) for key in ("strides", "dilations")
    )
    window = SlidingWindow(kernel, strides, dilations, pads[:rank], pads[rank:])
    if call.type == "ConvTranspose":
        return _cropping(call, window, space, mode)
    return window.padded_same(space, mode == "SAME_LOWER") if "SAME" in mode else window


def _cropping(call: Call, window: SlidingWindow, space: Shape, mode: str) -> SlidingWindow:
    extra = call.attribute("output_padding", [0] * len(space))
    wanted = call.attribute("output_shape", None)
    if wanted is None and "SAME" in mode:
        wanted = [n * stride for n, stride in zip(space, window.strides, strict=True)]
    if wanted is not None:
        full = (np.array(space) - 1) * window.strides + window.spans + extra
        excess = full - wanted[-len(space) :]
        window = window.padded_by(np.maximum(excess, 0).tolist(), mode != "SAME_UPPER")
        if call.attribute("output_shape", None):
            extra = extra - np.minimum(excess, 0)
    return replace(window, after=tuple(np.subtract(window.after, extra).tolist()))


def slide(call: Call, x: Tensor, window: SlidingWindow) -> Tensor:
    """Apply the call's convolution or pool to x."""
    kind = call.type
    if kind.endswith("Pool"):
        wider = window.rounded_up(x.shape[2:]) if call.attribute("ceil_mode", 0) else window
        if kind == "MaxPool":
            return convolution.max_pool(x, wider)
        counted = window if call.attribute("count_include_pad", 0) else None
        return convolution.average_pool(x, wider, counted)
    layer = convolution.convolve if kind == "Conv" else convolution.convolve_transposed
    return layer(x, call.constant(1), call.optional(2), window, call.attribute("group", 1))


@lowers(*SLIDING)
def _sliding(call: Call) -> Value:
    return slide(call, call.tensor(), window_of(call))
