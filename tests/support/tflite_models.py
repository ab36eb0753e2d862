"""Writing small TFLite files, and comparing what Voxloom and LiteRT make of a file."""

from typing import NamedTuple

import flatbuffers
import numpy as np

from support.data import package
from voxloom.engine import Engine
from voxloom.engine.debug.probe import largest_error
from voxloom.tools.options.networks import networks_of, open_model
from voxloom.tools.peers import litert


def weights(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(np.float32)


class Ref(NamedTuple):
    index: int


class Graph:
    """A subgraph. The first is the model, and holds the others."""

    def __init__(self, model=None):
        self.schema = schema = package("ai_edge_litert.schema_py_generated")
        self.model = model or schema.ModelT(3, [], [], buffers=[schema.BufferT()])
        self.own = schema.SubGraphT([], [], [], [])
        self.number = len(self.model.subgraphs)
        self.model.subgraphs.append(self.own)

    def inner(self):
        return Graph(self.model)

    def tensor(self, shape=(), dtype="float32", name=None, scale=None, zero=0, axis=0, **fields):
        kind = getattr(self.schema.TensorType, dtype.upper())
        name = name or f"t{len(self.own.tensors)}"
        tensor = self.schema.TensorT(list(shape), kind, name=name, **fields)
        if scale is not None:
            scale = np.atleast_1d(scale).tolist()
            tensor.quantization = self.schema.QuantizationParametersT(
                scale=scale, zeroPoint=[zero] * len(scale), quantizedDimension=axis
            )
        self.own.tensors.append(tensor)
        return Ref(len(self.own.tensors) - 1)

    def input(self, shape, dtype="float32", **fields):
        self.own.inputs.append((x := self.tensor(shape, dtype, **fields)).index)
        return x

    def constant(self, values, **fields):
        if not isinstance(values, np.ndarray):
            values = np.array(values)
            values = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
        self.model.buffers.append(self.schema.BufferT(np.frombuffer(values.tobytes(), np.uint8)))
        buffer = len(self.model.buffers) - 1
        return self.tensor(values.shape, values.dtype.name, buffer=buffer, **fields)

    def op(self, kind, *inputs, to=None, options="", **fields):
        """`to` lists its outputs: by default, one of floats. `options` names their table."""
        schema, to = self.schema, [self.tensor()] if to is None else to
        code = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        version = 2 if kind == "BROADCAST_TO" else 1  # the oldest that LiteRT has
        self.model.operatorCodes.append(
            schema.OperatorCodeT(min(code, 127), None if kind.isupper() else kind, version, code)
        )
        given = [
            Ref(-1) if x is None else x if isinstance(x, Ref) else self.constant(x) for x in inputs
        ]
        operator = schema.OperatorT(
            len(self.model.operatorCodes) - 1, [x.index for x in given], [x.index for x in to]
        )
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self.own.operators.append(operator)
        return to[0] if len(to) == 1 else to

    def gives(self, *outputs):
        self.own.outputs = [x.index for x in outputs]
        return self

    def sign(self, inputs, outputs):
        sides = (
            [self.schema.TensorMapT(name, x.index) for name, x in side.items()]
            for side in (inputs, outputs)
        )
        self.model.signatureDefs = [self.schema.SignatureDefT(*sides, "serving_default")]
        return self.gives(*outputs.values())

    def save(self, folder, name="model.tflite"):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        (path := folder / name).write_bytes(builder.Output())
        return path


def network_of(path, **options):
    package("ai_edge_litert")
    (network,) = networks_of(str(path), open_model(str(path), options), options)
    return network


def results(path, frames=4, backend="reference", **options):
    """Ours and LiteRT's, as flat rows. `frames` is the inputs, or how many to make up."""
    network = network_of(path, **options)
    if isinstance(frames, int):
        inputs = enumerate(network.model.inputs.items())
        frames = {name: 2 * weights(frames, *shape, seed=n + 1) for n, (name, shape) in inputs}
    ours = Engine(network.model, backend=backend).run(frames)
    if not options.get("time"):
        first = {name: x[0] for name, x in frames.items()}
        theirs = litert.LiteRt(network, network.model.inputs).step(first)
        assert network.model.outputs == {name: y.shape for name, y in theirs.items()}
    theirs = litert.run(network, frames)
    flat = [y.reshape(len(y), -1) for y in ours.values()]
    return np.hstack(flat), np.hstack([theirs[name] for name in ours])


def error(path, *arguments, **options):
    ours, theirs = results(path, *arguments, **options)
    assert ours.shape == theirs.shape
    assert np.isfinite(theirs).all()
    return largest_error(ours, theirs)
