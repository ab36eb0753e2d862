"""Running an utterance stage's model, off the thread that serves live audio."""

import bisect
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol, cast, runtime_checkable

import msgspec
import numpy as np

from voxloom.engine.structs import MAX_LEVEL
from voxloom.stream.audio.resample import Resampler
from voxloom.stream.audio.sample_format import FLOAT_SIZE
from voxloom.stream.results import Event, retimed
from voxloom.stream.runtime.history import Position
from voxloom.stream.stages.stage import Stage
from voxloom.stream.utterances.base import Utterance, UtteranceSettings

Answer = Future[list[Event]]
_Queue = deque[tuple[Answer, Callable[[], list[Event]]]]


class Piece(msgspec.Struct):
    """Float32 samples of a stream, and where they lie in it."""

    start: Position
    data: bytes

    @property
    def length(self) -> int:
        return len(self.data) // FLOAT_SIZE


class Question(NamedTuple):
    """Piece n lies between two `edges` in the utterance, and began at `starts[n]` in the stream."""

    utterance: Utterance
    edges: list[float]
    starts: list[float]

    def on_stream_clock(self, events: Iterable[Event]) -> list[Event]:
        return [_on_stream_clock(event, self.edges, self.starts) for event in events]


@runtime_checkable
class _BatchModel(Protocol):
    def many(self, utterances: Sequence[Utterance], settings: Any, /) -> Sequence[Iterable[Event]]:
        """Give what each utterance would give alone, in less time."""


class Answerer:
    """Answers one utterance at a time. Each stream asks for one at most, which bounds the queue."""

    def __init__(self, stage: Stage, threads: int, live: bool) -> None:
        """Unless it is `live`, it answers at once."""
        self._model, self._rate = stage.utterance_model(threads), stage.rates[-1]
        self.wake: Callable[[], None] = lambda: None  # Its thread calls this after each answer.
        self.defaults = cast(UtteranceSettings, stage.decoder)
        # Live streams would have to wait for the whole of a batch.
        self.takes_batches = not live and isinstance(self._model, _BatchModel)
        self._live, self._name = live, f"voxloom-{stage.name}"
        self._lock = threading.Lock()  # for these three:
        self._urgent, self._others, self._has_thread = _Queue(), _Queue(), False
        self.seconds = 0.0  # that an urgent answer has lately taken

    def ask(
        self,
        pieces: Sequence[Piece],
        rate: int,
        settings: UtteranceSettings,
        urgent: bool,
        language: str | None = None,
    ) -> Answer:
        """Give the events of these pieces, heard as one utterance, on their stream's clock."""
        answer: Answer = Future()
        job = partial(self._hear, tuple(pieces), rate, settings, language)
        if not self._live:
            self._answer(answer, job, urgent)
            return answer
        with self._lock:
            (self._urgent if urgent else self._others).append((answer, job))
            if not self._has_thread:  # A pool of threads would refuse once the main one has ended.
                threading.Thread(target=self._answer_all, name=self._name, daemon=False).start()
                self._has_thread = True
        return answer

    def stop(self) -> None:
        """Let the thread end, once it has finished with any utterance that it is hearing."""
        with self._lock:
            self._urgent.clear()
            self._others.clear()

    def _answer_all(self) -> None:
        while True:
            with self._lock:
                if not (queue := self._urgent or self._others):
                    self._has_thread = False
                    return
                answer, job = queue.popleft()
            if answer.set_running_or_notify_cancel():
                self._answer(answer, job, queue is self._urgent)
                self.wake()

    def _answer(self, answer: Answer, job: Callable[[], list[Event]], urgent: bool) -> None:
        began = time.perf_counter()
        try:
            events = job()
        except BaseException as error:  # It fails one stream, and the others go on.
            if not (self._live or isinstance(error, Exception)):
                raise
            answer.set_exception(error)
        else:
            if urgent:
                took = time.perf_counter() - began
                self.seconds += (took - self.seconds) * (0.1 if self.seconds else 1)
            answer.set_result(events)

    def _hear(
        self, pieces: Sequence[Piece], rate: int, settings: UtteranceSettings, language: str | None
    ) -> list[Event]:
        question = self.question(pieces, rate, language)
        return question.on_stream_clock(self._model(question.utterance, settings))

    def answer_batch(self, batch: Sequence[Question], settings: UtteranceSettings) -> list[Event]:
        """Give the events of several utterances at once, if it `takes_batches`."""
        answers = cast(_BatchModel, self._model).many([x.utterance for x in batch], settings)
        pairs = zip(batch, answers, strict=True)
        return [event for question, own in pairs for event in question.on_stream_clock(own)]

    def question(self, pieces: Sequence[Piece], rate: int, language: str | None = None) -> Question:
        audio = np.concatenate([np.frombuffer(piece.data, np.float32) for piece in pieces])
        audio[~(abs(audio) <= MAX_LEVEL)] = 0  # A margin may reach what failed the stream.
        if rate != self._rate:
            audio = Resampler(rate, self._rate).run(audio)
        edges = [x / rate for x in itertools.accumulate((x.length for x in pieces), initial=0)]
        starts = [piece.start / rate for piece in pieces]
        return Question(Utterance(audio, self._rate, tuple(edges[1:-1]), language), edges, starts)


def _on_stream_clock(event: Event, edges: list[float], starts: list[float]) -> Event:
    def moved(time: float, near: float) -> float:
        n = bisect.bisect(edges, near, 1, len(starts)) - 1
        return round(starts[n] + min(max(time, edges[n]), edges[n + 1]) - edges[n], 9)

    # An end that lies on a join belongs to the piece before it, and a word is never split.
    end = None if event.end is None else moved(event.end, max(event.end - 1e-6, event.start))
    whole = replace(retimed(event, lambda time: moved(time, time)), end=end)
    if not event.words:
        return whole
    middles = [(word, (word.start + word.end) / 2) for word in event.words]
    words = tuple(replace(x, start=moved(x.start, at), end=moved(x.end, at)) for x, at in middles)
    return replace(whole, start=words[0].start, end=words[-1].end, words=words)
