"""A Speech Commands folder: WORD/SPEAKER_nohash_N.wav, and noise in _background_noise_/."""

import zlib
from pathlib import Path

import numpy as np
import soundfile

RATE = 16000
WORDS = ["yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go"]
NOISE = {"_background_noise_", "_silence_"}


def is_held_out(speaker):
    """A fifth of the speakers are kept for measuring, and never trained on."""
    return zlib.crc32(speaker.encode()) % 5 == 0


def clips(folder, held_out):
    """Each second of audio, as int16, with its word. Noise has None, and is never held out."""
    paths = sorted(Path(folder).glob("*/*.wav"))
    if not NOISE & {path.parent.name for path in paths}:
        raise SystemExit(f"{folder}: expected a folder for each word, and _background_noise_")
    for path in paths:
        word = None if path.parent.name in NOISE else path.parent.name
        if held_out != (word is not None and is_held_out(path.stem.split("_")[0])):
            continue
        samples, rate = soundfile.read(path, dtype="int16")
        if rate != RATE or samples.ndim != 1:
            raise SystemExit(f"{path}: expected one channel at {RATE} Hz")
        samples = np.pad(samples, (0, max(0, RATE - len(samples))))
        for start in range(0, len(samples) - RATE + 1, RATE):
            yield word, samples[start : start + RATE]
