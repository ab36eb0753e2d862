"""The stages after a pipeline's first, and utterances. Each has slots and turns of its own."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.engine.structs import FLOATS
from voxloom.stream import snapshots
from voxloom.stream.audio.encodings import Bytes
from voxloom.stream.decoders.base import Settings
from voxloom.stream.errors import StreamError
from voxloom.stream.results import EVENTS_ONLY, Event, Widths, retimed
from voxloom.stream.runtime.gates import Found, Gate, History, Position, Utterance, Window
from voxloom.stream.runtime.output import StepOutput
from voxloom.stream.runtime.slots import Slots
from voxloom.stream.stages.stage import INPUT, Stage

_MARGIN = 0.25  # seconds of history beyond what is known to be needed


@functools.cache
def _nothing(width: int) -> Array:
    return np.empty((0, width) if width else 0, np.float32)


class Course(msgspec.Struct):
    """How far one stream has got, by the numbers of its stages. It goes into snapshots."""

    histories: dict[int, History] = {}  # of the audio that it makes
    utterances: dict[int, Utterance] = {}
    gates: dict[int, Gate] = {}
    saturations: Position = 0  # of the later stages' runs that have ended


@dataclass
class _Turn:
    """What the stages have given so far in one turn, by the streams' slots in the first."""

    outputs: dict[int, dict[int, Array]]  # by stage
    errors: dict[int, str]
    ending: set[int]
    found: dict[int, list[Found]] = field(default_factory=lambda: defaultdict(list))

    def in_order(self, slot: int) -> list[Found]:
        return sorted(self.found.get(slot, ()), key=lambda each: (each.moment, each.stage))


