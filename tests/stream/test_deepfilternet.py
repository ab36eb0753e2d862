"""The catalogue's DeepFilterNet3, against its makers' runtime."""

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

from benchmarks.peers.deepfilternet import DELAY, HOP, LibDf
from benchmarks.signals import packets_of
from support import data
from support.benchmarks import libdf
from support.pipelines import assert_same, from_catalogue, streamed
from voxloom.stream import ManifestError, Pipeline, catalogue
from voxloom.stream.audio.encodings import as_int16
from voxloom.stream.results import joined

NAME, RATE = "deepfilternet3", 48000


@pytest.fixture(scope="module")
def hub():
    with from_catalogue(NAME).hub(4) as hub:
        yield hub


def recording(kind, name, seconds):
    samples, _ = soundfile.read(data.shared(f"audio/noisy/{kind}/{name}.wav"), seconds * 16000)
    return as_int16(resample_poly(samples, 3, 1))


def makers(noisy, **limit):
    peer = LibDf(libdf(), *catalogue.entry(NAME).fetch(), **limit)
    return np.concatenate([*map(peer, packets_of(np.pad(noisy, (0, DELAY)), HOP))])[DELAY:]


def si_sdr(estimate, clean):
    target = clean * (estimate @ clean) / (clean @ clean)
    return 10 * np.log10(np.sum(target**2) / np.sum((estimate - target) ** 2))


@pytest.mark.parametrize("name", ["0119", "0174"])
def test_it_equals_the_makers_runtime(hub, name):
    noisy, clean = recording("noisy", name, 5), recording("clean", name, 5) / 32768
    audio, expected = streamed(hub, noisy, [4800], rate=RATE).audio, makers(noisy)
    np.testing.assert_allclose(audio, expected, atol=1e-4)
    assert si_sdr(audio, clean) == pytest.approx(si_sdr(expected, clean), abs=0.01)
    assert si_sdr(audio, clean) > si_sdr(noisy, clean) + 3


def test_a_compiled_copy_takes_the_makers_limit(tmp_path):
    from_catalogue(NAME).save(tmp_path / "denoiser.vlm")
    limited = Pipeline.load(tmp_path / "denoiser.vlm", {"decoder.attenuation_limit_db": 12})
    noisy = recording("noisy", "0119", 1)
    with limited.hub(1) as hub:
        audio = streamed(hub, noisy, [4800], rate=RATE).audio
    np.testing.assert_allclose(audio, makers(noisy, limit_db=12), atol=1e-4)


@pytest.mark.parametrize("rate", [8000, 44100, RATE])
def test_packets_neighbours_and_snapshots_change_no_bit(hub, rate):
    noisy = recording("noisy", "0119", 1)[: rate // 4 + 1]
    expected = streamed(hub, noisy, [len(noisy)], rate=rate)
    assert expected.audio.shape == noisy.shape
    assert_same(streamed(hub, noisy, [1, 160, 721], rate=rate), expected)

    call, neighbour, cut = hub.open("call", rate), hub.open("neighbour", rate), rate // 7
    call.feed(noisy[:cut])
    neighbour.feed(noisy[::-1].copy())
    first = hub.poll()["call"]
    moved = hub.open("moved", snapshot=call.snapshot())
    moved.feed(noisy[cut:])
    assert_same(joined([first, moved.finish()]), expected)
    call.finish()
    neighbour.finish()


def test_silence_stays_silent_once_the_running_means_reach_zero():
    from_catalogue(NAME)
    with Pipeline.load(NAME, {"frontend.decay": 0}).hub(1, backend="reference") as hub:
        result = streamed(hub, np.zeros(HOP, np.int16), [HOP], rate=RATE)
    assert (result.error, result.audio.tolist()) == (None, [0] * HOP)


@pytest.mark.parametrize("setting", [{"bands": 200}, {"min_bins": 9}, {"low_bins": 258}])
def test_bands_that_do_not_fit_are_refused(setting):
    with pytest.raises(ManifestError, match="more than the FFT's 257 bins"):
        Pipeline.from_settings({"frontend": {"type": "erb", **setting}})
