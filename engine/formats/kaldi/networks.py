"""The Kaldi importer."""

from pathlib import Path

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.kaldi import nnet1
from voxloom.engine.formats.kaldi.nnet3 import network as nnet3
from voxloom.engine.formats.kaldi.reader import KaldiError, TokenReader
from voxloom.engine.formats.options import Options
from voxloom.engine.graph.nodes import Graph

_OTHERS = {"<Nnet>": "an nnet2 network", "<DIMENSION>": "Gaussian mixtures"}


def read(path: Path, options: Options) -> Graph:
    for option in "shapes", "states", "time":
        if getattr(options, option):
            raise ModelError(f"{option} does not apply: a Kaldi network leaves nothing open")
    with path.open("rb") as file:
        reader = TokenReader(file)
        reader.begin()
        first = reader.word()
        if first == "<TransitionModel>":  # a .mdl file; only decoding needs this part
            if not reader.skip_past("</TransitionModel>"):
                raise KaldiError("it is cut short")
            if (first := reader.word()) != "<Nnet3>":
                kind = _OTHERS.get(first, "no network")
                raise KaldiError(f"it holds {kind}: only nnet1 and nnet3 networks can run")
        if first == "<Nnet3>":
            return nnet3.read(reader, options)
        return nnet1.read(reader, first, options)
