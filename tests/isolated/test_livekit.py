"""Against LiveKit's own Silero plugin, with the same weights."""

import asyncio
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
from livekit import rtc
from livekit.agents import NOT_GIVEN, stt
from livekit.agents.vad import VADEventType
from livekit.plugins import silero

from support import data
from support.calls import packets, spoken
from support.manual import MANUAL, executed
from support.network import Server
from support.pipelines import place_weights
from support.sound import wait_until
from voxloom.stream import StreamError
from voxloom.stream.adapters.livekit import VAD

FLUSH = object()


@pytest.fixture(autouse=True)
def _weights():
    place_weights("silero-vad")


@pytest.fixture(autouse=True)
def _repeatable_resampler(monkeypatch):
    """LiveKit's resampler adds random dither. Here, equal inputs get the output of the first."""
    outputs = {}

    class Repeatable(rtc.AudioResampler):
        def __init__(self, input_rate, output_rate, quality):
            super().__init__(input_rate, output_rate, quality=quality)
            self.past = hash((input_rate, output_rate, quality))

        def push(self, frame):
            self.past = hash((self.past, bytes(frame.data)))
            return outputs.setdefault(self.past, super().push(frame))

    monkeypatch.setattr(rtc, "AudioResampler", Repeatable)


def frames(audio, rate, size, channels=1):
    return [
        rtc.AudioFrame(packet, rate, channels, len(packet) // (2 * channels))
        for packet in packets(audio.repeat(channels), size * channels)
    ]


async def events(detector, inputs):
    stream = detector.stream()
    for item in inputs:
        stream.flush() if item is FLUSH else stream.push_frame(item)
    stream.end_input()
    found = [event async for event in stream]
    await stream.aclose()
    return found


def assert_same(found, expected, tolerance=1e-4):
    def exact(event):
        audio = [(f.sample_rate, f.num_channels, bytes(f.data)) for f in event.frames]
        return dataclasses.replace(event, frames=audio, probability=0, inference_duration=0)

    assert list(map(exact, found)) == list(map(exact, expected))
    probabilities = ([event.probability for event in each] for each in (found, expected))
    np.testing.assert_allclose(*probabilities, rtol=0, atol=tolerance)
    assert sum(event.type == VADEventType.END_OF_SPEECH for event in found) >= 2


@pytest.mark.parametrize(
    ("rate", "size", "options"),
    [
        (16000, 160, {}),
        (16000, 20805, {"activation_threshold": 0.8, "min_silence_duration": 0.16}),
        (16000, 320, {"max_buffered_speech": 1.0, "prefix_padding_duration": 0.0}),
        (8000, 160, {"sample_rate": 8000, "min_speech_duration": 0.32}),
        (8000, 160, {"deactivation_threshold": 0.1, "prefix_padding_duration": NOT_GIVEN}),
        (44100, 441, {}),
        (48000, 480, {}),
    ],
)
def test_events_equal_the_plugins(rate, size, options):
    async def main():
        inputs = frames(spoken(rate), rate, size)
        inputs.insert(len(inputs) * 2 // 5, FLUSH)  # in mid-speech
        given = {name: value for name, value in options.items() if value is not NOT_GIVEN}
        plugin = silero.VAD.load(onnx_file_path=data.silero(), **given)
        detector = VAD.load(**options)
        calls = [events(each, inputs) for each in (plugin, detector, detector)]
        expected, *found = await asyncio.gather(*calls)
        for each in found:
            assert_same(each, expected)

    asyncio.run(main())


def test_options_reach_open_streams_and_metrics_come():
    async def run(detector):
        metrics, inputs = [], frames(spoken(16000), 16000, 512)[:-1]
        detector.on("metrics_collected", metrics.append)
        stream, found = detector.stream(), []
        for i, frame in enumerate(inputs):
            if i == 120:
                detector.update_options(min_silence_duration=0.1, activation_threshold=0.7)
            stream.push_frame(frame)
            while not found or found[-1].samples_index <= i * 512:
                found.append(await anext(stream))
        await stream.aclose()
        assert detector.min_silence_duration == 0.1
        return found, [each.inference_count for each in metrics]

    weights = silero.__path__[0] + "/resources/silero_vad.onnx"
    found, counts = asyncio.run(run(VAD.load(onnx_file_path=weights)))
    expected, wanted = asyncio.run(run(silero.VAD.load()))
    assert_same(found, expected)
    assert counts == wanted != []


def test_channels_are_mixed():
    mono, stereo = (frames(spoken(16000), 16000, 160, channels) for channels in (1, 2))
    assert_same(*(asyncio.run(events(VAD(), inputs)) for inputs in (stereo, mono)), tolerance=0)


def ends(inputs, **options):
    found = asyncio.run(events(VAD(**options), inputs))
    return [event for event in found if event.type == VADEventType.END_OF_SPEECH]


def test_an_inverted_channel_and_a_change_of_rate_lose_nothing():
    voice, wide = spoken(16000), spoken(48000)
    expected = [event.timestamp for event in ends(frames(voice, 16000, 160))]
    pair = np.stack([voice, -voice], axis=1).ravel()
    inverted = [rtc.AudioFrame(x, 16000, 2, len(x) // 4) for x in packets(pair, 320)]
    changing = frames(voice[:16000], 16000, 160) + frames(wide[48000:], 48000, 480, 2)
    for inputs in inverted, changing:
        assert [event.timestamp for event in ends(inputs)] == pytest.approx(expected, abs=0.04)


def test_long_speech_goes_on_in_another_event(monkeypatch):
    inputs = frames(spoken(16000), 16000, 160)
    whole = ends(inputs)
    monkeypatch.setattr("voxloom.stream.adapters.livekit._LONGEST_SPEECH", 1.0)
    pieces = ends(inputs)
    assert len(pieces) > len(whole)
    audio = [b"".join(event.frames[0].data for event in each) for each in (pieces, whole)]
    assert audio[0] == audio[1]


@pytest.mark.parametrize("size", [512, 100 * 512])
def test_a_backlog_lets_other_tasks_run(size):
    async def main():
        audio, passes = spoken(16000)[: 100 * 512], 0
        task = asyncio.create_task(events(VAD(), frames(audio, 16000, size)))
        while not task.done():
            passes += 1
            await asyncio.sleep(0)
        return passes

    assert asyncio.run(main()) >= 100  # one for each window


def test_it_cuts_speech_for_a_recogniser():
    class Counter(stt.STT):
        async def _recognize_impl(self, buffer, **options):
            heard = stt.SpeechData("en", str(rtc.combine_audio_frames(buffer).duration))
            return stt.SpeechEvent(stt.SpeechEventType.FINAL_TRANSCRIPT, alternatives=[heard])

    async def run(detector):
        recogniser = Counter(capabilities=stt.STTCapabilities(False, False))
        async with stt.StreamAdapter(stt=recogniser, vad=detector).stream() as stream:
            for frame in frames(spoken(16000), 16000, 160):
                stream.push_frame(frame)
            stream.end_input()
            return [heard.text async for event in stream for heard in event.alternatives]

    found = asyncio.run(run(VAD.load()))
    assert found == asyncio.run(run(silero.VAD.load(onnx_file_path=data.silero()))) != []


def test_a_server_gives_the_same_bits_and_gets_its_slots_back():
    inputs = frames(spoken(16000), 16000, 320)

    async def hang_up(detector):
        stream = detector.stream()
        for frame in inputs:
            stream.push_frame(frame)
        await anext(stream)
        await stream.aclose()
        return stream

    with Server(models=["silero-vad"]) as server:
        remote = VAD.load(server=server.address)
        assert_same(*(asyncio.run(events(each, inputs)) for each in (remote, VAD())), tolerance=0)
        _still_referred_to = asyncio.run(hang_up(remote))
        wait_until(lambda: not server.streams())
        with server.client() as client:
            orphan = VAD.load(server=client)
        with pytest.raises(StreamError, match="closed"):
            asyncio.run(events(orphan, inputs))


def test_wrong_options_are_named():
    with pytest.raises(TypeError, match="no option 'treshold'"):
        VAD.load(treshold=0.5)
    with pytest.raises(ValueError, match="8000 or 16000"):
        VAD.load(sample_rate=48000)
    with pytest.raises(ValueError, match="above 0"):
        VAD.load(deactivation_threshold=0)


def test_the_manuals_example_runs():
    process = SimpleNamespace(userdata={})
    executed(MANUAL / "adapters.md", "livekit")["prewarm"](process)
    assert isinstance(process.userdata["vad"], VAD)
