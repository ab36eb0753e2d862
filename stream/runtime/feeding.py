"""Feeding the stages after a chain's first, and draining what they make."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import snapshots
from voxloom.stream.audio.sample_format import FLOAT_SIZE
from voxloom.stream.errors import StreamError
from voxloom.stream.results import Event, retimed
from voxloom.stream.runtime.history import AudioHistory
from voxloom.stream.runtime.ordering import Emitted, in_order
from voxloom.stream.runtime.output import StepOutput
from voxloom.stream.runtime.slots import Slots
from voxloom.stream.runtime.stream_record import StreamRecord
from voxloom.stream.stages.stage import INPUT, Stage

_MARGIN = 0.25  # seconds of history beyond what is known to be needed

Made = dict[int, dict[int, Array]]  # audio or scores, by stage and then by stream


@dataclass
class _Pass:
    """What the stages have given so far for one step of the first. Streams go by their slots."""

    made: Made
    errors: dict[int, str]
    ending: set[int]
    events: dict[int, list[Emitted]] = field(default_factory=lambda: defaultdict(list))


class Feeder:
    """After each step of the first stage, runs every later one until nothing waits for it."""

    def __init__(self, stages: Sequence[Stage], pools: Sequence[Slots]) -> None:
        self._stages, self._pools, self._input = stages, pools, pools[0].sources
        self._users: list[dict[int, StreamRecord]] = [{} for _ in stages]  # of each pool's slots
        self.streams = self._users[0]  # those that have later stages, or want utterances
        self._under_way: set[int] = set()
        self._always = any(not stage.gated for stage in stages[1:])  # whether every step has work
        self._passes_input = any(x.hears == INPUT and not x.gated for x in stages[1:])
        self._speech = [number for number, stage in enumerate(stages) if stage.finds_speech]
        self._margin = _MARGIN + sum(x.pre_roll + x.at(x.rates[-1]).latency for x in stages)

    def open(self, stream: StreamRecord, saved: Sequence[bytes | None]) -> None:
        """Start a stream's later stages. `saved` has a snapshot, or None, for each stage."""
        history = stream.progress.histories.get(INPUT)
        if history is not None and history.end != self._input.samples(stream.slot):
            raise snapshots.refusal("its clocks disagree")
        self.streams[stream.slot] = stream
        self._under_way.add(stream.slot)
        for number, stage in enumerate(self._stages):
            if number and (saved[number] or not stage.gated):
                self._start(stream, number, saved[number])
        if history is not None or self._passes_input:
            self._pools[0].tap(stream.slot)

    def close(self, slot: int) -> None:
        """Free a stream's slots in the later stages."""
        self._under_way.discard(slot)
        if stream := self.streams.pop(slot, None):
            while stream.later:
                number, own = stream.later.popitem()
                self._pools[number].close(own)
                del self._users[number][own]

    def advance(self, output: StepOutput) -> Made:
        """Run all that a step of the first stage makes possible.

        The later stages' events and errors go into `output`, and the rest is returned.
        """
        made = {INPUT: output.tapped, 0: output.made() if len(self._stages) > 1 else {}}
        grown = self._remember(INPUT, output.tapped) if output.tapped else []
        if self._always or self._under_way or output.events or output.errors or output.ended:
            ending = (output.ended.keys() | output.errors.keys()) & self.streams.keys()
            current = _Pass(made, dict(output.errors), ending)
            for slot in output.events.keys() & self.streams.keys():
                self._note_events(current, self.streams[slot], 0, output)
            for number, stage in enumerate(self._stages):
                if number:
                    made[number] = {}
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
            history.trim(min([start, *unfed]), stream.rate)
            if number == INPUT and not self._passes_input:  # so the turn can add to it by itself
                self._pools[0].tap(stream.slot, history.spare())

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

    def _run_gated(self, current: _Pass, number: int) -> None:
        """Run a gated stage on each stream's spans in turn, as a step may hold several."""
        streams = [self.streams[slot] for slot in current.events.keys() | self._under_way]
        for stream in streams:
            events = in_order(current.events.get(stream.slot, ()))
            length = self._input.samples(stream.slot)
            stream.progress.gates[number].advance(stream.timing, number, events, length)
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
            rows = self._pools[stage.speech].rows(stream.slot_in(stage.speech))
            stop = stream.timing.row_end(stage.speech, rows - 1)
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
                    del users.pop(own).later[number]

    def _note_events(
        self, current: _Pass, stream: StreamRecord, number: int, output: StepOutput
    ) -> None:
        """Give a stage's events their emission times, its name, and the stream's own clock."""
        stage, timing, own = self._stages[number], stream.timing, stream.slot_in(number)
        name = stage.name if len(self._stages) > 1 else None
        span = stream.progress.gates[number].spans[0] if stage.gated else None
        for event, row in zip(output.events[own], output.event_rows[own], strict=True):
            if span:
                event = retimed(event, lambda time: round(time + span.start / timing.rate, 9))
                time = span.time_of_row(timing, number, row)
            else:
                time = math.inf if row is None else timing.of_row(number, row)
            emitted = Emitted(time, number, replace(event, stage=name), row)
            current.events[stream.slot].append(emitted)

    def _conclude(self, current: _Pass, output: StepOutput) -> None:
        """Put all stages' events and errors in the output, and close the streams that are over."""
        output.events = {slot: x for slot, x in output.events.items() if slot not in self.streams}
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
