"""Components that a user has written in Python."""

import numpy as np

from voxloom.engine.formats import custom
from voxloom.engine.formats.kaldi.reader import Number
from voxloom.engine.formats.kaldi.record import Record, Value
from voxloom.engine.graph.builder import Tensor

_SMALLEST = float(np.finfo(np.float32).tiny)


def call(record: Record, name: str, x: Tensor, outputs: int) -> Tensor:
    """Run the user's function. Numbers and flags become its attributes, and arrays its weights."""
    attributes, weights = {}, {}
    for tag, values in record.fields.items():
        if plain := [_plain(value) for value in values if not isinstance(value, np.ndarray)]:
            attributes[tag.strip("<>")] = plain[0] if len(plain) == 1 else plain
        elif values:
            weights[tag.strip("<>")] = np.asarray(values[0])
    weights |= {str(position): array for position, array in enumerate(record.arrays)}
    layer = custom.CustomLayer(
        type=record.kind, name=name, attributes=attributes, weights=weights, shapes=((outputs,),)
    )
    return x.builder.tensor(custom.lower(x.builder, layer, [x], 1)[0])


def _plain(value: Value) -> object:
    """In a binary file, a small whole number read as a real one is denormal or NaN."""
    if isinstance(value, Number):
        return value.real if _SMALLEST <= abs(value.real) < np.inf else value.whole
    return value
