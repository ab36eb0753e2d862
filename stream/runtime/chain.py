"""A pipeline at work: a pool of slots for each of its stages, and a record for each stream."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence, Set
from weakref import WeakValueDictionary

import msgspec
import numpy as np

from voxloom.engine.backend import offsets
from voxloom.engine.graph.cells import Array
from voxloom.stream import snapshots, validation
from voxloom.stream.errors import ManifestError, StreamError
from voxloom.stream.results import EVENTS_ONLY, Event, Widths, main_stages
from voxloom.stream.runtime import warnings
from voxloom.stream.runtime.endpointing import Keys
from voxloom.stream.runtime.feeding import Feeder
from voxloom.stream.runtime.histories import Histories
from voxloom.stream.runtime.ordering import Timing
from voxloom.stream.runtime.output import StepOutput
from voxloom.stream.runtime.records import NEVER
from voxloom.stream.runtime.slots import SHARE, Slots
from voxloom.stream.runtime.stream_record import (
    NO_PROGRESS,
    ChainProgress,
    Change,
    SavedStream,
    StreamRecord,
    own_decoder,
)
from voxloom.stream.runtime.utterance_stages import UtteranceStages
from voxloom.stream.runtime.wants import Wants, wants_of
from voxloom.stream.stages.stage import INPUT, Stage, routed

MAX_CHANGES = 1024  # of one stream's settings, and flushes, that wait for their audio
MAX_MARKERS = 256  # flushes and turn ends that wait for answers, at which the next flush waits too
MAX_LAG = 60  # seconds of audio beyond an unanswered utterance, at which a stream is held back


class Chain:
    """Only one thread may use it. Audio is fed to `first`, where a stream's slot is its key."""

    def __init__(
        self,
        stages: Sequence[Stage],
        slots: int,
        threads: int = 1,
        backend: str = "native",
        live: bool = True,
        cores: int | None = None,
    ) -> None:
        """An utterance stage's model may use so many `cores`, by default one for each thread."""
        slow = any(stage.decoder.slow for stage in stages)
        self.stages, self.first = stages, Slots(stages[0].at, slots, threads, backend, live, slow)
        later = [Slots(stage.at, slots, threads, backend, live) for stage in stages[1:]]
        self._pools = [self.first, *later]
        self.widths = _widths(stages, stages[0].rates[-1]) if len(stages) > 1 else None
        self._main = main_stages(self.widths or {})
        self.wants = Wants(self.first.slots)
        self.makes_audio = any(stage.makes_audio for stage in stages)
        self._timings = WeakValueDictionary[int, Timing]()  # by rate
        self._no_keys: Keys = [{} for _ in stages]
        self._streams: dict[int, StreamRecord] = {}
        self._histories = Histories(stages, self._pools)
        self.heard = UtteranceStages(stages, self._pools, self._histories, cores or threads, live)
        self._feeder = Feeder(stages, self._pools, self._histories, self.heard)
        self.stalled: set[int] = set()  # Their audio must wait for an utterance's answer.
        self._saved_at: dict[int, int] = {}  # the offsets of snapshots that their owners have taken
        # A step looks only at the streams that are in one of these, or in the feeder.
        self._changing: set[int] = set()  # Their changes of settings or their flushes wait,
        self._due: set[int] = set()  # and these can make the next at once.
        self._unstarted: dict[int, bool] = {}  # They may be warned; each says if it wants audio.

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do. Any thread may ask."""
        if not (self._due or self.heard.asked):
            return self.first.busy
        inbox = self.first.inbox
        return bool(inbox.packets or self.ready or not self.stalled.issuperset([*inbox.backlogs]))

    @property
    def ready(self) -> set[int]:
        """The streams for which a step has work, even if they have no audio."""
        fed, ending = self.first.sources.fed, self.first.ending
        saved = (x for x, offset in [*self._saved_at.items()] if fed[x] == offset and not ending[x])
        return self.heard.answered().difference(saved) | self._due

    def is_settled(self, slot: int) -> bool:
        """Say whether a stream has made the changes that are due, and goes on after them."""
        changes = self._streams[slot].changes
        is_due = changes and changes[0].offset <= self.first.sources.taken.item(slot)
        return not is_due and slot not in self.heard.ending

    @property
    def unsettled(self) -> list[int]:
        return [x for x in self._changing | self.heard.ending.keys() if not self.is_settled(x)]

    def flushes(self, slot: int) -> int:
        return self._streams[slot].flushes

    def width_at(self, rate: int) -> int:
        """Give the width of a stream's scores, which are those of the last stage that has any."""
        return next((x for x in reversed(_widths(self.stages, rate).values()) if x > 0), 0)

    def prepare(self, rate: int) -> None:
        """Load and compile what streams of this rate need, which otherwise the first one does."""
        for stage, pool in zip(self.stages, self._pools, strict=True):
            frame = 0 if stage.hears_utterances else pool.prepare(rate).layout.seconds(1)
            self.first.frame_seconds = max(self.first.frame_seconds, frame)
        if self.widths and _widths(self.stages, rate) != self.widths:
            raise ManifestError("a stage of a list must give as many scores at each of its rates")

    def open(
        self,
        rate: int | None,
        encoding: str | None = None,
        snapshot: bytes | None = None,
        settings: Mapping[str, object] | None = None,
        want: Iterable[str] | None = None,
        file: bool = False,
        far_end: bool = False,
    ) -> int:
        """Take a slot for a new stream, or for one that goes on from a snapshot."""
        (saved_rate, saved), wants = self._read(snapshot), wants_of(want)
        if want is None and saved and saved.progress.utterances:
            wants |= {"utterances"}
        utterances = "utterances" in wants
        if utterances and not any(stage.finds_speech for stage in self.stages):
            cause = "utterances are wanted, but no stage always listens for speech"
            raise StreamError("want", cause)
        keys = saved.keys if saved else self._no_keys
        decoder = own_decoder(self.stages[0], saved_rate, keys[0])
        slot = self.first.take(rate, encoding, snapshot, decoder, far_end)
        try:
            self.prepare(rate := self.first.sources.rates.item(slot))
            if not (timing := self._timings.get(rate)):
                timing = self._timings[rate] = Timing(self.stages, rate)
            stream = self._streams[slot] = StreamRecord(slot, timing, keys, NO_PROGRESS)
            stream.flushes = saved.flushes if saved else 0
            self.wants[slot], sources = wants, self.first.sources
            listens = self.makes_audio and bool(wants & {"audio", "utterances"})
            if not sources.taken[slot] and (listens or self._lacks_far_end(slot)):
                self._unstarted[slot] = listens
            if self.widths or utterances:
                stream.progress = ChainProgress.blank(
                    self.stages, sources.samples(slot), utterances
                )
                stream.progress.file = file
                if saved:
                    stream.progress.restore(saved, self.stages, rate)
                self._feeder.open(stream, saved.stages if saved else [None] * len(self.stages))
            if saved and saved.fingerprint != fingerprint(self.stages, rate):
                raise snapshots.refusal("it was taken with other stages")
            if stream.progress.unanswered:
                self._due.add(slot)  # Its first step asks again.
            if settings:
                self.configure(slot, settings, sources.fed.item(slot))
        except BaseException:
            self.close(slot)
            raise
        return slot

    def configure(self, slot: int, settings: Mapping[str, object], offset: int) -> None:
        """Change decoder keys for the audio from this offset on, which need not have been fed."""
        stream = self._streams[slot]
        try:
            given = routed(self.stages, validation.plain(settings))
        except (ValueError, TypeError) as error:
            raise StreamError("settings", str(error)) from None
        keys = [dict(x) for x in stream.latest_keys]
        for stage, own, new in zip(self.stages, keys, given, strict=True):
            own.update((key.removeprefix("decoder."), value) for key, value in new.items())
            own_decoder(stage, stream.rate, own)  # so that a misfit is refused now
        self._add_change(stream, Change(offset, keys))

    def flush(self, slot: int, offset: int) -> None:
        """End the utterance at this offset, which need not have been fed."""
        stream = self._streams[slot]
        self._add_change(stream, Change(offset, stream.latest_keys, flush=True))

    def step(self, share: int = SHARE, held: Set[int] = frozenset()) -> list[StepOutput]:
        """Run up to `share` samples of each stream that is not `held`, through all stages.

        No stream is in two outputs, so a snapshot taken after any of them agrees with its events.
        """
        outputs = []
        if self._due or self.heard.asked:
            ready = self.ready
            outputs, held = [self._attend(slot) for slot in ready], held | ready | self.stalled
        for output in self.first.step(share, held):
            self._pass_on(output)
            outputs.append(output)
        for slot in list(self._changing) if self._changing else ():
            self._apply_change(self._streams[slot])
        if self.heard.asked or self.stalled:
            self._note_stalls()
        return outputs

    def close(self, slot: int) -> None:
        """Free a stream's slots at once, with no flush."""
        self.first.close(slot)
        self._forget(slot)

    def snapshots(self, slots: Array) -> list[bytes]:
        """Save streams as of their last step. Audio that still waits lies after their offsets."""
        for slot in self._changing.intersection(slots.tolist()):
            while self._apply_change(self._streams[slot]):
                pass
        saved = self.first.snapshots(slots)
        for i, slot in enumerate(slots.tolist()):
            stream = self._streams[slot]
            if slot in self._feeder.streams or any(stream.keys) or stream.flushes:
                saved[i] = snapshots.extended(saved[i], self._save(stream))
        return saved

    def hand_over(self, slot: int) -> None:
        """Keep a stream's answers back until it goes on, since a snapshot of it will ask again."""
        if self.heard.answerers:
            self._saved_at[slot] = self.first.sources.taken.item(slot)

    def _pass_on(self, output: StepOutput, flush: bool = False) -> None:
        """Run the later stages on what the first has given, and add their results to it."""
        if self.widths:
            output.join(self._feeder.advance(output, flush), self.widths, self._main)
        elif self._feeder.streams:
            self._feeder.advance(output, flush)
        if self._unstarted:
            self._warn_at_start(output)
        for slot in output.ended:
            self._warn_at_end(output, slot)
            (self.close if slot in self.first.reserved else self._forget)(slot)

    def _attend(self, slot: int) -> StepOutput:
        """Take a stream's answers, and make its next flush if that is due."""
        stream, sources = self._streams[slot], self.first.sources
        self._due.discard(slot)
        if flush := self._is_due(stream) and stream.changes[0].flush:
            stream.changes.pop(0)
            stream.flushes += 1
            flush = slot not in self.heard.ending
        output = self.first.flush(slot) if flush else self.first.blank(slot)
        is_alone = slot not in self._feeder.streams
        self._pass_on(output, flush)
        if flush and is_alone:
            done = Event("flushed", sources.samples(slot) / stream.rate)
            output.events = {slot: [*output.events.get(slot, ()), done]}
        return output

    def _note_stalls(self) -> None:
        self.stalled = {slot for slot, _ in self.heard.asked if self._must_wait(slot)}

    def _must_wait(self, slot: int) -> bool:
        """Say whether a stream is too far ahead of its answers, or at a change that needs one."""
        stream, sources = self._streams[slot], self.first.sources
        lag = sources.samples(slot) - min(stream.progress.unanswered, default=1 << 62)
        is_stopped = sources.stops[slot] <= sources.taken[slot] and slot not in self._due
        return bool(is_stopped or slot in self.heard.ending or lag > MAX_LAG * stream.rate)

    def _add_change(self, stream: StreamRecord, change: Change) -> None:
        if len(stream.changes) >= MAX_CHANGES:
            cause = f"{MAX_CHANGES} flushes and changes of settings wait already"
            raise StreamError("flush" if change.flush else "settings", cause)
        offset = self.first.sources.formats[stream.slot].floor(change.offset)
        stream.changes.append(change._replace(offset=offset))
        self._saved_at.pop(stream.slot, None)
        self._apply_change(stream)
        self._note_stalls()

    def _save(self, stream: StreamRecord) -> bytes:
        later = [
            pool.snapshots(np.array([stream.later[n]]))[0] if n in stream.later else None
            for n, pool in enumerate(self._pools)
        ]
        if stream.progress.histories:
            self._histories.trim(stream)
        histories = {number: each.saved() for number, each in stream.progress.histories.items()}
        progress = msgspec.structs.replace(stream.progress, histories=histories)
        mark = fingerprint(self.stages, stream.rate)
        return msgspec.msgpack.encode(
            SavedStream(mark, stream.keys, later, progress, stream.flushes)
        )

    def _read(self, snapshot: bytes | None) -> tuple[int, SavedStream | None]:
        """Give a snapshot's rate, and what it holds beside the first stage."""
        if not snapshot:
            return 0, None
        first = snapshots.decode(snapshot)
        saved = snapshots.unpack(first.more, SavedStream) if first.more else None
        if ({len(saved.stages), len(saved.keys)} if saved else {1}) != {len(self.stages)}:
            raise snapshots.refusal("it was taken with other stages")
        return first.rate, saved

    def _apply_change(self, stream: StreamRecord) -> bool:
        """Make a stream's next change in all stages, if its input has been run up to the offset.

        A step makes only one for each stream, so that a pile of costly ones delays no other.
        Says whether the next may be due too.
        """
        sources, changes = self.first.sources, stream.changes
        taken = sources.taken.item(stream.slot)
        if made := self._is_due(stream) and not changes[0].flush:
            stream.keys = changes.pop(0).keys
            for number in 0, *stream.later:
                if settings := stream.decoder(number):
                    self._pools[number].set_decoder(stream.slot_in(number), settings)
        sources.stops[stream.slot] = max(changes[0].offset, taken) if changes else NEVER
        (self._changing.add if changes else self._changing.discard)(stream.slot)
        if self._is_due(stream):
            self._due.add(stream.slot)
        return made and bool(changes)

    def _is_due(self, stream: StreamRecord) -> bool:
        """New keys must find every recogniser at their offset, and one may wait for an answer."""
        changes, agendas = stream.changes, stream.progress.agendas
        if not changes or changes[0].offset > self.first.sources.taken.item(stream.slot):
            return False
        if changes[0].flush:
            has_failed = stream.slot not in self._feeder.streams
            return has_failed or len(stream.progress.markers) < MAX_MARKERS
        turns = (self.stages[number].turns for number in stream.later)
        return not any(agendas[x].cuts for x in turns if x != INPUT)

    def _lacks_far_end(self, slot: int) -> bool:
        return self.stages[0].takes_far_end and self.first.sources.formats[slot].channels == 1

    def _warn_at_start(self, output: StepOutput) -> None:
        """Warn with a stream's first audio, so that one that is resumed is not warned again."""
        for slot in self._unstarted.keys() & output.slots.tolist():
            if not self.first.sources.taken[slot]:
                continue
            listens = self._unstarted.pop(slot)
            stream, events = self._streams[slot], list[Event]()
            if self._lacks_far_end(slot):
                events.append(warnings.no_far_end(self.stages[0].name if self.widths else None))
            for number, stage in enumerate(self.stages):
                if stage.makes_audio and listens:
                    loaded, name = stage.at(stream.rate), stage.name if self.widths else None
                    decoder = stream.decoder(number) or loaded.decoder
                    events += warnings.narrowed(decoder, loaded.rate, stream.rate, name)
            if events:
                output.events = {**output.events, slot: [*events, *output.events.get(slot, ())]}

    def _warn_at_end(self, output: StepOutput, slot: int) -> None:
        format, offset = self.first.sources.formats[slot], self.first.sources.taken.item(slot)
        seconds = format.seconds(offset, self._streams[slot].rate)
        if events := [*warnings.at_end(seconds, format.spare(offset) > 0, output.ended[slot])]:
            output.events = {**output.events, slot: [*output.events.get(slot, ()), *events]}

    def _forget(self, slot: int) -> None:
        self._feeder.close(slot)
        self._streams.pop(slot, None)
        self._saved_at.pop(slot, None)
        self._unstarted.pop(slot, None)
        for slots in self._changing, self._due, self.stalled:
            slots.discard(slot)
        self.first.sources.stops[slot] = NEVER


def fingerprint(stages: Sequence[Stage], rate: int) -> bytes:
    """Digest all that decides the results of a stream at this rate."""
    if len(stages) == 1:
        return stages[0].at(rate).fingerprint
    described = [(x.name, x.when, x.pre_roll, x.at(rate).fingerprint) for x in stages]
    return hashlib.sha256(msgspec.json.encode(described)).digest()[:16]


def state_size(stages: Sequence[Stage], rate: int) -> int:
    """Count the bytes of a stream's memories, with every stage running."""
    return sum(offsets(stage.at(rate).model.graph)[1] for stage in stages)


def _widths(stages: Sequence[Stage], rate: int) -> Widths:
    return {
        x.name: x.at(rate).layout.width if x.gives_scores or x.makes_audio else EVENTS_ONLY
        for x in stages
    }
