"""Audio for when the user gives none."""

from pathlib import Path

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.encodings import as_int16

SPEECH = Path(__file__).resolve().parents[2] / "samples" / "speech.flac"  # in a checkout


def speech(rate: int) -> Array:
    """Ten seconds of int16: the sample recording or, where there is none, babble.

    Above 16 kHz it holds nothing over 6 kHz, so that all good resamplers agree on it.
    """
    import soundfile
    from scipy.signal import resample_poly

    samples, own = soundfile.read(SPEECH) if SPEECH.exists() else (babble(16000, 10), 16000)
    if rate > own:
        samples, own = resample_poly(samples, 12000, own), 12000
    return as_int16(resample_poly(samples, rate, own, window=("kaiser", 10)))


def packets_of(samples: Array, size: int) -> list[bytes]:
    """Without the last, if it would be short."""
    return [samples[at : at + size].tobytes() for at in range(0, len(samples) - size + 1, size)]


def babble(rate: int, seconds: float) -> Array:
    """Gliding harmonics that come and go, over faint noise."""
    time = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(3 * time)) / rate
    voice = sum(np.sin(k * phase) / k * (1 + np.sin(k + 9 * time)) for k in range(1, 20))
    noise = np.random.default_rng(0).normal(0, 0.003, len(time))
    return np.asarray(0.05 * voice * np.sin(4 * time).clip(0) + noise, np.float32)
