"""Layers that combine elements along some axes: reductions and normalisations."""

from collections.abc import Sequence

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.openvino.layers.elementwise import per_channel
from voxloom.engine.formats.openvino.translation import Site, both, legacy, modern
from voxloom.engine.operators.call import Value, axis_of

_REDUCTIONS = {
    **{f"reduce{op.lower()}": f"Reduce{op}" for op in ("L1", "L2", "Max", "Mean", "Min", "Prod")},
    **{"reducesum": "ReduceSum", "reducelogicaland": "ReduceMin", "reducelogicalor": "ReduceMax"},
}


def _reduced(site: Site, kind: str, x: Value, axes: Sequence[int], keep: bool = True) -> Value:
    return site.op(kind, x, axes, keepdims=keep, noop_with_empty_axes=1)


@modern(*_REDUCTIONS, inputs=2)
def _reduce(site: Site) -> Value:
    kind = _REDUCTIONS[site.layer.kind]
    return _reduced(site, kind, site[0], site.integers(1), site.data.flag("keep_dims"))


@modern("CumSum", inputs=(1, 2))
def _running_sum(site: Site) -> Value:
    flags = {name: site.data.flag(name) for name in ("exclusive", "reverse")}
    return site.op("CumSum", site[0], site[1] if site.has(1) else 0, **flags)


@legacy("BatchNormalization")
def _legacy_batch_norm(site: Site) -> Value:
    variance, mean = per_channel(site, "weights"), per_channel(site, "biases")
    spread = site.op("Sqrt", site.op("Add", variance, site.data.number("epsilon")))
    return site.op("Div", site.op("Sub", site[0], mean), spread)


@modern("BatchNormInference", inputs=5)
def _batch_norm(site: Site) -> Value:
    inputs = site.inputs
    if site[0].ndim == 1:  # the first opset has the data third
        inputs.insert(0, inputs.pop(2))
    return site.op("BatchNormalization", *inputs, epsilon=site.data.number("epsilon"))


@legacy("MVN")
@modern("MVN", inputs=(1, 2))
def _standardise(site: Site) -> Value:
    op, data, x = site.op, site.data, site[0]
    if site.has(1):
        axes = site.integers(1)
    else:
        spanned = range(1 if data.flag("across_channels") else 2, x.ndim)
        axes = data.integers("reduction_axes", []) or list(spanned)
    if not axes:
        raise ModelError(f"an input of shape {x.shape} has no axes for it to span")
    x = op("Sub", x, _reduced(site, "ReduceMean", x, axes))
    if not data.flag("normalize_variance", True):
        return x
    variance = _reduced(site, "ReduceMean", op("Mul", x, x), axes)
    if data.choice("eps_mode", ("inside_sqrt", "outside_sqrt"), "inside_sqrt") == "inside_sqrt":
        return op("Div", x, op("Sqrt", op("Add", variance, data.number("eps"))))
    return op("Div", x, op("Add", op("Sqrt", variance), data.number("eps")))


@both("GRN")
def _unit_channels(site: Site) -> Value:
    return _unit_length(site, [1], "Add", site.data.number("bias", 0.0))


@modern("NormalizeL2", inputs=2)
def _normalise(site: Site) -> Value:
    guard = site.data.pick("eps_mode", {"add": "Add", "max": "Max"})
    return _unit_length(site, site.integers(1), guard, site.data.number("eps"))


def _unit_length(site: Site, axes: list[int], guard: str, epsilon: float) -> Value:
    total = _reduced(site, "ReduceSumSquare", site[0], axes)
    return site.op("Div", site[0], site.op("Sqrt", site.op(guard, total, epsilon)))


@legacy("Norm", "LRN")
@modern("LRN", inputs=2)
def _local_response(site: Site) -> Value:
    op, data, x = site.op, site.data, site[0]
    size = data.integer(data.spelling("local-size", "local_size", "size"))
    if site.layer.legacy:
        axes = [1] if data.text("region").strip().lower() == "across" else list(range(2, x.ndim))
    else:
        axes = [axis_of(axis, x.ndim) for axis in site.integers(1)]
    if size % 2 == 0:
        raise ModelError("a window of even size is not supported")
    # The mean square of each window, by pooling over all axes with a kernel of 1 on the others.
    kernel = np.where(np.isin(range(x.ndim), axes), size, 1).tolist()
    squares = op("Unsqueeze", op("Mul", x, x), [0, 1])
    pads = [n // 2 for n in kernel] * 2
    mean = op("AveragePool", squares, kernel_shape=kernel, pads=pads, count_include_pad=1)
    level = op("Mul", op("Squeeze", mean, [0, 1]), data.number("alpha"))
    level = op("Add", level, data.number(data.spelling("k", "bias"), 1.0))
    return op("Div", x, op("Pow", level, data.number("beta")))
