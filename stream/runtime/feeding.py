"""Feeding the stages after a chain's first, and draining what they make."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.engine.structs import ENDED
from voxloom.stream import snapshots
from voxloom.stream.audio.sample_format import FLOAT_SIZE
from voxloom.stream.errors import StreamError
from voxloom.stream.results import Event, shifted
from voxloom.stream.runtime.endpointing import SOUND, Cut
from voxloom.stream.runtime.history import MAX_UTTERANCE, AudioHistory
from voxloom.stream.runtime.ordering import Emitted, in_order
from voxloom.stream.runtime.output import StepOutput
from voxloom.stream.runtime.slots import Slots
from voxloom.stream.runtime.stream_record import Marker, StreamRecord
from voxloom.stream.runtime.utterance_stages import UtteranceStages, sounds
from voxloom.stream.stages.stage import INPUT, Stage
from voxloom.stream.utterances.base import MAX_PAD, UtteranceSettings

_MARGIN = 0.25  # seconds of history beyond what is known to be needed

Made = dict[int, dict[int, Array]]  # audio or scores, by stage and then by stream


@dataclass
class _Pass:
    """What the stages have given so far for one step of the first. Streams go by their slots."""

    made: Made
    errors: dict[int, str]
    ending: set[int]
    flushed: dict[int, float]  # each with the emission time of its flush
    listed: list[StreamRecord]  # all of the step's streams, if there is an utterance stage
    events: dict[int, list[Emitted]] = field(default_factory=lambda: defaultdict(list))
    turn_ends: dict[tuple[int, int], list[Cut]] = field(default_factory=lambda: defaultdict(list))


@dataclass
class _Ending:
    """How the first stage has ended a stream whose last utterances have no answers yet."""

    error: str | None = None
    saturations: int | None = None  # None if it has only failed


class Feeder:
    """After each step of the first stage, runs every later one until nothing waits for it."""

    def __init__(
        self, stages: Sequence[Stage], pools: Sequence[Slots], heard: UtteranceStages
    ) -> None:
        self._stages, self._pools, self._input = stages, pools, pools[0].sources
        self._users: list[dict[int, StreamRecord]] = [{} for _ in stages]  # of each pool's slots
        self.streams = self._users[0]  # those that have later stages, or want utterances
        self._under_way: set[int] = set()
        self._heard = heard
        self.ending: dict[int, _Ending] = {}
        # This says whether every step has work.
        self._always = any(not (x.gated or x.hears_utterances) for x in stages[1:])
        self._passes_input = any(x.hears == INPUT and not x.hears_history for x in stages[1:])
        self._speech = [number for number, stage in enumerate(stages) if stage.finds_speech]
        self._margin = _MARGIN + sum(x.pre_roll + x.at(x.rates[-1]).latency for x in stages)
        self._margin += MAX_PAD * bool(heard.answerers)

    def open(self, stream: StreamRecord, saved: Sequence[bytes | None]) -> None:
        """Start a stream's later stages. `saved` has a snapshot, or None, for each stage."""
        history = stream.progress.histories.get(INPUT)
        if history is not None and history.end != self._input.samples(stream.slot):
            raise snapshots.refusal("its clocks disagree")
        self.streams[stream.slot] = stream
        self._under_way.add(stream.slot)
        for number, stage in enumerate(self._stages):
            if number and not stage.hears_utterances and (saved[number] or not stage.gated):
                self._start(stream, number, saved[number])
        if history is not None or self._passes_input:
            self._pools[0].tap(stream.slot)
        if self._heard.answerers:
            for number in {0, *self._speech}:  # They are asked about a stream until it is answered.
                self._pools[number].reserved.add(stream.slot_in(number))

    def close(self, slot: int) -> None:
        """Free a stream's slots in the later stages."""
        self._under_way.discard(slot)
        self._heard.close(slot)
        self.ending.pop(slot, None)
        if stream := self.streams.pop(slot, None):
            while stream.later:
                number, own = stream.later.popitem()
                self._pools[number].close(own)
                del self._users[number][own]

    def advance(self, output: StepOutput, flush: bool = False) -> Made:
        """Run all that a step of the first stage makes possible, or go on with its `flush`.

        The later stages' events and errors go into `output`, and the rest is returned.
        """
        made = {INPUT: output.tapped, 0: output.made() if len(self._stages) > 1 else {}}
        grown = self._remember(INPUT, output.tapped) if output.tapped else []
        eventful = output.events or output.errors or output.ended or flush
        if self._always or self._under_way or eventful:
            current = self._begin(output, made, flush)
            for slot in output.events.keys() & self.streams.keys():
                last = current.flushed.get(slot, math.inf)
                self._note_events(current, self.streams[slot], 0, output, last)
            for number, stage in enumerate(self._stages):
                if number:
                    made[number] = {}
                    if stage.hears_utterances:
                        self._run_utterances(current, number)
                    elif stage.turns != INPUT:
                        self._run_turns(current, number)
                    else:
                        (self._run_gated if stage.gated else self._run)(current, number)
                if stage.makes_audio:
                    grown += self._remember(number, made[number])
            self._conclude(current, output)
        for slot in self.streams.keys() & grown if grown else ():
            self.trim(self.streams[slot])
        return made

    def trim(self, stream: StreamRecord) -> None:
        """Drop the history in which nothing can begin any more."""
        starts = (self._pools[n].earliest_start(stream.slot_in(n)) for n in self._speech)
        start = int((min(starts, default=0) - self._margin) * stream.rate)
        unfed = [x.start + x.fed for gate in stream.progress.gates.values() for x in gate.spans]
        for number in stream.progress.histories:
            history = self._history(stream, number)
            oldest = max(min([start, *unfed]), history.end - MAX_UTTERANCE * stream.rate)
            history.trim(min([oldest, *self._unheard(stream, number)]), stream.rate)
            if number == INPUT and not self._passes_input:  # so the turn can add to it by itself
                self._pools[0].tap(stream.slot, history.spare())

    def _unheard(self, stream: StreamRecord, heard: int) -> Iterable[int]:
        """Give where the stages that may wait for answers have got to, in one stage's audio."""
        for number, stage in enumerate(self._stages):
            if stage.hears == heard and isinstance(stage.decoder, UtteranceSettings):
                end, agenda = stream.progress.histories[heard].end, stream.progress.agendas[number]
                yield agenda.needed_from(end, stream.rate, stage.decoder)
            elif stage.hears == heard and stage.turns != INPUT and number in stream.later:
                yield self._pools[number].sources.samples(stream.later[number])

    def _begin(self, output: StepOutput, made: Made, flush: bool) -> _Pass:
        ending = (output.ended.keys() | output.errors.keys()) & self.streams.keys()
        listed = output.slots.tolist() if flush or self._heard.answerers else []
        streams = [self.streams[slot] for slot in listed if slot in self.streams]
        current = _Pass(made, dict(output.errors), ending - self.ending.keys(), {}, streams)
        for stream in streams if flush else ():
            current.flushed[stream.slot] = self._input.samples(stream.slot)
        for slot in ending if self._heard.answerers else ():
            own = self.ending.setdefault(slot, _Ending())
            own.error = current.errors.pop(slot, own.error)
            own.saturations = output.ended.get(slot)
        return current

    def _history(self, stream: StreamRecord, number: int, coming: int = 0) -> AudioHistory:
        """Give the history of a stage's audio. The input's is first brought up to date.

        It ends where the input does, less the `coming` samples that are about to be appended.
        """
        history = stream.progress.histories[number]
        if number == INPUT:
            history.set_end(self._input.samples(stream.slot) - coming)
        return history

    def _remember(self, number: int, made: dict[int, Array]) -> list[int]:
        """Add a stage's audio to the histories of it. Returns the streams whose histories grew."""
        return [
            slot
            for slot, audio in made.items()
            if (stream := self.streams.get(slot))
            and number in stream.progress.histories
            and self._history(stream, number, len(audio)).append(audio)
        ]

    def _start(self, stream: StreamRecord, number: int, saved: bytes | None) -> None:
        slot = self._pools[number].take(stream.rate, "f32le", saved, stream.decoder(number))
        stream.later[number], self._users[number][slot] = slot, stream

    def _run(self, current: _Pass, number: int) -> None:
        """Run a stage that has no gate on all the new audio that it hears."""
        pool = self._pools[number]
        for slot, audio in current.made[self._stages[number].hears].items():
            if (stream := self.streams.get(slot)) and number in stream.later:
                pool.feed_floats(stream.later[number], audio.data.cast("B"))
        if ending := [self.streams[slot].later for slot in current.ending]:
            pool.end([later[number] for later in ending if number in later])
        self._drain(current, number)
        for slot, time in current.flushed.items():
            self._flush(current, self.streams[slot], number, time)

    def _flush(self, current: _Pass, stream: StreamRecord, number: int, time: float) -> None:
        output = self._pools[number].flush(own := stream.later[number])
        self._note_events(current, stream, number, output, time)
        if error := output.errors.get(own):
            current.errors.setdefault(stream.slot, f"{self._stages[number].name}: {error}")

    def _run_utterances(self, current: _Pass, number: int) -> None:
        stage = self._stages[number]
        for stream in current.listed:
            slot, length = stream.slot, self._input.samples(stream.slot)
            flush = math.inf if slot in current.ending else current.flushed.get(slot)
            if flush is None and slot not in self._under_way and not current.events.get(slot):
                continue
            history, events = self._history(stream, stage.hears), current.events[slot]
            if stage.turns == INPUT and (slot in current.ending or slot not in self.ending):
                if (scores := current.made[stage.speech].get(slot)) is not None:
                    first = self._rows(stream, stage.speech) - len(scores)
                    events += sounds(stream, stage.speech, scores, first)
                self._heard.cut(stream, number, history, events, length, flush)
                events[:] = [each for each in events if each.event is not SOUND]
            try:
                for found in self._heard.hear(stream, number, history):
                    if isinstance(found, Cut):
                        current.turn_ends[slot, number].append(found)
                    else:
                        events.append(found)
            except StreamError as error:
                current.errors.setdefault(slot, f"{stage.name}: {error}")

    def _run_turns(self, current: _Pass, number: int) -> None:
        """Run a recogniser up to each turn's end, and never past a pause that may be one."""
        stage, pool = self._stages[number], self._pools[number]

        def feed(stream: StreamRecord, stop: int) -> None:
            own, history = stream.later[number], self._history(stream, stage.hears)
            pool.feed_floats(own, history.between(pool.sources.samples(own), stop))

        for stream in current.listed:
            for cut in current.turn_ends.get((stream.slot, stage.turns), ()):
                feed(stream, cut.latest)
                self._drain(current, number)
                self._flush(current, stream, number, cut.time)
        for stream in current.listed:
            if cuts := stream.progress.agendas[stage.turns].cuts:
                feed(stream, cuts[0].latest)
            elif stream.slot in self.ending:
                pool.end([stream.later[number]] if number in stream.later else [])
            else:
                feed(
                    stream,
                    stream.timing.row_end(stage.speech, self._rows(stream, stage.speech) - 1),
                )
        self._drain(current, number)

    def _rows(self, stream: StreamRecord, number: int) -> int:
        return self._pools[number].rows(stream.slot_in(number))

    def _run_gated(self, current: _Pass, number: int) -> None:
        """Run a gated stage on each stream's spans in turn, as a step may hold several."""
        streams = [self.streams[slot] for slot in current.events.keys() | self._under_way]
        for stream in streams:
            events = in_order(current.events.get(stream.slot, ()))
            length = self._input.samples(stream.slot)
            stream.progress.gates[number].advance(stream.timing, number, events, length)
        for slot, time in current.flushed.items():
            history = self._history(self.streams[slot], self._stages[number].hears)
            self.streams[slot].progress.gates[number].flush(history.end, time)
        while streams := [each for each in streams if each.progress.gates[number].spans]:
            streams = [each for each in streams if self._feed_span(current, each, number)]
            self._drain(current, number)
            for stream in streams:
                stream.progress.gates[number].drop_first(stream.timing, number)

    def _feed_span(self, current: _Pass, stream: StreamRecord, number: int) -> bool:
        """Give a stage what it may hear of a stream's first span. Says whether that is all."""
        stage, pool = self._stages[number], self._pools[number]
        ending = stream.slot in current.ending
        span, history = stream.progress.gates[number].spans[0], self._history(stream, stage.hears)
        if number not in stream.later:
            span.start = max(span.start, history.begin)
            try:
                self._start(stream, number, None)
            except StreamError as error:
                current.errors[stream.slot] = f"{stage.name}: {error}"
                return True
        stop = span.stop
        if stop is None and ending:
            stop = history.end
        elif stop is None:  # It must not pass the row on which the gate may yet close.
            stop = stream.timing.row_end(stage.speech, self._rows(stream, stage.speech) - 1)
        audio = history.between(span.start + span.fed, stop)
        pool.feed_floats(stream.later[number], audio)
        span.fed += len(audio) // FLOAT_SIZE
        if last := ending or (span.stop is not None and history.end >= span.stop):
            pool.end([stream.later[number]])
        return last

    def _drain(self, current: _Pass, number: int) -> None:
        """Step a stage until nothing waits. Below, `own` is a stream's slot in that stage."""
        pool, users, made = self._pools[number], self._users[number], current.made[number]
        while pool.busy:
            for output in pool.step():
                for own, values in output.made().items():
                    earlier = made.get(slot := users[own].slot)
                    made[slot] = values if earlier is None else np.concatenate([earlier, values])
                for own in output.events:
                    self._note_events(current, users[own], number, output)
                for own, error in output.errors.items():
                    name = self._stages[number].name
                    current.errors.setdefault(users[own].slot, f"{name}: {error}")
                for own, saturations in output.ended.items():
                    users[own].progress.saturations += saturations
                    if own not in pool.reserved:
                        del users.pop(own).later[number]

    def _note_events(
        self,
        current: _Pass,
        stream: StreamRecord,
        number: int,
        output: StepOutput,
        last: float = math.inf,
    ) -> None:
        """Give a stage's events their emission times, its name, and the stream's own clock.

        `last` is the time of those that no row has shown.
        """
        stage, timing, own = self._stages[number], stream.timing, stream.slot_in(number)
        name = stage.name if len(self._stages) > 1 else None
        span = stream.progress.gates[number].spans[0] if stage.gated else None
        for event, row in zip(output.events.get(own, ()), output.event_rows[own], strict=True):
            if stage.revised_by != INPUT and event.type == "transcript":
                continue
            if span:
                event = shifted(event, span.start / timing.rate)
                time = span.time_of_row(timing, number, row)
            else:
                time = (
                    last if row is None else timing.of_row(number, row, output.origins.get(own, 0))
                )
            emitted = Emitted(time, number, replace(event, stage=name), row)
            current.events[stream.slot].append(emitted)

    def _conclude(self, current: _Pass, output: StepOutput) -> None:
        """Put all stages' events and errors in the output, and close the streams that are over."""
        output.events = {slot: x for slot, x in output.events.items() if slot not in self.streams}
        for stream in current.listed:
            if (time := current.flushed.get(stream.slot)) is not None:
                stream.progress.markers.append(Marker(time, INPUT, int(time)))
            if stream.progress.markers:
                current.events[stream.slot] += self._heard.markers(stream)
        if self.ending:
            self._end_answered(current, output)
        for slot in current.events.keys() | self._under_way:
            stream = self.streams[slot]
            if events := self._with_utterances(stream, in_order(current.events.get(slot, ()))):
                output.events[slot] = events
            (self._under_way.add if stream.progress.under_way else self._under_way.discard)(slot)
        for slot in current.errors.keys() - output.errors.keys() - output.ended.keys():
            self._pools[0].fail(slot, current.errors[slot])
        for slot in output.ended.keys() & self.streams.keys():
            output.ended[slot] += self.streams[slot].progress.saturations
        output.errors = current.errors
        for slot in current.ending | current.errors.keys():
            self.close(slot)

    def _end_answered(self, current: _Pass, output: StepOutput) -> None:
        """Let a stream end or fail only once it has all its answers."""
        output.ended, current.ending = dict(output.ended), set()
        for row, slot in enumerate(output.slots.tolist()):
            if own := self.ending.get(slot):
                output.ended.pop(slot, None)
                output.streams[row, 3] = 0
                if slot in current.errors or not self.streams[slot].progress.unanswered:
                    current.ending.add(slot)
                    if own.error:
                        current.errors[slot] = own.error
                    if own.saturations is not None:
                        output.ended[slot], output.streams[row, 3] = own.saturations, ENDED

    def _with_utterances(self, stream: StreamRecord, emitted: Iterable[Emitted]) -> list[Event]:
        """Give each "speech" event its audio, if the stream wants that."""
        utterances, events = stream.progress.utterances, list[Event]()
        heard = {n: self._history(stream, self._stages[n].hears) for n in utterances}
        for _, number, event, _ in emitted:
            utterance = utterances.get(number)
            events += utterance.note(event, heard[number], stream.rate) if utterance else [event]
        for number, utterance in utterances.items():
            utterance.gather(heard[number], stream.rate)
        return events
