"""The translation of each layer type. Importing this fills `translation.TRANSLATIONS`."""

from voxloom.engine.formats.openvino.layers import (  # noqa: F401
    arithmetic,
    control,
    movement,
    networks,
    renamed,
    state,
)
