"""DTLN-aec against its makers' loop round LiteRT, on recordings of real devices."""

import numpy as np
import pytest
import soundfile

from support.data import package, shared
from support.echo import late
from voxloom.stream import ManifestError, Pipeline


@pytest.fixture(scope="module")
def files():
    return sorted(shared("models/dtln-aec").glob("*.tflite"))


@pytest.fixture(scope="module")
def clean(files):
    pipeline = Pipeline.load(f"dtln-aec:{files[0].parent}")
    return lambda near, far: pipeline.score(near, 16000, far_end=far).audio * 32768


def pair(name):
    both = [
        soundfile.read(shared(f"audio/echo/{name}_{side}.wav"), dtype="int16")[0]
        for side in ("mic", "lpb")
    ]
    return [x[: min(map(len, both)) // 128 * 128] for x in both]


def decibels(x, y):
    return 10 * np.log10(np.square(x, dtype=float).sum() / np.square(y, dtype=float).sum())


def litert(files, near, far):
    package("ai_edge_litert")
    peers = package("benchmarks.peers.dtln_aec")
    loop = peers.Loop(*map(peers.Network, files, ["input_3", "input_6"]))
    hops = (np.pad(x, (0, peers.DELAY)).reshape(-1, peers.HOP) for x in (near, far))
    made = [loop(x.tobytes(), y.tobytes()) for x, y in zip(*hops, strict=True)]
    return np.concatenate(made)[peers.DELAY :] * 32768


def test_as_much_echo_is_removed_as_under_litert(files, clean):
    near, far = pair("farend_singletalk")
    assert abs(decibels(clean(near, far), litert(files, near, far))) < 1


def test_the_near_end_is_kept_as_under_litert(files, clean):
    near, far = pair("nearend_singletalk")
    ours, theirs = clean(near, far), litert(files, near, far)
    assert decibels(theirs, ours - theirs) > 25
    assert decibels(near, ours) < 1


@pytest.mark.parametrize("delay", [1601, 3200, 8000])
def test_echo_is_removed_from_a_microphone_that_is_late(clean, delay):
    near, far = pair("farend_singletalk")
    assert decibels(late(near, delay), clean(late(near, delay), far)) > 30


def test_double_talk_gives_the_same_speech_when_the_microphone_is_late(clean):
    near, far = pair("doubletalk")
    expected = late(clean(near, far), 3200)
    assert decibels(expected, clean(late(near, 3200), far) - expected) > 15


def test_a_pair_is_chosen_by_its_name_and_a_wrong_one_is_refused(files, tmp_path):
    def link(name, file):
        (tmp_path / f"dtln_aec_{name}.tflite").symlink_to(file)

    with pytest.raises(ManifestError, match="no such folder: download dtln_aec_128_1"):
        Pipeline.load(f"dtln-aec:{tmp_path}/none")
    with pytest.raises(ManifestError, match="it has no dtln_aec"):
        Pipeline.load(f"dtln-aec:{tmp_path}")
    link("128_1", files[0])
    with pytest.raises(ManifestError, match=r"128_2\.tflite: it is missing"):
        Pipeline.load(f"dtln-aec:{tmp_path}")
    link("256_1", files[0])
    link("256_2", files[1])
    link("512_1", files[1])
    link("512_2", files[0])
    assert Pipeline.load(tmp_path).name == "dtln-aec:dtln_aec_256"
    with pytest.raises(ManifestError, match=r"512_1\.tflite: it is not DTLN-aec's"):
        Pipeline.load(f"dtln-aec:{tmp_path}/dtln_aec_512")
