"""Feeding the stages after a chain's first, and draining what they make."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from voxloom.stream import snapshots
from voxloom.stream.audio.sample_format import FLOAT_SIZE
from voxloom.stream.errors import StreamError
from voxloom.stream.results import Event, shifted
from voxloom.stream.runtime.histories import Histories
from voxloom.stream.runtime.ordering import Emitted, in_order
from voxloom.stream.runtime.output import StepOutput
from voxloom.stream.runtime.slots import Slots
from voxloom.stream.runtime.stage_pass import Made, Pass
from voxloom.stream.runtime.stream_record import StreamRecord
from voxloom.stream.runtime.utterance_stages import UtteranceStages
from voxloom.stream.stages.stage import INPUT, Stage


class Feeder:
    """After each step of the first stage, runs every later one until nothing waits for it."""

    def __init__(
        self,
        stages: Sequence[Stage],
        pools: Sequence[Slots],
        histories: Histories,
        heard: UtteranceStages,
    ) -> None:
        self._stages, self._pools, self._input = stages, pools, pools[0].sources
        self._users: list[dict[int, StreamRecord]] = [{} for _ in stages]  # of each pool's slots
        self.streams = self._users[0]  # those that have later stages, or want utterances
        self._under_way: set[int] = set()
        self._histories, self._heard = histories, heard
        # This says whether every step has work.
        self._always = any(not (x.gated or x.hears_utterances) for x in stages[1:])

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
        if history is not None or self._histories.passes_input:
            self._pools[0].tap(stream.slot)
        if self._heard.answerers:
            self._heard.open(stream)

    def close(self, slot: int) -> None:
        """Free a stream's slots in the later stages."""
        self._under_way.discard(slot)
        self._heard.close(slot)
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
        grown = self._histories.add(self.streams, INPUT, output.tapped) if output.tapped else []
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
                        self._heard.run(current, number, self._under_way)
                    elif stage.turns != INPUT:
                        self._run_turns(current, number)
                    else:
                        (self._run_gated if stage.gated else self._run)(current, number)
                if stage.makes_audio:
                    grown += self._histories.add(self.streams, number, made[number])
            self._conclude(current, output)
        for slot in self.streams.keys() & grown if grown else ():
            self._histories.trim(self.streams[slot])
        return made

    def _begin(self, output: StepOutput, made: Made, flush: bool) -> Pass:
        ending = (output.ended.keys() | output.errors.keys()) & self.streams.keys()
        listed = output.slots.tolist() if flush or self._heard.answerers else []
        streams = [self.streams[slot] for slot in listed if slot in self.streams]
        current = Pass(made, dict(output.errors), ending, streams, {})
        for stream in streams if flush else ():
            current.flushed[stream.slot] = self._input.samples(stream.slot)
        if ending and self._heard.answerers:
            self._heard.defer_ends(current, output)
        return current

    def _start(self, stream: StreamRecord, number: int, saved: bytes | None) -> None:
        slot = self._pools[number].take(stream.rate, "f32le", saved, stream.decoder(number))
        stream.later[number], self._users[number][slot] = slot, stream

    def _run(self, current: Pass, number: int) -> None:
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

    def _flush(self, current: Pass, stream: StreamRecord, number: int, time: float) -> None:
        output = self._pools[number].flush(own := stream.later[number])
        self._note_events(current, stream, number, output, time)
        if error := output.errors.get(own):
            current.errors.setdefault(stream.slot, f"{self._stages[number].name}: {error}")

    def _run_turns(self, current: Pass, number: int) -> None:
        """Run a recogniser up to each turn's end, and never past a pause that may be one."""
        stage, pool = self._stages[number], self._pools[number]

        def feed(stream: StreamRecord, stop: int) -> None:
            own, history = stream.later[number], self._histories.of(stream, stage.hears)
            pool.feed_floats(own, history.between(pool.sources.samples(own), stop))

        for stream in current.listed:
            for cut in current.turn_ends.get((stream.slot, stage.turns), ()):
                feed(stream, cut.latest)
                self._drain(current, number)
                self._flush(current, stream, number, cut.time)
        for stream in current.listed:
            if cuts := stream.progress.agendas[stage.turns].cuts:
                feed(stream, cuts[0].latest)
            elif stream.slot in self._heard.ending:
                pool.end([stream.later[number]] if number in stream.later else [])
            else:
                feed(stream, self._searched(stream, stage.speech))
        self._drain(current, number)

    def _searched(self, stream: StreamRecord, speech: int) -> int:
        """Give the position up to which a stage has searched a stream for speech."""
        rows = self._pools[speech].rows(stream.slot_in(speech))
        return stream.timing.row_end(speech, rows - 1)

    def _run_gated(self, current: Pass, number: int) -> None:
        """Run a gated stage on each stream's spans in turn, as a step may hold several."""
        streams = [self.streams[slot] for slot in current.events.keys() | self._under_way]
        for stream in streams:
            events = in_order(current.events.get(stream.slot, ()))
            length = self._input.samples(stream.slot)
            stream.progress.gates[number].advance(stream.timing, number, events, length)
        for slot, time in current.flushed.items():
            history = self._histories.of(self.streams[slot], self._stages[number].hears)
            self.streams[slot].progress.gates[number].flush(history.end, time)
        while streams := [each for each in streams if each.progress.gates[number].spans]:
            streams = [each for each in streams if self._feed_span(current, each, number)]
            self._drain(current, number)
            for stream in streams:
                stream.progress.gates[number].drop_first(stream.timing, number)

    def _feed_span(self, current: Pass, stream: StreamRecord, number: int) -> bool:
        """Give a stage what it may hear of a stream's first span. Says whether that is all."""
        stage, pool = self._stages[number], self._pools[number]
        ending = stream.slot in current.ending
        span, history = (
            stream.progress.gates[number].spans[0],
            self._histories.of(stream, stage.hears),
        )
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
            stop = self._searched(stream, stage.speech)
        audio = history.between(span.start + span.fed, stop)
        pool.feed_floats(stream.later[number], audio)
        span.fed += len(audio) // FLOAT_SIZE
        if last := ending or (span.stop is not None and history.end >= span.stop):
            pool.end([stream.later[number]])
        return last

    def _drain(self, current: Pass, number: int) -> None:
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
        current: Pass,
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
        origin = output.origins.get(own, 0)
        for event, row in zip(output.events.get(own, ()), output.event_rows[own], strict=True):
            if stage.revised_by != INPUT and event.type == "transcript":
                continue
            if span:
                event = shifted(event, span.start / timing.rate)
                time = span.time_of_row(timing, number, row)
            else:
                time = last if row is None else timing.of_row(number, row, origin)
            emitted = Emitted(time, number, replace(event, stage=name), row)
            current.events[stream.slot].append(emitted)

    def _conclude(self, current: Pass, output: StepOutput) -> None:
        """Put all stages' events and errors in the output, and close the streams that are over."""
        output.events = {slot: x for slot, x in output.events.items() if slot not in self.streams}
        if current.listed:
            self._heard.conclude(current, output)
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
        heard = {n: self._histories.of(stream, self._stages[n].hears) for n in utterances}
        for _, number, event, _ in emitted:
            utterance = utterances.get(number)
            events += utterance.note(event, heard[number], stream.rate) if utterance else [event]
        for number, utterance in utterances.items():
            utterance.gather(heard[number], stream.rate)
        return events
