"""ONNX Runtime and OpenVINO, set up at their best, to compare results and speed with.

Each gets the model with its constants folded in and its shapes fixed, one thread, float32
arithmetic, and buffers bound in advance. Two bindings take turns, so that no state is copied.
"""

import importlib.util
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from voxloom.engine import Model
from voxloom.tools.options.networks import Network
from voxloom.tools.peers.runtimes import Buffers, flat_rows, session, specialised

if TYPE_CHECKING:
    import onnx


class Runtime:
    """A peer's compiled model."""

    name = package = ""

    def __init__(self, proto: "onnx.ModelProto") -> None:
        raise NotImplementedError

    def run(self, inputs: Buffers) -> Buffers:
        raise NotImplementedError

    def bind(self, inputs: Buffers, outputs: Buffers) -> Callable[[], object]:
        """A call that reads and fills these arrays."""
        raise NotImplementedError

    @classmethod
    def installed(cls) -> bool:
        return importlib.util.find_spec(cls.package) is not None


class OnnxRuntime(Runtime):
    name, package = "ONNX Runtime", "onnxruntime"

    def __init__(self, proto: "onnx.ModelProto") -> None:
        self._session = session(proto)

    def run(self, inputs: Buffers) -> Buffers:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, inputs), strict=True))

    def bind(self, inputs: Buffers, outputs: Buffers) -> Callable[[], object]:
        binding = self._session.io_binding()
        for bind, arrays in (binding.bind_input, inputs), (binding.bind_output, outputs):
            for name, array in arrays.items():
                bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        return lambda: self._session.run_with_iobinding(binding)


class OnnxRuntimeInt8(OnnxRuntime):
    """With dynamic quantisation of its weights and inputs to 8 bits."""

    name = "ONNX Runtime int8"

    def __init__(self, proto: "onnx.ModelProto") -> None:
        import logging
        import tempfile

        import onnx
        from onnxruntime.quantization import quantize_dynamic

        logging.disable(logging.WARNING)
        try:
            with tempfile.TemporaryDirectory() as folder:
                onnx.save(proto, path := Path(folder, "model.onnx"))
                quantize_dynamic(path, path)
                super().__init__(onnx.load(path))
        finally:
            logging.disable(logging.NOTSET)


class OpenVino(Runtime):
    name, package = "OpenVINO", "openvino"

    def __init__(self, proto: "onnx.ModelProto") -> None:
        import openvino

        core = openvino.Core()
        settings = {
            "INFERENCE_NUM_THREADS": 1,
            "NUM_STREAMS": 1,
            "INFERENCE_PRECISION_HINT": "f32",
            "ENABLE_CPU_PINNING": False,
        }
        self._tensor = openvino.Tensor
        self._model = core.compile_model(
            core.read_model(proto.SerializeToString()), "CPU", settings
        )
        self._names = [output.name for output in proto.graph.output]

    def run(self, inputs: Buffers) -> Buffers:
        results = self._model(self._read(inputs))
        return {name: np.array(results[name]) for name in self._names}

    def bind(self, inputs: Buffers, outputs: Buffers) -> Callable[[], object]:
        request = self._model.create_infer_request()
        for name, array in (self._read(inputs) | outputs).items():
            request.set_tensor(name, self._tensor(array, shared_memory=True))
        # The Python wrapper's `infer` spends its time on converting arguments and results.
        infer = next(k.infer for k in type(request).__mro__[::-1] if hasattr(k, "infer"))
        return lambda: infer(request, {}, True, False)

    def _read(self, inputs: Buffers) -> Buffers:
        names = {name for port in self._model.inputs for name in port.get_names()}
        return {name: array for name, array in inputs.items() if name in names}


def batch_axes(network: Network, model: Model) -> dict[str, int]:
    """Each input's first open axis of length 1. Empty if one has none: the batch is fixed."""
    import onnx

    shapes, axes = model.inputs | model.states, dict[str, int]()
    for port in onnx.load(
        str(network.path), format="protobuf", load_external_data=False
    ).graph.input:
        dims = zip(port.type.tensor_type.shape.dim, shapes.get(port.name, ()), strict=False)
        for axis, (dim, length) in enumerate(dims):
            if length == 1 and dim.dim_value < 1:
                axes.setdefault(port.name, axis)
    return axes if axes.keys() == shapes.keys() else {}


class Bound:
    """A peer with its state bound. Fill `inputs`, and step."""

    def __init__(self, inputs: Buffers, turns: list[tuple[Callable[[], object], Buffers]]) -> None:
        self.inputs, self.outputs = inputs, Buffers()
        self._turns = itertools.cycle(turns)

    def step(self) -> Buffers:
        call, self.outputs = next(self._turns)
        call()
        return self.outputs


class Streams:
    """A peer that steps `count` streams, `batch` at a time, as `Engine.step` does."""

    def __init__(
        self, runtime: type[Runtime], network: Network, model: Model, count: int, batch: int
    ) -> None:
        self._model, self._batch = model, batch
        self._axes = batch_axes(network, model) if batch > 1 else {}
        pairs = {name: memory.fed_by for name, memory in model.graph.memories.items()}
        shapes = {
            name: tuple(
                batch if axis == self._axes.get(name) else n for axis, n in enumerate(shape)
            )
            for name, shape in (model.inputs | model.states).items()
        }
        names = list(dict.fromkeys([*model.outputs, *pairs.values()]))
        peer = runtime(specialised(network.path, network.options, shapes, names))
        first = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        made = peer.run(first)

        self.batches: list[Bound] = []
        for _ in range(-(-count // batch)):
            inputs = {name: first[name].copy() for name in model.inputs}
            states = [{name: first[name].copy() for name in pairs} for _ in range(2)]
            turns = []
            for old, new in states, states[::-1]:
                outputs = {name: np.zeros_like(made[name]) for name in model.outputs}
                outputs |= {to: new[name].reshape(made[to].shape) for name, to in pairs.items()}
                turns.append((peer.bind(inputs | old, outputs), outputs))
            self.batches.append(Bound(inputs, turns))

    def step(self, rows: Buffers) -> None:
        for number, bound in enumerate(self.batches):
            for name, buffer in bound.inputs.items():
                part = rows[name][number * self._batch : (number + 1) * self._batch]
                if self._batch == 1:
                    buffer.reshape(-1)[:] = part.reshape(-1)
                else:
                    axis = self._axes[name]
                    buffer.swapaxes(0, axis)[: len(part)] = part.swapaxes(1, axis + 1)[:, 0]
            bound.step()

    def outputs(self) -> Buffers:
        """The last step's results, as flat rows."""
        return {
            name: np.concatenate([flat_rows(bound.outputs[name], shape) for bound in self.batches])
            for name, shape in self._model.outputs.items()
        }


def one_stream(runtime: type[Runtime], network: Network) -> Bound:
    return Streams(runtime, network, network.model, 1, 1).batches[0]
