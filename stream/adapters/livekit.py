"""A voice activity detector for LiveKit Agents."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Self, TypeVar

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.adapters.calls import WINDOW_SECONDS, CallStream, File, Server, shared_model
from voxloom.stream.audio.encodings import as_int16, as_samples
from voxloom.stream.audio.mixing import Mixer
from voxloom.stream.audio.sample_format import SampleFormat
from voxloom.stream.extras import needing

with needing("livekit"):
    from livekit import rtc
    from livekit.agents import utils, vad

__all__ = ["VAD"]

T = TypeVar("T")

_SMOOTHING = 0.35  # the previous probability's share of the next, as in LiveKit's Silero plugin
_FULL_SCALE = np.float32(32767)  # The plugin divides by this, and not by 32768.
_LONGEST_SPEECH = 60.0  # seconds in one event, after which the speech goes on in another
_PCM = SampleFormat.of("s16le")  # of LiveKit's frames
_log = logging.getLogger(__name__)


@dataclass
class _Options:
    """Durations are in seconds. Streams read these at every window, so a change applies at once."""

    min_speech_duration: float = 0.05
    min_silence_duration: float = 0.55
    prefix_padding_duration: float = 0.5
    max_buffered_speech: float | None = None  # Unless it is given, no speech is left out.
    activation_threshold: float = 0.5
    deactivation_threshold: float = 0.0  # If none is given, it follows the other threshold.


class VAD(vad.VAD):
    """Takes the place of `livekit.plugins.silero.VAD`, and its options."""

    def __init__(
        self,
        *,
        sample_rate: int = 16000,
        force_cpu: bool = True,
        model: File = "silero-vad",
        onnx_file_path: File | None = None,
        server: "Server | None" = None,
        **options: float,
    ) -> None:
        super().__init__(capabilities=vad.VADCapabilities(update_interval=WINDOW_SECONDS))
        if sample_rate not in (8000, 16000):
            raise ValueError(f"sample_rate must be 8000 or 16000, not {sample_rate}")
        self._model, self._rate, self._options = str(model), sample_rate, _Options()
        self.update_options(**options)
        if not self._options.deactivation_threshold:
            below = self._options.activation_threshold - 0.15
            self._options.deactivation_threshold = max(below, 0.01)
        self._shared = shared_model(model, onnx_file_path or None, server)
        CallStream(self._shared, sample_rate, "f32le").warm_up()

    @classmethod
    def load(cls, **arguments: Any) -> Self:
        """Blocks while the model loads, so call it in `prewarm`."""
        return cls(**arguments)

    @property
    def model(self) -> str:
        return self._model

    @property
    def provider(self) -> str:
        return "Voxloom"

    @property
    def min_silence_duration(self) -> float:
        """LiveKit's turn detector reads this."""
        return self._options.min_silence_duration

    def update_options(self, **options: float) -> None:
        known = asdict(self._options)
        if unknown := sorted(options.keys() - known.keys()):
            raise TypeError(f"there is no option {unknown[0]!r}: choose from {', '.join(known)}")
        given = {name: value for name, value in options.items() if utils.is_given(value)}
        if given.get("deactivation_threshold", 1) <= 0:
            raise ValueError("deactivation_threshold must be above 0")
        for name, value in given.items():
            setattr(self._options, name, value)

    def stream(self) -> vad.VADStream:
        return _VADStream(self, self._options, CallStream(self._shared, self._rate, "f32le"))


class _VADStream(vad.VADStream):
    def __init__(self, owner: VAD, options: _Options, stream: CallStream) -> None:
        self._options, self._stream = options, stream
        super().__init__(owner)

    async def _main_task(self) -> None:
        stream, rate = self._stream, 0
        framer = endpointer = None
        try:
            async for frame in self._input_ch:
                if not isinstance(frame, rtc.AudioFrame):  # A flush forgets all, with no event.
                    framer = endpointer = None
                    await self._call(stream.reset)
                    continue
                rate = rate or frame.sample_rate
                framer = framer or _Framer(rate, stream)
                endpointer = endpointer or _Endpointer(self._options, rate, stream.window)
                for window, original in framer.cut(frame):
                    began = time.perf_counter()
                    score = await self._call(stream.score, window)
                    for event in endpointer.advance(score, original, time.perf_counter() - began):
                        self._event_ch.send_nowait(event)
                    if framer.ready or not self._input_ch.empty():
                        await asyncio.sleep(0)  # A backlog must not hold up the event loop.
        except Exception:
            _log.exception("voice activity detection has stopped")
            raise
        finally:
            await self._call(stream.reset)

    async def _call(self, function: Callable[..., T], *arguments: object) -> T:
        if self._stream.nonblocking:  # This is quicker than the trip to a thread.
            return function(*arguments)
        return await asyncio.to_thread(function, *arguments)


class _MonoConverter:
    """Gives frames of any rate and channels as mono, at the rate that the stream began with."""

    def __init__(self, rate: int) -> None:
        self._rate = rate
        self._start(rate, 1)

    def convert(self, frame: rtc.AudioFrame) -> Iterator[rtc.AudioFrame]:
        if (format := (frame.sample_rate, frame.num_channels)) != self._format:
            yield from self._resampled(self._mixer.flush())
            yield from self._resampler.flush() if self._resampler else ()
            self._start(*format)
        if format == (self._rate, 1):
            yield frame
        else:
            samples = as_samples(np.frombuffer(frame.data, np.int16))
            yield from self._resampled(self._mixer.mix(samples.reshape(-1, frame.num_channels)))

    def _start(self, rate: int, channels: int) -> None:
        self._format = rate, channels
        self._mixer, self._resampler = Mixer(rate, channels), _resampler(rate, self._rate)

    def _resampled(self, samples: Array) -> list[rtc.AudioFrame]:
        if not len(samples):
            return []
        frame = _frame(as_int16(samples).tobytes(), self._format[0])
        return self._resampler.push(frame) if self._resampler else [frame]


