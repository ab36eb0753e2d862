"""ONNX Runtime and OpenVINO, set up at their best, to compare results and speed with.

Each gets the model with its constants folded in and its shapes fixed, one thread, float32
arithmetic, and buffers bound in advance. Two bindings take turns, so that no state is copied.
"""

import importlib.util
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from voxloom.engine import Model
from voxloom.engine.formats.loading import format_of
from voxloom.engine.graph.cells import Array, Shape
from voxloom.tools.options.networks import Network

if TYPE_CHECKING:
    import onnx

Buffers = dict[str, Array]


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
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = settings.inter_op_num_threads = 1
        settings.log_severity_level = 4
        self._session = onnxruntime.InferenceSession(
            proto.SerializeToString(), settings, providers=["CPUExecutionProvider"]
        )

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


def can_run(network: Network, kind: str = "ONNX") -> bool:
    """Whether it is such a file, loaded with no option that changes what it computes."""
    plain = {"feature_transform": None, "softmax": True, "counts": None, "subsampling": 1}
    changed = any(network.options.get(key, value) != value for key, value in plain.items())
    changed |= network.slides or any(network.options.get("context", ()))
    if network.path is None or changed:
        return False
    return format_of(network.path).title == kind


def rounds(network: Network) -> bool:
    """Whether ONNX Runtime rounds this file's activations, which we do not."""
    from onnx import TensorProto

    from voxloom.engine.formats.onnx.file import parse
    from voxloom.engine.operators.body import every_op

    assert network.path
    return any(
        "Quantize" in op.type or op.attributes.get("to") == TensorProto.FLOAT16
        for op in every_op(parse(network.path).body.ops)
    )


def noise(model: Model, rows: int, seed: int = 0) -> dict[str, Array]:
    rng = np.random.default_rng(seed)
    return {
        name: rng.random((rows, *shape), np.float32) / 4 for name, shape in model.inputs.items()
    }


def specialised(
    path: Path | None, options: Mapping[str, Any], shapes: Mapping[str, Shape], outputs: list[str]
) -> "onnx.ModelProto":
    """An ONNX file with these input shapes and outputs, and with its constants built in."""
    import onnx

    proto = onnx.load(str(path), format="protobuf")
    graph, constants = proto.graph, options.get("constants") or {}
    stored = {tensor.name for tensor in graph.initializer}
    for port in list(graph.input):
        kind = port.type.tensor_type
        if port.name in shapes:
            port.CopyFrom(
                onnx.helper.make_tensor_value_info(port.name, kind.elem_type, shapes[port.name])
            )
            continue
        graph.input.remove(port)
        if port.name in constants or port.name not in stored:  # else only a state's first value
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            value = np.asarray(constants.get(port.name, 0), dtype)
            if not value.ndim:
                value = np.full([dim.dim_value or 1 for dim in kind.shape.dim], value)
            graph.initializer.append(onnx.numpy_helper.from_array(value, port.name))
    del graph.output[:], graph.value_info[:]
    graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in outputs)
    return proto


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
            name: np.concatenate([_rows(bound.outputs[name], shape) for bound in self.batches])
            for name, shape in self._model.outputs.items()
        }


def _rows(array: Array, shape: Shape) -> Array:
    """A flat row for each piece of this shape, along the axis on which the array is longer."""
    axis = next((i for i, n in enumerate(shape) if n != array.shape[i]), None)
    parts = [array] if axis is None else np.split(array, array.shape[axis] // shape[axis], axis)
    return np.stack([part.ravel() for part in parts])


def one_stream(runtime: type[Runtime], network: Network) -> Bound:
    return Streams(runtime, network, network.model, 1, 1).batches[0]


def run(network: Network, frames: Buffers) -> Buffers:
    """ONNX Runtime's outputs for one utterance, as flat rows."""

    def whole(inputs: Buffers, shapes: Mapping[str, Shape]) -> Buffers:
        names = list(network.model.outputs)
        return OnnxRuntime(specialised(network.path, network.options, shapes, names)).run(inputs)

    if network.options.get("time"):
        return over_sequence(network, frames, whole)
    stream, rows = Streams(OnnxRuntime, network, network.model, 1, 1), []
    for t in range(len(next(iter(frames.values())))):
        stream.step({name: x[t : t + 1] for name, x in frames.items()})
        rows.append(stream.outputs())
    return {name: np.concatenate([row[name] for row in rows]) for name in network.model.outputs}


def over_sequence(
    network: Network, frames: Buffers, peer: Callable[[Buffers, Mapping[str, Shape]], Buffers]
) -> Buffers:
    """Join the frames along their time axes, give them to `peer`, and cut its results to rows."""
    model, inputs = network.model, {}
    for name, rows in frames.items():
        x = rows.reshape(-1, *model.inputs[name])
        axis = network.options["time"].get(name)
        inputs[name] = x[0] if axis is None else np.concatenate(list(x), axis)
    results = peer(inputs, {name: x.shape for name, x in inputs.items()})
    flat = {name: _rows(y, model.outputs[name]) for name, y in results.items()}
    fewest = min(map(len, flat.values()))  # a result from the last frame has that row alone
    return {name: rows[-fewest:] for name, rows in flat.items()}
