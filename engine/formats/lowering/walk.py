"""Lowering a body op by op, folding whatever is constant."""

from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from voxloom.engine import operators
from voxloom.engine.errors import ModelError
from voxloom.engine.formats.custom import unsupported
from voxloom.engine.formats.lowering import fallback
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.operators.body import Body, Op, ParsedModel, Reference, every_op
from voxloom.engine.operators.call import LOWERINGS, Call, Macro, Whole

MAX_OPS = 200_000  # with loops unrolled
MAX_DEPTH = 32  # of bodies and functions inside one another
MAX_BYTES = 1 << 30  # of the constants and cells that are worked out on the way

# How NumPy and Python complain of operands and attributes that do not fit together.
MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)

Scope = ChainMap[str, Any]


def check_support(source: ParsedModel, ops: Sequence[Op]) -> None:
    """Refuse all unknown operators at once. Those in branches alone wait until one is taken."""

    def unknown(op: Op) -> bool:
        known = isinstance(op, Macro) or op.type in LOWERINGS or op.type in source.functions
        return not known and not fallback.registered_type(op)

    if any(map(unknown, ops)):
        called = [op for function in source.functions.values() for op in function.body.ops]
        first: dict[str, str] = {}
        for op in filter(unknown, every_op([*ops, *called])):
            first.setdefault(op.type, op.name)
        raise unsupported("operator", [f"{kind} (node {first[kind]!r})" for kind in sorted(first)])


class Walk:
    def __init__(self, source: ParsedModel) -> None:
        self.b = Builder()
        self.source = source
        self.rounds = Counter[str]()  # how often each op has run a body
        self._ops = 0
        self._bytes = 0
        self._depth = 0

    def main(self, inputs: Mapping[str, Any], outputs: Sequence[str]) -> dict[str, Any]:
        """The values of these outputs or inner tensors of the main graph."""
        body = self.source.body
        with np.errstate(all="ignore"):
            values = self._run(body, ChainMap({**body.weights, **inputs}), outputs, {})
        return dict(zip(outputs, values, strict=True))

    def lower(self, call: Call) -> list[Any]:
        result = LOWERINGS.get(call.op.type, fallback.lower)(call)
        results = result if isinstance(result, list) else [result]
        return [self.settled(call, value) for value in results]

    def settled(self, call: Call, value: Any) -> Any:
        """A result in its standard form: an array if it is constant."""
        if not isinstance(value, Tensor | np.ndarray | np.generic):
            return value
        if isinstance(value, Tensor):
            whole = operators.gives_whole(call, value)
            known = self.b.known(value.cells)
            if known is None:
                value = (Whole if whole else Tensor)(self.b, value.cells)
            else:
                value = known.astype(np.int64 if whole else np.float32)
        else:
            value = np.asarray(value)
            value = value.astype(np.float32, copy=False) if value.dtype.kind == "f" else value
        array = value.cells if isinstance(value, Tensor) else value
        self._bytes += array.nbytes if call.inputs else 0
        if self._bytes > MAX_BYTES:
            raise ModelError("the model is too large: its tensors come to more than 1 GiB")
        return value

    def _run(
        self, body: Body, scope: Scope, outputs: Sequence[str], given: Mapping[str, Any]
    ) -> list[Any]:
        """`given` holds the attributes of the function that the body is part of."""
        ops = body.needed(outputs)
        check_support(self.source, ops)
        for op in ops:
            try:
                with self.b.layer(op.name):
                    results = self._apply(_bound(op, given), scope, given)
                if any(op.outputs[len(results) :]):
                    raise ModelError(f"only its first {len(results)} output(s) are supported")
            except ModelError as error:
                raise ModelError(f"{op}: {error}") from error.__cause__
            except MISFITS as error:
                raise ModelError(f"{op}: its inputs and attributes do not fit: {error}") from error
            scope.update(zip(op.outputs, results, strict=False))
        return [_find(scope, name) for name in outputs]

    def _apply(self, op: Op, scope: Scope, given: Mapping[str, Any]) -> list[Any]:
        self._count()
        inputs = [_find(scope, name) if name else None for name in op.inputs]
        if op.type in self.source.functions:
            body, defaults = self.source.functions[op.type]
            inputs += [None] * (len(body.inputs) - len(inputs))
            return self._enter(body, inputs, ChainMap(), {**defaults, **op.attributes})

        def run(body: Body, values: Sequence[Any]) -> list[Any]:
            self._count()
            self.rounds[str(op)] += 1
            return self._enter(body, values, scope, given)

        call = Call(self.b, op, self.source.opset, inputs, run)
        return op.expand(call, self.lower) if isinstance(op, Macro) else self.lower(call)

    def _count(self) -> None:
        self._ops += 1
        if self._ops > MAX_OPS:
            raise ModelError(f"the model is too large: it unrolls to over {MAX_OPS:,} nodes")

    def _enter(
        self, body: Body, values: Sequence[Any], outer: Scope, given: Mapping[str, Any]
    ) -> list[Any]:
        if len(values) != len(body.inputs):
            raise ModelError(f"its body takes {len(body.inputs)} inputs, not {len(values)}")
        if self._depth >= MAX_DEPTH:
            raise ModelError(f"bodies and functions are nested more than {MAX_DEPTH} deep")
        own = {port.name: value for port, value in zip(body.inputs, values, strict=True)}
        self._depth += 1
        try:
            return self._run(body, outer.new_child({**body.weights, **own}), body.outputs, given)
        finally:
            self._depth -= 1


def _find(scope: Scope, name: str) -> Any:
    if name not in scope:
        raise ModelError(f"nothing in the model makes the tensor {name!r}")
    return scope[name]


def _bound(op: Op, given: Mapping[str, Any]) -> Op:
    links = {key: x.name for key, x in op.attributes.items() if isinstance(x, Reference)}
    if not links:
        return op
    return replace(op, attributes=op.attributes | {key: given.get(x) for key, x in links.items()})
