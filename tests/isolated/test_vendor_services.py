"""Pipecat's and LiveKit's own services for Deepgram and OpenAI, with only their URL changed."""

import asyncio

import aiohttp
import pytest
import soundfile
from livekit import rtc
from livekit.agents.stt import SpeechEventType
from livekit.plugins import deepgram, openai
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.deepgram.stt import DeepgramSTTService
from pipecat.services.openai.stt import OpenAISTTService
from pipecat.tests.utils import SleepFrame, run_test

from support import data
from support.apis import kill_busy_worker
from support.gateways import Served, pieces
from support.network import PATIENCE
from support.sound import wait_until

RATE = 16000


@pytest.fixture(scope="module")
def served():
    model = f"sherpa:{data.shared('models/zipformer')}"
    with Served({"words": model}, "--token=key") as served:
        yield served


@pytest.fixture(scope="module")
def call(served):
    """Its samples, and the words that `score` gives."""
    samples = soundfile.read(data.ROOT / "samples/speech.flac", dtype="int16")[0]
    texts = [x["text"] for x in served.events("words", samples, RATE) if x["type"] == "transcript"]
    assert len(" ".join(texts).split()) > 15
    return samples.tobytes(), " ".join(texts)


def killing(served):
    wait_until(lambda: not served.streams())
    return asyncio.create_task(asyncio.to_thread(kill_busy_worker, served))


@pytest.mark.parametrize("killed", [False, True])
def test_livekit_streams_to_deepgram(served, call, killed):
    async def run():
        async with aiohttp.ClientSession() as http:
            stt = deepgram.STT(base_url=f"{served.url}/v1/listen", api_key="key", http_session=http)
            stream, kill = stt.stream(), killed and killing(served)
            for number, packet in enumerate(pieces(call[0], 640)):
                stream.push_frame(rtc.AudioFrame(packet, RATE, 1, len(packet) // 2))
                if kill and number == 200:
                    await kill
            stream.end_input()
            return [x async for x in stream if x.type != SpeechEventType.RECOGNITION_USAGE]

    events = asyncio.run(run())
    finals = [x.alternatives[0].text for x in events if x.type == SpeechEventType.FINAL_TRANSCRIPT]
    assert " ".join(finals) == call[1]
    assert [events[n].type for n in (0, 1, -1)] == [
        SpeechEventType.START_OF_SPEECH,
        SpeechEventType.INTERIM_TRANSCRIPT,
        SpeechEventType.END_OF_SPEECH,
    ]


@pytest.mark.parametrize("killed", [False, True])
def test_pipecat_streams_to_deepgram(served, call, killed):
    class Caller(FrameProcessor):
        """It waits for the kill, and does not hang up before the last words."""

        async def process_frame(self, frame, direction):
            await super().process_frame(frame, direction)
            if frame is audio[200] and killed:
                await kill[0]
            if isinstance(frame, frames.EndFrame):
                await asyncio.wait_for(finalized.wait(), PATIENCE)
            if isinstance(frame, frames.TranscriptionFrame) and frame.finalized:
                finalized.set()
            await self.push_frame(frame, direction)

    audio = [frames.InputAudioRawFrame(packet, RATE, 1) for packet in pieces(call[0], 640)]
    finalized, kill = asyncio.Event(), []

    async def run():
        kill.append(killed and killing(served))
        sent = [*audio, frames.VADUserStoppedSpeakingFrame()]
        service = DeepgramSTTService(api_key="key", base_url=served.url)
        return await run_test(Pipeline([Caller(), service, Caller()]), frames_to_send=sent)

    down, up = asyncio.run(run())
    finals = [x for x in down if isinstance(x, frames.TranscriptionFrame)]
    assert " ".join(x.text for x in finals) == call[1]
    assert finals[-1].finalized
    assert any(isinstance(x, frames.InterimTranscriptionFrame) for x in down)
    assert not any(isinstance(x, frames.ErrorFrame) for x in up)


def test_livekit_sends_an_utterance_to_either(served, call):
    async def run():
        async with aiohttp.ClientSession() as http:
            services = [
                deepgram.STT(base_url=f"{served.url}/v1/listen", api_key="key", http_session=http),
                openai.STT(base_url=f"{served.url}/v1", api_key="key"),
                openai.STT(base_url=f"{served.url}/v1", api_key="key", model="whisper-1"),
            ]
            frame = rtc.AudioFrame(call[0], RATE, 1, len(call[0]) // 2)
            return [(await each.recognize(frame)).alternatives[0] for each in services]

    heard = asyncio.run(run())
    assert {(x.text, x.language.language) for x in heard} == {(call[1], "en")}


def test_pipecat_sends_an_utterance_to_openai(served, call):
    sent = [
        frames.VADUserStartedSpeakingFrame(),
        *(frames.InputAudioRawFrame(packet, RATE, 1) for packet in pieces(call[0], 640)),
        frames.VADUserStoppedSpeakingFrame(),
        SleepFrame(),
    ]
    service = OpenAISTTService(api_key="key", base_url=f"{served.url}/v1")
    down, _ = asyncio.run(run_test(service, frames_to_send=sent))
    assert [x.text for x in down if isinstance(x, frames.TranscriptionFrame)] == [call[1]]
