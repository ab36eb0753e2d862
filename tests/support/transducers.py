"""A transducer with no encoder: its samples are scores, to which the last token adds a row."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

from voxloom.stream import Pipeline

GAIN = 20  # from samples to scores
SECONDS = 0.04  # of a frame


def load(folder, labels, table=None, **decoder):
    """`table[a, b]` is added to the score of b after a. The blank comes first, and starts."""
    width = _width(labels)
    rows = np.zeros((width, width), np.float32)
    rows[:, len(labels) :] = -1000
    rows[: len(labels), : len(labels)] = 0 if table is None else table
    texts = {
        "predictor": f"(int64[1] y) => (float[1, {width}] p) {{ p = Gather(rows, y) }}",
        "joiner": f"(float[1, {width}] x, float[1, {width}] p) => (float[1, {width}] z) "
        f"<float g = {{{GAIN}}}> {{ s = Mul(x, g) z = Add(s, p) }}",
    }
    for name, text in texts.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> g {text}')
        model.graph.initializer.append(numpy_helper.from_array(rows, "rows"))
        onnx.save(model, folder / f"{name}.onnx")
    names = [*labels, *["<pad>"] * (width - len(labels))]
    return Pipeline.from_settings(
        {
            "rates": round(width / SECONDS),
            "frontend": {"type": "window", "size": width, "hop": width},
            "network": [{"path": f"{name}.onnx", "states": {}} for name in texts],
            "decoder": {"type": "transducer", "labels": names, **decoder},
        },
        folder,
    )


def audio_of(scores):
    scores = np.asarray(scores) / GAIN
    width = _width(scores[0])
    return np.pad(scores, [(0, 0), (0, width - scores.shape[1])]).ravel().astype(np.float32)


def _width(labels):
    return max(len(labels), 320)
