from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.calls import spoken
from support.pipelines import TINY, from_catalogue, tiny
from voxloom.stream import StreamError
from voxloom.stream.adapters import detectors
from voxloom.stream.adapters.detectors import Detector
from voxloom.stream.adapters.lines import Switchboard, switchboard
from voxloom.stream.audio.encodings import as_samples


def windows(detector, start=0):
    return as_samples(spoken(detector.rate))[start:][: 100 * detector.window].reshape(100, -1)


def test_stepping_directly_gives_the_bits_of_a_hub():
    pipeline = from_catalogue("silero-vad")

    def call(number):
        detector = Detector(switchboard("silero-vad"), pipeline.rates[number % 2])
        assert detector.instant
        for start in number * 999, 0:
            audio = windows(detector, start)
            expected = pipeline.score(audio.ravel(), detector.rate).scores[:, 0]
            assert list(map(detector.score, audio)) == expected.tolist()
            detector.reset()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(8)))


def test_shorter_frames_are_averaged():
    detector = Detector(switchboard(TINY), 8000)
    audio = windows(detector)
    scores = tiny().score(audio.ravel(), 8000).scores  # of a frame for every 80 samples
    expected = [part.mean() for part in np.split(scores, np.arange(1, 100) * 256 // 80)]
    assert not detector.instant
    np.testing.assert_allclose(list(map(detector.score, audio)), expected, atol=1e-6)


def test_slots_run_out_and_come_back(monkeypatch):
    monkeypatch.setattr(detectors, "DETECTOR_SLOTS", 1)
    pipeline = from_catalogue("silero-vad")
    board = Switchboard(pipeline.hub(1), pipeline)
    first, second, third = (Detector(board, 16000) for _ in range(3))
    window = windows(first)[30]
    score = first.score(window)
    with pytest.raises(StreamError, match="slots are in use"):
        second.score(window)
    del first
    assert second.score(window) == score
    second.reset()
    assert third.score(window) == score
