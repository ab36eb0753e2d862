"""The ONNX importer."""

from pathlib import Path

from voxloom.engine.formats import lowering
from voxloom.engine.formats.onnx.file import parse
from voxloom.engine.formats.onnx.shrunk import restore
from voxloom.engine.formats.options import Options
from voxloom.engine.runtime.runnable import Runnable


def read(path: Path, options: Options) -> Runnable:
    source = restore(parse(path), options)
    return Runnable(lowering.build(source, options), companions=source.companions)
