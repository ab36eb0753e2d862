"""Quantised and optimised files, rewritten into the plain operators that they were made from.

The weights keep their rounding, but the activations lose theirs, so that the model can stream: a
range taken over a whole sequence would need the future. `quantize.dynamic` then rounds by the row.
"""

from collections.abc import Sequence
from dataclasses import replace

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.onnx.rewriter import MS, Rewriter, RewriteSite, expands
from voxloom.engine.formats.options import Options
from voxloom.engine.operators.body import ParsedModel
from voxloom.engine.operators.elementwise import FUNCTIONS


def restore(source: ParsedModel, options: Options) -> tuple[ParsedModel, set[str]]:
    """Return the plain model, and the names of the ops whose inputs the file rounds to 8 bits."""
    untimed = {port.name for port in source.body.inputs} - options.time.keys()
    rewriter = Rewriter(source.functions.keys(), untimed if options.time else None)
    functions = {}
    for kind, function in source.functions.items():
        own = Rewriter(source.functions.keys())
        functions[kind] = function._replace(body=own.body(function.body))
        rewriter.byte_layers |= own.byte_layers
    plain = source._replace(body=rewriter.body(source.body), functions=functions)
    return plain, rewriter.byte_layers


# The operators into which ONNX Runtime's optimiser fuses several are taken apart again.


def _activated(site: RewriteSite, y: str, parameters: Sequence[float | None]) -> str:
    kind = site.get("activation")
    if kind == "Clip":
        return site(kind, y, *parameters)
    if kind and kind not in FUNCTIONS:
        raise ModelError(f"activation {kind!r} is not supported")
    return site(kind, y, **dict(zip(FUNCTIONS[kind][1], parameters, strict=False))) if kind else y


@expands(MS + "FusedConv")
def _fused_conv(site: RewriteSite) -> str:
    y = site("Conv", site[0], site[1], site[2], **site.op.attributes)
    return _activated(site, site.plus(y, 3), site.get("activation_params", ()))


@expands(MS + "FusedGemm")
def _fused_gemm(site: RewriteSite) -> str:
    names = FUNCTIONS.get(site.get("activation"), (None, ()))[1]
    y = site("Gemm", *site.op.inputs, **site.op.attributes)
    return _activated(site, y, [site.get(f"activation_{name}") for name in names])


@expands(MS + "FusedMatMul", MS + "TransposeMatMul")
def _fused_matmul(site: RewriteSite) -> str:
    def term(side: str, first: str, last: str) -> str:
        if site.get(f"trans{side}"):
            first, last = last, first
        return f"{first}...{last}" if site.get(f"transBatch{side}") else f"...{first}{last}"

    terms = f"{term('A', 'i', 'j')},{term('B', 'j', 'k')}"
    kind = "MatMul" if terms == "...ij,...jk" else "Einsum"
    y = site(kind, site[0], site[1], equation=f"{terms}->...ik")
    return site("Mul", y, site.get("alpha", 1.0))


@expands(MS + "Gelu", MS + "BiasGelu", MS + "FastGelu")
def _gelu(site: RewriteSite) -> str:
    form = "tanh" if site.op.type.endswith("FastGelu") else "none"
    return site("Gelu", site.plus(site[0], 1), approximate=form)


@expands(MS + "QuickGelu")
def _quick_gelu(site: RewriteSite) -> str:
    return site("Swish", site[0], alpha=site.get("alpha", 1.702))


@expands("SimplifiedLayerNormalization")
def _rms_norm(site: RewriteSite) -> str:
    return site("RMSNormalization", site[0], site[1], **site.op.attributes)


@expands(MS + "SkipLayerNormalization", MS + "SkipSimplifiedLayerNormalization")
def _skip_norm(site: RewriteSite) -> list[str]:
    rms = "Simplified" in site.op.type
    total = site.plus(site.plus(site[0], 3 if rms else 4), 1)
    kind, shift = ("RMSNormalization", "") if rms else ("LayerNormalization", site[3])
    return [site(kind, total, site[2], shift, epsilon=site.get("epsilon", 1e-12)), "", "", total]


# An operator on integers becomes one on floats, between a dequantisation and a quantisation.

_PRODUCTS = {"MatMulInteger", "ConvInteger", MS + "MatMulIntegerToFloat"}


def _centred(site: RewriteSite, x: str, zero: str, axis: int = -1) -> str:
    return x if x in site.rewriter.unrounded else site("DequantizeLinear", x, 1, zero, axis=axis)


def _operand(site: RewriteSite, first: int, axis: int = -1) -> str:
    """Dequantise from three inputs in a row: the integers, their scale and their zero point."""
    return site("DequantizeLinear", site[first], site[first + 1], site[first + 2], axis=axis)


