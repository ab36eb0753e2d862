"""This emits the operators of a formula as vector code.

The functions are range reductions and polynomials, good to a few units in the last place. They
use only IEEE arithmetic, so a lane's result is the same in a vector of any width.
"""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from voxloom.engine.codegen.ir import F32, I32, TYPES, Value
from voxloom.engine.graph import piecewise
from voxloom.engine.graph.formula import INT16_MAX, Formula

_ROUNDER = 1.5 * 2**23  # Adding this rounds a small float, and leaves the integer in its low bits.
_SIGN = -(1 << 31)
_LN2 = (355 / 512, math.log(2) - 355 / 512)  # A short first part makes n * ln 2 exact.
# Fits of least relative error within ln 2 / 2 of zero: 9e-8 for exp(r), and 1e-8 for exp(r) - 1,
# which is r + r^2 times the second.
_EXP = (1, 0.999999702, 0.499991506, 0.166676372, 0.0418979786, 0.00829030667)
_EXP_LESS_ONE = (0.499999982, 0.166665436, 0.0416671999, 0.00836652103, 0.0013882522)
# This fits log(1 + t) / t between 0 and 1, with a relative error of 2e-7.
_LOG = (
    0.999999806,
    -0.499974055,
    0.332754806,
    -0.244954662,
    0.177452481,
    -0.107681779,
    0.0440896621,
    -0.00853921305,
)
_PI = (201 / 64, 2029 / 2**21, math.pi - 201 / 64 - 2029 / 2**21)


def compute(formula: Formula, inputs: Sequence[Value]) -> Value:
    """Apply a formula to vectors. Inputs and result are typed as floats, whatever they hold."""
    first, values = inputs[0], list[Value]()
    for term in formula:
        kind = TYPES[term.dtype].times(first.type.lanes)
        if term.op == "input":
            values.append(inputs[int(term.value)].bits_as(kind))
        elif term.op == "number":
            values.append(first.function.constant(kind, term.value))
        else:
            operands = [values[arg] for arg in term.args]
            values.append(OPERATORS[term.op](*operands, *filter(None, [term.table])))
    return values[-1].bits_as(F32)


def activated(y: Value, activation: Formula | None) -> Value:
    return compute(activation, [y]) if activation else y


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate by Horner's rule. The constant term is the first coefficient."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _clip(x: Value, low: float, high: float) -> Value:
    return x.like(high).min(x.like(low).max(x))  # in this order a NaN stays


def _with_sign_of(magnitude: Value, x: Value) -> Value:
    return (magnitude.bits_as(I32) ^ (x.bits_as(I32) & _SIGN)).bits_as(F32)


def _reduce(x: Value, period: Sequence[float]) -> tuple[Value, Value]:
    """Give n and r such that x = n * sum(period) + r, with r as small as can be."""
    shifted = x.multiply_add(1 / sum(period), _ROUNDER)
    n = shifted - _ROUNDER
    for part in period:
        x = n.multiply_add(-part, x)
    return shifted.bits_as(I32) - x.like(_ROUNDER).bits_as(I32), x


def _power_of_two(n: Value) -> Value:
    return ((n + 127) << 23).bits_as(F32)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """Give n and m such that exp(x) = 2^n * (1 + m)."""
    n, r = _reduce(x, _LN2)
    return n, (r * r).multiply_add(_polynomial(r, _EXP_LESS_ONE), r)


def exp(x: Value) -> Value:
    n, m = _exp_parts(_clip(x, -104, 89))
    half = n >> 1  # in two factors, since 2^n may be out of range when the result is not
    return (m + 1) * _power_of_two(half) * _power_of_two(n - half)


def sigmoid(x: Value) -> Value:
    n, r = _reduce(_clip(x, -88, 87), _LN2)
    falling = [(-1) ** k * coefficient for k, coefficient in enumerate(_EXP)]
    return 1 / _polynomial(r, falling).multiply_add(_power_of_two(0 - n), 1)


def softplus(x: Value) -> Value:
    n, r = _reduce(x.like(-88).max(-abs(x)), _LN2)
    t = _polynomial(r, _EXP) * _power_of_two(n)
    return t.multiply_add(_polynomial(t, _LOG), x.like(0).max(x))


def tanh(x: Value) -> Value:
    n, m = _exp_parts(x.like(20).min(abs(x) * 2))
    scale = _power_of_two(n)
    grown = m.multiply_add(scale, scale - 1)  # exp(2|x|) - 1, without cancellation near 0
    return _with_sign_of(grown / (grown + 2), x)


