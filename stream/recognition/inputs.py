"""From features to the inputs of an acoustic model: its own normalisation, and i-vectors."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from voxloom.engine import Model
from voxloom.engine.formats.kaldi.nnet3.schedule import IVECTOR
from voxloom.engine.graph.cells import Array
from voxloom.stream.decoders.networks import Ports
from voxloom.stream.recognition import extractor
from voxloom.stream.recognition.normalising import CmvnOptions, Normaliser
from voxloom.stream.recognition.settings import Search

_VOICED_ROWS = 64  # A search can tell whether this many of its latest rows are silence.
_MAX_FRAMES = 96  # frames of a stream in one run of the network, which bounds memory


class AcousticInputs:
    """What the network is given for a stream's features. Raises ValueError on a misfit.

    As in Kaldi's online decoders, frames are held until an i-vector has been made that knows them.
    """

    def __init__(
        self, settings: Search, network: Model, width: int, locate: Callable[[str], Path]
    ) -> None:
        ports = {name: math.prod(shape) for name, shape in network.inputs.items()}
        self._port, fields = next(iter(ports)), list[tuple[str, np.dtype]]()
        self._cmvn = self._ivectors = None
        made = {self._port: width}
        if ports[self._port] != width:
            raise ValueError(
                f"the network takes {ports[self._port]} features, but the front end gives {width}: "
                "in a Vosk model, mfcc.conf or fbank.conf sets that"
            )
        if settings.online_cmvn:
            self._cmvn = Normaliser.read(locate(settings.online_cmvn), CmvnOptions(), width)
            fields += [("cmvn", self._cmvn.state())]
        if settings.ivector and IVECTOR in ports:
            cmvn, ivectors = extractor.read(settings.ivector, locate, width)
            self._ivector_cmvn, self._ivectors = cmvn, ivectors
            self._skips_silence, self._stride = settings.ivector.skip_silence, network.stride
            judged = _VOICED_ROWS * network.stride + network.lookahead
            revisable = judged if self._skips_silence else 0
            self._ages = np.arange(max(revisable, ivectors.period + ivectors.right))
            fields += [
                ("ivector_cmvn", cmvn.state()),
                ("ivector", ivectors.state(width, revisable)),
                ("held", np.dtype(("<f4", (max(ivectors.period, ivectors.right + 1), width)))),
            ]
            made[IVECTOR] = ivectors.size
        elif IVECTOR in ports:
            raise ValueError(
                "the network takes i-vectors, but there is no extractor for them: "
                "in a Vosk model, that is ivector/final.ie"
            )
        if ports != made:
            raise ValueError(f"the network takes inputs of sizes {ports}, but is given {made}")
        self._shapes, self._state = network.inputs, np.dtype(fields, align=True)

    @property
    def period(self) -> int:
        """The frames that are released together, or 0 if none are held."""
        return self._ivectors.period if self._ivectors else 0

    def blank(self) -> Array:
        """Make a new stream's state."""
        return np.zeros(1, self._state)

    def due(self, frame: int) -> int:
        """Give the number of the frame whose coming releases this one."""
        return frame + self._ivectors.until_due(frame) - 1 if self._ivectors else frame

    def room(self, frames: int) -> int:
        """Give the most frames that `take` may be given, for a stream that has had `frames`."""
        return self.due(frames) + 1 - frames if self._ivectors else _MAX_FRAMES

    def take(self, state: Array, first: int, features: Array, rows: int, voiced: int) -> Ports:
        """Give the inputs that these features release, after `first` earlier ones.

        `voiced` has a bit for each of the latest of the `rows` that have been searched.
        """
        own, end = state[0], first + len(features)
        given = self._cmvn.apply(own["cmvn"], first, features) if self._cmvn else features
        if not self._ivectors:
            return self._shaped({self._port: given})
        normalised = self._ivector_cmvn.apply(own["ivector_cmvn"], first, features)
        self._ivectors.observe(own["ivector"], first, features, normalised)
        held = self._held(first)
        own["held"][held : held + len(given)] = given
        if self._held(end):
            return {}
        self._ivectors.estimate(own["ivector"], end, self._weights(end, rows, voiced))
        return self._released(own, held + len(given))

    def rest(self, state: Array, frames: int) -> Ports:
        """Give the inputs that are still held when a stream ends after so many frames."""
        return self._released(state[0], held) if (held := self._held(frames)) else {}

    def of_recording(self, features: Array) -> Ports:
        """Give the inputs for a whole recording. With no search, every frame counts as speech."""
        state, at = self.blank(), 0
        parts = [{name: np.zeros((0, *shape), "f") for name, shape in self._shapes.items()}]
        while len(some := features[at : at + self.room(at)]):
            parts.append(self.take(state, at, some, rows=0, voiced=-1))
            at += len(some)
        parts.append(self.rest(state, at))
        return {name: np.concatenate([x[name] for x in parts if x]) for name in self._shapes}

    def _held(self, frames: int) -> int:
        return self._ivectors.since_due(frames) if self._ivectors else 0

    def _weights(self, frames: int, rows: int, voiced: int) -> Array:
        """Weigh silence as 0. Frames that the search has yet to see count as its latest does."""
        if not self._skips_silence:
            return np.ones(len(self._ages), np.float32)
        back = np.maximum(rows - 1 - (frames - 1 - self._ages) // self._stride, 0)
        return np.asarray(voiced >> back[back < _VOICED_ROWS] & 1, np.float32)

    def _released(self, own: np.void, count: int) -> Ports:
        ivectors = own["ivector"]["ivector"][None].astype(np.float32).repeat(count, axis=0)
        return self._shaped({self._port: own["held"][:count].copy(), IVECTOR: ivectors})

    def _shaped(self, inputs: Ports) -> Ports:
        return {name: x.reshape(len(x), *self._shapes[name]) for name, x in inputs.items()}
