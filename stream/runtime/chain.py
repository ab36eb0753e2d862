"""The slots of a whole pipeline: its first stage's, plus what a stream may ask for beyond that."""

import hashlib
import math
import weakref
from collections import deque
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import msgspec
import numpy as np

from voxloom.engine.backend import offsets
from voxloom.engine.graph.cells import Array
from voxloom.stream import snapshots, validation
from voxloom.stream.decoders.base import Settings
from voxloom.stream.errors import ManifestError, StreamError
from voxloom.stream.results import EVENTS_ONLY, Event, Widths
from voxloom.stream.runtime import warnings
from voxloom.stream.runtime.following import Course, Following
from voxloom.stream.runtime.output import AUDIO, EVENTS, SCORES, UTTERANCES, WANTS, StepOutput
from voxloom.stream.runtime.records import NEVER
from voxloom.stream.runtime.slots import TURN, Slots
from voxloom.stream.stages.loaded import LoadedStage
from voxloom.stream.stages.stage import Stage, routed

MAX_CHANGES = 1024  # of one stream's settings, that wait for their audio
_USUAL = SCORES | EVENTS | AUDIO

Own = list[dict[str, Any]]  # a stream's own keys of each stage's decoder


class _More(msgspec.Struct):
    """What a snapshot holds beside the first stage."""

    fingerprint: bytes
    settings: Own
    stages: list[bytes | None]
    course: Course


