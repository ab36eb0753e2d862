import numpy as np
import pytest
import soundfile

from support.data import package, shared
from support.features import (
    assert_close,
    assert_close_near_peak,
    features,
    frontend,
    kaldi_features,
    noise,
    recordings,
)

KINDS = ["kaldi-fbank", "kaldi-mfcc"]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("kaldi-fbank", {}), ("kaldi-fbank", {"num_mel_bins": 40}), ("kaldi-mfcc", {})],
    ids=str,
)
def test_speech_matches_kaldi_native_fbank(kind, settings):
    pipeline = frontend(kind, **settings)
    for samples in recordings():
        expected = kaldi_features(kind, samples, **settings)
        assert_close(pipeline.score(samples, rate=16000).scores, expected)


def test_narrow_filters_match_down_to_float32s_noise():
    """One or two FFT bins can cancel to 100 dB below the peak, where both sides show rounding."""
    pipeline = frontend("kaldi-fbank", num_mel_bins=80)
    for samples in recordings():
        expected = kaldi_features("kaldi-fbank", samples, num_mel_bins=80)
        assert_close_near_peak(pipeline.score(samples, rate=16000).scores, expected)


@pytest.mark.parametrize(("name", "settings"), [("fbank", {"num_mel_bins": 40}), ("mfcc", {})])
def test_matches_kaldi_itself(name, settings):
    folder = shared("kaldi/features")
    samples, rate = soundfile.read(folder / "chirp.wav", dtype="int16")
    with package("kaldi_native_io").SequentialFloatMatrixReader(f"ark:{folder / name}.ark") as ark:
        expected = next(np.array(matrix) for _, matrix in ark)
    assert_close(features(f"kaldi-{name}", samples, rate, **settings), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "settings",
    [
        {"window_type": "hamming", "remove_dc_offset": False, "preemphasis_coefficient": 0},
        {"window_type": "hanning", "use_energy": True, "raw_energy": False},
        {"window_type": "sine", "use_energy": True, "htk_compat": True, "energy_floor": 1e9},
        {"window_type": "blackman", "blackman_coeff": 0.4, "use_energy": False, "htk_compat": True},
        {"window_type": "rectangular", "round_to_power_of_two": False},
        {"frame_length": 20, "frame_shift": 12.5, "low_freq": 40, "high_freq": -400},
    ],
    ids=lambda settings: str(next(iter(settings.values()))),
)
def test_options(kind, settings):
    samples = noise(5000)
    assert_close(features(kind, samples, **settings), kaldi_features(kind, samples, **settings))


def test_cepstral_options():
    samples, settings = noise(5000), {"num_mel_bins": 40, "num_ceps": 40, "cepstral_lifter": 0}
    expected = kaldi_features("kaldi-mfcc", samples, **settings)
    assert_close(features("kaldi-mfcc", samples, **settings), expected)


def test_dither_has_the_power_of_kaldis_and_is_the_same_in_every_stream():
    knf, silence = package("kaldi_native_fbank"), np.zeros(160_000, np.int16)
    options = knf.FbankOptions()
    options.frame_opts.dither = 2
    (theirs := knf.OnlineFbank(options)).accept_waveform(16000, silence.astype(np.float32))
    expected = np.array([theirs.get_frame(i) for i in range(theirs.num_frames_ready)])
    found = features("kaldi-fbank", silence, dither=2)
    np.testing.assert_allclose(found.mean(axis=0), expected.mean(axis=0), atol=0.25)
    np.testing.assert_allclose(found.std(axis=0), expected.std(axis=0), rtol=0.25)
    assert np.array_equal(found[:98], features("kaldi-fbank", silence[:16000], dither=2))


def test_magnitudes_without_a_logarithm():
    samples, settings = noise(5000), {"use_power": False, "use_log_fbank": False}
    expected = kaldi_features("kaldi-fbank", samples, **settings)
    np.testing.assert_allclose(features("kaldi-fbank", samples, **settings), expected, rtol=1e-4)


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 48000])
def test_rates(rate):
    samples = noise(9000)
    expected = kaldi_features("kaldi-fbank", samples, rate, snip_edges=False)
    assert_close(features("kaldi-fbank", samples, rate, snip_edges=False), expected)


@pytest.mark.parametrize("snip_edges", [True, False])
def test_short_clips_and_edges(snip_edges):
    pipeline = frontend("kaldi-fbank", snip_edges=snip_edges)
    for length in 0, 1, 79, 80, 119, 121, 239, 240, 399, 400, 401, 559, 560, 1000:
        expected = kaldi_features("kaldi-fbank", noise(length), snip_edges=snip_edges)
        assert_close(pipeline.score(noise(length), rate=16000).scores, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_digital_silence(kind):
    samples = np.zeros(800, np.int16)
    assert_close(features(kind, samples), kaldi_features(kind, samples))


def test_deltas_repeat_the_features_ends_as_add_deltas_does():
    pipeline = frontend("kaldi-mfcc", deltas=2)
    first, second = (
        np.array([-2, -1, 0, 1, 2]) / 10,
        np.array([4, 4, 1, -4, -10, -4, 1, 4, 4]) / 100,
    )
    for length in 400, 900, 6000:
        parts = [kaldi_features("kaldi-mfcc", noise(length))]
        for taps in first, second:
            padded = np.pad(parts[0], ((len(taps) // 2,) * 2, (0, 0)), "edge")
            parts.append(np.lib.stride_tricks.sliding_window_view(padded, len(taps), 0) @ taps)
        assert_close(pipeline.score(noise(length), rate=16000).scores, np.hstack(parts))
