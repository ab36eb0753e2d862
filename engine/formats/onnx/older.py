"""The operators that opsets 7 to 10 wrote differently, put into the forms of opset 11.

Those that are not here only gained types, optional attributes and negative indices.
"""

from dataclasses import replace
from typing import Any

from voxloom.engine.errors import ModelError
from voxloom.engine.operators.body import Op

_RENAMED = {"Scatter": "ScatterElements", "Upsample": "Resize"}
# The attributes that became inputs, in their order.
_BECAME_INPUTS = {
    "Clip": ("min", "max"),
    "Pad": ("pads", "value"),
    "Slice": ("starts", "ends", "axes"),
    "Upsample": ("scales",),
}


def upgraded(op: Op, opset: int) -> list[Op]:
    """Return the ops that do what this one did in its opset."""
    if opset >= 11:
        return [op]
    if op.type == "Scan" and opset == 8:
        return _without_batch(op)
    constants: list[Op] = []
    inputs, attributes = list(op.inputs), dict(op.attributes)
    for name in _BECAME_INPUTS.get(op.type, ()) if len(inputs) == 1 else ():
        if (value := attributes.pop(name, None)) is not None:
            constants.append(_part(op, name, "Constant", value=value))
        inputs.append("" if value is None else constants[-1].outputs[0])
    kind = _RENAMED.get(op.type, op.type)
    if kind == "Resize":  # The standard left its rounding open, so this is ONNX Runtime's.
        inputs.insert(1, "")
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "simple"}
    return [*constants, Op(op.name, kind, tuple(inputs), op.outputs, attributes)]


def _without_batch(op: Op) -> list[Op]:
    """Opset 8 puts a batch axis first in all that a Scan takes and gives. Ours is 1 long."""
    if any(op.inputs[:1]):
        raise ModelError(f"{op}: lengths of sequences are not supported")
    given = enumerate(op.inputs[1:])
    before = [_part(op, f"input {n}", "Squeeze", x, axes=[0]) for n, x in given]
    results = tuple(f"{name}/unbatched" if name else "" for name in op.outputs)
    scan = replace(
        op,
        inputs=tuple(each.outputs[0] for each in before),
        outputs=results,
        attributes=op.attributes | {"scan_input_directions": op.attributes.get("directions")},
    )
    pairs = zip(results, op.outputs, strict=True)
    after = [Op(op.name, "Unsqueeze", (x,), (y,), {"axes": [0]}) for x, y in pairs if y]
    return [*before, scan, *after]


def _part(op: Op, role: str, kind: str, *inputs: str, **attributes: Any) -> Op:
    """Make an op that serves another. Its result is named for that one's, since ops share names."""
    return Op(op.name, kind, inputs, (f"{''.join(op.outputs)}/{role}",), attributes)
