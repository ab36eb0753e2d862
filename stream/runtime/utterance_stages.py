"""The utterance stages of a chain: from the events of earlier stages to their own."""

import itertools
import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import msgspec
import numpy as np

from voxloom.engine.structs import ENDED
from voxloom.stream.decoders.speech import Speech
from voxloom.stream.errors import StreamError
from voxloom.stream.results import Event, said
from voxloom.stream.runtime.answering import Answer, Answerer, Piece, Question
from voxloom.stream.runtime.asking import Hearing, TurnEnd
from voxloom.stream.runtime.endpointing import SOUND, Cut, Listening
from voxloom.stream.runtime.histories import Histories
from voxloom.stream.runtime.history import AudioHistory
from voxloom.stream.runtime.ordering import Emitted, in_order
from voxloom.stream.runtime.output import StepOutput
from voxloom.stream.runtime.slots import Slots
from voxloom.stream.runtime.stage_pass import Pass
from voxloom.stream.runtime.stream_record import Marker, StreamRecord
from voxloom.stream.stages.stage import INPUT, Stage
from voxloom.stream.utterances.base import UtteranceSettings

_BATCH = 8  # windows of a recording, for a model that takes several
_LONGEST_ERROR = 2000  # characters


@dataclass
class _Ending:
    """How the first stage has ended a stream whose last utterances have no answers yet."""

    error: str | None = None
    saturations: int | None = None  # None if it has only failed


