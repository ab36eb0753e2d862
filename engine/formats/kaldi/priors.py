"""Class priors, from a file of counts or from an nnet3 model that holds them."""

from pathlib import Path

import numpy as np

from voxloom.engine.cells import Array
from voxloom.engine.formats.kaldi.reader import KaldiError, Reader

_RAREST = 1e-10  # nnet-forward rules out a rarer class, by giving it this log prior:
_RULED_OUT = np.sqrt(np.finfo(np.float32).max)


def log_priors(path: Path) -> Array:
    with path.open("rb") as file:
        reader = Reader(file)
        reader.begin()
        if (not reader.binary and reader.next_byte() == b"<") or reader.peek() == b"<":
            return _stored(reader)
        if not reader.at_array():
            raise KaldiError("expected counts between [ and ], in UTF-8, or an nnet3 .mdl file")
        counts = _vector(reader).astype(np.float64)
        if reader.next_byte():
            raise KaldiError("there is more after the counts")
    if not (counts.min() >= 0 and 0 < counts.max() < 1e100):
        raise KaldiError("counts must be finite, not negative and not all zero")
    shares = counts / counts.sum()
    return np.where(shares < _RAREST, _RULED_OUT, np.log(shares + 1e-20))


def _stored(reader: Reader) -> Array:
    """As `nnet3-compute --use-priors` takes them: neither scaled nor floored."""
    if not (reader.skip_past("</Nnet3>") and reader.skip_past("<Priors> ")):
        raise KaldiError("this model holds no priors")
    priors = _vector(reader)
    if not 0 < priors.min() <= priors.max() < np.inf:
        raise KaldiError("its priors must be positive and finite")
    return np.asarray(np.log(priors))


def _vector(reader: Reader) -> Array:
    values = reader.array()
    if not values.size:
        raise KaldiError("its list of counts or priors is empty")
    if 1 not in values.shape:
        raise KaldiError(f"expected one list of counts, but found a matrix of {values.shape}")
    return values.ravel()
