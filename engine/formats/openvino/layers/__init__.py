"""The translation of each layer type. Importing this fills `TRANSLATIONS`."""

from voxloom.engine.formats.openvino.layers import (
    control,
    elementwise,
    movement,
    networks,
    norms,
    recurrent,
    state,
)
from voxloom.engine.formats.openvino.translation import TRANSLATIONS

__all__ = [
    "TRANSLATIONS",
    "control",
    "elementwise",
    "movement",
    "networks",
    "norms",
    "recurrent",
    "state",
]
