"""Reading the folder of an i-vector extractor, as Kaldi's online recipes leave it."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import numpy as np

from voxloom.engine import ModelError
from voxloom.engine.errors import blame
from voxloom.engine.formats.kaldi.reader import KaldiError, TokenReader
from voxloom.engine.graph.cells import Array
from voxloom.stream import validation
from voxloom.stream.recognition import normalising, texts
from voxloom.stream.recognition.cache import kept
from voxloom.stream.recognition.ivectors import Extractor
from voxloom.stream.recognition.normalising import Normaliser
from voxloom.stream.recognition.settings import Ivector
from voxloom.stream.recognition.texts import opened

T = TypeVar("T")
MAX_DIMENSIONS, MAX_GAUSSIANS = 400, 4096

_Context = Annotated[int, msgspec.Meta(ge=0, le=100)]


class _Splice(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    left_context: _Context = 4
    right_context: _Context = 4


def read(
    settings: Ivector, locate: Callable[[str], Path], width: int
) -> tuple[Normaliser, Extractor]:
    """Read an extractor for frames of `width` features. Raises ModelError, which names the file."""

    def file(name: str) -> Path:
        return locate(f"{settings.folder}/{name}")

    splice = _options(file("splice.conf"), _Splice)
    cmvn = _options(path := file("online_cmvn.conf"), normalising.CmvnOptions)
    if cmvn.skip_dims != "":
        raise ModelError(f"{path}: --skip-dims is not supported")
    normaliser = Normaliser.read(file("global_cmvn.stats"), cmvn, width)
    files = {name: file(name) for name in ("final.mat", "final.dubm", "final.ie")}
    derived = kept(files, lambda: _derived(files))
    spliced = (splice.left_context + 1 + splice.right_context) * width
    if len(derived[0]) - spliced not in (0, 1):  # The LDA matrix may have a row of offsets.
        raise ModelError(
            f"{files['final.mat']} does not fit the {spliced} features of {file('splice.conf')}"
        )
    return normaliser, Extractor(
        *derived,
        left=splice.left_context,
        right=splice.right_context,
        period=settings.period,
        num_gselect=settings.num_gselect,
        min_post=float(settings.min_post),
        posterior_scale=float(settings.posterior_scale),
        max_count=float(settings.max_count),
    )


def _options(path: Path, kind: type[T]) -> T:
    with blame(path):
        try:
            return validation.checked(texts.options(path), kind)
        except ValueError as error:
            raise ModelError(str(error)) from None


def _finite(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        if not (np.abs(values) < 1e15).all():
            raise KaldiError("it holds NaN, or a number above 1e15")
    return values.astype(np.float64)


def _derived(files: dict[str, Path]) -> tuple[Array, Array, Array, Array, float]:
    """Work out the first five fields of an `Extractor`."""
    with opened(files["final.mat"]) as reader:
        lda = _finite(reader.array())
    with opened(files["final.dubm"]) as reader:
        gaussians = _mixture(reader, len(lda))
    with opened(files["final.ie"]) as reader:
        subspace = _subspace(reader, gaussians.shape[1], len(lda))
    return lda.T.copy(), gaussians, *subspace


def _mixture(reader: TokenReader, width: int) -> Array:
    """Read a column for each Gaussian, which gives its log-likelihood from `[x, x * x, 1]`."""
    reader.expect("<DiagGMM>")
    parts = {}
    while (tag := reader.word()) in ("<GCONSTS>", "<WEIGHTS>", "<MEANS_INVVARS>", "<INV_VARS>"):
        parts[tag] = reader.array()
    weights, scaled, precisions = (
        _finite(parts.get(tag, np.zeros((0, 0))))
        for tag in ("<WEIGHTS>", "<MEANS_INVVARS>", "<INV_VARS>")
    )
    if not 1 <= weights.size <= MAX_GAUSSIANS:
        raise KaldiError(f"it has {weights.size} Gaussians: 1 to {MAX_GAUSSIANS:,} can run")
    if not scaled.shape == precisions.shape == (weights.size, width) or not width:
        raise KaldiError(f"its Gaussians do not fit the {width} features of final.mat")
    if precisions.min() < 1e-15 or weights.min() < 0:
        raise KaldiError("it has a negative weight or variance")
    constants = np.log(weights.ravel() + 1e-300)
    constants += 0.5 * (np.log(precisions) - scaled**2 / precisions).sum(axis=1)
    return np.ascontiguousarray(np.vstack([scaled.T, -0.5 * precisions.T, constants]))


def _subspace(reader: TokenReader, count: int, width: int) -> tuple[Array, Array, float]:
    reader.expect("<IvectorExtractor>")
    reader.expect("<w>")
    if reader.array().size:
        raise KaldiError("its weights depend on the i-vector, so it cannot run online")
    reader.expect("<w_vec>")
    reader.array()
    reader.expect("<M>")
    if reader.count() != count:
        raise KaldiError(f"it is not for the {count} Gaussians of final.dubm")
    bases = [_finite(reader.array()) for _ in range(count)]
    size = bases[0].shape[1]
    if not 1 <= size <= MAX_DIMENSIONS or any(basis.shape != (width, size) for basis in bases):
        raise KaldiError(f"its matrices must have {width} rows and 1 to {MAX_DIMENSIONS} columns")
    reader.expect("<SigmaInv>")
    linear = np.empty((count, width, size), np.float32)
    quadratic = np.empty((count, size * (size + 1) // 2), np.float32)
    lower = np.tril_indices(size)
    for g, basis in enumerate(bases):
        weighted = _finite(reader.symmetric(width)) @ basis
        linear[g], quadratic[g] = _finite(weighted), _finite(basis.T @ weighted)[lower]
    reader.expect("<IvectorOffset>")
    return linear, quadratic, _finite(np.array(reader.number().real)).item()
