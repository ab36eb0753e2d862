"""An acoustic model of a classic size, with seeded weights, in a form that the peers read too."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper

INPUTS, CELLS, PROJECTION, OUTPUTS = 43, 512, 200, 1494


def write(path: Path) -> None:
    """Two LSTM layers with peepholes, clipping and projections, as Kaldi's, and an affine."""
    rng = np.random.default_rng(0)
    nodes, weights = list[onnx.NodeProto](), list[onnx.TensorProto]()

    def op(kind: str, *inputs: str, name: str = "") -> str:
        nodes.append(helper.make_node(kind, inputs, [name or f"value{len(nodes)}"]))
        return str(nodes[-1].output[0])

    def constant(values: object) -> str:
        weights.append(onnx.numpy_helper.from_array(np.array(values, "f"), f"w{len(weights)}"))
        return weights[-1].name

    def random(*shape: int) -> str:
        return constant(rng.uniform(-0.1, 0.1, shape))

    def port(name: str, width: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])

    x, width = "features", INPUTS
    inputs, outputs = [port(x, width)], [port("scores", OUTPUTS)]
    for layer in 1, 2:
        c, r = f"c{layer}", f"r{layer}"
        sums = op("Gemm", x, random(width, 4 * CELLS), random(4 * CELLS))
        sums = op("Add", sums, op("MatMul", r, random(PROJECTION, 4 * CELLS)))
        g, i, f, o = gates = [f"{gate}{layer}" for gate in "gifo"]
        nodes.append(helper.make_node("Split", [sums], gates, axis=1))
        i, f = (op("Sigmoid", op("Add", gate, op("Mul", c, random(CELLS)))) for gate in (i, f))
        cell = op("Add", op("Mul", f, c), op("Mul", i, op("Tanh", g)))
        cell = op("Clip", cell, constant(-50), constant(50), name=f"{c}_out")
        o = op("Sigmoid", op("Add", o, op("Mul", cell, random(CELLS))))
        hidden = op("Mul", o, op("Tanh", cell))
        x, width = op("MatMul", hidden, random(CELLS, PROJECTION), name=f"{r}_out"), PROJECTION
        inputs += [port(c, CELLS), port(r, PROJECTION)]
        outputs += [port(cell, CELLS), port(x, PROJECTION)]
    op("Gemm", x, random(width, OUTPUTS), random(OUTPUTS), name="scores")
    graph = helper.make_graph(nodes, "lstm", inputs, outputs, weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path
    )
