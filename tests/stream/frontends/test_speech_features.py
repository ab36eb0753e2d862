import numpy as np
import pytest
import python_speech_features as psf

from support.features import assert_close, features, frontend, noise, recordings
from voxloom.stream.frontends.speech_features import mel_filters


@pytest.mark.parametrize("kind", ["mfcc", "logfbank"])
def test_speech_matches_the_package(kind):
    pipeline = frontend(kind)
    for samples in recordings():
        assert_close(pipeline.score(samples, rate=16000).scores, getattr(psf, kind)(samples))


def test_the_filters_are_the_packages_to_the_bit():
    random = np.random.default_rng(0)
    for _ in range(300):
        rate = random.choice([8000, 16000, 22050, 44100]).item()
        low, high = random.choice([0, 64, 300]), rate / random.choice([2, 2.5, 4])
        given = random.integers(1, 130), random.choice([161, 256, 512, 2048]), rate, low, high
        assert mel_filters(*given).tobytes() == psf.get_filterbanks(*given).tobytes()


def test_fbank_matches_the_package():
    pipeline = frontend("fbank")
    for samples in recordings():
        actual = pipeline.score(samples, rate=16000).scores
        np.testing.assert_allclose(actual, psf.fbank(samples)[0], rtol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"winlen": 0.032, "winstep": 0.016, "numcep": 20, "nfilt": 40, "nfft": 1024},
        {"lowfreq": 300, "highfreq": 3400, "preemph": 0, "ceplifter": 0, "appendEnergy": False},
        {"winlen": 0.01, "winstep": 0.025, "nfft": 161},
        {"nfilt": 128},  # some filters are empty
    ],
    ids=str,
)
def test_parameters(settings):
    samples = noise(5000)
    assert_close(features("mfcc", samples, **settings), psf.mfcc(samples, **settings))


@pytest.mark.parametrize(("name", "function"), [("hamming", np.hamming), ("hann", np.hanning)])
def test_windows_are_numpys(name, function):
    samples = noise(5000)
    assert_close(features("mfcc", samples, winfunc=name), psf.mfcc(samples, winfunc=function))


def test_short_clips_and_the_padded_last_frame():
    pipeline = frontend("mfcc")
    assert pipeline.score(noise(0), rate=16000).scores.shape == (0, 13)
    for length in 1, 2, 399, 400, 401, 559, 560, 561:
        samples = noise(length)
        assert_close(pipeline.score(samples, rate=16000).scores, psf.mfcc(samples))


def test_digital_silence():
    samples = np.concatenate([noise(800), np.zeros(2000, np.int16), noise(800)])
    assert_close(features("mfcc", samples), psf.mfcc(samples))


def test_int16_and_float_audio_give_the_same_features_at_the_stated_scale():
    samples = noise(3000)
    floats = samples / np.float32(32768)
    np.testing.assert_array_equal(features("mfcc", floats), features("mfcc", samples))
    assert_close(features("mfcc", samples, scale=1), psf.mfcc(floats.astype(float)))


@pytest.mark.parametrize(
    ("rate", "nfft"), [(8000, 512), (22050, 1024), (44100, 2048), (48000, 2048)]
)
def test_the_fft_holds_the_whole_frame(rate, nfft):
    samples = noise(9000)
    assert_close(features("mfcc", samples, rate), psf.mfcc(samples, rate, nfft=nfft))


@pytest.mark.filterwarnings("ignore:The 'warn' function is deprecated")
def test_the_frame_is_cut_on_request():
    samples = noise(9000)
    assert_close(features("mfcc", samples, 48000, nfft=512), psf.mfcc(samples, 48000))


@pytest.mark.parametrize(("order", "reach"), [(1, 1), (2, 2), (3, 4)])
def test_deltas(order, reach):
    pipeline = frontend("mfcc", deltas=order, delta_window=reach)
    for length in 1, 401, 900, 6000:
        parts = [psf.mfcc(noise(length))]
        for _ in range(order):
            parts.append(psf.delta(parts[-1], reach))
        assert_close(pipeline.score(noise(length), rate=16000).scores, np.hstack(parts))
