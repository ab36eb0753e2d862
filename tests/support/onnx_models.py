"""Small ONNX models, written as expressions, and ONNX Runtime as their oracle."""

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from support.data import package
from voxloom.engine import Engine, load

END = 2**63 - 1
_names = itertools.count()


class Net:
    """`net.Relu(x)` adds a node and returns its output's name. Other operands become weights."""

    def __init__(self, opset=18, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.inputs, self.nodes, self.weights = [], [], []

    def input(self, name, shape, kind=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def normal(self, *shape):
        return self.random.normal(0, 0.5, shape).astype(np.float32)

    def constant(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32)
        self.weights.append(numpy_helper.from_array(array, f"w{next(_names)}"))
        return self.weights[-1].name

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, **attributes):
            if isinstance(outputs, int):
                outputs = [f"t{next(_names)}" for _ in range(outputs)]
            names = [self.constant(x) for x in inputs]
            self.nodes.append(helper.make_node(kind, names, outputs, **attributes))
            return outputs[0] if len(outputs) == 1 else outputs

        return add

    def recurrent_weights(self, kind, inputs, width, ways=1):
        rows = {"RNN": 1, "GRU": 3, "LSTM": 4}[kind] * width
        return (
            self.normal(ways, rows, inputs),
            self.normal(ways, rows, width),
            self.normal(ways, 2 * rows),
        )

    def graph(self, outputs):
        outputs = [outputs] if isinstance(outputs, str) else outputs
        ports = [onnx.ValueInfoProto(name=name) for name in outputs]
        return helper.make_graph(self.nodes, "net", self.inputs, ports, self.weights)

    def model(self, outputs):
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(self.graph(outputs), opset_imports=opsets, ir_version=9)

    def save(self, folder, outputs):
        return save(folder, self.model(outputs))


def save(folder, model):
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def session(path):
    runtime = package("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(str(path), options)


def assert_close(ours, theirs):
    """Within 1e-4, which is relative for values above 1."""
    assert ours.shape == theirs.shape
    assert np.all(np.abs(ours - theirs) <= 1e-4 * np.maximum(1, np.abs(theirs.astype(float))))


def assert_same_step(path, backend="native", **options):
    model, random = load(path, **options), np.random.default_rng(1)
    inputs = {name: random.normal(size=shape).astype("f") for name, shape in model.inputs.items()}
    ours = Engine(model, backend=backend).step({name: x[None] for name, x in inputs.items()})
    for mine, theirs in zip(ours.values(), session(path).run(list(ours), inputs), strict=True):
        assert_close(mine[0], theirs)


def streamed(model, inputs):
    """Every row of a stream, by `run` and then `flush`."""
    engine = Engine(model)
    early, late = engine.run(inputs), engine.flush()
    return {name: np.concatenate([early[name], late[name]]) for name in early}
