"""ONNX Runtime, and the running of one utterance on a peer, to compare results with."""

import importlib.util
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from voxloom.engine import Model
from voxloom.engine.formats.loading import format_of
from voxloom.engine.graph.cells import Array, Shape
from voxloom.tools.options.networks import Network

if TYPE_CHECKING:
    import onnx

Buffers = dict[str, Array]


class Stepper(Protocol):
    def step(self, inputs: Buffers) -> Buffers: ...


Peer = Callable[[Network, Mapping[str, Shape]], Stepper]  # given the shapes of its inputs


def session(proto: "onnx.ModelProto") -> Any:
    """A session of ONNX Runtime on one thread, which logs nothing."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = settings.inter_op_num_threads = 1
    settings.log_severity_level = 4
    return onnxruntime.InferenceSession(
        proto.SerializeToString(), settings, providers=["CPUExecutionProvider"]
    )


class OnnxRuntime:
    """One stream on ONNX Runtime. The states that `shapes` names are carried from step to step."""

    name, package = "ONNX Runtime", "onnxruntime"

    def __init__(self, network: Network, shapes: Mapping[str, Shape]) -> None:
        memories = network.model.graph.memories.items()
        self._fed_by = {name: memory.fed_by for name, memory in memories if name in shapes}
        self._outputs = list(dict.fromkeys([*network.model.outputs, *self._fed_by.values()]))
        self._session = session(specialised(network.path, network.options, shapes, self._outputs))
        self._states = {name: np.zeros(shapes[name], np.float32) for name in self._fed_by}
        kinds = {x.name: x.type[len("tensor(") : -1] for x in self._session.get_inputs()}
        self._others = {name: kind for name, kind in kinds.items() if kind != "float"}

    def step(self, inputs: Buffers) -> Buffers:
        given = inputs | self._states
        given |= {name: given[name].astype(kind) for name, kind in self._others.items()}
        results = self._session.run(self._outputs, given)
        outputs = dict(zip(self._outputs, results, strict=True))
        for name, state in self._states.items():
            state[...] = outputs[self._fed_by[name]].reshape(state.shape)
        return outputs

    @classmethod
    def installed(cls) -> bool:
        return importlib.util.find_spec(cls.package) is not None


def can_run(network: Network, kind: str = "ONNX") -> bool:
    """Whether it is such a file, loaded with no option that changes what it computes."""
    plain = {"feature_transform": None, "softmax": True, "counts": None, "subsampling": 1}
    changed = any(network.options.get(key, value) != value for key, value in plain.items())
    changed |= network.slides or any(network.options.get("context", ()))
    if network.path is None or changed:
        return False
    return format_of(network.path).title == kind


def rounds(network: Network) -> bool:
    """Whether ONNX Runtime rounds this file's activations, as we do more finely or never."""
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
        if port.name in constants or port.name not in stored:  # Otherwise its stored value holds.
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            value = np.asarray(constants.get(port.name, 0), dtype)
            if not value.ndim:
                value = np.full([dim.dim_value or 1 for dim in kind.shape.dim], value)
            graph.initializer.append(onnx.numpy_helper.from_array(value, port.name))
    del graph.output[:], graph.value_info[:]
    graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in outputs)
    return proto


def flat_rows(array: Array, shape: Shape) -> Array:
    """A flat row for each piece of this shape, along the axis on which the array is longer."""
    axis = next((i for i, n in enumerate(shape) if n != array.shape[i]), None)
    parts = [array] if axis is None else np.split(array, array.shape[axis] // shape[axis], axis)
    return np.stack([part.ravel() for part in parts])


def run(network: Network, frames: Buffers, peer: Peer = OnnxRuntime) -> Buffers:
    """A peer's outputs for one utterance, as flat rows."""
    model, axes = network.model, network.options.get("time")
    inputs = {
        name: np.asarray(x, np.float32).reshape(-1, *model.inputs[name])
        for name, x in frames.items()
    }
    if axes:  # The file takes the whole utterance, joined along these axes.
        whole = {
            name: x[0] if axes.get(name) is None else np.concatenate(list(x), axes[name])
            for name, x in inputs.items()
        }
        steps = [peer(network, {name: x.shape for name, x in whole.items()}).step(whole)]
    else:
        stream = peer(network, model.inputs | model.states)
        rows = zip(*inputs.values(), strict=True)
        steps = [stream.step(dict(zip(inputs, row, strict=True))) for row in rows]
    flat = {
        name: np.concatenate([flat_rows(step[name], shape) for step in steps])
        for name, shape in model.outputs.items()
    }
    fewest = min(map(len, flat.values()))  # A result from the last frame has that row alone.
    return {name: rows[-fewest:] for name, rows in flat.items()}
