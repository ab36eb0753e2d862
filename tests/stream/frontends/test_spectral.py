import numpy as np
import pytest
from scipy import signal

from support.data import package
from support.features import (
    assert_close,
    assert_close_near_peak,
    features,
    frontend,
    noise,
    recordings,
)
from voxloom.engine import Engine, Model
from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.timing import Timeline
from voxloom.stream.frontends import FRONT_ENDS
from voxloom.stream.frontends.base import Frame


def frames(samples, size, hop):
    return np.lib.stride_tricks.sliding_window_view(samples / 32768, size)[::hop]


def spectra(samples, size, hop):
    """SciPy's, with frames centred on multiples of the hop."""
    stft = signal.ShortTimeFFT(signal.get_window("hann", size), hop, 1, phase_shift=None)
    return stft.stft(samples / 32768, 0, 1 + len(samples) // hop).T


def test_windows_with_a_lead():
    pipeline = frontend("window", size=576, hop=512, lead=64)
    assert len(pipeline.score(noise(0), rate=16000).scores) == 0
    for length in 1, 511, 512, 513, 3000:
        expected = frames(np.pad(noise(length), (64, -length % 512)), 576, 512)
        assert_close(pipeline.score(noise(length), rate=16000).scores, expected, 0)


@pytest.mark.parametrize(
    ("pad_end", "counts"), [(True, [0, 1, 1, 1, 2, 2]), (False, [0, 0, 0, 1, 1, 2])]
)
def test_frame_counts(pad_end, counts):
    pipeline = frontend("window", size=400, hop=160, pad_end=pad_end)
    lengths = 0, 1, 399, 400, 401, 560
    assert [len(pipeline.score(noise(n), rate=16000).scores) for n in lengths] == counts


@pytest.mark.parametrize("periodic", [True, False])
@pytest.mark.parametrize("name", ["hann", "hamming", "blackman"])
def test_window_functions(name, periodic):
    expected = frames(noise(640), 64, 64) * signal.get_window(name, 64, periodic) * 3
    actual = features("window", noise(640), size=64, window=name, periodic=periodic, scale=3)
    assert_close(actual, expected, 1e-6)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("magnitude", np.abs),
        ("power", lambda z: np.abs(z) ** 2),
        ("complex", lambda z: np.ascontiguousarray(z).view(float)),
    ],
)
def test_stft_of_speech_matches_scipy(output, expected):
    pipeline = frontend("stft", size=320, hop=160, center=True, output=output)
    for samples in recordings():
        actual = pipeline.score(samples, rate=16000).scores
        assert_close(actual, expected(spectra(samples, 320, 160)))


def test_log_power_has_a_floor():
    samples = np.concatenate([noise(2000), np.zeros(2000, np.int16)])
    expected = np.log10(np.maximum(np.abs(spectra(samples, 512, 128)) ** 2, 1e-12))
    assert_close(features("stft", samples, center=True, output="log10-power"), expected)


@pytest.mark.parametrize(("size", "points"), [(400, 512), (401, 512), (400, 441)])
def test_a_centred_window_lies_in_the_middle_of_its_fft(size, points):
    before = (points - size) // 2
    window = np.pad(signal.get_window("hann", size), (before, points - size - before))
    settings = {"size": size, "fft_size": points, "hop": 160, "center": True, "edge": "reflect"}
    pipeline = frontend("stft", output="complex", **settings)
    for length in 1599, 1600:
        padded = np.pad(noise(length), points // 2, "reflect")
        expected = np.fft.rfft(frames(padded, points, 160) * window).view(float)
        assert_close(pipeline.score(noise(length), rate=16000).scores, expected, 1e-5)


def test_mel_of_speech_matches_librosas_filters_in_kaldi_native_fbank():
    knf = package("kaldi_native_fbank")
    mel, frame = knf.MelBanksOptions(), knf.FrameExtractionOptions()
    mel.num_bins, mel.low_freq, mel.is_librosa, frame.round_to_power_of_two = 80, 0, True, False
    filters = knf.MelBanks(mel, frame).get_matrix()
    pipeline = frontend("mel", size=400, hop=160, center=True, log="ln")
    for samples in recordings():
        power = np.abs(spectra(samples, 400, 160)) ** 2 @ filters.T
        assert_close_near_peak(
            pipeline.score(samples, rate=16000).scores, np.log(power.clip(1e-10))
        )


def test_htk_mel_of_magnitudes_in_decibels():
    mels = np.linspace(*2595 * np.log10(1 + np.array([100, 7000]) / 700), 22)
    corners, bins = 700 * (10 ** (mels / 2595) - 1), np.fft.rfftfreq(512, 1 / 16000)
    filters = np.array([np.interp(bins, corners[i : i + 3], [0, 1, 0]) for i in range(20)])
    expected = 20 * np.log10(np.abs(spectra(noise(3000), 512, 128)) @ filters.T)
    settings = {"bins": 20, "low_freq": 100, "high_freq": 7000, "mel_scale": "htk", "norm": "none"}
    actual = features("mel", noise(3000), center=True, power=1, log="db", **settings)
    assert_close(actual, expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 512, "hop": 256, "window": "sqrt-hann"},
        {"size": 400, "hop": 160, "fft_size": 512, "center": True, "scale": 32768},
        {"size": 512, "hop": 128, "window": "rectangular"},
    ],
    ids=str,
)
def test_inverse_and_synthesis_window_give_the_audio_back(settings):
    stft, size, hop = FRONT_ENDS["stft"](**settings), settings["size"], settings["hop"]
    b = Builder()
    frame = Frame(b.input("x", (size,)), b.tensor(size))
    spectrum = stft.build(Timeline(b), frame, 16000, None).signals["spectrum"]
    graph = b.finish({"y": stft.inverse(b, spectrum) * stft.synthesis_window(16000)})
    samples, audio = noise(4000), np.zeros(4000)
    for j, row in enumerate(Engine(Model(graph)).run({"x": frames(samples, size, hop)})["y"]):
        audio[j * hop : j * hop + size] += row
    assert_close(audio[size:-size], samples[size:-size] / 32768, 1e-6)
