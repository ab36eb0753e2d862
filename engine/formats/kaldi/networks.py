"""The Kaldi importer."""

from pathlib import Path

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.kaldi import nnet1
from voxloom.engine.formats.kaldi.reader import KaldiError, Reader
from voxloom.engine.formats.options import Options
from voxloom.engine.graph import Graph


def read(path: Path, options: Options) -> Graph:
    for option in "shapes", "states", "time":
        if getattr(options, option):
            raise ModelError(f"{option} does not apply: a Kaldi network leaves nothing open")
    with path.open("rb") as file:
        reader = Reader(file)
        try:
            reader.begin()
            return nnet1.read(reader, reader.word(), options)
        except KaldiError as error:
            raise ModelError(str(error)) from None
