"""Speech segments, by the rules of Silero VAD's offline segmenter, found as the audio arrives."""

import math
from typing import Annotated

import msgspec
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import snapshots
from voxloom.stream.decoders.base import Count, Decoder, Layout, Milliseconds, Rows, Settings
from voxloom.stream.results import Event


class Speech(Settings, frozen=True):
    subject = "speech"

    threshold: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.5
    neg_threshold: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    min_speech_duration_ms: Milliseconds = 250
    max_speech_duration_s: Annotated[float, msgspec.Meta(gt=0)] = math.inf
    min_silence_duration_ms: Milliseconds = 100
    speech_pad_ms: Milliseconds = 30
    min_silence_at_max_speech: Milliseconds = 98
    use_max_poss_sil_at_max_speech: bool = True
    column: Count = 0

    @property
    def off(self) -> float:
        """The score below which speech pauses."""
        given = self.neg_threshold
        return max(self.threshold - 0.15, 0.01) if given is None else given

    def create(self, layout: Layout, slots: int) -> Decoder:
        if self.column >= layout.width:
            raise ValueError(f"there is no column {self.column} in {layout.width} scores")
        return _Segmenter(Rules(self, layout), self.column, slots)


class SegmenterState(msgspec.Struct):
    """Where one stream stands. Positions are in samples, before padding."""

    start: int | None = None  # of the stretch of speech under way
    announced: bool = False  # whether that stretch is sure to be a segment
    pause: int | None = None  # where the silence under way began
    cut: int | None = None  # the start of the pause at which to cut a stretch that grows too long
    resume: int | None = None  # the end of that pause
    padded_start: int = 0  # of the segment last announced
    held_end: int | None = None  # of a segment whose padding may yet meet the next one's
    floor: int = 0  # no padding reaches before this


class Rules:
    """The segmenter, for one stream and one frame at a time."""

    def __init__(self, settings: Speech, layout: Layout) -> None:
        rate = self._rate = layout.rate
        self._step = layout.step
        self._on, self._off = settings.threshold, settings.off
        self._pad = rate * settings.speech_pad_ms / 1000
        self._shortest = rate * settings.min_speech_duration_ms / 1000
        self._longest = rate * settings.max_speech_duration_s - self._step - 2 * self._pad
        self._ending_pause = rate * settings.min_silence_duration_ms / 1000
        self._cutting_pause = rate * settings.min_silence_at_max_speech / 1000
        self._cut_at_longest = settings.use_max_poss_sil_at_max_speech

    def idle(self, state: SegmenterState) -> tuple[float, float, float]:
        """Nothing changes on a row numbered below `until` with `low <= score < high`."""
        if state.start is None:
            return -math.inf, self._on, math.inf if state.held_end is None else 0
        due = self._longest
        if state.pause is not None:
            decided = state.pause + min(self._ending_pause, self._cutting_pause)
            return (
                -math.inf,
                self._on,
                min((state.start + due) / self._step - 1, decided / self._step),
            )
        if not state.announced:
            due = min(due, self._shortest)
        return self._off, math.inf, (state.start + due) / self._step - 1

    def advance(self, state: SegmenterState, row: int, score: float, length: int) -> list[Event]:
        events: list[Event] = []
        now = row * self._step
        self._follow(state, now, score, events)
        reached = min(now + self._step, length)  # the stream is at least this long
        if state.start is not None:
            earliest_end = reached if state.pause is None else state.pause
            if earliest_end - state.start > self._shortest:
                self._announce(state, state.start, events)
        if state.held_end is not None:
            earliest_start = reached if state.start is None else state.start
            if earliest_start - state.held_end >= 2 * self._pad:
                self._release(state, state.held_end + self._pad, events)
        return events

    def finish(self, state: SegmenterState, length: int) -> list[Event]:
        events: list[Event] = []
        if state.start is not None and length - state.start > self._shortest:
            self._close(state, state.start, length, None, events)
        if state.held_end is not None:
            self._release(state, min(state.held_end + self._pad, length), events)
        return events

    def earliest_start(self, state: SegmenterState, count: int) -> float:
        return self._earliest(state, count) / self._rate

    def pin_start(self, state: SegmenterState, count: int) -> None:
        if self._longest == math.inf and state.resume is not None:
            state.cut = state.resume = None
        state.floor = self._earliest(state, count)

    def _earliest(self, state: SegmenterState, count: int) -> int:
        unsure = None if state.announced else state.start
        starts = count * self._step, unsure, state.resume if self._longest < math.inf else None
        return int(max(min(x for x in starts if x is not None) - self._pad, state.floor))

    def _follow(self, state: SegmenterState, now: int, score: float, events: list[Event]) -> None:
        if state.start is None:
            state.start = now if score >= self._on else None
            return
        if score >= self._on and state.pause is not None:
            self._end_pause(state, state.pause, now)
        if now - state.start > self._longest:
            if state.cut is None:
                silent = state.pause is not None or score < self._off
                self._close(state, state.start, now, None if silent else now, events)
                return
            self._close(state, state.start, state.cut, state.resume, events)
        if state.start is None or score >= self._off:
            return
        if state.pause is None:
            state.pause = now
        if not self._cut_at_longest and now - state.pause > self._cutting_pause:
            state.cut, state.resume = state.pause, None
        if now - state.pause >= self._ending_pause:
            if state.pause - state.start > self._shortest:
                self._close(state, state.start, state.pause, None, events)
            else:
                self._restart(state, None)

    def _end_pause(self, state: SegmenterState, pause: int, now: int) -> None:
        state.pause = None
        if self._cut_at_longest:
            best = (state.resume or 0) - (state.cut or 0)
            if now - pause > max(best, self._cutting_pause):
                state.cut, state.resume = pause, now
        elif state.cut is not None and state.resume is None:
            state.resume = now

    def _close(
        self,
        state: SegmenterState,
        start: int,
        end: int,
        next_start: int | None,
        events: list[Event],
    ) -> None:
        self._announce(state, start, events)
        state.held_end = end
        self._restart(state, next_start)

    def _restart(self, state: SegmenterState, start: int | None) -> None:
        state.start, state.announced = start, False
        state.pause = state.cut = state.resume = None

    def _announce(self, state: SegmenterState, start: int, events: list[Event]) -> None:
        if state.announced:
            return
        pad = self._pad
        if state.held_end is not None:
            if start - state.held_end < 2 * pad:  # neighbours share the gap between them
                pad = (start - state.held_end) // 2
            self._release(state, state.held_end + pad, events)
        state.announced, state.padded_start = True, int(max(start - pad, state.floor))
        events.append(Event("speech_start", state.padded_start / self._rate))

    def _release(self, state: SegmenterState, end: float, events: list[Event]) -> None:
        state.held_end = None
        events.append(Event("speech", state.padded_start / self._rate, int(end) / self._rate))