def _result(site: RewriteSite, y: str, scale: int) -> str:
    if not site[scale + 1]:
        raise ModelError("its result has no zero point, so its type is not known")
    return site("QuantizeLinear", y, site[scale], site[scale + 1])


@expands(MS + "QuantizeLinear", MS + "DequantizeLinear")
def _standard(site: RewriteSite) -> str:
    return site(site.op.type.removeprefix(MS), *site.op.inputs, **site.op.attributes)


@expands("DynamicQuantizeLinear")
def _unrounded(site: RewriteSite) -> list[str]:
    """Where the integers only enter products that are scaled back, x serves, with a scale of 1."""
    integers, scale, zero = (site.rewriter.readers.get(name, set()) for name in site.op.outputs)
    if not (integers == zero and integers <= _PRODUCTS and scale and scale <= {"Mul", *_PRODUCTS}):
        return []
    site.rewriter.unrounded.add(site.op.outputs[0])
    return [site[0], site("Identity", 1.0), site("Identity", 0)]


@expands("MatMulInteger")
def _matmul_integer(site: RewriteSite) -> str:
    return site("MatMul", _centred(site, site[0], site[2], -2), _centred(site, site[1], site[3]))


@expands("ConvInteger")
def _conv_integer(site: RewriteSite) -> str:
    x, weights = _centred(site, site[0], site[2]), _centred(site, site[1], site[3], 0)
    return site("Conv", x, weights, **site.op.attributes)


@expands(MS + "MatMulIntegerToFloat")
def _matmul_to_float(site: RewriteSite) -> str:
    product = site("MatMulInteger", site[0], site[1], site[4], site[5])
    return site.plus(site("Mul", product, site("Mul", site[2], site[3])), 6)


@expands(MS + "DynamicQuantizeMatMul")
def _dynamic_matmul(site: RewriteSite) -> str:
    return site.plus(site("MatMul", site[0], _operand(site, 1)), 4)


@expands(MS + "DynamicQuantizeLSTM")
def _dynamic_lstm(site: RewriteSite) -> list[str]:
    def weights(position: int, scale: int) -> str:
        grid = (site("Reshape", site[n], [0, 1, -1]) for n in (scale, scale + 1))
        return site("Transpose", site("DequantizeLinear", site[position], *grid), perm=[0, 2, 1])

    inputs = site[0], weights(1, 8), weights(2, 10), *site.op.inputs[3:8]
    outputs = [site.rewriter.fresh(name) for name in site.op.outputs]
    site.rewriter.add(replace(site.op, type="LSTM", inputs=inputs, outputs=tuple(outputs)))
    return outputs


@expands("QLinearMatMul")
def _matmul(site: RewriteSite) -> str:
    return _result(site, site("MatMul", _operand(site, 0, -2), _operand(site, 3)), 6)


def _bias(site: RewriteSite, position: int) -> str:
    """Dequantise a bias, whose scale is the product of the two operands' scales."""
    scale = site("Mul", site[1], site[4])
    return site[position] and site("DequantizeLinear", site[position], scale, axis=-1)


@expands("QLinearConv", MS + "QLinearConv")
def _conv(site: RewriteSite) -> str:
    y = site("Conv", _operand(site, 0), _operand(site, 3, 0), _bias(site, 8), **site.op.attributes)
    return _result(site, y, 6)


@expands(MS + "QGemm")
def _gemm(site: RewriteSite) -> str:
    x, weights = _operand(site, 0), _operand(site, 3, 0 if site.get("transB") else 1)
    y = site("Gemm", x, weights, _bias(site, 6), **site.op.attributes, beta=site.get("alpha", 1.0))
    return _result(site, y, 7) if site[7] else y


# The operators whose inputs are operands, and then the scale and zero point of the result.
_OPERANDS = {"Add": 2, "Mul": 2, "LeakyRelu": 1, "Sigmoid": 1, "Softmax": 1}
_OPERANDS |= {"AveragePool": 1, "GlobalAveragePool": 1}


@expands(*(f"{MS}QLinear{kind}" for kind in _OPERANDS))
def _linear(site: RewriteSite) -> str:
    kind = site.op.type.removeprefix(MS + "QLinear")
    end = 3 * _OPERANDS[kind]
    operands = (_operand(site, first) for first in range(0, end, 3))
    return _result(site, site(kind, *operands, **site.op.attributes), end)


@expands(MS + "QLinearWhere")
def _where(site: RewriteSite) -> str:
    return _result(site, site("Where", site[0], _operand(site, 1), _operand(site, 4)), 7)


@expands(MS + "QLinearConcat")
def _concat(site: RewriteSite) -> str:
    parts = (_operand(site, first) for first in range(2, len(site.op.inputs), 3))
    return _result(site, site("Concat", *parts, **site.op.attributes), 0)
