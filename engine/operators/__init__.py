"""The lowering of each ONNX operator. Importing this fills `call.LOWERINGS`."""

from voxloom.engine.graph.builder import Tensor
from voxloom.engine.operators import (  # noqa: F401
    control,
    elementwise,
    movement,
    networks,
    quantised,
    recurrent,
    reductions,
    resize,
    spectral,
)
from voxloom.engine.operators.call import LOWERINGS, Call, Whole, is_whole

# The input whose type the result has, where that is not the first. None: the lowering says.
_TYPED_BY: dict[str, int | None] = {
    "Where": 1,
    "OneHot": 2,
    **dict.fromkeys(["Cast", "CastLike", "DequantizeLinear", "If", "Loop", "Scan"]),
}


def gives_whole(call: Call, result: Tensor) -> bool:
    """Whether a result has an integer or boolean type in ONNX."""
    position = _TYPED_BY.get(call.op.type, 0 if call.op.type in LOWERINGS else None)
    return isinstance(result, Whole) or (position is not None and is_whole(call[position]))
