"""Operators on integers, as float operators between a dequantisation and a quantisation."""

from dataclasses import replace

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.onnx.shrunk.rewriter import MS, Site, expands

_PRODUCTS = {"MatMulInteger", "ConvInteger", MS + "MatMulIntegerToFloat"}


def _centred(site: Site, x: str, zero: str, axis: int = -1) -> str:
    return x if x in site.rewriter.unrounded else site("DequantizeLinear", x, 1, zero, axis=axis)


def _operand(site: Site, first: int, axis: int = -1) -> str:
    """From three inputs in a row: the integers, their scale and their zero point."""
    return site("DequantizeLinear", site[first], site[first + 1], site[first + 2], axis=axis)


def _result(site: Site, y: str, scale: int) -> str:
    if not site[scale + 1]:
        raise ModelError("its result has no zero point, so its type is not known")
    return site("QuantizeLinear", y, site[scale], site[scale + 1])


@expands(MS + "QuantizeLinear", MS + "DequantizeLinear")
def _standard(site: Site) -> str:
    return site(site.op.type.removeprefix(MS), *site.op.inputs, **site.op.attributes)


@expands("DynamicQuantizeLinear")
def _unrounded(site: Site) -> list[str]:
    """Where the integers only enter products that are scaled back, x serves, with a scale of 1."""
    integers, scale, zero = (site.rewriter.readers.get(name, set()) for name in site.op.outputs)
    if not (integers == zero and integers <= _PRODUCTS and scale and scale <= {"Mul", *_PRODUCTS}):
        return []
    site.rewriter.unrounded.add(site.op.outputs[0])
    return [site[0], site("Identity", 1.0), site("Identity", 0)]


@expands("MatMulInteger")
def _matmul_integer(site: Site) -> str:
    return site("MatMul", _centred(site, site[0], site[2], -2), _centred(site, site[1], site[3]))


@expands("ConvInteger")
def _conv_integer(site: Site) -> str:
    x, weights = _centred(site, site[0], site[2]), _centred(site, site[1], site[3], 0)
    return site("Conv", x, weights, **site.op.attributes)


@expands(MS + "MatMulIntegerToFloat")
def _matmul_to_float(site: Site) -> str:
    product = site("MatMulInteger", site[0], site[1], site[4], site[5])
    return site.plus(site("Mul", product, site("Mul", site[2], site[3])), 6)


@expands(MS + "DynamicQuantizeMatMul")
def _dynamic_matmul(site: Site) -> str:
    return site.plus(site("MatMul", site[0], _operand(site, 1)), 4)


@expands(MS + "DynamicQuantizeLSTM")
def _dynamic_lstm(site: Site) -> list[str]:
    def weights(position: int, scale: int) -> str:
        grid = (site("Reshape", site[n], [0, 1, -1]) for n in (scale, scale + 1))
        return site("Transpose", site("DequantizeLinear", site[position], *grid), perm=[0, 2, 1])

    inputs = site[0], weights(1, 8), weights(2, 10), *site.op.inputs[3:8]
    outputs = [site.rewriter.fresh(name) for name in site.op.outputs]
    site.rewriter.add(replace(site.op, type="LSTM", inputs=inputs, outputs=tuple(outputs)))
    return outputs


@expands("QLinearMatMul")
def _matmul(site: Site) -> str:
    return _result(site, site("MatMul", _operand(site, 0, -2), _operand(site, 3)), 6)


def _bias(site: Site, position: int) -> str:
    """It counts in the product of the two operands' scales."""
    scale = site("Mul", site[1], site[4])
    return site[position] and site("DequantizeLinear", site[position], scale, axis=-1)


@expands("QLinearConv", MS + "QLinearConv")
def _conv(site: Site) -> str:
    y = site("Conv", _operand(site, 0), _operand(site, 3, 0), _bias(site, 8), **site.op.attributes)
    return _result(site, y, 6)


@expands(MS + "QGemm")
def _gemm(site: Site) -> str:
    x, weights = _operand(site, 0), _operand(site, 3, 0 if site.get("transB") else 1)
    y = site("Gemm", x, weights, _bias(site, 6), **site.op.attributes, beta=site.get("alpha", 1.0))
    return _result(site, y, 7) if site[7] else y


# The operators whose inputs are operands, and then the scale and zero point of the result.
_OPERANDS = {"Add": 2, "Mul": 2, "LeakyRelu": 1, "Sigmoid": 1, "Softmax": 1}
_OPERANDS |= {"AveragePool": 1, "GlobalAveragePool": 1}


@expands(*(f"{MS}QLinear{kind}" for kind in _OPERANDS))
def _linear(site: Site) -> str:
    kind = site.op.type.removeprefix(MS + "QLinear")
    end = 3 * _OPERANDS[kind]
    operands = (_operand(site, first) for first in range(0, end, 3))
    return _result(site, site(kind, *operands, **site.op.attributes), end)


@expands(MS + "QLinearWhere")
def _where(site: Site) -> str:
    return _result(site, site("Where", site[0], _operand(site, 1), _operand(site, 4)), 7)


@expands(MS + "QLinearConcat")
def _concat(site: Site) -> str:
    parts = (_operand(site, first) for first in range(2, len(site.op.inputs), 3))
    return _result(site, site("Concat", *parts, **site.op.attributes), 0)
