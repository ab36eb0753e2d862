"""What no real device can be made to do on demand. tools/test_listen.py uses real PortAudio."""

import builtins

import numpy as np
import pytest

from support.sound import BLOCK, RATE, pretend_portaudio
from voxloom.stream.audio import microphone
from voxloom.stream.audio.microphone import Microphone, devices, find_device
from voxloom.stream.audio.reader import ChannelReader
from voxloom.stream.errors import AudioError


@pytest.fixture
def portaudio(monkeypatch):
    return pretend_portaudio(monkeypatch)


def rest(mic, blocks=None):
    mic.stop()
    return np.concatenate(list(blocks or mic.blocks()))[:, 0]


def test_a_stall_of_half_a_second_loses_nothing(portaudio):
    with Microphone(find_device(), [16000, 8000]) as mic:
        assert (mic.rate, mic.channels) == (RATE, 2)
        portaudio.stream.capture(25)
        np.testing.assert_array_equal(rest(mic), np.arange(RATE // 2) + 1)
    assert (mic.lost, mic.gaps) == (0, 0)


def test_an_inverted_channel_of_a_device_cancels_nothing(portaudio):
    sound = np.random.default_rng(0).normal(0, 0.1, 25 * BLOCK).astype(np.float32)
    with Microphone(find_device(), [16000]) as mic:
        capture = portaudio.stream.callback
        portaudio.stream.callback = lambda x, *rest: capture(x * np.float32([1, -1]), *rest)
        portaudio.stream.capture(25, sound=sound)
        mic.stop()
        chunks = ChannelReader(mic.audio(), None, live=True).chunks(RATE)
        np.testing.assert_array_equal(np.concatenate(list(chunks), axis=1)[0], sound)


def test_a_long_stall_is_bounded_and_counted_and_keeps_the_clock(portaudio, monkeypatch):
    monkeypatch.setattr(microphone, "QUEUE_SECONDS", 0.2)
    with Microphone(find_device(), [16000]) as mic:
        blocks = mic.blocks()
        portaudio.stream.capture(25)  # 10 fit
        next(blocks)
        portaudio.stream.capture(3)  # 1 fits
        with pytest.warns(UserWarning, match="audio lost") as caught:
            heard = rest(mic, blocks)
    expected = np.arange(28 * BLOCK).reshape(28, BLOCK) + 1
    expected[10:25] = expected[26:] = 0
    np.testing.assert_array_equal(heard, expected[1:].ravel())
    assert (mic.lost, mic.gaps) == (17 * BLOCK, 2)
    assert "0.300 s of audio lost at 0.200 s" in str(caught[0].message)


def test_an_overrun_of_the_device_keeps_the_clock(portaudio):
    with Microphone(find_device(), [16000]) as mic:
        portaudio.stream.capture(2)
        portaudio.stream.capture(2, skipped=RATE // 2)
        with pytest.warns(UserWarning, match=r"0\.500 s of audio lost"):
            heard = rest(mic)
    assert heard[-1] == len(heard) == 4 * BLOCK + RATE // 2
    assert mic.lost == np.count_nonzero(heard == 0) == RATE // 2


def test_a_device_that_goes_away_gives_its_audio_and_then_fails(portaudio):
    heard = []
    with Microphone(find_device(), [16000]) as mic:
        portaudio.stream.capture(5)
        portaudio.stream.stop()
        with pytest.raises(AudioError, match=r"USB camera: the device stopped after 0\.1 s"):
            heard.extend(mic.blocks())
    assert len(heard) == 5


def test_choosing_a_device(portaudio):
    assert [find_device(name).number for name in (None, "1", "HEADSET")] == [2, 1, 1]
    with pytest.raises(AudioError, match="several microphones match"):
        find_device("usb")
    with pytest.raises(AudioError, match=r"no microphone matches '0'.*1 \(USB headset\)"):
        find_device("0")
    with pytest.raises(AudioError, match="only 2 channels"):
        Microphone(find_device(), [16000], channels=3)
    portaudio.query_devices = list
    with pytest.raises(AudioError, match="no microphone found: connect one"):
        devices()


@pytest.mark.parametrize(
    ("error", "advice"), [(ImportError, "pip install"), (OSError, "apt install libportaudio2")]
)
def test_what_is_missing_is_named(monkeypatch, error, advice):
    real = builtins.__import__

    def failing(name, *arguments):
        if name == "sounddevice":
            raise error
        return real(name, *arguments)

    monkeypatch.setattr(builtins, "__import__", failing)
    with pytest.raises(AudioError, match=advice):
        devices()
