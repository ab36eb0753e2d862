"""Kaldi's cases, read with the library that wraps Kaldi's own code."""

import random

import numpy as np

from support.data import ROOT, package
from voxloom.engine import Engine

CASES = ROOT / "tests" / "engine" / "formats" / "kaldi" / "cases"


def read_archive(path, kind="Matrix", prefix="ark"):
    with getattr(package("kaldi_native_io"), f"SequentialFloat{kind}Reader")(
        f"{prefix}:{path}"
    ) as reader:
        return {key: np.array(value) for key, value in reader}


def write_archive(specifier, matrices):
    with package("kaldi_native_io").FloatMatrixWriter(specifier) as writer:
        for key, matrix in matrices.items():
            writer.write(key, np.ascontiguousarray(matrix, np.float32))


def scores(model, frames, ivector=None, backend="native"):
    """Each output for a whole utterance, fed in two pieces and flushed."""
    engine, inputs = Engine(model, backend=backend), {next(iter(model.inputs)): frames}
    if "ivector" in model.inputs:
        inputs["ivector"] = np.tile(ivector, (len(frames), 1))
    cuts = slice(3), slice(3, None)
    pieces = [engine.run({name: x[cut] for name, x in inputs.items()}) for cut in cuts]
    pieces.append(engine.flush())
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in model.outputs}


def assert_same(actual, expected):
    """Within 1e-4: absolute, or relative for values above 1."""
    assert actual.shape == expected.shape
    assert (np.abs(actual - expected) <= 1e-4 * np.maximum(1, np.abs(expected))).all()


def mutants(content, count):
    """Seeded damage: cuts, changed bytes, extreme numbers, and stretches lost or repeated."""
    rng = random.Random(len(content))
    words = [b"0", b"-1", b"99999", b"1e39", b"nan", b"\xff\xff\xff\x7f", b"[", b"]", b"<", b"("]
    # Most of a file is weights, where damage changes nothing but numbers.
    marks = [n + 1 for n, byte in enumerate(content) if byte in b">=(,\4"] or [0]
    for _ in range(count):
        at = (
            rng.choice(marks) + rng.randrange(3)
            if rng.random() < 0.7
            else rng.randrange(len(content))
        )
        head, tail, word = content[:at], content[at:], rng.choice(words)
        yield rng.choice(
            [
                head,
                head + bytes([rng.randrange(256)]) + tail[1:],
                head + bytes([rng.choice(b"0123456789\0\1\2\3")]) + tail[1:],
                head + word + tail[len(word) :],
                head + word + tail,
                head + tail[rng.randrange(1, 60) :],
                head + tail[: rng.randrange(1, 200)] + tail,
            ]
        )
