"""Features from Voxloom and from its oracles."""

import numpy as np
import soundfile

from support.data import package, shared
from voxloom.stream import Pipeline


def frontend(kind, rate=16000, **settings):
    return Pipeline.from_settings({"rates": [rate], "frontend": {"type": kind, **settings}})


def features(kind, samples, rate=16000, **settings):
    return frontend(kind, rate, **settings).score(samples, rate=rate).scores


def recordings():
    """Clean and noisy speech, as int16 at 16 kHz."""
    files = [*shared("audio/librivox").glob("*.wav"), *shared("audio/noisy").rglob("*.wav")]
    assert len(files) == 9
    return [soundfile.read(file, dtype="int16")[0] for file in sorted(files)]


def noise(length, seed=0):
    """int16 noise that swells and fades, with an offset."""
    swell = 1.2 + np.sin(np.arange(length) / 700)
    return (np.random.default_rng(seed).normal(200, 2000, length) * swell).astype(np.int16)


def kaldi_features(kind, samples, rate=16000, **settings):
    """kaldi-native-fbank's result for int16 samples and Kaldi's options."""
    knf = package("kaldi_native_fbank")
    options = knf.MfccOptions() if kind == "kaldi-mfcc" else knf.FbankOptions()
    options.frame_opts.dither, options.frame_opts.samp_freq = 0, rate
    renamed = {
        "frame_length": "frame_length_ms",
        "frame_shift": "frame_shift_ms",
        "preemphasis_coefficient": "preemph_coeff",
        "num_mel_bins": "num_bins",
    }
    for key, value in settings.items():
        name = renamed.get(key, key)
        parts = options, options.frame_opts, options.mel_opts
        setattr(next(part for part in parts if hasattr(part, name)), name, value)
    computer = (knf.OnlineMfcc if kind == "kaldi-mfcc" else knf.OnlineFbank)(options)
    computer.accept_waveform(rate, samples.astype(np.float32))
    computer.input_finished()
    return np.array([computer.get_frame(i) for i in range(computer.num_frames_ready)])


def assert_close(actual, expected, tolerance=1e-3):
    assert len(actual) == len(expected)
    if len(expected):
        assert actual.shape == expected.shape
        assert np.abs(actual - expected).max() <= tolerance


def assert_close_near_peak(actual, expected):
    """Natural logs of energies: 1e-3 within 70 dB of the frame's peak, and nearly always below."""
    assert actual.shape == expected.shape
    near = expected >= expected.max(axis=1, keepdims=True) - np.log(1e7)
    assert_close(actual[near], expected[near])
    assert_close(actual, expected, 1e-2)
    assert np.mean(np.abs(actual - expected) > 1e-3) < 2e-4
