"""ONNX Runtime's own tools for making a file smaller. Each writes `target` from `source`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from voxloom.engine.graph.cells import Array


def dynamic(source: Path, target: Path, **settings: Any) -> None:
    options = {"EnableSubgraph": True, "MatMulConstBOnly": True}
    quantization.quantize_dynamic(onnx.load(source), target, extra_options=options, **settings)


def static(
    source: Path, target: Path, feeds: Iterable[Mapping[str, Array]], **settings: Any
) -> None:
    """With the ranges that the tensors take on these inputs."""
    pending = iter(feeds)
    reader = SimpleNamespace(get_next=lambda: next(pending, None))
    quantization.quantize_static(onnx.load(source), target, reader, **settings)


def half(source: Path, target: Path, **settings: Any) -> None:
    onnx.save(convert_float_to_float16(onnx.load(source), **settings), target)
