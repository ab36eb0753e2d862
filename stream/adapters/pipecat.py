"""A voice activity analyzer and a noise filter for Pipecat."""

import asyncio
import logging

import numpy as np

from voxloom.stream.adapters.calls import File, Line, Server, host_of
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
        self._host = host_of(model, onnx_file_path, server)
        self._line = Line(self._host, sample_rate or 16000)
        self._line.prepare()
        self._age = self._lows = 0  # in samples, and in windows

    def num_frames_required(self) -> int:
        if self.sample_rate not in (0, self._line.rate):
            self._line.reset()
            self._line, self._age = Line(self._host, self.sample_rate), 0
        return self._line.window

    async def analyze_audio(self, buffer: bytes) -> VADState:
        if self._line.instant:  # the trip to Pipecat's thread would cost more than the model
            return self._run_analyzer(buffer)
        return await super().analyze_audio(buffer)

    def voice_confidence(self, buffer: bytes) -> float:
        score = self._line.score(buffer)
        self._age += len(buffer) // 2
        self._lows = self._lows + 1 if score < _LOW_SCORE else 0
        stale = self._age >= _STALE_SECONDS * self._line.rate
        if stale and self._lows >= _LOW_WINDOWS and self._vad_state == VADState.QUIET:
            self._line.reset()
            self._age = 0
        return score

    async def cleanup(self) -> None:
        await super().cleanup()
        await asyncio.to_thread(self._line.reset)


class VoxloomFilter(BaseAudioFilter):
    """Noise suppression for a transport's `audio_in_filter`."""

    def __init__(self, *, model: File = "gtcrn", server: "Server | None" = None) -> None:
        self._host = host_of(model, server=server, audio=True)
        Line(self._host, 16000).prepare()
        self._line: Line | None = None
        self._enabled = True
        self._held = b""  # the input whose output has not come yet

    async def start(self, sample_rate: int) -> None:
        await self.stop()
        self._line, self._held = Line(self._host, sample_rate), b""

    async def stop(self) -> None:
        line, self._line = self._line, None
        if line is not None:
            await asyncio.to_thread(line.reset)

    async def process_frame(self, frame: FilterControlFrame) -> None:
        if isinstance(frame, FilterEnableFrame):
            self._enabled = frame.enable

    async def filter(self, audio: bytes) -> bytes:
        """The audio that is ready. Every sample comes out once: cleaned, or else as it came."""
        line, self._held = self._line, self._held + audio
        if line is not None and self._enabled:
            try:
                result = (
                    line.run(audio) if line.instant else await asyncio.to_thread(line.run, audio)
                )
            except StreamError as error:  # raising would end the transport's audio task
                logging.getLogger(__name__).error("audio now passes unfiltered: %s", error)
                await self.stop()
            else:
                clean = np.empty(0) if result.audio is None else result.audio
                self._held = self._held[2 * len(clean) :]
                return as_int16(clean).tobytes()
        elif line is not None and len(self._held) > len(audio):  # just switched off
            await asyncio.to_thread(line.reset)
        held, self._held = self._held, b""
        return held