class Chain(Slots):
    def __init__(
        self,
        parts: Sequence[Stage],
        slots: int,
        threads: int = 1,
        backend: str = "native",
        live: bool = True,
    ) -> None:
        slow = any(part.decoder.slow for part in parts)
        super().__init__(parts[0].at, slots, threads, backend, live, slow)
        self.parts = parts
        weak = weakref.proxy(self)  # in a cycle, its buffers would wait for the collector
        self._pools = [weak, *(Slots(part.at, slots, threads, backend, live) for part in parts[1:])]
        self._following = Following(parts, self._pools, lambda *place: weak._decoder_of(*place))
        self.widths = _widths(parts, parts[0].rates[-1]) if len(parts) > 1 else None
        self.wants = np.full(self.slots, _USUAL)
        self.choosy = False  # whether any stream has left something out: see `StepOutput.wanted`
        self._own: dict[int, Own] = {}
        self._changes: dict[int, deque[tuple[int, Own]]] = {}  # with the offsets that they wait for
        self._denoisers = [number for number, part in enumerate(parts) if part.makes_audio]
        self._unstarted: set[int] = set()  # streams that want a denoiser's audio, and have had none

    def width_at(self, rate: int) -> int:
        """Of the scores that a stream gets: those of the last stage that gives any."""
        return next((x for x in reversed(_widths(self.parts, rate).values()) if x > 0), 0)

    def prepare(self, rate: int) -> LoadedStage:
        for pool in self._pools[1:]:
            pool.prepare(rate)
        if self.widths and _widths(self.parts, rate) != self.widths:
            raise ManifestError("a stage of a list must give as many scores at each of its rates")
        return super().prepare(rate)

    def open(
        self,
        rate: int | None,
        encoding: str | None = None,
        snapshot: bytes | None = None,
        settings: Mapping[str, object] | None = None,
        want: Iterable[str] | None = None,
    ) -> int:
        """Take a slot for a new stream, or for one that goes on from a snapshot."""
        more, wants = self._more_in(snapshot), wants_of(want)
        if want is None and more and more.course.utterances:
            wants |= UTTERANCES
        if wants & UTTERANCES and not any(part.finds_speech for part in self.parts):
            raise StreamError(
                "want", "utterances are wanted, but no stage always listens for speech"
            )
        own = more.settings if more else [{} for _ in self.parts]
        slot = self.take(rate, encoding, snapshot, self._decoder(own, 0, rate, snapshot))
        try:
            self.wants[slot] = wants
            self.choosy |= wants & _USUAL != _USUAL
            if self._denoisers and wants & (AUDIO | UTTERANCES) and not self.sources.taken[slot]:
                self._unstarted.add(slot)
            if any(own):
                self._own[slot] = own
            if self.widths or wants & UTTERANCES:
                course = self._following.blank(self.samples(slot), bool(wants & UTTERANCES))
                stages = more.stages if more else [None] * len(self.parts)
                self._following.open(slot, _resumed(course, more), stages)
            if more and more.fingerprint != fingerprint(self.parts, self.sources.rates.item(slot)):
                raise snapshots.refusal("it was taken with other stages")
            if settings:
                self.configure(slot, settings, self.sources.fed.item(slot))
        except BaseException:
            self.close(slot)
            raise
        return slot

    def configure(self, slot: int, settings: Mapping[str, object], offset: int) -> None:
        """Change decoder keys for the audio from this offset on, which need not have been fed."""
        waiting, rate = self._changes.get(slot, deque()), self.sources.rates.item(slot)
        before = waiting[-1][1] if waiting else self._own.get(slot, [{} for _ in self.parts])
        if len(waiting) >= MAX_CHANGES:
            raise StreamError("settings", f"{MAX_CHANGES} changes of settings wait already")
        try:
            own = [dict(keys) for keys in before]
            for keys, new in zip(own, routed(self.parts, validation.plain(settings)), strict=True):
                keys.update((key.removeprefix("decoder."), value) for key, value in new.items())
        except (ValueError, TypeError) as error:
            raise StreamError("settings", str(error)) from None
        for number in range(len(own)):
            self._decoder(own, number, rate)
        waiting.append((offset - offset % self.sources.widths.item(slot), own))
        self._changes[slot] = waiting
        self._apply_change(slot)

    def step(self, turn: int = TURN, held: Set[int] = frozenset()) -> list[StepOutput]:
        news = super().step(turn, held)
        for each in news:
            if self._following.courses or self.widths:
                self._following.follow(each, self.widths)
            if self._unstarted:
                self._warn_at_start(each)
            for slot in each.ended:
                self._warn_at_end(each, slot)
                self._forget(slot)
        for slot in list(self._changes) if self._changes else ():
            self._apply_change(slot)
        return news

    def close(self, slot: int) -> None:
        super().close(slot)
        self._forget(slot)

    def snapshots(self, slots: Array) -> list[bytes]:
        for slot in self._changes.keys() & slots.tolist():
            while self._apply_change(slot):
                pass
        saved, following = super().snapshots(slots), self._following
        for i, slot in enumerate(slots.tolist() if following.courses or self._own else ()):
            if slot not in following.courses and slot not in self._own:
                continue
            stages = [
                pool.snapshots(np.array([places[slot]]))[0] if slot in places else None
                for pool, places in zip(self._pools, following.places, strict=True)
            ]
            own = self._own.get(slot, [{} for _ in self.parts])
            mark = fingerprint(self.parts, self.sources.rates.item(slot))
            more = _More(mark, own, stages, following.saved(slot))
            saved[i] = snapshots.extended(saved[i], msgspec.msgpack.encode(more))
        return saved

    def _more_in(self, snapshot: bytes | None) -> _More | None:
        data = snapshot and snapshots.decode(snapshot).more
        try:
            more = msgspec.msgpack.decode(data, type=_More) if data else None
        except (ValueError, msgspec.DecodeError, RecursionError):
            raise snapshots.refusal("it is damaged") from None
        counts = {len(more.stages), len(more.settings)} if more else {1}
        if snapshot and counts != {len(self.parts)}:
            raise snapshots.refusal("it was taken with other stages")
        return more

    def _decoder(
        self, own: Own, number: int, rate: int | None, snapshot: bytes | None = None
    ) -> Settings | None:
        """The settings of a stage's decoder with a stream's own keys, if it has any there."""
        if not own[number]:
            return None
        part = self.parts[number]
        stage = part.at(snapshots.decode(snapshot).rate if snapshot else rate or 0)
        try:
            return stage.decoder.changed(own[number], stage.layout)
        except ValueError as error:
            raise StreamError("settings", f"{part.name}: {error}") from None

    def _decoder_of(self, slot: int, number: int) -> Settings | None:
        own = self._own.get(slot)
        return self._decoder(own, number, self.sources.rates.item(slot)) if own else None

    def _apply_change(self, slot: int) -> bool:
        """Make a stream's next change in all stages, if its input has been run up to the offset.

        A step makes only one for each stream, so that a pile of costly ones delays no other.
        Says whether the next may be due too.
        """
        waiting, taken = self._changes[slot], self.sources.taken.item(slot)
        if due := waiting[0][0] <= taken:
            self._own[slot] = waiting.popleft()[1]
            for number, pool in enumerate(self._pools):
                place = self._following.places[number].get(slot) if number else slot
                if place is not None and (settings := self._decoder_of(slot, number)):
                    pool.set_decoder(place, settings)
        self.sources.stops[slot] = max(waiting[0][0], taken) if waiting else NEVER
        if not waiting:
            del self._changes[slot]
        return bool(due and waiting)

    def _warn_at_start(self, news: StepOutput) -> None:
        """The first audio brings these, so that a stream which is resumed does not repeat them."""
        for slot in self._unstarted.intersection(news.slots.tolist()):
            if not self.sources.taken[slot]:
                continue
            self._unstarted.remove(slot)
            rate, events = self.sources.rates.item(slot), list[Event]()
            for number in self._denoisers:
                part, own = self.parts[number], self._decoder_of(slot, number)
                stage, name = part.at(rate), part.name if self.widths else None
                events += warnings.narrowed(own or stage.decoder, stage.rate, rate, name)
            if events:
                news.events = {**news.events, slot: [*events, *news.events.get(slot, ())]}

    def _warn_at_end(self, news: StepOutput, slot: int) -> None:
        samples, spare = divmod(self.sources.taken.item(slot), self.sources.widths.item(slot))
        seconds = samples / self.sources.rates.item(slot)
        if events := [*warnings.at_end(seconds, spare > 0, news.ended[slot])]:
            news.events = {**news.events, slot: [*news.events.get(slot, ()), *events]}

    def _forget(self, slot: int) -> None:
        self._unstarted.discard(slot)
        self._following.close(slot)
        self._own.pop(slot, None)
        self._changes.pop(slot, None)
        self.sources.stops[slot] = NEVER


