"""Formulas: the scalar programs of element-wise nodes, and what each operator means."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from voxloom.engine.graph import piecewise
from voxloom.engine.graph.cells import Array

FLOAT = "float32"
INT = "int32"
INT16_MAX = 32767


class Term(NamedTuple):
    """One line of a formula: an input, a number, or an operator on earlier lines."""

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    value: float = 0  # an "input"'s position, or a "number"'s value
    table: bytes = b""  # the knots of a "piecewise"


Formula = tuple[Term, ...]  # the last term is the result


class Operator(NamedTuple):
    arity: int
    meaning: Callable[..., Any]  # on float64 arrays, which hold both types exactly
    types: tuple[str, ...] = (FLOAT,)  # that the operands may have
    result: str | None = None  # None: the type of the last operand


_BOTH = (FLOAT, INT)

# Truth values are 0.0 and 1.0. `min` and `max` give their second operand when either is NaN, as
# the hardware does, so `max(0, x)` lets a NaN through to the check that fails its stream.
OPERATORS = {
    "add": Operator(2, np.add, _BOTH),
    "sub": Operator(2, np.subtract, _BOTH),
    "mul": Operator(2, np.multiply, _BOTH),
    "div": Operator(2, np.divide),
    "rem": Operator(2, lambda a, b: np.fmod(a, np.maximum(b, 1)), (INT,)),
    "min": Operator(2, lambda a, b: np.where(a < b, a, b), _BOTH),
    "max": Operator(2, lambda a, b: np.where(a > b, a, b), _BOTH),
    "less": Operator(2, np.less, _BOTH, FLOAT),
    "less_equal": Operator(2, np.less_equal, _BOTH, FLOAT),
    "equal": Operator(2, np.equal, _BOTH, FLOAT),
    "where": Operator(3, lambda test, a, b: np.where(test != 0, a, b), _BOTH),
    "neg": Operator(1, np.negative),
    "abs": Operator(1, np.abs),
    "floor": Operator(1, np.floor),
    "round": Operator(1, np.rint),
    "sqrt": Operator(1, np.sqrt),
    "exp": Operator(1, np.exp),
    "log": Operator(1, np.log),
    "tanh": Operator(1, np.tanh),
    "sigmoid": Operator(1, lambda x: 1 / (1 + np.exp(-x))),
    "softplus": Operator(1, lambda x: np.logaddexp(0, x)),
    "erf": Operator(1, np.vectorize(math.erf, otypes=[float])),
    "sin": Operator(1, np.sin),
    "cos": Operator(1, np.cos),
    "atan": Operator(1, np.arctan),
    # Fixed point. An int16 is held in an int32, alone or paired with another, and may be two int8.
    "to_int16": Operator(
        1, lambda x: np.rint(np.fmin(np.fmax(x, -INT16_MAX), INT16_MAX)), result=INT
    ),
    "pair": Operator(2, lambda low, high: low % 2**16 + high.astype(np.int16) * 2.0**16, (INT,)),
    "bytes": Operator(2, lambda low, high: low % 256 + high.astype(np.int8) * 256.0, (INT,)),
    "piecewise": Operator(1, piecewise.evaluate),
}
REDUCERS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def result_type(op: str, operands: Sequence[str]) -> str:
    """The type of `op` on operands of these types. Raises TypeError if they do not fit."""
    operator = OPERATORS.get(op)
    if operator is None or len(operands) != operator.arity:
        raise TypeError(f"there is no operator {op!r} of {len(operands)} operands")
    alike = operands[1:] if op == "where" else operands
    if len(set(alike)) != 1 or not set(operands) <= set(operator.types):
        raise TypeError(f"{op!r} does not take {', '.join(operands)}")
    return operator.result or operands[-1]


def rounded(values: Array, dtype: str) -> Array:
    """float64 values, rounded to those that `dtype` can hold."""
    return np.asarray(values).astype(dtype).astype(np.float64)


def evaluate(formula: Formula, inputs: Sequence[Array]) -> Array:
    values: list[Array] = []
    for term in formula:
        if term.op == "input":
            values.append(inputs[int(term.value)])
        elif term.op == "number":
            values.append(np.asarray(term.value, np.float64))
        else:
            operands = [values[arg] for arg in term.args]
            exact = OPERATORS[term.op].meaning(*operands, *filter(None, [term.table]))
            values.append(rounded(exact, term.dtype))
    return values[-1]
