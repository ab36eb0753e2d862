"""A damaged file gives a ModelError or a model that runs, and takes little memory."""

import io
import tracemalloc

import numpy as np
import pytest

from support.data import shared
from support.kaldi import CASES, mutants
from voxloom.engine import Engine, ModelError, load
from voxloom.engine.formats.kaldi.reader import KaldiError, TokenReader

NNET1 = ["lstm.nnet", "pooling.nnet", "parallel.txt"]
NNET3 = ["tdnn_lstm.mdl", "gru.raw", "cnn_attention.raw", "components.raw", "components.txt"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("file", NNET1 + NNET3)
def test_networks(file, tmp_path):
    refused, path = 0, tmp_path / file
    for content in mutants((CASES / file).read_bytes(), 150):
        path.write_bytes(content)
        try:
            model = load(path)
        except ModelError:
            refused += 1
            continue
        assert sum(model.graph.sizes) < 1 << 22
        zeros = {name: np.zeros((1, *shape)) for name, shape in model.inputs.items()}
        assert Engine(model, backend="reference").step(zeros).keys() == model.outputs.keys()
    assert 50 < refused < 150


@pytest.mark.filterwarnings("error")
def test_counts(tmp_path):
    refused, path = 0, tmp_path / "counts"
    for content in mutants(b"[ 5 1 0 2 40 ]\n", 60):
        path.write_bytes(content)
        try:
            assert load(CASES / "lstm.nnet", counts=path).outputs == {"output": (5,)}
        except ModelError:
            refused += 1
    assert 20 < refused < 60


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("file", ["fbank.ark", "fbank.txt", "fbank_cm2.ark", "fbank_cm3.ark"])
def test_matrices(file):
    refused = 0
    tracemalloc.start()
    try:
        for content in mutants(shared(f"kaldi/features/{file}").read_bytes(), 150):
            reader = TokenReader(io.BytesIO(content))
            try:
                reader.key()
                reader.begin()
                assert reader.array().ndim == 2
            except KaldiError:
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert 20 < refused < 150
