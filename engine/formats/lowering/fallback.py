"""Unknown operators for which the user has registered a function."""

import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats import custom
from voxloom.engine.operators.body import Op
from voxloom.engine.operators.call import Call, Value


def registered_type(op: Op) -> str | None:
    """An operator is registered with its domain, or without."""
    return next(filter(custom.is_registered, (op.type, op.type.rpartition(".")[2])), None)


def lower(call: Call) -> list[Value]:
    op = call.op
    if op.bodies:
        raise ModelError("an operator with a body cannot run in Python")
    weights = {key: x for key, x in op.attributes.items() if isinstance(x, np.ndarray)}
    plain = {key: x for key, x in op.attributes.items() if key not in weights}
    layer = custom.CustomLayer(
        type=registered_type(op) or op.type, name=op.name, attributes=plain, weights=weights
    )
    given = max((n + 1 for n in range(len(call.inputs)) if call.has(n)), default=0)
    return custom.lower(call.b, layer, [call[n] for n in range(given)], len(op.outputs))
