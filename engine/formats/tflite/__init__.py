"""The importer of TFLite (LiteRT) files."""

from pathlib import Path

from voxloom.engine.formats import onnx
from voxloom.engine.formats.options import Options
from voxloom.engine.formats.tflite.assembly import Assembly
from voxloom.engine.formats.tflite.file import parse
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.operators.body import ParsedModel
from voxloom.engine.operators.macros import OPSET


def read(path: Path, options: Options) -> Graph:
    body = Assembly(parse(path)).main(options)
    return onnx.build(ParsedModel(body, OPSET, {}), options)
