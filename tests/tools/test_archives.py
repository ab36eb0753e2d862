import os
import threading
import tracemalloc

import click
import numpy as np
import pytest

from support.data import package
from voxloom.tools.output.archives import open_archive, parse_target

RANDOM = np.random.default_rng(0)
MATRICES = {
    "a/call": RANDOM.normal(size=(70, 3)).astype(np.float32) * np.float32([1e-9, 1, 1e9]),
    "empty": np.zeros((0, 3), np.float32),
    "two words": RANDOM.random((5, 1), np.float32),
}


def write(specifier, matrices=MATRICES):
    with open_archive(parse_target(specifier)) as archive:
        for id, rows in matrices.items():
            with archive.matrix(id) as matrix:
                for piece in np.array_split(rows, 3):
                    matrix.append(piece)


def test_numpy_reads_an_npz(tmp_path):
    write(f"{tmp_path}/out.npz")
    with np.load(tmp_path / "out.npz") as stored:
        assert list(stored) == list(MATRICES)
        for id, rows in MATRICES.items():
            np.testing.assert_array_equal(stored[id], rows, strict=True)


@pytest.mark.parametrize(
    ("writing", "reading"),
    [
        ("ark:{0}/a", "ark:{0}/a"),
        ("ark,t:{0}/a", "ark:{0}/a"),
        ("ark,scp:{0}/a,{0}/s", "scp:{0}/s"),
        ("ark,t,scp:{0}/a,{0}/s", "scp:{0}/s"),
    ],
)
def test_kaldi_reads_an_ark(tmp_path, writing, reading):
    kaldi = package("kaldi_native_io")
    write(writing.format(tmp_path))
    with kaldi.SequentialFloatMatrixReader(reading.format(tmp_path)) as reader:
        stored = {key: np.array(rows) for key, rows in reader}
    assert list(stored) == ["a/call", "empty", "two_words"]
    for found, rows in zip(stored.values(), MATRICES.values(), strict=True):
        assert found.tolist() == rows.tolist()


@pytest.mark.parametrize(
    "text", ["out.txt", "ark:", "ark:| gzip > a", "ark:a |", "scp:a", "ark,x:a", "ark,scp:a"]
)
def test_a_bad_specifier_is_refused(text):
    with pytest.raises(click.BadParameter):
        parse_target(text)


def test_an_older_archive_outlives_a_failure(tmp_path):
    path = tmp_path / "out.npz"
    path.write_bytes(b"older")
    write(str(path), {})
    with pytest.raises(IndexError):
        write(str(path), {**MATRICES, "not a matrix": np.zeros(3)})
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"older"]


def test_a_link_and_a_pipe_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to("real")
    write(f"ark:{tmp_path}/link")
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=write, args=[f"ark:{tmp_path}/pipe"])
    writer.start()
    assert (tmp_path / "pipe").read_bytes() == (tmp_path / "real").read_bytes()
    writer.join()
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("specifier", ["{}/out.npz", "ark:{}/out"])
def test_a_long_matrix_is_never_held_whole(tmp_path, specifier):
    rows = np.ones((1000, 100), np.float32)
    tracemalloc.start()
    target = parse_target(specifier.format(tmp_path))
    with open_archive(target) as archive, archive.matrix("long") as matrix:
        for _ in range(50):
            matrix.append(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000 < 50 * rows.nbytes < target.path.stat().st_size
