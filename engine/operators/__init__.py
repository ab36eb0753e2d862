"""ONNX's operators, lowered to the builder's operations. TFLite and OpenVINO translate into them.

Importing this package fills `call.LOWERINGS`.
"""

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
