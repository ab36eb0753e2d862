"""Speech segments, by the rules of Silero VAD's offline segmenter, found as the audio arrives."""

import math
from typing import Annotated

import msgspec
import numpy as np

from voxloom.stream.decoders.base import Count, Decoder, Layout, Milliseconds, Rows, Settings
from voxloom.stream.results import Event
from voxloom.stream.runtime import ragged, snapshots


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
        return _Speech(Rules(self, layout), self.column, slots)


class Track(msgspec.Struct):
    """Where one stream stands. Positions are in samples, before padding."""

    start: int | None = None  # of the stretch of speech under way
    announced: bool = False  # whether that stretch is sure to be a segment
    pause: int | None = None  # where the silence under way began
    cut: int | None = None  # the start of the pause at which to cut a stretch that grows too long
    resume: int | None = None  # the end of that pause
    padded_start: int = 0  # of the segment last announced
    held_end: int | None = None  # of a segment whose padding may yet meet the next one's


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

    def calm(self, track: Track) -> tuple[float, float, float]:
        """Nothing changes on a row numbered below `until` with `low <= score < high`."""
        if track.start is None:
            return -math.inf, self._on, math.inf if track.held_end is None else 0
        due = self._longest
        if track.pause is not None:
            decided = track.pause + min(self._ending_pause, self._cutting_pause)
            return (
                -math.inf,
                self._on,
                min((track.start + due) / self._step - 1, decided / self._step),
            )
        if not track.announced:
            due = min(due, self._shortest)
        return self._off, math.inf, (track.start + due) / self._step - 1

    def advance(self, track: Track, row: int, score: float, heard: int) -> list[Event]:
        events: list[Event] = []
        now = row * self._step
        self._follow(track, now, score, events)
        reached = min(now + self._step, heard)  # the stream is at least this long
        if track.start is not None:
            earliest_end = reached if track.pause is None else track.pause
            if earliest_end - track.start > self._shortest:
                self._announce(track, track.start, events)
        if track.held_end is not None:
            earliest_start = reached if track.start is None else track.start
            if earliest_start - track.held_end >= 2 * self._pad:
                self._release(track, track.held_end + self._pad, events)
        return events

    def finish(self, track: Track, length: int) -> list[Event]:
        events: list[Event] = []
        if track.start is not None and length - track.start > self._shortest:
            self._close(track, track.start, length, None, events)
        if track.held_end is not None:
            self._release(track, min(track.held_end + self._pad, length), events)
        return events

    def _follow(self, track: Track, now: int, score: float, events: list[Event]) -> None:
        if track.start is None:
            track.start = now if score >= self._on else None
            return
        if score >= self._on and track.pause is not None:
            self._end_pause(track, track.pause, now)
        if now - track.start > self._longest:
            if track.cut is None:
                silent = track.pause is not None or score < self._off
                self._close(track, track.start, now, None if silent else now, events)
                return
            self._close(track, track.start, track.cut, track.resume, events)
        if track.start is None or score >= self._off:
            return
        if track.pause is None:
            track.pause = now
        if not self._cut_at_longest and now - track.pause > self._cutting_pause:
            track.cut, track.resume = track.pause, None
        if now - track.pause >= self._ending_pause:
            if track.pause - track.start > self._shortest:
                self._close(track, track.start, track.pause, None, events)
            else:
                self._restart(track, None)

    def _end_pause(self, track: Track, pause: int, now: int) -> None:
        track.pause = None
        if self._cut_at_longest:
            best = (track.resume or 0) - (track.cut or 0)
            if now - pause > max(best, self._cutting_pause):
                track.cut, track.resume = pause, now
        elif track.cut is not None and track.resume is None:
            track.resume = now

    def _close(
        self, track: Track, start: int, end: int, next_start: int | None, events: list[Event]
    ) -> None:
        self._announce(track, start, events)
        track.held_end = end
        self._restart(track, next_start)

    def _restart(self, track: Track, start: int | None) -> None:
        track.start, track.announced = start, False
        track.pause = track.cut = track.resume = None

    def _announce(self, track: Track, start: int, events: list[Event]) -> None:
        if track.announced:
            return
        pad = self._pad
        if track.held_end is not None:
            if start - track.held_end < 2 * pad:  # neighbours share the gap between them
                pad = (start - track.held_end) // 2
            self._release(track, track.held_end + pad, events)
        track.announced, track.padded_start = True, int(max(start - pad, 0))
        events.append(Event("speech_start", track.padded_start / self._rate))

    def _release(self, track: Track, end: float, events: list[Event]) -> None:
        track.held_end = None
        events.append(Event("speech", track.padded_start / self._rate, int(end) / self._rate))


class _Speech(Decoder):
    """Tests all rows at once for calm, and applies the rules only where it breaks."""

    def __init__(self, rules: Rules, column: int, slots: int) -> None:
        self._rules, self._column = rules, column
        self._tracks: dict[int, Track] = {}
        self._calm = np.zeros((slots, 3))

    def open(self, slot: int, saved: bytes | None) -> None:
        try:
            track = Track() if saved is None else msgspec.msgpack.decode(saved, type=Track)
        except msgspec.DecodeError:
            raise snapshots.refusal("it is damaged") from None
        self._tracks[slot], self._calm[slot] = track, self._rules.calm(track)

    def save(self, slot: int) -> bytes:
        return msgspec.msgpack.encode(self._tracks[slot])

    def decode(self, rows: Rows) -> None:
        scores = rows.scores[:, self._column]
        lows, highs, untils = self._calm[rows.owners()].T
        stirred = (scores < lows) | (scores >= highs) | (rows.numbers() >= untils)
        if not stirred.any():
            return
        chosen = np.unique(np.arange(len(rows.slots)).repeat(rows.counts)[stirred])
        columns = rows.slots, rows.heard, rows.firsts, ragged.starts(rows.counts), rows.counts
        for slot, heard, first, at, count in np.transpose(columns)[chosen].tolist():
            track = self._tracks[slot]
            low, high, until = self._calm[slot].tolist()
            for row, score in enumerate(scores[at : at + count].tolist(), first):
                if not (low <= score < high and row < until):
                    rows.emit(slot, *self._rules.advance(track, row, score, heard))
                    low, high, until = self._rules.calm(track)
            self._calm[slot] = low, high, until

    def finish(self, rows: Rows, slot: int, count: int, length: int) -> None:
        rows.emit(slot, *self._rules.finish(self._tracks[slot], length))
