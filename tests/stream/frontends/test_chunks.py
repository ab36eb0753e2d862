"""Chunks of frames, and the options that published recognisers need."""

import numpy as np
import pytest

from support.features import assert_close, features, frontend, kaldi_features, noise
from voxloom.stream import ManifestError

CHUNK = {"frames": 7, "step": 4, "tail_ms": 100}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("kaldi-fbank", {"snip_edges": False, "use_energy": True, "cmvn": {"mean": 9, "std": 2}}),
        ("kaldi-mfcc", {"htk_compat": True}),
        ("mfcc", {}),
        ("mel", {"size": 400, "hop": 160, "center": True, "edge": "reflect", "log": "db"}),
        ("stft", {"size": 256, "hop": 160, "output": "complex"}),
        ("window", {"size": 200, "hop": 160}),
    ],
)
def test_a_chunk_holds_the_frames_of_the_audio_and_then_of_silence(kind, settings):
    audio = noise(5000)
    chunks = features(kind, audio, chunk=CHUNK, **settings)
    frames = features(kind, np.pad(audio, (0, 8000)), **settings)
    assert len(chunks) == -(-(5000 + 1600) // (4 * 160))
    expected = np.stack([frames[4 * n :][:7].ravel() for n in range(len(chunks))])
    if kind == "mfcc":  # Its pre-emphasis stops at the stream's end, as its package's does.
        chunks, expected = chunks[:6], expected[:6]
    assert_close(chunks, expected)


def test_nemos_features_are_those_of_kaldi_native_fbank():
    settings = {"is_librosa": True, "window_type": "hann", "remove_dc_offset": False}
    settings |= {"num_mel_bins": 128, "low_freq": 0, "snip_edges": False}
    energies = kaldi_features("kaldi-fbank", noise(5000), use_log_fbank=False, **settings)
    found = features("kaldi-fbank", noise(5000), log_offset=1e4, **settings)
    assert_close(found, np.log(energies + 1e4))


def test_top_db_counts_from_the_peak_of_a_chunk():
    plain = features("mel", noise(5000), log="db", chunk=CHUNK)
    limited = features("mel", noise(5000), log="db", chunk=CHUNK, top_db=20)
    assert_close(limited, np.maximum(plain, plain.max(axis=1, keepdims=True) - 20))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("mel", {"chunk": {"frames": 3, "step": 4}}, "cannot exceed frames"),
        ("mel", {"chunk": CHUNK, "deltas": 1}, "chunk goes with no running_cmvn, deltas"),
        ("mel", {"chunk": {"frames": 1000, "step": 9}, "hop": 512}, "the limit is 262,144"),
        ("erb", {"chunk": CHUNK}, "chunk"),
    ],
)
def test_what_chunks_cannot_do_is_refused(kind, settings, message):
    with pytest.raises(ManifestError, match=message):
        frontend(kind, **settings)
