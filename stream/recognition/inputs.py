"""From features to the inputs of an acoustic model: its own normalisation, and i-vectors."""

import math
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from voxloom.engine import Model
from voxloom.engine.formats.kaldi.nnet3.schedule import IVECTOR
from voxloom.engine.graph.cells import Array
from voxloom.stream.recognition import extractor, normalising
from voxloom.stream.recognition.normalising import Normaliser
from voxloom.stream.recognition.settings import Search

_VOICED = 64  # the rows of which a search can tell whether they are silence


class Inputs:
    """What the network is given for a stream's features. Raises ValueError on a misfit."""

    def __init__(
        self, settings: Search, network: Model, width: int, locate: Callable[[str], Path]
    ) -> None:
        ports = {name: math.prod(shape) for name, shape in network.inputs.items()}
        self._port, fields = next(iter(ports)), list[tuple[str, np.dtype]]()
        self._cmvn = self._ivectors = None
        made = {self._port: width}
        if settings.online_cmvn:
            self._cmvn = Normaliser.read(locate(settings.online_cmvn), normalising.Options(), width)
            fields += [("cmvn", self._cmvn.state())]
        if settings.ivector and IVECTOR in ports:
            self._ivectors = cmvn, ivectors = extractor.read(settings.ivector, locate, width)
            self._skips_silence, self._stride = settings.ivector.skip_silence, network.stride
            revisable = _VOICED * network.stride + network.lookahead if self._skips_silence else 0
            self._ages = np.arange(max(revisable, ivectors.period + ivectors.right))
            fields += [
                ("ivector_cmvn", cmvn.state()),
                ("ivector", ivectors.state(width, revisable)),
            ]
            made[IVECTOR] = ivectors.size
        elif IVECTOR in ports:
            raise ValueError("the network takes i-vectors, but there is no extractor for them")
        if ports != made:
            raise ValueError(f"the network takes inputs of sizes {ports}, but is given {made}")
        self._shapes, self._state = network.inputs, np.dtype(fields, align=True)

    def blank(self) -> Array:
        """A new stream's state."""
        return np.zeros(1, self._state)

    def room(self, frames: int) -> int:
        """How many more a stream may take after so many, before it must `adapt`."""
        return self._ivectors[1].until_due(frames) if self._ivectors else sys.maxsize

    def adapt(self, state: Array, frames: int, rows: int, voiced: int) -> None:
        """Renew the i-vector. `voiced` has a bit for each of the latest of the `rows` searched."""
        if not self._ivectors:
            return
        weights = np.ones(len(self._ages), np.float32)
        if self._skips_silence:  # frames that the search has yet to see are like its latest
            back = np.maximum(rows - 1 - (frames - 1 - self._ages) // self._stride, 0)
            weights = (voiced >> back[back < _VOICED] & 1).astype(np.float32)
        self._ivectors[1].estimate(state[0]["ivector"], frames, weights)

    def of(self, state: Array, first: int, features: Array) -> dict[str, Array]:
        """`first` counts the stream's earlier frames."""
        own, inputs = state[0], {self._port: features}
        if self._cmvn:
            inputs[self._port] = self._cmvn.apply(own["cmvn"], first, features)
        if self._ivectors:
            normalised = self._ivectors[0].apply(own["ivector_cmvn"], first, features)
            self._ivectors[1].observe(own["ivector"], first, features, normalised)
            inputs[IVECTOR] = np.empty((len(features), self._ivectors[1].size), np.float32)
            inputs[IVECTOR][:] = own["ivector"]["ivector"]
        return {name: x.reshape(len(x), *self._shapes[name]) for name, x in inputs.items()}