class _Framer:
    """Cuts frames into the model's windows, each with the input that it stands for."""

    def __init__(self, rate: int, stream: CallStream) -> None:
        self._size, self._step = _PCM.offset(stream.window), stream.window * (rate / stream.rate)
        self._mono, self._resampler = _MonoConverter(rate), _resampler(rate, stream.rate)
        self._original, self._resampled = bytearray(), bytearray()
        self._remainder = 0.0  # the fraction of an input sample that the previous window left

    @property
    def ready(self) -> bool:
        return len(self._resampled) >= self._size

    def cut(self, frame: rtc.AudioFrame) -> Iterator[tuple[bytes, bytes]]:
        for mono in self._mono.convert(frame):
            self._original += mono.data
            for part in self._resampler.push(mono) if self._resampler else [mono]:
                self._resampled += part.data
        while self.ready:
            count, self._remainder = divmod(self._step + self._remainder, 1)
            window = np.frombuffer(_take(self._resampled, self._size), np.int16)
            yield (window / _FULL_SCALE).tobytes(), _take(self._original, _PCM.offset(int(count)))


class _Endpointer:
    """LiveKit's rules for the start and end of speech, from one flush to the next."""

    def __init__(self, options: _Options, rate: int, window: int) -> None:
        self._options, self._rate, self._window = options, rate, window
        self._smoother = utils.ExpFilter(alpha=_SMOOTHING)
        self._index, self._time = 0, 0.0
        self._speaking = False
        self._speech = self._silence = 0.0  # the durations that events report
        self._voiced = self._unvoiced = 0.0  # of the run of like windows under way
        self._buffer = bytearray()  # the speech so far, after its padding
        self._warned = False

    def advance(self, score: float, original: bytes, spent: float) -> Iterator[vad.VADEvent]:
        options, probability = self._options, self._smoother.apply(1.0, score)
        self._index += self._window
        self._time += WINDOW_SECONDS
        self._speech += WINDOW_SECONDS * self._speaking
        self._silence += WINDOW_SECONDS * (not self._speaking)
        self._keep(original)
        yield self._event(
            vad.VADEventType.INFERENCE_DONE,
            original,
            probability=probability,
            inference_duration=spent,
            raw_accumulated_speech=self._voiced,
            raw_accumulated_silence=self._unvoiced,
        )
        continuing = self._speaking and probability > options.deactivation_threshold
        if continuing or probability >= options.activation_threshold:
            yield from self._on_voice()
        else:
            yield from self._on_silence()

    def _on_voice(self) -> Iterator[vad.VADEvent]:
        self._voiced, self._unvoiced = self._voiced + WINDOW_SECONDS, 0.0
        if not self._speaking and self._voiced >= self._options.min_speech_duration:
            self._speaking, self._speech, self._silence = True, self._voiced, 0.0
            yield self._event(vad.VADEventType.START_OF_SPEECH, bytes(self._buffer))
        elif self._speech >= _LONGEST_SPEECH and self._options.max_buffered_speech is None:
            self._speaking = False
            yield self._event(vad.VADEventType.END_OF_SPEECH, bytes(self._buffer))
            self._speaking, self._speech, self._buffer = True, 0.0, bytearray()
            yield self._event(vad.VADEventType.START_OF_SPEECH, b"")

    def _on_silence(self) -> Iterator[vad.VADEvent]:
        self._voiced, self._unvoiced = 0.0, self._unvoiced + WINDOW_SECONDS
        if self._speaking and self._unvoiced >= self._options.min_silence_duration:
            self._speaking, self._silence = False, self._unvoiced
            self._speech = max(self._speech - self._unvoiced, 0.0)
            yield self._event(vad.VADEventType.END_OF_SPEECH, bytes(self._buffer))
            self._speech = 0.0
        if not self._speaking:
            surplus = len(self._buffer) - self._bytes(self._options.prefix_padding_duration)
            del self._buffer[: max(surplus, 0)]
            self._warned = False

    def _keep(self, original: bytes) -> None:
        self._buffer += original
        if (longest := self._options.max_buffered_speech) is None:
            return
        limit = self._bytes(longest) + self._bytes(self._options.prefix_padding_duration)
        if len(self._buffer) > limit and not self._warned:
            _log.warning("speech past max_buffered_speech (%g s) is left out of its event", longest)
            self._warned = True
        del self._buffer[limit:]

    def _bytes(self, seconds: float) -> int:
        return _PCM.offset(int(seconds * self._rate))

    def _event(self, kind: vad.VADEventType, audio: bytes, **details: Any) -> vad.VADEvent:
        return vad.VADEvent(
            type=kind,
            samples_index=self._index,
            timestamp=self._time,
            speech_duration=self._speech,
            silence_duration=self._silence,
            frames=[_frame(audio, self._rate)],
            speaking=self._speaking,
            **details,
        )


def _resampler(source: int, target: int) -> "rtc.AudioResampler | None":
    """LiveKit's own, since any other would change the probabilities."""
    quick = rtc.AudioResamplerQuality.QUICK
    return None if source == target else rtc.AudioResampler(source, target, quality=quick)


def _take(audio: bytearray, size: int) -> bytes:
    taken = bytes(audio[:size])
    del audio[:size]
    return taken


def _frame(audio: bytes, rate: int) -> rtc.AudioFrame:
    return rtc.AudioFrame(audio, rate, num_channels=1, samples_per_channel=_PCM.samples(len(audio)))
