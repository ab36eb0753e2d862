"""Class priors, from a file of counts or from an nnet3 model that holds them."""

from pathlib import Path

import numpy as np

from voxloom.engine.formats.kaldi.reader import KaldiError, TokenReader
from voxloom.engine.graph.cells import Array

_RAREST = 1e-10  # nnet-forward rules out a rarer class, by giving it this log prior:
_RULED_OUT = np.sqrt(np.finfo(np.float32).max)


def log_priors(path: Path) -> Array:
    with path.open("rb") as file:
        reader = TokenReader(file)
        reader.begin()
        if reader.next_byte() == b"<":
            return _stored(reader)
        if not reader.at_array():
            raise KaldiError("expected counts between [ and ], in UTF-8, or an nnet3 .mdl file")
        counts = _vector(reader)
        if reader.next_byte():
            raise KaldiError("there is more after the counts")
    shares = counts / counts.sum()
    return np.asarray(np.where(shares < _RAREST, _RULED_OUT, np.log(shares + 1e-20)))


def _stored(reader: TokenReader) -> Array:
    """A model's own priors, as `nnet3-compute --use-priors` has them: not scaled or floored."""
    if not (reader.skip_past("</Nnet3>") and reader.skip_past("<Priors> ")):
        raise KaldiError("this model holds no priors")
    priors = _vector(reader)
    return np.where(priors > 0, np.log(priors + 1e-300), _RULED_OUT)


def _vector(reader: TokenReader) -> Array:
    values = reader.array()
    if not values.size:
        raise KaldiError("its list of counts or priors is empty")
    if 1 not in values.shape:
        raise KaldiError(f"expected one list of counts, but found a matrix of {values.shape}")
    if not (values.min() >= 0 and 0 < values.max() < np.finfo(np.float32).max):
        raise KaldiError("counts must be finite, not negative and not all zero")
    return values.ravel().astype(np.float64)