class _Segmenter(Decoder):
    idle: Array

    def __init__(self, rules: Rules, column: int, slots: int) -> None:
        self._rules, self.column, self.idle = rules, column, np.zeros((slots, 3))
        self._states: dict[int, SegmenterState] = {}

    def open(self, slot: int, saved: bytes | None) -> None:
        state = SegmenterState() if saved is None else snapshots.unpack(saved, SegmenterState)
        self._states[slot], self.idle[slot] = state, self._rules.idle(state)

    def save(self, slot: int) -> bytes:
        return msgspec.msgpack.encode(self._states[slot])

    def decode(self, rows: Rows) -> None:
        scores, rules = rows.scores[:, self.column].data, self._rules
        idle = self.idle.reshape(-1).data  # Views give and take one number quicker than arrays do.
        for slot, count, first, length, at in rows.streams.tolist():
            state, own = self._states[slot], 3 * slot
            low, high, until = idle[own], idle[own + 1], idle[own + 2]
            for row in range(first, first + count):
                score = scores[at + row - first]
                if not (low <= score < high and row < until):
                    if events := rules.advance(state, row, score, length):
                        rows.emit(slot, *events, row=row)
                    low, high, until = rules.idle(state)
            idle[own], idle[own + 1], idle[own + 2] = low, high, until

    def finish(self, rows: Rows, slot: int, count: int, length: int) -> None:
        rows.emit(slot, *self._rules.finish(self._states[slot], length))

    def flush(self, rows: Rows, slot: int, length: int) -> None:
        state = self._states[slot]
        if events := self._rules.finish(state, length):
            state.floor, self.idle[slot] = length, self._rules.idle(state)
            rows.emit(slot, *events)

    def earliest_start(self, slot: int, count: int) -> float:
        return self._rules.earliest_start(self._states[slot], count)

    def pin_start(self, slot: int, count: int) -> None:
        self._rules.pin_start(self._states[slot], count)
