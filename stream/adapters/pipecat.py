"""A voice activity analyzer and a noise filter for Pipecat."""

import asyncio
import logging

import numpy as np

from voxloom.stream.adapters.calls import CallStream, File, Server, shared_model
from voxloom.stream.audio.encodings import as_int16
from voxloom.stream.errors import StreamError
from voxloom.stream.extras import needing

with needing("pipecat"):
    from pipecat.audio.filters.base_audio_filter import BaseAudioFilter
    from pipecat.audio.vad.vad_analyzer import VADAnalyzer, VADParams, VADState
    from pipecat.frames.frames import FilterControlFrame, FilterEnableFrame

__all__ = ["VoxloomFilter", "VoxloomVADAnalyzer"]

# Music or long silence dulls Silero, so Pipecat's analyzer clears the model's state now and then:
# when it is this old, the user is quiet, and the latest scores have all been low.
_STALE_SECONDS, _LOW_SCORE, _LOW_WINDOWS = 2.0, 0.1, 5


class VoxloomVADAnalyzer(VADAnalyzer):
    """Takes the place of `SileroVADAnalyzer`."""

    def __init__(
        self,
        *,
        sample_rate: int | None = None,
        params: VADParams | None = None,
        model: File = "silero-vad",
        onnx_file_path: File | None = None,
        server: "Server | None" = None,
    ) -> None:
        super().__init__(sample_rate=sample_rate, params=params)
        self._shared = shared_model(model, onnx_file_path, server)
        self._stream = CallStream(self._shared, sample_rate or 16000)
        self._stream.warm_up()
        self._age = self._lows = 0  # in samples, and in windows

    def num_frames_required(self) -> int:
        if self.sample_rate not in (0, self._stream.rate):
            self._stream.reset()
            self._stream, self._age = CallStream(self._shared, self.sample_rate), 0
        return self._stream.window

    async def analyze_audio(self, buffer: bytes) -> VADState:
        if self._stream.nonblocking:  # Pipecat's thread would cost more than the model.
            return self._run_analyzer(buffer)
        return await super().analyze_audio(buffer)

    def voice_confidence(self, buffer: bytes) -> float:
        score = self._stream.score(buffer)
        self._age += self._stream.window
        self._lows = self._lows + 1 if score < _LOW_SCORE else 0
        stale = self._age >= _STALE_SECONDS * self._stream.rate
        if stale and self._lows >= _LOW_WINDOWS and self._vad_state == VADState.QUIET:
            self._stream.reset()
            self._age = 0
        return score

    async def cleanup(self) -> None:
        await super().cleanup()
        await asyncio.to_thread(self._stream.reset)


class VoxloomFilter(BaseAudioFilter):
    """Noise suppression for a transport's `audio_in_filter`."""

    def __init__(self, *, model: File = "gtcrn", server: "Server | None" = None) -> None:
        self._shared = shared_model(model, server=server, role="denoiser")
        CallStream(self._shared, 16000).warm_up()
        self._stream: CallStream | None = None
        self._enabled = True
        self._held = b""  # the input whose output has not come yet

    async def start(self, sample_rate: int) -> None:
        await self.stop()
        self._stream, self._held = CallStream(self._shared, sample_rate), b""

    async def stop(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            await asyncio.to_thread(stream.reset)

    async def process_frame(self, frame: FilterControlFrame) -> None:
        if isinstance(frame, FilterEnableFrame):
            self._enabled = frame.enable

    async def filter(self, audio: bytes) -> bytes:
        """The audio that is ready. Every sample comes out once: cleaned, or else as it came."""
        stream, self._held = self._stream, self._held + audio
        if stream is not None and self._enabled:
            try:
                if stream.nonblocking:
                    result = stream.run(audio)
                else:
                    result = await asyncio.to_thread(stream.run, audio)
            except StreamError as error:  # Raising would end the transport's audio task.
                logging.getLogger(__name__).error("audio now passes unfiltered: %s", error)
                await self.stop()
            else:
                clean = np.empty(0) if result.audio is None else result.audio
                self._held = self._held[stream.format.offset(len(clean)) :]
                return as_int16(clean).tobytes()
        elif stream is not None and len(self._held) > len(audio):  # It was just switched off.
            await asyncio.to_thread(stream.reset)
        held, self._held = self._held, b""
        return held
