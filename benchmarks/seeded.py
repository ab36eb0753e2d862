"""Models with seeded weights, written as ONNX so that the peers read them too."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

_HEAD, _PAST = 64, 128  # the size of an attention head, and the frames in its cache


class Writer:
    """Values go by name. Ports have a first axis for the batch."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._graph = helper.make_graph([], "seeded", [], [])

    def op(self, kind: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        name = name or f"value{len(self._graph.node)}"
        self.ops(kind, inputs, [name], **attributes)
        return name

    def ops(self, kind: str, inputs: tuple[str, ...], names: list[str], **attributes: Any) -> None:
        self._graph.node.append(helper.make_node(kind, inputs, names, **attributes))

    def constant(self, values: object) -> str:
        array, name = np.asarray(values), f"w{len(self._graph.initializer)}"
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self._graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return name

    def random(self, *shape: int, limit: float = 0.1) -> str:
        return self.constant(self._rng.uniform(-limit, limit, shape))

    def input(self, name: str, *shape: int) -> str:
        self._graph.input.append(_port(name, shape))
        return name

    def output(self, name: str, *shape: int) -> None:
        self._graph.output.append(_port(name, shape))

    def save(self, path: Path) -> None:
        opsets = [helper.make_opsetid("", 17)]
        onnx.save(helper.make_model(self._graph, opset_imports=opsets, ir_version=8), path)


def _port(name: str, shape: tuple[int, ...]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])


def lstm(path: Path, cells: int = 512, projection: int = 200, outputs: int = 1494) -> None:
    """Two LSTM layers with peepholes, clipping and projections, as Kaldi's, and an affine."""
    model = Writer()
    op, random = model.op, model.random
    x, width = model.input("features", 43), 43
    model.output("scores", outputs)
    for layer in 1, 2:
        c, r = model.input(f"c{layer}", cells), model.input(f"r{layer}", projection)
        sums = op("Gemm", x, random(width, 4 * cells), random(4 * cells))
        sums = op("Add", sums, op("MatMul", r, random(projection, 4 * cells)))
        g, i, f, o = gates = [f"{gate}{layer}" for gate in "gifo"]
        model.ops("Split", (sums,), gates, axis=1)
        i, f = (op("Sigmoid", op("Add", gate, op("Mul", c, random(cells)))) for gate in (i, f))
        cell = op("Add", op("Mul", f, c), op("Mul", i, op("Tanh", g)))
        cell = op("Clip", cell, model.constant(-50.0), model.constant(50.0), name=f"{c}_out")
        o = op("Sigmoid", op("Add", o, op("Mul", cell, random(cells))))
        hidden = op("Mul", o, op("Tanh", cell))
        x, width = op("MatMul", hidden, random(cells, projection), name=f"{r}_out"), projection
        model.output(cell, cells)
        model.output(x, projection)
    op("Gemm", x, random(width, outputs), random(outputs), name="scores")
    model.save(path)


def transformer(path: Path, layers: int = 12, width: int = 384, chunk: int = 1) -> None:
    """A step takes `chunk` frames, and each layer attends to them and to the 128 before."""
    heads, model = width // _HEAD, Writer()
    op = model.op

    def dense(x: str, taps: int, outputs: int, name: str = "") -> str:
        product = op("MatMul", x, model.random(taps, outputs, limit=np.sqrt(3 / taps)))
        return op("Add", product, model.random(outputs), name=name)

    def norm(x: str) -> str:
        return op("LayerNormalization", x, model.constant(np.ones(width)), model.random(width))

    def by_head(x: str) -> str:
        split = op("Reshape", dense(x, width, width), model.constant([0, 0, heads, _HEAD]))
        return op("Transpose", split, perm=[0, 2, 1, 3])

    def cached(x: str, name: str) -> str:
        joined = op("Concat", model.input(name, heads, _PAST, _HEAD), by_head(x), axis=2)
        op(
            "Slice",
            joined,
            *map(model.constant, ([chunk], [chunk + _PAST], [2])),
            name=f"{name}_out",
        )
        model.output(f"{name}_out", heads, _PAST, _HEAD)
        return joined

    x = dense(model.input("features", chunk, 80), 80, width)
    model.output("scores", chunk, 500)
    for layer in range(layers):
        normed = norm(x)
        keys, values = (cached(normed, f"{kind}{layer}") for kind in ("keys", "values"))
        queries = op("Mul", by_head(normed), model.constant(_HEAD**-0.5))
        shares = op("Softmax", op("MatMul", queries, op("Transpose", keys, perm=[0, 1, 3, 2])))
        mixed = op("Transpose", op("MatMul", shares, values), perm=[0, 2, 1, 3])
        x = op("Add", x, dense(op("Reshape", mixed, model.constant([0, 0, width])), width, width))
        x = op("Add", x, dense(op("Relu", dense(norm(x), width, 4 * width)), 4 * width, width))
    dense(norm(x), width, 500, name="scores")
    model.save(path)


MODELS: dict[str, Callable[[Path], None]] = {
    "lstm": lstm,
    "transformer": transformer,
    "transformer-chunks": functools.partial(transformer, chunk=16),
}
