"""Networks with no state, which a search calls many times a frame on a few rows."""

import math

import numpy as np

from voxloom.engine.backend import State
from voxloom.engine.graph.cells import Array
from voxloom.engine.runtime.arguments import FLOAT32, InputChecker
from voxloom.engine.runtime.runnable import Runnable


class Function:
    """Takes and gives flat rows, in the order of the ports. It is for one thread at a time."""

    def __init__(self, model: Runnable, batch: int, backend: str = "native") -> None:
        chosen = model.backend(backend)
        chosen.prepare(batch)
        self._execute, self._state = chosen.execute, State(model.graph, chosen.rings, batch)
        self._checker = InputChecker(model.inputs, {})
        self._widths = [*map(math.prod, model.outputs.values())]
        self._slots = slots = np.arange(batch)
        self._one_each = slots, np.ones_like(slots), np.empty_like(slots)
        self._state.reset(slots)

    def __call__(self, *inputs: Array) -> list[Array]:
        """A row that meets NaN or infinity gives NaN."""
        count, batch = len(inputs[0]), len(self._slots)
        if count > batch:
            blocks = (self(*[x[at : at + batch] for x in inputs]) for at in range(0, count, batch))
            return [*map(np.concatenate, zip(*blocks, strict=True))]
        rows = self._checker.checked(dict(zip(self._checker.shapes, inputs, strict=True)), count)
        outputs = [np.empty((count, width), FLOAT32) for width in self._widths]
        if self._execute((self._state, rows, outputs, self._slots[:count], *self._one_each)):
            for output in outputs:
                output[self._state.failed[:count]] = np.nan
            self._state.reset(self._slots)
        return outputs
