"""Against Pipecat's own Silero analyzer, with the same weights."""

import asyncio
from importlib import resources

import numpy as np
import pytest
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.audio.vad.vad_analyzer import VADParams, VADState
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.processors.audio.vad_processor import VADProcessor
from pipecat.tests.utils import run_test
from pipecat.transports.base_input import BaseInputTransport
from pipecat.transports.base_transport import TransportParams

from support.calls import packets, spoken
from support.manual import MANUAL, executed
from support.network import Server
from support.pipelines import from_catalogue, place_weights
from support.sound import wait_until
from voxloom.stream.adapters.pipecat import VoxloomFilter, VoxloomVADAnalyzer
from voxloom.stream.audio.encodings import as_int16

WEIGHTS = resources.files("pipecat.audio.vad.data") / "silero_vad.onnx"


@pytest.fixture(scope="module")
def server():
    with Server(models=["silero-vad", "gtcrn"]) as running:
        yield running


async def analyse(analyzer, rate, audio, size):
    """The state after each packet, and the confidence in each window."""
    scores, confidence = [], analyzer.voice_confidence

    def recorded(buffer):
        scores.append(np.asarray(confidence(buffer)).item())
        return scores[-1]

    analyzer.voice_confidence = recorded
    analyzer.set_sample_rate(rate)
    states = []
    for i, packet in enumerate(packets(audio, size)):
        if i == 100:
            analyzer.set_params(VADParams(confidence=0.5, stop_secs=0.3))
        states.append(await analyzer.analyze_audio(packet))
    await analyzer.cleanup()
    return states, scores


def turns(states):
    """The packets at which the user starts to speak, and is quiet again."""
    settled = [(i, s) for i, s in enumerate(states) if s in (VADState.QUIET, VADState.SPEAKING)]
    return [i for (i, now), (_, then) in zip(settled[1:], settled, strict=False) if now != then]


def test_calls_at_once_equal_pipecats_own():
    async def compare(rate, size, start):
        # The silence is long enough for Pipecat to clear the model's state twice.
        audio = np.concatenate([spoken(rate)[start:], np.zeros(5 * rate, np.int16), spoken(rate)])
        states, scores = await analyse(SileroVADAnalyzer(), rate, audio, size)
        ours = await analyse(VoxloomVADAnalyzer(onnx_file_path=WEIGHTS), rate, audio, size)
        assert ours[0] == states
        np.testing.assert_allclose(ours[1], scores, atol=1e-4)
        assert len(turns(states)) >= 12

    async def main():
        calls = (16000, 320, 0), (8000, 160, 0), (16000, 1501, 9000), (8000, 80, 777)
        await asyncio.gather(*(compare(*call) for call in calls))

    asyncio.run(main())


@pytest.mark.parametrize(
    ("model", "rate"), [("silero-vad", 44100), ("silero-vad", 48000), ("firered-vad", 16000)]
)
def test_other_rates_and_models_find_the_same_turns(model, rate):
    def run(analyzer, rate):
        return turns(asyncio.run(analyse(analyzer, rate, spoken(rate), rate // 50))[0])

    place_weights(model)
    found = run(VoxloomVADAnalyzer(model=model), rate)
    np.testing.assert_allclose(found, run(SileroVADAnalyzer(), 16000), atol=10)


def test_a_server_gives_the_same_bits():
    def run(**where):
        return asyncio.run(analyse(VoxloomVADAnalyzer(**where), 8000, spoken(8000), 160))

    with Server(models=["silero-vad"]) as server:
        assert run(server=server.address) == run()
        wait_until(lambda: not server.streams())


async def filtered(denoiser, rate, chunks):
    await denoiser.start(rate)
    output = []
    for chunk in chunks:
        if isinstance(chunk, bool):
            await denoiser.process_frame(frames.FilterEnableFrame(enable=chunk))
        else:
            output.append(await denoiser.filter(chunk))
    await denoiser.stop()
    return np.frombuffer(b"".join(output), np.int16)


def denoised(model, audio, rate):
    return as_int16(from_catalogue(model).score(audio, rate).audio)


@pytest.mark.parametrize(("model", "rate"), [("gtcrn", 16000), ("gtcrn", 8000), ("dtln", 48000)])
def test_the_filter_equals_the_pipeline(server, model, rate):
    audio = spoken(rate)[: 2 * rate]
    expected = denoised(model, audio, rate)
    for where in [None, server.address] if model == "gtcrn" else [None]:
        denoiser = VoxloomFilter(model=model, server=where)
        output = asyncio.run(filtered(denoiser, rate, packets(audio, rate // 100)))
        assert 0 < len(audio) - len(output) < 0.05 * rate
        assert output.tolist() == expected[: len(output)].tolist()


def test_switching_the_filter_loses_and_repeats_nothing():
    first, second, third = spoken(16000)[:48000].reshape(3, -1)
    clean = denoised("gtcrn", first, 16000), denoised("gtcrn", third, 16000)
    chunks = [*packets(first, 320), False, *packets(second, 320), True, *packets(third, 320)]
    output = asyncio.run(filtered(VoxloomFilter(), 16000, [*chunks, False, b""])).reshape(3, -1)
    assert output[0, :15000].tolist() == clean[0][:15000].tolist()
    assert output[1].tolist() == second.tolist()
    assert output[2, :15000].tolist() == clean[1][:15000].tolist()


def test_audio_passes_when_the_server_is_gone(server, caplog):
    audio = spoken(16000)[:32000]

    def chunks(client):
        yield from packets(audio[:16000], 320)
        client.close()
        yield from packets(audio[16000:], 320)

    with server.client("gtcrn") as client:
        output = asyncio.run(filtered(VoxloomFilter(server=client), 16000, chunks(client)))
    assert output[16000:].tolist() == audio[16000:].tolist()
    assert caplog.text.count("passes unfiltered") == 1


class Microphone(BaseInputTransport):
    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.StartFrame):
            for packet in packets(spoken(16000), 320):
                await self.push_audio_frame(frames.InputAudioRawFrame(packet, 16000, 1))
            await self._audio_in_queue.join()


def test_both_in_a_pipeline():
    place_weights("gtcrn")
    place_weights("silero-vad")

    async def main():
        source = Microphone(TransportParams(audio_in_enabled=True, audio_in_filter=VoxloomFilter()))
        detector = VADProcessor(vad_analyzer=VoxloomVADAnalyzer(), audio_idle_timeout=0)
        return await run_test(Pipeline([source, detector]), frames_to_send=[], start_timeout=60)

    down, up = asyncio.run(main())
    edges = frames.VADUserStartedSpeakingFrame, frames.VADUserStoppedSpeakingFrame
    assert [type(frame) for frame in down if isinstance(frame, edges)] == [*edges] * 4
    assert not [frame for frame in up if isinstance(frame, frames.ErrorFrame)]


def test_the_manuals_examples_run():
    for name in "silero-vad", "gtcrn":
        place_weights(name)
    names = executed(MANUAL / "adapters.md", "pipecat")
    assert isinstance(names["analyzer"], VoxloomVADAnalyzer)
    assert isinstance(names["params"].audio_in_filter, VoxloomFilter)
