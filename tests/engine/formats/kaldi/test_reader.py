"""Matrices in each of Kaldi's encodings."""

import io
import struct

import numpy as np
import pytest

from support.data import shared
from support.kaldi import read_archive
from voxloom.engine.formats.kaldi.reader import MAX_WORD, KaldiError, TokenReader


class Trickle(io.BytesIO):
    """A pipe that delivers a byte at a time."""

    def read1(self, size=-1):
        return self.read(1)


def matrix(content, stream=io.BytesIO):
    reader = TokenReader(stream(content))
    key = reader.key()
    reader.begin()
    values = reader.array()
    assert not reader.next_byte()
    return key, values


@pytest.mark.parametrize("stream", [io.BytesIO, Trickle])
@pytest.mark.parametrize(
    ("file", "decoded"),
    [
        ("fbank.ark", "fbank.ark"),
        ("fbank.txt", "fbank.txt"),
        *((f"fbank_cm{n}.ark", f"fbank_cm{n}.decoded.ark") for n in (2, 3, 5)),
    ],
)
def test_matrices_are_kaldis(file, decoded, stream):
    folder = shared("kaldi/features")
    key, values = matrix((folder / file).read_bytes(), stream)
    np.testing.assert_allclose(values, read_archive(folder / decoded)[key], rtol=0, atol=4e-6)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"k \0BDM \4\1\0\0\0\4\2\0\0\0" + struct.pack("<2d", 1.5, -2), [[1.5, -2]]),
        (b"k \0BFV \4\2\0\0\0" + struct.pack("<2f", 1.5, -2), [[1.5, -2]]),
        (b"k \0BFM \4\0\0\0\0\4\0\0\0\0", []),
        (b"k \0BCM " + bytes(20), []),
        (b"k [ ]", []),
        (b"k\t[1 2;3 4]\r\n", [[1, 2], [3, 4]]),
    ],
)
def test_other_forms(content, expected):
    assert matrix(content)[1].tolist() == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"k \0BFM \4\0\x40\0\0\4\0\x40\0\0", "cut short"),
        (b"k \0BFM \4\0\0\1\0\4\0\0\1\0", "the limit is"),
        (b"k \0BFM \4\xff\xff\xff\xff\4\1\0\0\0", "negative"),
        (b"k \0B\4\1\0\0\0\4\7\0\0\0", "expected a matrix or a vector"),
        (b"k [ 1 2", "a ] is missing"),
        (b"k" * (MAX_WORD + 1), "longer than"),
        ("k [ 1 ]".encode("utf-16"), "UTF-8"),
    ],
)
def test_faults(content, cause):
    with pytest.raises(KaldiError, match=cause):
        matrix(content)
