"""Writing small IR files, and running OpenVINO beside the engine."""

from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from support.data import package
from support.onnx_models import assert_close
from voxloom.engine import Engine

_PRECISIONS = {"f": "FP", "i": "I", "u": "U"}


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("f")


class Ir:
    """An IR file under construction. A tensor is (layer id, port id, shape)."""

    def __init__(self, version=5):
        self.root = Element("net", name="test", version=str(version))
        self.layers, self.edges = SubElement(self.root, "layers"), SubElement(self.root, "edges")
        self.modern, self.weights = version >= 10, b""

    def add(self, kind, inputs, *shapes, name=None, blobs=None, holder="data", **data):
        number = len(self.layers)
        layer = SubElement(self.layers, "layer", id=str(number), type=kind)
        layer.set("name", name or f"{kind.lower()}{number}")
        if self.modern:
            layer.set("version", "opset3")
        SubElement(layer, holder, {key: _text(value) for key, value in data.items()})
        ports = iter(range(len(inputs) + len(shapes)))
        for side, dims in ("input", [x[2] for x in inputs]), ("output", shapes):
            group = SubElement(layer, side)
            for shape in dims:
                port = SubElement(group, "port", id=str(next(ports)))
                for dim in shape:
                    SubElement(port, "dim").text = str(dim)
        for port, (source, source_port, _) in enumerate(inputs):
            ends = {"from-layer": source, "from-port": source_port, "to-layer": number}
            ends["to-port"] = port
            SubElement(self.edges, "edge", {key: str(n) for key, n in ends.items()})
        group = SubElement(layer, "blobs")
        for tag, array in (blobs or {}).items():
            precision = f"{_PRECISIONS[array.dtype.kind]}{8 * array.itemsize}"
            SubElement(group, tag, self.place(array), precision=precision)
        results = [(number, len(inputs) + n, shape) for n, shape in enumerate(shapes)]
        return results[0] if len(results) == 1 else results

    def place(self, array):
        self.weights += array.tobytes()
        return {"offset": str(len(self.weights) - array.nbytes), "size": str(array.nbytes)}

    def input(self, name, *shape):
        if self.modern:
            return self.add("Parameter", [], shape, name=name, shape=shape, element_type="f32")
        return self.add("Input", [], shape, name=name)

    def const(self, array):
        if not self.modern:
            return self.add("Const", [], array.shape, blobs={"custom": array})
        data = {"element_type": f"{array.dtype.kind}{8 * array.itemsize}", "shape": array.shape}
        return self.add("Const", [], array.shape, **data, **self.place(array))

    def save(self, folder):
        (folder / "model.bin").write_bytes(self.weights)
        (folder / "model.xml").write_bytes(tostring(self.root))
        return folder / "model.xml"


def _text(value):
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def step(model, inputs, backend="native"):
    """The outputs of one step of one stream."""
    rows = Engine(model, backend=backend).step({name: x[None] for name, x in inputs.items()})
    return {name: x[0] for name, x in rows.items()}


def request(path):
    """OpenVINO's own reading of a file, at full precision."""
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return package("openvino").Core().compile_model(path, "CPU", settings).create_infer_request()


def assert_same_stream(path, model, frames, states=None, constants=None, backend="native"):
    """Compare frame by frame. `states` are the ports that OpenVINO's caller has to feed back."""
    ours, peer = Engine(model, backend=backend).run(frames), request(path)
    carried = {name: np.zeros(model.states[name], "f") for name in states or {}}
    for number in range(len(next(iter(frames.values())))):
        fed = {name: rows[number] for name, rows in frames.items()}
        theirs = peer.infer(fed | carried | (constants or {}))
        carried = {name: theirs[output] for name, output in (states or {}).items()}
        for place, name in enumerate(ours):
            assert_close(ours[name][number], theirs[name if states else place])
