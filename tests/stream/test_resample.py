import io

import numpy as np
import pytest
import soundfile

from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.audio.resample import Resampler

PAIRS = [
    *[(rate, 16000) for rate in (1234, 8000, 11025, 22050, 44100, 44101, 48000, 192000)],
    (191_975, 16000),
    *[(16000, rate) for rate in (1000, 8000, 15999, 44100)],
]


def resample(samples, source, target):
    return Resampler(source, target).run(samples)


def tone(hertz, rate, count):
    return np.sin(2 * np.pi * hertz * np.arange(count) / rate).astype(np.float32)


@pytest.mark.parametrize(("name", "subtype"), [("mulaw", "ULAW"), ("alaw", "ALAW")])
def test_g711_equals_libsndfile(name, subtype):
    codes = bytes(range(256))
    options = {"samplerate": 8000, "channels": 1, "format": "RAW", "subtype": subtype}
    expected, _ = soundfile.read(io.BytesIO(codes), dtype="float32", **options)
    np.testing.assert_array_equal(ENCODINGS[name].decode(codes), expected)


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_tones_keep_their_time_and_level_and_gain_no_images(source, target):
    lower = min(source, target)
    for hertz in (0.02 * lower, (0.44 if lower >= 4800 else 0.2) * lower):
        output = resample(tone(hertz, source, source // 10), source, target)
        assert len(output) == -(-(source // 10) * target // source)
        inner = slice(target // 100 + 1, -target // 100 - 1)
        assert abs(output - tone(hertz, target, len(output)))[inner].max() < 1e-4


@pytest.mark.parametrize(("source", "target"), [pair for pair in PAIRS if pair[0] > pair[1]])
def test_aliases_are_80_db_down(source, target):
    near = target / 2 * np.linspace(1, 1.03, 7)
    for hertz in [*near, 0.75 * target, *np.linspace(target / 2, source / 2, 7)]:
        if hertz <= source / 2:
            output = resample(tone(hertz, source, source // 10), source, target)
            assert abs(output[target // 100 + 1 : -target // 100 - 1]).max() < 1e-4, hertz


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_numpy_agrees_for_any_chunking_and_batch_within_10_ms(source, target):
    random = np.random.default_rng(source + target)
    clips = [random.normal(size=n).astype(np.float32) for n in (0, 1, 700, 2500, 3001)]
    resampler, fed = Resampler(source, target, len(clips)), np.zeros(len(clips), int)
    outputs, live = [[] for _ in clips], list(range(len(clips)))
    while live:
        slots = random.permutation(live)[: random.integers(1, len(live) + 1)]
        pieces = [clips[s][fed[s] :][: random.choice([0, 1, 7, 160, 720])] for s in slots]
        counts = np.array([len(piece) for piece in pieces])
        fed[slots] += counts
        last = np.array([fed[s] == len(clips[s]) for s in slots])
        samples, made = resampler.push(slots, np.concatenate(pieces), counts, last)
        for slot, part in zip(slots, np.split(samples, made.cumsum()), strict=False):
            outputs[slot] += part.tolist()
            assert fed[slot] / source - len(outputs[slot]) / target <= 0.010 + 1e-12
        live = [slot for slot in live if slot not in slots[last]]
    for clip, output in zip(clips, outputs, strict=True):
        np.testing.assert_allclose(output, resample(clip, source, target), atol=1e-5)
