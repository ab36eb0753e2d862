"""From features to the inputs of an acoustic model: its own normalisation, and i-vectors."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from voxloom.engine import Model
from voxloom.engine.formats.kaldi.nnet3.schedule import IVECTOR
from voxloom.engine.graph.cells import Array
from voxloom.stream.recognition import extractor, normalising
from voxloom.stream.recognition.normalising import Normaliser
from voxloom.stream.recognition.settings import Search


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
            fields += [("ivector_cmvn", cmvn.state()), ("ivector", ivectors.state(width))]
            made[IVECTOR] = ivectors.size
        elif IVECTOR in ports:
            raise ValueError("the network takes i-vectors, but there is no extractor for them")
        if ports != made:
            raise ValueError(f"the network takes inputs of sizes {ports}, but is given {made}")
        self._shapes, self._state = network.inputs, np.dtype(fields, align=True)

    def blank(self) -> Array:
        """A new stream's state."""
        return np.zeros(1, self._state)

    def of(self, state: Array, first: int, features: Array) -> dict[str, Array]:
        """`first` counts the stream's earlier frames."""
        own, inputs = state[0], {self._port: features}
        if self._cmvn:
            inputs[self._port] = self._cmvn.apply(own["cmvn"], first, features)
        if self._ivectors:
            normalised = self._ivectors[0].apply(own["ivector_cmvn"], first, features)
            inputs[IVECTOR] = self._ivectors[1].apply(own["ivector"], first, features, normalised)
        return {name: x.reshape(len(x), *self._shapes[name]) for name, x in inputs.items()}