def wants_of(want: Iterable[str] | None) -> int:
    wants = _USUAL if want is None else 0
    for name in [want] if isinstance(want, str) else want or ():
        if name not in WANTS:
            raise StreamError(
                "want", f"want cannot be {name!r}: {validation.suggestion(str(name), WANTS)}"
            )
        wants |= WANTS[name]
    return wants | EVENTS * bool(wants & UTTERANCES)  # they come with their events


def fingerprint(parts: Sequence[Stage], rate: int) -> bytes:
    """Of all that decides the results of a stream at this rate."""
    if len(parts) == 1:
        return parts[0].at(rate).fingerprint
    described = [(x.name, x.when, x.pre_roll, x.at(rate).fingerprint) for x in parts]
    return hashlib.sha256(msgspec.json.encode(described)).digest()[:16]


def state_size(parts: Sequence[Stage], rate: int) -> int:
    """The bytes of a stream's memories, with every stage running."""
    return sum(offsets(part.at(rate).model.graph)[1] for part in parts)


def _widths(parts: Sequence[Stage], rate: int) -> Widths:
    return {
        part.name: EVENTS_ONLY if part.decoder.runs_network else part.at(rate).layout.width
        for part in parts
    }


def _resumed(blank: Course, more: _More | None) -> Course:
    """A snapshot's course, as far as this stream has a use for it."""
    if more is None:
        return blank
    saved = more.course
    if saved.gates.keys() != blank.gates.keys():
        raise snapshots.refusal("it was taken with other stages")
    for number, gate in saved.gates.items():
        moments = [x for window in gate.windows for x in (window.opened, window.closed)]
        if (more.stages[number] and not gate.windows) or any(map(math.isnan, moments)):
            raise snapshots.refusal("it is damaged")
    uneven = [x.size % 4 or x.size != len(x.data) for x in saved.histories.values()]
    if any(uneven) or any(len(x.data) % 4 for x in saved.utterances.values()):
        raise snapshots.refusal("it is damaged")
    histories = {n: saved.histories.get(n, each) for n, each in blank.histories.items()}
    utterances = {n: saved.utterances.get(n, each) for n, each in blank.utterances.items()}
    return Course(histories, utterances, saved.gates, saved.saturations)
