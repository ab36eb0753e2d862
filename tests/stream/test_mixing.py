"""Mixing channels. The oracles are the speech that went into them, and NumPy's mean."""

import numpy as np
import pytest
import scipy.signal

from support.media import RATE, VOICE
from voxloom.stream.audio.mixing import Mixer

pytestmark = pytest.mark.filterwarnings("error")

NOISE = np.random.default_rng(0).normal(size=(2, len(VOICE)))
ONSET = round(0.65 * RATE)  # The first word has begun.
TURNED = np.where(np.arange(len(VOICE)) < 5.5 * RATE, 1, -1)


def mixed(*channels, cuts=(), rate=RATE):
    frames, mixer = np.stack(channels, axis=1, dtype=np.float32), Mixer(rate, len(channels))
    return np.concatenate([*map(mixer.mix, np.split(frames, cuts)), mixer.flush()])


def mean(*channels):
    return np.float32(np.mean(np.float32(channels), axis=0, dtype=np.float64))


def room(seed):
    echoes = np.random.default_rng(seed).normal(size=900) * np.exp(-np.arange(900) / 200) / 10
    return scipy.signal.fftconvolve(VOICE, echoes)[: len(VOICE)]


@pytest.mark.parametrize(
    "gains",
    [(1, -1), (1, -0.5), (0.5, -1), (1, TURNED), (1, -TURNED), (1, -1, -1, 1), (0, 1, 0, -1, 0)],
)
def test_an_inverted_channel_adds_to_the_others(gains):
    found = mixed(*(gain * VOICE for gain in gains))
    np.testing.assert_allclose(found, mean(*(abs(gain) * VOICE for gain in gains)), atol=1e-3)


@pytest.mark.parametrize("rate", [8000, 44100])
def test_an_inversion_is_found_under_noise_and_an_offset(rate):
    noisy = VOICE + 0.003 * NOISE + [[0.1], [0]]
    left, right = scipy.signal.resample_poly(noisy, rate, RATE, axis=1)
    onset = ONSET * rate // RATE
    np.testing.assert_array_equal(mixed(left, -right, rate=rate)[onset:], mean(left, right)[onset:])


def test_an_inverted_pair_is_found_beside_a_louder_channel():
    found = mixed(NOISE[0], VOICE, -VOICE)
    np.testing.assert_allclose(found, mean(NOISE[0], VOICE, VOICE), atol=1e-3)


def test_ordinary_stereo_gives_exactly_the_mean():
    pairs = [
        *((VOICE, np.roll(VOICE, delay)) for delay in (0, 1, 8, 24, 40, 80)),
        *((room(seed), room(seed + 1)) for seed in range(4)),
        (VOICE, VOICE[::-1]),
        (VOICE, 0 * VOICE),
        (VOICE, -0.02 * VOICE),  # crosstalk
        (VOICE + 0.1, VOICE - 0.1),
        (VOICE + 0.01 * NOISE[0], VOICE + 0.01 * NOISE[1]),
    ]
    for pair in pairs:
        np.testing.assert_array_equal(mixed(*pair), mean(*pair))


def test_the_bits_do_not_depend_on_the_blocks():
    channels = VOICE + 0.002 * NOISE[0], TURNED * VOICE, 0.01 * NOISE[1]
    for seed in range(3):
        cuts = np.sort(np.random.default_rng(seed).integers(len(VOICE), size=10 * 8**seed))
        np.testing.assert_array_equal(mixed(*channels, cuts=cuts), mixed(*channels))


def test_little_is_held_back_and_nothing_of_one_channel():
    stereo, given = Mixer(RATE, 2), 0
    for count in range(1, 50):
        given += len(stereo.mix(np.ones((160, 2), np.float32)))
        assert 160 * count - given < 0.032 * RATE
    assert len(Mixer(RATE, 1).mix(np.ones((7, 1), np.float32))) == 7


def test_values_that_are_not_finite_stay_in_their_place():
    left = VOICE.copy()
    left[[20_000, 50_000]] = np.nan, np.inf
    assert np.flatnonzero(~np.isfinite(mixed(left, -VOICE))).tolist() == [20_000, 50_000]
