"""Real speech, in packets."""

import soundfile
from scipy.signal import resample_poly

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.encodings import as_int16
from voxloom.tools.bench.trials import SPEECH


def speech(rate: int) -> Array:
    """The ten seconds of the sample recording, as int16.

    Above 16 kHz it holds nothing over 6 kHz, so that all good resamplers agree on it.
    """
    samples, own = soundfile.read(SPEECH)
    if rate > own:
        samples, own = resample_poly(samples, 12000, own), 12000
    return as_int16(resample_poly(samples, rate, own, window=("kaiser", 10)))


def packets_of(samples: Array, size: int) -> list[bytes]:
    """Without the last, if it would be short."""
    return [samples[at : at + size].tobytes() for at in range(0, len(samples) - size + 1, size)]
