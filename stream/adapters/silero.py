"""The interface of the `silero_vad` package, with NumPy arrays in place of tensors."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.stream.adapters.calls import WINDOW_SECONDS, CallStream, File, Server, shared_model
from voxloom.stream.audio.encodings import as_int16, as_samples
from voxloom.stream.audio.given import opened
from voxloom.stream.audio.resample import Resampler
from voxloom.stream.decoders.base import Layout
from voxloom.stream.decoders.speech import Rules, SegmenterState, Speech
from voxloom.stream.extras import needing

__all__ = [
    "VADIterator",
    "collect_chunks",
    "drop_chunks",
    "get_speech_timestamps",
    "get_speech_timestamps_from_probs",
    "load_silero_vad",
    "read_audio",
    "save_audio",
]

_BLOCK = 1 << 16  # samples scored at a time: a whole number of windows at either rate


class _Model:
    """One caller's state. The weights and the compiled code are shared by all."""

    sample_rates = (8000, 16000)

    def __init__(self, weights: File | None, server: "Server | None") -> None:
        self._shared = shared_model("silero-vad", weights, server)
        CallStream(self._shared, 16000, "f32le").warm_up()
        self._streams: list[CallStream] = []

    def reset_states(self, batch_size: int = 1) -> None:
        while self._streams:
            self._streams.pop().reset()

    def __call__(self, x: ArrayLike, sr: int) -> Array:
        """The probability of speech in the next window of each row, as (rows, 1)."""
        rows, rate = _rows(x, sr)
        rows = rows[:, :: sr // rate]  # A filter would delay the window, and Silero has none.
        if len(self._streams) != len(rows) or (self._streams and self._streams[0].rate != rate):
            self.reset_states()
            self._streams = [CallStream(self._shared, rate, "f32le") for _ in rows]
        scores = np.empty((len(rows), 1), np.float32)
        for row, stream in enumerate(self._streams):
            scores[row, 0] = stream.score(rows[row].tobytes())
        return scores

    def audio_forward(self, x: ArrayLike, sr: int) -> Array:
        """The probabilities of whole recordings, as (rows, windows)."""
        rows, rate = _filtered(x, sr)
        return np.array([list(self._scan(row, rate)) for row in rows], np.float32)

    def _scan(self, samples: Array, rate: int) -> Iterator[float]:
        stream = CallStream(self._shared, rate, "f32le")
        try:
            for at in range(0, len(samples), _BLOCK):
                block = samples[at : at + _BLOCK]
                padded = np.pad(block, (0, -len(block) % stream.window))
                yield from stream.run(padded.tobytes()).scores[:, 0].tolist()
        finally:
            stream.reset()


def load_silero_vad(
    onnx: bool = False,
    opset_version: int = 16,
    sequence: bool = False,
    sampling_rate: int = 16000,
    max_frames: int = 512,
    *,
    onnx_file_path: File | None = None,
    server: "Server | None" = None,
) -> _Model:
    """Silero's own arguments choose among forms of one model, so here they change nothing."""
    return _Model(onnx_file_path, server)


def get_speech_timestamps(
    audio: ArrayLike,
    model: _Model,
    threshold: float = 0.5,
    sampling_rate: int = 16000,
    min_speech_duration_ms: float = 250,
    max_speech_duration_s: float = math.inf,
    min_silence_duration_ms: float = 100,
    speech_pad_ms: float = 30,
    return_seconds: bool = False,
    time_resolution: int = 1,
    visualize_probs: bool = False,
    progress_tracking_callback: Callable[[float], None] | None = None,
    neg_threshold: float | None = None,
    window_size_samples: int = 512,
    min_silence_at_max_speech: float = 98,
    use_max_poss_sil_at_max_speech: bool = True,
) -> list[dict[str, Any]]:
    """The "start" and "end" of each stretch of speech, in samples or seconds."""
    if not isinstance(model, _Model):
        raise TypeError(f"model must come from {__name__}.load_silero_vad")
    samples = np.asarray(audio, np.float32)
    if math.prod(samples.shape[:-1]) != 1:
        raise ValueError(f"give one channel of audio, not an array of shape {samples.shape}")
    (samples,), rate = _filtered(samples.ravel(), sampling_rate)
    scores = []
    for score in model._scan(samples, rate):
        scores.append(score)
        if progress_tracking_callback:
            progress_tracking_callback(min(len(scores) * _window(rate) / len(samples), 1) * 100)
    return get_speech_timestamps_from_probs(
        scores,
        rate,
        threshold,
        min_speech_duration_ms,
        max_speech_duration_s,
        min_silence_duration_ms,
        speech_pad_ms,
        return_seconds,
        time_resolution,
        visualize_probs,
        neg_threshold,
        min_silence_at_max_speech,
        use_max_poss_sil_at_max_speech,
        audio_length_samples=len(samples),
        step=sampling_rate // rate,
    )


def get_speech_timestamps_from_probs(
    speech_probs: Sequence[float],
    sampling_rate: int = 16000,
    threshold: float = 0.5,
    min_speech_duration_ms: float = 250,
    max_speech_duration_s: float = math.inf,
    min_silence_duration_ms: float = 100,
    speech_pad_ms: float = 30,
    return_seconds: bool = False,
    time_resolution: int = 1,
    visualize_probs: bool = False,
    neg_threshold: float | None = None,
    min_silence_at_max_speech: float = 98,
    use_max_poss_sil_at_max_speech: bool = True,
    audio_length_samples: int | None = None,
    step: int = 1,
) -> list[dict[str, Any]]:
    """Timestamps from a probability for each window. Those in samples are scaled by `step`."""
    settings = Speech(
        threshold=threshold,
        neg_threshold=neg_threshold,
        min_speech_duration_ms=min_speech_duration_ms,
        max_speech_duration_s=max_speech_duration_s,
        min_silence_duration_ms=min_silence_duration_ms,
        speech_pad_ms=speech_pad_ms,
        min_silence_at_max_speech=min_silence_at_max_speech,
        use_max_poss_sil_at_max_speech=use_max_poss_sil_at_max_speech,
    )
    rate, length = sampling_rate, audio_length_samples
    length = len(speech_probs) * _window(rate) if length is None else length
    rules = Rules(settings, Layout(rate, _window(rate), 1, Path))
    state, events = SegmenterState(), []
    for row, score in enumerate(speech_probs):
        events += rules.advance(state, row, score, length)
    events += rules.finish(state, length)
    if visualize_probs:
        _draw(speech_probs)
    spans = [(event.start, event.end) for event in events if event.end is not None]
    if not return_seconds:
        return [{"start": round(a * rate) * step, "end": round(b * rate) * step} for a, b in spans]
    digits, duration = time_resolution, length / rate
    return [{"start": round(a, digits), "end": min(round(b, digits), duration)} for a, b in spans]


class VADIterator:
    """Takes one window at a time, and returns {"start": ...}, {"end": ...} or None."""

    def __init__(
        self,
        model: Callable[[ArrayLike, int], Any],
        threshold: float = 0.5,
        sampling_rate: int = 16000,
        min_silence_duration_ms: float = 100,
        speech_pad_ms: float = 30,
        neg_threshold: float | None = None,
    ) -> None:
        _window(sampling_rate)
        self.model: Any = model
        self.sampling_rate, self.threshold = sampling_rate, threshold
        self.neg_threshold = Speech(threshold=threshold, neg_threshold=neg_threshold).off
        self.min_silence_samples = sampling_rate * min_silence_duration_ms / 1000
        self.speech_pad_samples = sampling_rate * speech_pad_ms / 1000
        self.reset_states()

    def reset_states(self) -> None:
        self.model.reset_states()
        self.current_sample, self.last_speech_end, self.triggered = 0, 0.0, False
        self._pause: int | None = None  # the sample at which the silence under way began

    def __call__(
        self, x: ArrayLike, return_seconds: bool = False, time_resolution: int = 1
    ) -> dict[str, Any] | None:
        rate, now = self.sampling_rate, self.current_sample
        score = self.model(x, rate).item()
        self.current_sample += _window(rate)
        if score >= self.threshold:
            self._pause = None
        if self.triggered and score < self.neg_threshold:
            self._pause = now if self._pause is None else self._pause
            if now - self._pause < self.min_silence_samples:
                return None
            edge, at = "end", self._pause + self.speech_pad_samples
            self.last_speech_end = at
        elif not self.triggered and score >= self.threshold:
            edge, at = "start", max(now - self.speech_pad_samples, self.last_speech_end)
        else:
            return None
        self.triggered = not self.triggered
        return {edge: round(at / rate, time_resolution) if return_seconds else int(at)}


def read_audio(path: File, sampling_rate: int = 16000) -> Array:
    """A file's channels mixed, as float32 at `sampling_rate`."""
    with opened(path, None, None) as (_, mixed, rate):
        blocks = [*mixed, np.empty(0, np.float32)]
        if rate != sampling_rate:
            resampler = Resampler(rate, sampling_rate)
            blocks = [resampler.run(block, block is blocks[-1]) for block in blocks]
    return np.concatenate(blocks)


def save_audio(path: File, tensor: ArrayLike, sampling_rate: int = 16000) -> None:
    """Write (samples,) or (channels, samples), in 16 bits where the format has a choice."""
    import soundfile

    soundfile.write(path, as_int16(as_samples(tensor)).T, sampling_rate)


def collect_chunks(
    tss: Iterable[Mapping[str, Any]],
    wav: ArrayLike,
    seconds: bool = False,
    sampling_rate: int | None = None,
) -> Array:
    """The audio inside these timestamps, joined."""
    return _joined(wav, _edges(tss, seconds, sampling_rate))


def drop_chunks(
    tss: Iterable[Mapping[str, Any]],
    wav: ArrayLike,
    seconds: bool = False,
    sampling_rate: int | None = None,
) -> Array:
    """The audio outside these timestamps, joined."""
    return _joined(wav, [None, *_edges(tss, seconds, sampling_rate), None])


def _edges(spans: Iterable[Mapping[str, Any]], seconds: bool, rate: int | None) -> list[int]:
    if seconds and not rate:
        raise ValueError("timestamps in seconds need sampling_rate")
    scale = rate if seconds else 1
    return [round(span[edge] * scale) for span in spans for edge in ("start", "end")]


def _joined(audio: ArrayLike, edges: Sequence[int | None]) -> Array:
    samples = np.asarray(audio)
    parts = [samples[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return np.concatenate([samples[:0], *parts])


def _rows(audio: ArrayLike, rate: int) -> tuple[Array, int]:
    """The audio as (rows, samples), and the rate at which the model will hear it."""
    rows = np.asarray(audio, np.float32)
    if rows.ndim > 2:
        raise ValueError(f"give (samples,) or (rows, samples), not {rows.shape}")
    if rows.ndim < 2:
        rows = rows.reshape(1, -1)
    if rate > 16000 and not rate % 16000:
        return rows, 16000
    _window(rate)
    return rows, rate


def _filtered(audio: ArrayLike, rate: int) -> tuple[Array, int]:
    """Whole recordings as rows at a native rate, with no high frequencies folded into them."""
    rows, native = _rows(audio, rate)
    if (step := rate // native) > 1:
        from scipy import signal

        # A sharp filter leaves audio with nothing to fold as Silero's thinning would.
        taps = signal.firwin(256 * step + 1, 1 / step, window=("kaiser", 8))
        rows = signal.resample_poly(rows, 1, step, axis=1, window=taps).astype(np.float32)
    return rows, native


@cache
def _window(rate: int) -> int:
    if rate not in _Model.sample_rates:
        raise ValueError(f"Silero takes 8000 or 16000 Hz, not {rate}; read_audio can resample")
    return round(rate * WINDOW_SECONDS)


def _draw(scores: Sequence[float]) -> None:
    with needing("plot"):
        from matplotlib import pyplot

    _, axes = pyplot.subplots(figsize=(12, 4))
    axes.fill_between(np.arange(len(scores)) * WINDOW_SECONDS, scores, step="post")
    axes.set(xlabel="seconds", ylabel="speech probability", ylim=(0, 1.05))
