"""The loops that people write round a peer: 16-bit packets in, scores or audio out.

They follow the examples of the models' makers, but with the peer set up at its best and with no
array made that could be reused. They find no events and check no values.
"""

from collections.abc import Callable

import numpy as np
from scipy import fft  # quicker than NumPy's

from benchmarks.peers.runtimes import Bound
from voxloom.engine.graph.cells import Array
from voxloom.stream.extras import needing

Loop = Callable[[bytes], Array]

_SCALE = np.float32(1 / 32768)
_BLOCK = 512  # samples in the FFT of either denoiser


def silero(network: Bound) -> Loop:
    """For packets of 512 samples."""
    window = network.inputs["input"][0]
    context, fresh, tail = window[:64], window[64:], window[-64:]

    def score(packet: bytes) -> Array:
        context[:] = tail
        np.multiply(np.frombuffer(packet, np.int16), _SCALE, out=fresh)
        return network.step()["output"].copy()

    return score


def resampling_silero(network: Bound) -> Loop:
    """For 48 kHz. soxr's medium quality is its quickest with a pass band as wide as ours."""
    with needing("peers"):
        import soxr

    resampler = soxr.ResampleStream(48000, 16000, 1, "float32", "MQ")
    window, waiting = network.inputs["input"][0], np.zeros(64, np.float32)

    def scores(packet: bytes) -> Array:
        nonlocal waiting
        fresh = resampler.resample_chunk(np.frombuffer(packet, np.int16) * _SCALE)
        waiting = np.concatenate([waiting, fresh])
        made = np.empty(((len(waiting) - 64) // 512, 1), np.float32)
        for row in range(len(made)):
            window[:], waiting = waiting[:576], waiting[512:]
            made[row] = network.step()["output"]
        return made

    return scores


def dtln(masker: Bound, cleaner: Bound) -> Loop:
    magnitude, masked = masker.inputs["input_2"][0, 0], cleaner.inputs["input_4"][0, 0]

    def clean(block: Array) -> Array:
        spectrum = fft.rfft(block)
        np.abs(spectrum, out=magnitude)
        spectrum *= masker.step()["activation_2"][0, 0]
        masked[:] = fft.irfft(spectrum)
        return cleaner.step()["conv1d_3"].ravel()

    return _overlap_add(clean, hop=128)


def gtcrn(network: Bound) -> Loop:
    window = np.sin(np.pi * np.arange(_BLOCK) / _BLOCK).astype(np.float32)  # the root of a Hann
    spectrum = network.inputs["mix"].ravel().view(np.complex64)

    def clean(block: Array) -> Array:
        spectrum[:] = fft.rfft(block * window)
        made: Array = fft.irfft(network.step()["enh"].ravel().view(np.complex64))
        made *= window
        return made

    return _overlap_add(clean, hop=256)


def _overlap_add(clean: Callable[[Array], Array], hop: int) -> Loop:
    """For packets of `hop` samples. The audio comes out late by the rest of a block."""
    block, summed = np.zeros((2, _BLOCK), np.float32)

    def run(packet: bytes) -> Array:
        block[:-hop] = block[hop:]
        np.multiply(np.frombuffer(packet, np.int16), _SCALE, out=block[-hop:])
        made = clean(block)
        made[:-hop] += summed[hop:]
        summed[:] = made
        ready: Array = made[:hop].copy()
        return ready

    return run