class Following:
    def __init__(
        self,
        parts: Sequence[Stage],
        pools: Sequence[Slots],
        settings: Callable[[int, int], Settings | None],
    ) -> None:
        """`settings` gives those of a stream's decoder in a stage, if it has its own."""
        self._parts, self._pools, self._settings = parts, pools, settings
        self.courses: dict[int, Course] = {}
        self.places: list[dict[int, int]] = [
            {} for _ in parts
        ]  # a stream's slot in each later pool
        self._owners: list[dict[int, int]] = [{} for _ in parts]  # and the other way round
        self._active: set[int] = set()  # streams with an utterance or a window under way
        self._rates = pools[0].sources.rates
        self._always = any(not part.gated for part in parts[1:])  # whether every turn has work
        self._passes_input = any(x.hears == INPUT and not x.gated for x in parts[1:])
        self._speech = [number for number, part in enumerate(parts) if part.finds_speech]
        self._margin = _MARGIN + sum(
            part.pre_roll + part.at(part.rates[-1]).latency for part in parts
        )
        # The stages whose scores, and whose audio, are a stream's own
        self._last = {x.makes_audio: n for n, x in enumerate(parts) if not x.decoder.runs_network}

    def blank(self, position: int, utterances: bool) -> Course:
        course = Course()
        for number, part in enumerate(self._parts):
            if part.gated:
                course.gates[number] = Gate()
            elif utterances and part.finds_speech:
                course.utterances[number] = Utterance()
            else:
                continue
            course.histories[part.hears] = History(position, bytearray())
        return course

    def open(self, slot: int, course: Course, saved: Sequence[bytes | None]) -> None:
        """`saved` has a snapshot, or None, for each stage."""
        history = course.histories.get(INPUT)
        if history is not None and history.end != self._pools[0].samples(slot):
            raise snapshots.refusal("its clocks disagree")
        self.courses[slot] = course
        self._active.add(slot)
        for number, part in enumerate(self._parts):
            if number and (saved[number] or not part.gated):
                self._start(slot, number, saved[number])
        if history is not None or self._passes_input:
            self._pools[0].tap(slot)

    def close(self, slot: int) -> None:
        self.courses.pop(slot, None)
        self._active.discard(slot)
        for pool, places, owners in zip(self._pools, self.places, self._owners, strict=True):
            if slot in places:
                del owners[places[slot]]
                pool.close(places.pop(slot))

    def saved(self, slot: int) -> Course:
        if (course := self.courses.get(slot)) is None:
            return Course()
        self._trim(slot)
        histories = {number: each.saved() for number, each in course.histories.items()}
        return Course(histories, course.utterances, course.gates, course.saturations)

    def follow(self, news: StepOutput, widths: Widths | None) -> None:
        """Run all that the first stage's turn makes possible, and add it to the news."""
        outputs = {INPUT: news.heard, 0: news.outputs() if widths else {}}
        full = self._remember(INPUT, news.heard) if news.heard else []
        if self._always or self._active or news.events or news.errors or news.ended:
            full += self._advance(news, outputs)
        for slot in self.courses.keys() & full if full else ():
            self._trim(slot)
        if widths:
            self._join(news, outputs, widths)

    def _advance(self, news: StepOutput, outputs: dict[int, dict[int, Array]]) -> list[int]:
        """Returns the streams whose histories have grown long."""
        ending = (news.ended.keys() | news.errors.keys()) & self.courses.keys()
        turn, full = _Turn(outputs, dict(news.errors), ending), []
        for slot in news.events.keys() & self.courses.keys():
            self._note(turn, slot, 0, news, slot)
        for number, part in enumerate(self._parts):
            if number:
                outputs[number] = {}
                (self._run_gated if part.gated else self._run)(turn, number)
            if part.makes_audio:
                full += self._remember(number, outputs[number])
        news.events = {slot: own for slot, own in news.events.items() if slot not in self.courses}
        for slot in turn.found.keys() | self._active:
            if own := self._conclude(slot, turn.in_order(slot)):
                news.events[slot] = own
        for slot in turn.errors.keys() - news.errors.keys() - news.ended.keys():
            self._pools[0].fail(slot, turn.errors[slot])
        for slot in news.ended.keys() & self.courses.keys():
            news.ended[slot] += self.courses[slot].saturations
        news.errors = turn.errors
        for slot in ending | turn.errors.keys():
            self.close(slot)
        return full

    def _trim(self, slot: int) -> None:
        """Drop the history in which nothing can begin any more."""
        rate, course = self._rates.item(slot), self.courses[slot]
        reach = min((self._pools[n].reach(self._place(slot, n)) for n in self._speech), default=0)
        waiting = [w.start + w.fed for gate in course.gates.values() for w in gate.windows]
        for number in course.histories:
            history = self._history(slot, number)
            history.trim(min([int((reach - self._margin) * rate), *waiting]), rate)
            if number == INPUT and not self._passes_input:  # so the turn can add to it by itself
                self._pools[0].tap(
                    slot, np.frombuffer(history.data, np.float32, offset=history.size)
                )

    def _history(self, slot: int, number: int, less: int = 0) -> History:
        """The input's is as long as the input, `less` the samples that are about to be added."""
        history = self.courses[slot].histories[number]
        if number == INPUT:
            history.size = 4 * (self._pools[0].samples(slot) - less - history.begin)
        return history

    def _run(self, turn: _Turn, number: int) -> None:
        places = self.places[number]
        for slot, audio in turn.outputs[self._parts[number].hears].items():
            if slot in places:
                self._feed(number, places[slot], audio.data.cast("B"))
        if ending := [places[slot] for slot in turn.ending if slot in places]:
            self._pools[number].end(ending)
        self._drain(turn, number)

    def _run_gated(self, turn: _Turn, number: int) -> None:
        """A turn may hold several windows of one stream. They run one after another."""
        slots = turn.found.keys() | self._active
        for slot in slots:
            self._decide(slot, number, turn.in_order(slot))
        while slots := {slot for slot in slots if self.courses[slot].gates[number].windows}:
            slots = {slot for slot in slots if self._feed_window(turn, slot, number)}
            self._drain(turn, number)
            for slot in slots:
                done, *rest = windows = self.courses[slot].gates[number].windows
                del windows[0]
                for window in rest[:1]:
                    window.opened = max(window.opened, self._last_moment(slot, number, done))

    def _decide(self, slot: int, number: int, found: list[Found]) -> None:
        part, rate, gate = (
            self._parts[number],
            self._rates.item(slot),
            self.courses[slot].gates[number],
        )

        def position(row: int) -> int:
            return self._parts[part.speech].at(rate).row_end(rate, row)

        def pass_time(until: float) -> None:
            if (row := gate.deadline) is not None and (
                due := self._moment(slot, part.speech, row)
            ) < until:
                gate.expire(position(row), due)

        for each in found:
            pass_time(each.moment)
            event = each.event
            if each.stage == part.speech:
                gate.note_speech(each, position)
            if gate.is_open:
                continue
            if (part.when, each.stage, event.type) == ("speech", part.speech, "speech_start"):
                gate.open(round((event.start - part.pre_roll) * rate), each.moment)
            elif (part.when, each.stage, event.type) == ("keyword", part.keyword, "keyword"):
                end = event.end or event.start
                gate.open(round((end - part.pre_roll) * rate), each.moment)
                gate.await_speech(end, self._parts[part.speech].at(rate).layout.seconds(1))
        pass_time(self._pools[0].samples(slot) + 1)

    def _feed_window(self, turn: _Turn, slot: int, number: int) -> bool:
        """Give the stage what it may hear of a stream's first window. Says whether that is all."""
        part, rate, course = self._parts[number], self._rates.item(slot), self.courses[slot]
        window, history = course.gates[number].windows[0], self._history(slot, part.hears)
        if slot not in self.places[number]:
            window.start = max(window.start, history.begin)
            try:
                self._start(slot, number, None)
            except StreamError as error:
                turn.errors[slot] = f"{part.name}: {error}"
                return True
        stop = window.stop
        if stop is None and slot in turn.ending:
            stop = history.end
        elif stop is None:  # It must not pass the row on which the gate may yet close.
            rows = self._pools[part.speech].rows(self._place(slot, part.speech))
            stop = self._parts[part.speech].at(rate).row_end(rate, rows - 1)
        place, audio = self.places[number][slot], history.between(window.start + window.fed, stop)
        self._feed(number, place, audio)
        window.fed += len(audio) // 4
        if last := slot in turn.ending or (window.stop is not None and history.end >= window.stop):
            self._pools[number].end([place])
        return last

    def _start(self, slot: int, number: int, saved: bytes | None) -> None:
        rate, settings = self._rates.item(slot), self._settings(slot, number)
        place = self.places[number][slot] = self._pools[number].take(rate, "f32le", saved, settings)
        self._owners[number][place] = slot

    def _feed(self, number: int, place: int, floats: Bytes) -> None:
        self._pools[number].inbox.put(place, floats, FLOATS, len(floats))

    def _drain(self, turn: _Turn, number: int) -> None:
        pool, owners, outputs = self._pools[number], self._owners[number], turn.outputs[number]
        while pool.busy:
            for news in pool.step():
                for place, values in news.outputs().items():
                    earlier = outputs.get(slot := owners[place])
                    outputs[slot] = values if earlier is None else np.concatenate([earlier, values])
                for place in news.events:
                    self._note(turn, owners[place], number, news, place)
                for place, error in news.errors.items():
                    turn.errors.setdefault(owners[place], f"{self._parts[number].name}: {error}")
                for place, saturations in news.ended.items():
                    self.courses[owners[place]].saturations += saturations
                    del self.places[number][owners.pop(place)]

    def _note(self, turn: _Turn, slot: int, number: int, news: StepOutput, place: int) -> None:
        """Give a stage's events their moments, its name, and times on the stream's clock."""
        part, rate = self._parts[number], self._rates.item(slot)
        name = part.name if len(self._parts) > 1 else None
        window = self.courses[slot].gates[number].windows[0] if part.gated else None
        for event, row in zip(news.events[place], news.moments[place], strict=True):
            if window:
                event = retimed(event, lambda time: round(time + window.start / rate, 9))
                moment = self._gated_moment(slot, number, window, row)
            else:
                moment = math.inf if row is None else self._moment(slot, number, row)
            turn.found[slot].append(Found(moment, number, replace(event, stage=name), row))

    def _remember(self, number: int, made: dict[int, Array]) -> list[int]:
        """Add a stage's audio to the histories of it. Returns the streams that have too much."""
        full, courses = [], self.courses
        for slot, audio in made.items():
            if slot in courses and number in courses[slot].histories:
                history = self._history(slot, number, len(audio))
                if (end := history.size + audio.nbytes) > len(history.data):
                    full.append(slot)
                history.data[history.size : end], history.size = audio.data, end
        return full

    def _conclude(self, slot: int, found: list[Found]) -> list[Event]:
        course, rate, events = self.courses[slot], self._rates.item(slot), list[Event]()
        heard = {n: self._history(slot, self._parts[n].hears) for n in course.utterances}
        for _, number, event, _ in found:
            utterance = course.utterances.get(number)
            events += utterance.note(event, heard[number], rate) if utterance else [event]
        for number, utterance in course.utterances.items():
            utterance.gather(heard[number], rate)
        speaking = any(each.start is not None for each in course.utterances.values())
        waiting = any(gate.windows for gate in course.gates.values())
        (self._active.add if speaking or waiting else self._active.discard)(slot)
        return events

    def _join(self, news: StepOutput, outputs: dict[int, dict[int, Array]], widths: Widths) -> None:
        """The last scores and the last audio go in the arrays, and the rest beside them."""
        others: dict[int, dict[str, Array]] = {}
        news.widths, news.others = widths, others
        for number, (name, width) in enumerate(widths.items()):
            if width == EVENTS_ONLY:
                continue
            made = outputs.get(number, {})
            if number != self._last[not width]:
                for slot, values in made.items():
                    others.setdefault(slot, {})[name] = values
            elif number:
                counts, values = [0], _nothing(width)
                if made:
                    own = [made.get(slot, values) for slot in news.slots.tolist()]
                    counts, values = list(map(len, own)), np.concatenate(own)
                news.streams[:, 1 if width else 2] = counts if made else 0
                news.scores, news.audio = (values, news.audio) if width else (news.scores, values)

    # Moments

    def _moment(self, slot: int, number: int, row: int) -> int:
        """At which a stage that is not gated makes this row."""
        rate, part = self._rates.item(slot), self._parts[number]
        return self._moment_of_audio(slot, part.hears, part.at(rate).needed_for_row(rate, row))

    def _moment_of_audio(self, slot: int, number: int, length: int) -> int:
        rate = self._rates.item(slot)
        while number != INPUT:
            part = self._parts[number]
            number, length = part.hears, part.at(rate).needed_for_audio(rate, length)
        return length

    def _gated_moment(self, slot: int, number: int, window: Window, row: int | None) -> float:
        rate, part = self._rates.item(slot), self._parts[number]
        if row is None or (needed := part.at(rate).needed_for_row(rate, row)) > window.fed:
            return self._last_moment(slot, number, window)
        position, speech = window.start + needed, self._parts[part.speech].at(rate)
        allowed = self._moment(slot, part.speech, speech.row_at(rate, position))
        return max(window.opened, allowed, self._moment_of_audio(slot, part.hears, position))

    def _last_moment(self, slot: int, number: int, window: Window) -> float:
        heard = self._moment_of_audio(slot, self._parts[number].hears, window.stop or 0)
        return max(window.opened, window.closed, heard)

    def _place(self, slot: int, number: int) -> int:
        return self.places[number][slot] if number else slot
