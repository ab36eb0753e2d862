"""What an utterance stage asks its model about, and what it makes of the answers.

A stream's cuts are dealt with in order, and wait while an answer is outstanding. What is asked
follows from them alone, so a stream that resumes from a snapshot simply asks again.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from voxloom.stream.results import Event
from voxloom.stream.runtime.answering import Piece
from voxloom.stream.runtime.endpointing import Cut, Endpointer
from voxloom.stream.runtime.history import AudioHistory, Position
from voxloom.stream.utterances.base import MAX_PAD, MAX_SECONDS, TurnSettings, UtteranceSettings

Ask = Callable[[Sequence[Piece], Cut], list[Event] | None]  # None: the answer is still to come


class Hearing(NamedTuple):
    """How a stage hears one stream."""

    history: AudioHistory
    rate: int
    settings: Callable[[Cut], UtteranceSettings]
    ask: Ask


class TurnEnd(NamedTuple):
    cut: Cut
    score: float | None


class Agenda(msgspec.Struct):
    """One stream's progress through one utterance stage."""

    endpointer: Endpointer = msgspec.field(default_factory=Endpointer)
    cuts: list[Cut] = []
    window: list[Piece] = []  # speech that has been gathered, and has no answer yet
    turn: Position | None = None  # where the turn under way began
    score: float | None = None  # the last that this turn was given
    language: str | None = None  # of the last transcript

    @property
    def under_way(self) -> bool:
        endpointer = self.endpointer
        return bool(self.cuts) or endpointer.start is not None or endpointer.end is not None

    def needed_from(self, end: int, rate: int, settings: UtteranceSettings) -> int:
        """Give the first sample that may yet be heard, of the speech known in `end` samples."""
        start = self.cuts[0].start if self.cuts else self.endpointer.start
        start = (end if start is None else start) - round(MAX_PAD * rate)
        if isinstance(settings, TurnSettings) and self.turn is not None:
            return min(start, max(self.turn, start - round(settings.context_s * rate)))
        return start

    def gather(self, hearing: Hearing, gathers: bool) -> Iterator[tuple[Cut, list[Event]]]:
        """Yield the answers that have come. With `gathers`, windows are as long as can be."""
        while self.cuts:
            cut, rate = self.cuts[0], hearing.rate
            settings = hearing.settings(cut)
            seconds = MAX_SECONDS * gathers if settings.window_s is None else settings.window_s
            start, stop = self._padded(cut, round(settings.pad_ms * rate / 1000))
            room = seconds * rate - sum(piece.length for piece in self.window)
            if self.window and (stop - start > room or (cut.cause == "flush" and start == stop)):
                if (events := hearing.ask(self.window, cut)) is None:
                    return
                self.window = []
                if events and events[-1].text and cut.cause == "length" and start == stop:
                    events = [*events[:-1], replace(events[-1], continues=True)]
                yield cut, events
            elif start < stop:
                self._add(Piece(start, bytes(hearing.history.between(start, stop))))
                cut.start = cut.end
            else:
                self.cuts.pop(0)

    def judge(self, hearing: Hearing) -> Iterator[Cut | TurnEnd]:
        """Yield each cut once it is known whether it ends a turn, and such ends."""
        while self.cuts:
            cut, rate = self.cuts[0], hearing.rate
            settings = hearing.settings(cut)
            assert isinstance(settings, TurnSettings)
            if cut.start < cut.end and self.turn is None:
                self.turn = self._padded(cut, round(settings.pad_ms * rate / 1000))[0]
            if cut.start < cut.end and cut.cause != "length":
                start = max(self.turn or 0, cut.latest - round(settings.context_s * rate))
                piece = Piece(start, bytes(hearing.history.between(start, cut.latest)))
                if (events := hearing.ask([piece], cut)) is None:
                    return
                self.score = events[-1].score if events else None
            self.cuts.pop(0)
            is_over = cut.cause == "pause" and (self.score or 0) > settings.threshold
            if self.turn is not None and (is_over or cut.cause in ("silence", "flush")):
                yield TurnEnd(cut, self.score)
                cut.cause, self.turn, self.score = "flush", None, None
            yield cut

    def _padded(self, cut: Cut, pad: int) -> tuple[int, int]:
        if cut.start >= cut.end:
            return 0, 0
        gathered = self.window[-1].start + self.window[-1].length if self.window else 0
        stop = min(cut.end + pad, cut.latest)
        return min(max(cut.start - pad, cut.earliest, gathered), stop), stop

    def _add(self, piece: Piece) -> None:
        if self.window and (last := self.window[-1]).start + last.length == piece.start:
            piece = Piece(last.start, self.window.pop().data + piece.data)
        self.window.append(piece)
