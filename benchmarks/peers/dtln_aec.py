"""DTLN-aec's loop round LiteRT, as its makers wrote it, but with every copy spared that can be."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import fft  # quicker than NumPy's

from voxloom.engine.graph.cells import Array
from voxloom.stream.extras import needing

BLOCK, HOP = 512, 128
DELAY = BLOCK - HOP  # samples by which its audio is late

_SCALE = np.float32(1 / 32768)


class Network(NamedTuple):
    path: Path
    microphone: str  # the name of that input


class _Bound:
    """A network whose tensors are viewed in place. Its state is the tensor with four axes."""

    def __init__(self, network: Network, xnnpack: bool) -> None:
        with needing("litert"):
            from ai_edge_litert.interpreter import Interpreter, OpResolverType

        kernels = OpResolverType["BUILTIN" if xnnpack else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"]
        peer = Interpreter(str(network.path), num_threads=1, experimental_op_resolver_type=kernels)
        peer.allocate_tensors()
        inputs = sorted(
            peer.get_input_details(),
            key=lambda x: (len(x["shape"]), x["name"] != network.microphone),
        )
        outputs = sorted(peer.get_output_details(), key=lambda x: len(x["shape"]))
        views = [peer.tensor(x["index"])().reshape(-1) for x in (*inputs, *outputs)]
        self.microphone, self.far_end, self._state, self._output, self._next_state = views
        self._state[:] = 0
        self._invoke = peer._interpreter.Invoke  # The public one refuses while views are held.

    def step(self) -> Array:
        self._invoke()
        self._state[:] = self._next_state
        output: Array = self._output
        return output


class Loop:
    """It takes 16-bit packets of one hop, and seeks no delay."""

    def __init__(self, masker: Network, cleaner: Network, xnnpack: bool = True) -> None:
        self._masker, self._cleaner = _Bound(masker, xnnpack), _Bound(cleaner, xnnpack)
        self._blocks, self._summed = np.zeros((2, BLOCK), np.float32), np.zeros(BLOCK, np.float32)

    def __call__(self, microphone: bytes, far_end: bytes) -> Array:
        blocks, summed, masker, cleaner = self._blocks, self._summed, self._masker, self._cleaner
        blocks[:, :-HOP] = blocks[:, HOP:]
        both = np.frombuffer(microphone + far_end, np.int16).reshape(2, HOP)
        np.multiply(both, _SCALE, out=blocks[:, -HOP:])
        spectrum, other = fft.rfft(blocks)
        np.abs(spectrum, out=masker.microphone)
        np.abs(other, out=masker.far_end)
        spectrum *= masker.step()
        cleaner.microphone[:], cleaner.far_end[:] = fft.irfft(spectrum), blocks[1]
        made = cleaner.step()
        made[:-HOP] += summed[HOP:]
        summed[:] = made
        ready: Array = made[:HOP].copy()
        return ready
