"""The ONNX importer."""

from pathlib import Path

from voxloom.engine.formats import lowering
from voxloom.engine.formats.onnx.file import parse
from voxloom.engine.formats.onnx.shrunk import restore
from voxloom.engine.formats.options import Options
from voxloom.engine.quantize import dynamic
from voxloom.engine.runtime.runnable import Runnable


def read(path: Path, options: Options) -> Runnable:
    source, byte_layers = restore(parse(path), options)
    graph = lowering.build(source, options)
    graph, report = dynamic.as_stored(graph, () if options.in_float else byte_layers)
    return Runnable(graph, quantization=report, companions=source.companions)
