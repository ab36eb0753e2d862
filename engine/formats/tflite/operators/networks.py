"""Matrix products, convolutions, pooling and recurrences."""

from typing import Any

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.tflite.translation import Site, translates
from voxloom.engine.graph.cells import Array
from voxloom.engine.operators.call import Value
from voxloom.engine.operators.control import check_rounds

# Where an LSTM's inputs start. Each group has the gates i, f, c and o; peepholes lack c.
_WEIGHTS, _RECURRENT, _PEEPHOLES, _BIASES, _PROJECTION, _STATES, _NORMS = 1, 5, 9, 12, 16, 18, 20


@translates("FULLY_CONNECTED")
def _dense(site: Site) -> Value:
    if site.option("WeightsFormat"):
        raise ModelError("shuffled weights are not supported")
    x, (_, taps) = site[0], site[1].shape
    if not site.option("KeepNumDims") and x.shape[1:] != (taps,):
        x = site.reshape(x, [-1, taps])
    y = site.op("MatMul", x, site[1].transpose())
    return site.activated(site.op("Add", y, site[2]) if site.call.has(2) else y)


@translates("BATCH_MATMUL")
def _product(site: Site) -> Value:
    def operand(x: Value, option: str) -> Value:
        order = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
        return site.op("Transpose", x, perm=order) if site.option(option) else x

    return site.op("MatMul", operand(site[0], "AdjX"), operand(site[1], "AdjY"))


def _slide(site: Site, kind: str, x: Value, *operands: Any, **attributes: Any) -> Value:
    """ONNX's operator, which has the channels second, on a tensor that has them last."""
    attributes.setdefault("auto_pad", "VALID" if site.option("Padding") else "SAME_UPPER")
    attributes["strides"] = [site.option("StrideH"), site.option("StrideW")]
    attributes["dilations"] = [site.call.attribute(f"Dilation{x}Factor", 1) for x in "HW"]
    y = site.op(kind, site.op("Transpose", x, perm=[0, 3, 1, 2]), *operands, **attributes)
    return site.activated(site.op("Transpose", y, perm=[0, 2, 3, 1]))


@translates("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolve(site: Site) -> Value:
    order = (0, 3, 1, 2) if site.type == "CONV_2D" else (3, 0, 1, 2)
    weights = site.call.constant(1).transpose(order)
    groups = site[0].shape[-1] // weights.shape[1]
    return _slide(site, "Conv", site[0], weights, site.optional(2), group=groups)


@translates("TRANSPOSE_CONV")
def _convolve_transposed(site: Site) -> Value:
    weights = site.call.constant(1).transpose(3, 0, 1, 2)
    fit = {"output_shape": site.integers(0)[1:3], "auto_pad": "SAME_UPPER"}
    return _slide(site, "ConvTranspose", site[2], weights, site.optional(3), **fit)


@translates("MAX_POOL_2D", "AVERAGE_POOL_2D")
def _pool(site: Site) -> Value:
    kind = "MaxPool" if site.type == "MAX_POOL_2D" else "AveragePool"
    kernel = [site.option("FilterHeight"), site.option("FilterWidth")]
    return _slide(site, kind, site[0], kernel_shape=kernel)


@translates("SVDF")
def _svdf(site: Site) -> list[Value]:
    """A filter over the features, then one over its last results, which are the state."""
    site.refuse_time()
    b, taps = site.call.b, site.call.constant(2)
    new = b.affine(site.call.tensor(), site.call.constant(1))
    history = b.concat([site[4].reshape(-1, *taps.shape)[..., 1:], new[..., None]], -1)
    y = b.reduce(
        "add", (history * taps).reshape(new.shape[0], -1, site.option("Rank") * taps.shape[1])
    )
    return [site.activated(y + site[3] if site.call.has(3) else y), history.reshape(*site[4].shape)]


@translates("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(site: Site) -> list[Value]:
    call, single, activation = site.call, site.type == "LSTM", site.activation()
    for feature, present in {
        "a projection": call.has(_PROJECTION),
        "layer normalisation": call.has(_NORMS + 1),
        "the basic kernel": site.option("KernelType"),
        "diagonal recurrent weights": site.option("DiagonalRecurrentTensors"),
        "an activation other than tanh or ReLU": activation not in ("TANH", "RELU"),
    }.items():
        if present:
            raise ModelError(f"an LSTM with {feature} is not supported")

    def gates(first: int, *order: int) -> Array:
        """In ONNX's order. A missing input gate is one minus the forget gate: its negation."""
        admit = call.constant(first) if call.has(first) else -call.constant(first + 1)
        return np.concatenate([admit, *(call.constant(first + n) for n in order)])[None]

    weights, recurrent, bias = (gates(n, 3, 1, 2) for n in (_WEIGHTS, _RECURRENT, _BIASES))
    peepholes = gates(_PEEPHOLES, 2, 1) if call.has(_PEEPHOLES + 1) else None
    layout = int(not single and not site.option("TimeMajor"))  # also the axis of time
    x = site.op("Unsqueeze", site[0], [0]) if single else site[0]
    check_rounds(x.shape[layout])
    shape = [x.shape[1 - layout], recurrent.shape[-1]]
    states = [
        site.op("Unsqueeze", site.reshape(site[_STATES + n], shape), [layout]) for n in (0, 1)
    ]
    y, *last = site.ops(
        "LSTM",
        3,
        *(x, weights, recurrent, np.hstack([bias, 0 * bias]), None, *states, peepholes),
        layout=layout,
        activations=["sigmoid", activation, activation],
        cell_clip=site.option("CellClip") or None,
    )
    y = site.op("Squeeze", y, [0, 1] if single else [1 + layout])
    return [y, *(site.reshape(x, site[_STATES + n].shape) for n, x in enumerate(last))]