def log(x: Value) -> Value:
    # x = 2^n * m, with m between sqrt(1/2) and sqrt(2); log m = 2 atanh((m - 1) / (m + 1)).
    bits = x.bits_as(I32)
    exponent = (bits - x.like(math.sqrt(0.5)).bits_as(I32)) >> 23
    m = (bits - (exponent << 23)).bits_as(F32)
    s = (m - 1) / (m + 1)
    n = exponent.convert("sitofp", F32)
    rest = s * _polynomial(s * s, [2 / k for k in range(1, 10, 2)])
    result = n.multiply_add(_LN2[0], n.multiply_add(_LN2[1], rest))
    edge = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, edge)


def erf(x: Value) -> Value:
    scale = 2 / math.sqrt(math.pi)
    series = [(-1) ** k * scale / math.factorial(k) / (2 * k + 1) for k in range(7)]
    near = x * _polynomial(x * x, series)
    # Abramowitz and Stegun's formula 7.1.26, whose error is 1.5e-7.
    t = 1 / abs(x).multiply_add(0.3275911, 1)
    tail = _polynomial(t, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    return (abs(x) < 0.6).select(near, _with_sign_of(1 - tail * exp(-(x * x)), x))


def _sinusoid(x: Value, first: int) -> Value:
    """Give sin (first = 1) or cos (first = 0), by its series about the nearest multiple of pi."""
    n, r = _reduce(x, _PI)
    series = _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + first) for k in range(7)])
    result = ((series * r if first else series).bits_as(I32) ^ (n << 31)).bits_as(F32)
    return (abs(x) < 2**22).select(result, math.nan)  # past this, floats are too coarse


def atan(x: Value) -> Value:
    a = abs(x)
    far, middle = a > math.tan(3 * math.pi / 8), a > math.tan(math.pi / 8)
    t = far.select(-1, middle.select(a - 1, a)) / far.select(a, middle.select(a + 1, 1))
    base = far.select(math.pi / 2, middle.select(math.pi / 4, 0))
    series = _polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(9)])
    return _with_sign_of(t.multiply_add(series, base), x)


def nearest(x: Value) -> Value:
    """Round half to even. The intrinsic would be a library call on the oldest CPUs."""
    a = abs(x)
    return (a < 2**23).select(_with_sign_of(a + 2**23 - 2**23, x), x)


def floor(x: Value) -> Value:
    whole = nearest(x)
    return (whole > x).select(whole - 1, whole)


def to_int16(x: Value) -> Value:
    return nearest_integer(x.max(-INT16_MAX).min(INT16_MAX))


def nearest_integer(x: Value) -> Value:
    return (x + _ROUNDER).bits_as(I32) - x.like(_ROUNDER).bits_as(I32)


def look_up(x: Value, table: bytes) -> Value:
    """Do as `piecewise.evaluate` does. One gather fetches a knot and the rise to the next."""
    knots = piecewise.knots(table)
    entries = x.function.table(I32, (knots[:-1] | np.diff(knots) << 16).tolist())
    position = nearest_integer((abs(x) * piecewise.STEPS_PER_UNIT).min(piecewise.LAST_STEP))
    entry = entries.at((position >> piecewise.CELL_BITS) * 4).load(position.type)
    cell = 1 << piecewise.CELL_BITS
    rise = ((entry >> 16) * (position & (cell - 1)) + cell // 2) >> piecewise.CELL_BITS
    y = ((entry & 0xFFFF) + rise).convert("sitofp", F32) * (1 / piecewise.ONE)
    return x.equals(x).select(_with_sign_of(y, x), x)


OPERATORS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rem": lambda a, b: a % b.max(1),  # a division by 0 would stop the process
    "min": Value.min,
    "max": Value.max,
    "less": lambda a, b: (a < b).select(1, 0),
    "less_equal": lambda a, b: (a <= b).select(1, 0),
    "equal": lambda a, b: a.equals(b).select(1, 0),
    "where": lambda test, a, b: test.differs(0).select(a, b),
    "neg": operator.neg,
    "abs": abs,
    "floor": floor,
    "round": nearest,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": exp,
    "log": log,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "softplus": softplus,
    "erf": erf,
    "sin": lambda x: _sinusoid(x, 1),
    "cos": lambda x: _sinusoid(x, 0),
    "atan": atan,
    "to_int16": to_int16,
    "pair": lambda low, high: (low & 0xFFFF) | (high << 16),
    "bytes": lambda low, high: (low & 0xFF) | (high << 24 >> 16),
    "piecewise": look_up,
}