class UtteranceStages:
    def __init__(
        self,
        stages: Sequence[Stage],
        pools: Sequence[Slots],
        histories: Histories,
        threads: int,
        live: bool,
    ) -> None:
        self._stages, self._pools, self._histories = stages, pools, histories
        self.ending: dict[int, _Ending] = {}
        self.answerers = {
            number: Answerer(stage, threads, live)
            for number, stage in enumerate(stages)
            if stage.hears_utterances
        }
        self.urgent = np.ones(pools[0].slots, np.bool_)  # whether a stream is answered before files
        self.asked: dict[tuple[int, int], Answer] = {}  # by slot and stage
        self._held: dict[tuple[int, int], list[Question]] = {}  # likewise

    def on_answer(self, wake: Callable[[], None]) -> None:
        """Another thread calls `wake` after each answer."""
        for answerer in self.answerers.values():
            answerer.wake = wake

    def answered(self) -> set[int]:
        """Give the streams whose answers wait to be taken. Any thread may call this."""
        return {slot for (slot, _), answer in list(self.asked.items()) if answer.done()}

    def open(self, stream: StreamRecord) -> None:
        """A stream's key, and what its detectors know, must outlast its audio."""
        for number, stage in enumerate(self._stages):
            if stage.finds_speech or not number:
                self._pools[number].reserved.add(stream.slot_in(number))

    def close(self, slot: int) -> None:
        self.ending.pop(slot, None)
        for number in self.answerers:
            self._held.pop((slot, number), None)
            if answer := self.asked.pop((slot, number), None):
                answer.cancel()

    def defer_ends(self, current: Pass, output: StepOutput) -> None:
        """Keep back the ends and the failures of the first stage, until `conclude` allows them."""
        ending, current.ending = current.ending, current.ending - self.ending.keys()
        for slot in ending:
            own = self.ending.setdefault(slot, _Ending())
            own.error = current.errors.pop(slot, own.error)
            own.saturations = output.ended.get(slot)

    def run(self, current: Pass, number: int, under_way: Set[int]) -> None:
        """Cut the speech that a pass has shown, and add the events of any answers."""
        stage = self._stages[number]
        for stream in current.listed:
            slot = stream.slot
            flush = math.inf if slot in current.ending else current.flushed.get(slot)
            if flush is None and slot not in under_way and not current.events.get(slot):
                continue
            history = self._histories.of(stream, stage.hears)
            if stage.turns == INPUT and (slot in current.ending or slot not in self.ending):
                self._cut(current, stream, number, history, flush)
            try:
                for found in self._hear(stream, number, history):
                    if isinstance(found, Cut):
                        current.turn_ends[slot, number].append(found)
                    else:
                        current.events[slot].append(found)
            except StreamError as error:
                current.errors.setdefault(slot, f"{stage.name}: {error}")

    def conclude(self, current: Pass, output: StepOutput) -> None:
        """Give the markers and the ends that no longer wait for an answer."""
        for stream in current.listed:
            if (time := current.flushed.get(stream.slot)) is not None:
                stream.progress.markers.append(Marker(time, INPUT, int(time)))
            if stream.progress.markers:
                current.events[stream.slot] += self._markers(stream)
        if self.ending:
            output.ended, current.ending = dict(output.ended), set()
            for stream in current.listed:
                if stream.slot in self.ending:
                    self._end(current, output, stream)

    def _end(self, current: Pass, output: StepOutput, stream: StreamRecord) -> None:
        slot, own = stream.slot, self.ending[stream.slot]
        output.ended.pop(slot, None)
        if slot in current.errors or not stream.progress.unanswered:
            current.ending.add(slot)
            if own.error:
                current.errors[slot] = own.error
            if own.saturations is not None:
                output.ended[slot] = own.saturations
        output.streams[output.slots.searchsorted(slot), 3] = ENDED * (slot in output.ended)

    def _cut(
        self,
        current: Pass,
        stream: StreamRecord,
        number: int,
        history: AudioHistory,
        flush: float | None,
    ) -> None:
        """`flush` is the emission time of a flush, or of the end."""
        events, length = current.events[stream.slot], self._pools[0].sources.samples(stream.slot)
        heard = in_order([*events, *self._sounds(current, stream, self._stages[number].speech)])
        agenda, settings = stream.progress.agendas[number], _settings(stream, number)
        at = Listening(stream.timing, number, settings, stream.keys, history)
        settled = agenda.endpointer.earliest
        cuts = [*agenda.endpointer.advance(at, heard, length)]
        agenda.cuts += cuts if flush is None else [*cuts, agenda.endpointer.flush(at, flush)]
        events[:] = self._without_settled_words(stream, number, events, settled, cuts)

    def _sounds(self, current: Pass, stream: StreamRecord, speech: int) -> list[Emitted]:
        """Make an event of each new row that a detector has scored as speech."""
        if (scores := current.made[speech].get(stream.slot)) is None:
            return []
        settings = cast(Speech, stream.settings(speech))
        rows = np.flatnonzero(scores[:, settings.column].astype(float) >= settings.threshold)
        rows += self._pools[speech].rows(stream.slot_in(speech)) - len(scores)
        return [Emitted(stream.timing.of_row(speech, x), speech, SOUND, x) for x in rows.tolist()]

    def _hear(
        self, stream: StreamRecord, number: int, history: AudioHistory
    ) -> Iterator[Emitted | Cut]:
        """Yield the stage's new events, or the cuts at which a turn stage flushes recognisers.

        Raises StreamError if its model has failed.
        """
        if (answer := self.asked.get((stream.slot, number))) and not answer.done():
            return
        stage, progress = self._stages[number], stream.progress
        settings, ask = partial(_settings, stream, number), partial(self._ask, stream, number)
        agenda, hearing = progress.agendas[number], Hearing(history, stream.rate, settings, ask)
        if not stage.ends_turns:
            revises = any(each.revised_by == number for each in self._stages)
            answers = agenda.gather(hearing, progress.file or stage.turns != INPUT)
            is_awaited = revises or stage.turns != INPUT or settings(None).window_s is not None
            if self.answerers[number].takes_batches and progress.file and not is_awaited:
                answers = self._in_batches(stream, number, hearing)
            for cut, events in answers:
                # A word or two may not show their language. A file's windows need no such help.
                window = settings(cut).window_s
                if stage.turns != INPUT or not (progress.file if window is None else window):
                    agenda.language = (events and events[-1].language) or agenda.language
                if revises and not events:  # This withdraws the partials.
                    events = [said("transcript", (), cut.latest / stream.rate)]
                yield from (Emitted(cut.time, number, replace(x, stage=stage.name)) for x in events)
            return
        for found in agenda.judge(hearing):
            if isinstance(found, TurnEnd):
                cut, score = found
                progress.markers.append(Marker(cut.time, number, cut.latest, score))
                continue
            for follower, own in progress.agendas.items():
                if self._stages[follower].turns == number:
                    own.cuts.append(msgspec.structs.replace(found))
            if found.cause == "flush":
                yield found

    def _markers(self, stream: StreamRecord) -> Iterator[Emitted]:
        """Yield each "turn_end" and "flushed" that no longer waits for a transcript."""
        progress = stream.progress
        for marker in sorted(progress.markers, key=lambda x: (x.time, x.stage == INPUT)):
            cuts = (
                agenda.cuts[0]
                for number, agenda in progress.agendas.items()
                if agenda.cuts and marker.stage in (INPUT, self._stages[number].turns)
            )
            if all(cut.time > marker.time for cut in cuts):
                progress.markers.remove(marker)
                event = Event("flushed", marker.position / stream.rate)
                if marker.stage != INPUT:
                    name = self._stages[marker.stage].name
                    event = Event("turn_end", event.start, score=marker.score, stage=name)
                yield Emitted(marker.time, len(self._stages), event)

    def _in_batches(
        self, stream: StreamRecord, number: int, hearing: Hearing
    ) -> Iterator[tuple[Cut, list[Event]]]:
        """Hold a recording's windows back, until there are enough of them or it has ended."""
        agenda, answerer = stream.progress.agendas[number], self.answerers[number]
        held = self._held.setdefault((stream.slot, number), [])
        ends = [cut for cut in agenda.cuts if cut.cause == "flush"]

        def hold(pieces: Sequence[Piece], cut: Cut) -> list[Event]:
            held.append(answerer.question(pieces, stream.rate))
            return []

        closing = agenda.gather(hearing._replace(ask=hold), gathers=True)
        full = (cut for cut, _ in closing if len(held) == _BATCH)
        for cut in itertools.chain(full, ends):
            batch, held[:] = held[:], []
            try:
                events = answerer.answer_batch(batch, hearing.settings(cut))
            except Exception as error:
                raise _failure(batch[0].starts[0], error) from None
            yield cut, events

    def _ask(
        self, stream: StreamRecord, number: int, pieces: Sequence[Piece], cut: Cut
    ) -> list[Event] | None:
        key = stream.slot, number
        if key not in self.asked:
            urgent = self.urgent.item(stream.slot) and not stream.progress.file
            question = pieces, stream.rate, _settings(stream, number, cut)
            language = stream.progress.agendas[number].language
            self.asked[key] = self.answerers[number].ask(*question, urgent, language)
        if not self.asked[key].done():
            return None
        answer = self.asked.pop(key)
        if error := answer.exception():
            raise _failure(pieces[0].start / stream.rate, error)
        return answer.result()

    def _without_settled_words(
        self,
        stream: StreamRecord,
        number: int,
        events: Iterable[Emitted],
        settled: int,
        cuts: list[Cut],
    ) -> Iterator[Emitted]:
        """A recogniser's partials may go on repeating words whose final text has been asked for."""
        for each in events:
            event = each.event
            if event.words and self._stages[each.stage].revised_by == number:
                end = max([settled, *(cut.end for cut in cuts if cut.time < each.time)])
                words = [word for word in event.words if word.start * stream.rate >= end]
                if not words:
                    continue
                if len(words) < len(event.words):
                    shorter = replace(said(event.type, words, 0), stage=event.stage)
                    each = each._replace(event=shorter)
            yield each


def _failure(start: float, error: BaseException) -> StreamError:
    """The text is the user's, and a worker must be able to send it."""
    text = "".join(traceback.format_exception_only(error)).strip()[:_LONGEST_ERROR]
    text = text.encode(errors="backslashreplace").decode()
    return StreamError("failed", f"the utterance at {start:.3f} s failed: {text}")


def _settings(stream: StreamRecord, number: int, cut: Cut | None = None) -> UtteranceSettings:
    return cast(UtteranceSettings, stream.settings(number, cut.keys if cut else None))
