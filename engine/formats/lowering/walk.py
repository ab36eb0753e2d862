"""Lowering a body op by op, folding whatever is constant."""

from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from voxloom.engine.errors import ModelError, blame
from voxloom.engine.formats import custom
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Shape
from voxloom.engine.operators.body import AttributeReference, Body, Op, ParsedModel, every_op
from voxloom.engine.operators.call import LOWERINGS, Call, Macro, Value, Whole, as_list, is_whole

MAX_OPS = 200_000  # with loops unrolled
MAX_DEPTH = 32  # of bodies and functions inside one another
MAX_BYTES = 1 << 30  # of the constants and cells that are worked out on the way

# The input whose type the result has, where that is not the first. None: the lowering says.
_TYPED_BY: dict[str, int | None] = {
    "Where": 1,
    "OneHot": 2,
    **dict.fromkeys(["Cast", "CastLike", "DequantizeLinear", "If", "Loop", "Scan"]),
}

Scope = ChainMap[str, Any]


@contextmanager
def blame_op(op: Op) -> Iterator[None]:
    """Name the op in any fault. NumPy and Python raise their own errors for operands that clash."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{op}: {error}") from error.__cause__
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise ModelError(f"{op}: its inputs and attributes do not fit: {error}") from error


def check_support(source: ParsedModel, ops: Sequence[Op]) -> None:
    """Refuse all unknown operators at once. Those in branches alone wait until one is taken."""

    def unknown(op: Op) -> bool:
        known = isinstance(op, Macro) or op.type in LOWERINGS or op.type in source.functions
        return not known and not _registered_type(op)

    if any(map(unknown, ops)):
        called = [op for function in source.functions.values() for op in function.body.ops]
        first: dict[str, str] = {}
        for op in filter(unknown, every_op([*ops, *called])):
            first.setdefault(op.type, op.name)
        listed = [f"{kind} (node {first[kind]!r})" for kind in sorted(first)]
        raise custom.unsupported("operator", listed)


class Walk:
    def __init__(self, source: ParsedModel) -> None:
        self.b = Builder()
        self.source = source
        self.rounds = Counter[str]()  # how often each op has run a body
        self._ops = 0
        self._bytes = 0
        self._depth = 0

    def declare(self, shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
        """Add an input node for each shape. Which of them are states is known only afterwards."""
        fed = {}
        for info in self.source.body.inputs:
            if info.name in shapes:
                with blame(f"input {info.name!r}"):
                    x = self.b.input(info.name, shapes[info.name])
                fed[info.name] = x if info.dtype == np.float32 else Whole(self.b, x.cells)
        return fed

    def main(self, inputs: Mapping[str, Any], outputs: Sequence[str]) -> dict[str, Any]:
        """Lower the main graph, and return the values of these outputs or inner tensors."""
        body = self.source.body
        with np.errstate(all="ignore"):
            values = self._run(body, ChainMap({**body.weights, **inputs}), outputs, {})
        return dict(zip(outputs, values, strict=True))

    def lower(self, call: Call) -> list[Any]:
        results = as_list(LOWERINGS.get(call.type, _in_python)(call))
        return [self._settled(call, value) for value in results]

    def _settled(self, call: Call, value: Any) -> Any:
        """Give a result its type in ONNX, and make it an array if it is constant."""
        if isinstance(value, Tensor):
            position = _TYPED_BY.get(call.type, 0 if call.type in LOWERINGS else None)
            whole = is_whole(value) or (position is not None and is_whole(call[position]))
            known = self.b.known(value.cells)
            if known is None:
                value = (Whole if whole else Tensor)(self.b, value.cells)
            else:
                value = known.astype(np.int64 if whole else np.float32)
        elif isinstance(value, np.ndarray | np.generic):
            value = np.asarray(value)
            value = value.astype(np.float32, copy=False) if value.dtype.kind == "f" else value
        else:
            return value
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
            with blame_op(op), self.b.layer(op.name):
                results = self._apply(_bound(op, given), scope, given)
                if any(op.outputs[len(results) :]):
                    raise ModelError(f"only its first {len(results)} output(s) are supported")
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

        call = Call(self.b, op, self.source.opset, inputs, run, self.lower)
        return op.expand(call) if isinstance(op, Macro) else self.lower(call)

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
    links = {key: x.name for key, x in op.attributes.items() if isinstance(x, AttributeReference)}
    if not links:
        return op
    return replace(op, attributes=op.attributes | {key: given.get(x) for key, x in links.items()})


def _registered_type(op: Op) -> str | None:
    """An operator is registered with its domain, or without."""
    return next(filter(custom.is_registered, (op.type, op.type.rpartition(".")[2])), None)


def _in_python(call: Call) -> list[Value]:
    """Lower an unknown operator to the function that the user has registered for it."""
    op = call.op
    if op.bodies:
        raise ModelError("an operator with a body cannot run in Python")
    weights = {key: x for key, x in op.attributes.items() if isinstance(x, np.ndarray)}
    plain = {key: x for key, x in op.attributes.items() if key not in weights}
    kind = _registered_type(op) or op.type
    layer = custom.CustomLayer(type=kind, name=op.name, attributes=plain, weights=weights)
    given = max((n + 1 for n in range(len(call.inputs)) if call.has(n)), default=0)
    return custom.lower(call.b, layer, [call[n] for n in range(given)], len(op.outputs))
