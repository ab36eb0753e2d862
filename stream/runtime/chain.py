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
from voxloom.stream.runtime.feeding import Feeder
from voxloom.stream.runtime.ordering import Timing
from voxloom.stream.runtime.output import StepOutput
from voxloom.stream.runtime.records import NEVER
from voxloom.stream.runtime.slots import SHARE, Slots
from voxloom.stream.runtime.stream_record import (
    NO_PROGRESS,
    ChainProgress,
    KeyChange,
    Keys,
    SavedStream,
    StreamRecord,
    own_decoder,
)
from voxloom.stream.runtime.wants import Wants, wants_of
from voxloom.stream.stages.stage import Stage, routed

MAX_CHANGES = 1024  # of one stream's settings, that wait for their audio


class Chain:
    """Only one thread may use it. Audio is fed to `first`, where a stream's slot is its key."""

    def __init__(
        self,
        stages: Sequence[Stage],
        slots: int,
        threads: int = 1,
        backend: str = "native",
        live: bool = True,
    ) -> None:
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
        self._feeder = Feeder(stages, self._pools)
        # A step looks only at the streams that are in one of these, or in the feeder.
        self._changing: set[int] = set()  # Their changes of settings wait.
        self._unstarted: set[int] = set()  # They want a denoiser's audio, and have had none.

    def width_at(self, rate: int) -> int:
        """Give the width of a stream's scores, which are those of the last stage that has any."""
        return next((x for x in reversed(_widths(self.stages, rate).values()) if x > 0), 0)

    def prepare(self, rate: int) -> None:
        """Load and compile what streams of this rate need, which otherwise the first one does."""
        for pool in self._pools:
            frame = pool.prepare(rate).layout.seconds(1)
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
        slot = self.first.take(rate, encoding, snapshot, decoder)
        try:
            self.prepare(rate := self.first.sources.rates.item(slot))
            if not (timing := self._timings.get(rate)):
                timing = self._timings[rate] = Timing(self.stages, rate)
            stream = self._streams[slot] = StreamRecord(slot, timing, keys, NO_PROGRESS)
            self.wants[slot], sources = wants, self.first.sources
            if self.makes_audio and wants & {"audio", "utterances"} and not sources.taken[slot]:
                self._unstarted.add(slot)
            if self.widths or utterances:
                stream.progress = ChainProgress.blank(
                    self.stages, sources.samples(slot), utterances
                )
                if saved:
                    stream.progress.restore(saved)
                self._feeder.open(stream, saved.stages if saved else [None] * len(self.stages))
            if saved and saved.fingerprint != fingerprint(self.stages, rate):
                raise snapshots.refusal("it was taken with other stages")
            if settings:
                self.configure(slot, settings, sources.fed.item(slot))
        except BaseException:
            self.close(slot)
            raise
        return slot

    def configure(self, slot: int, settings: Mapping[str, object], offset: int) -> None:
        """Change decoder keys for the audio from this offset on, which need not have been fed."""
        stream = self._streams[slot]
        if len(stream.changes) >= MAX_CHANGES:
            raise StreamError("settings", f"{MAX_CHANGES} changes of settings wait already")
        try:
            given = routed(self.stages, validation.plain(settings))
        except (ValueError, TypeError) as error:
            raise StreamError("settings", str(error)) from None
        keys = [dict(x) for x in (stream.changes[-1].keys if stream.changes else stream.keys)]
        for stage, own, new in zip(self.stages, keys, given, strict=True):
            own.update((key.removeprefix("decoder."), value) for key, value in new.items())
            own_decoder(stage, stream.rate, own)  # so that a misfit is refused now
        stream.changes.append(KeyChange(self.first.sources.formats[slot].floor(offset), keys))
        self._apply_change(stream)

    def step(self, share: int = SHARE, held: Set[int] = frozenset()) -> list[StepOutput]:
        """Run up to `share` samples of each stream that is not `held`, through all stages."""
        outputs = self.first.step(share, held)
        for output in outputs:
            if self.widths:
                output.join(self._feeder.advance(output), self.widths, self._main)
            elif self._feeder.streams:
                self._feeder.advance(output)
            if self._unstarted:
                self._warn_at_start(output)
            for slot in output.ended:
                self._warn_at_end(output, slot)
                self._forget(slot)
        for slot in list(self._changing) if self._changing else ():
            self._apply_change(self._streams[slot])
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
            if slot in self._feeder.streams or any(self._streams[slot].keys):
                saved[i] = snapshots.extended(saved[i], self._save(self._streams[slot]))
        return saved

    def _save(self, stream: StreamRecord) -> bytes:
        later = [
            pool.snapshots(np.array([stream.later[n]]))[0] if n in stream.later else None
            for n, pool in enumerate(self._pools)
        ]
        if stream.progress.histories:
            self._feeder.trim(stream)
        histories = {number: each.saved() for number, each in stream.progress.histories.items()}
        progress = msgspec.structs.replace(stream.progress, histories=histories)
        saved = SavedStream(fingerprint(self.stages, stream.rate), stream.keys, later, progress)
        return msgspec.msgpack.encode(saved)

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
        if due := changes[0].offset <= taken:
            stream.keys = changes.pop(0).keys
            for number in 0, *stream.later:
                if settings := stream.decoder(number):
                    self._pools[number].set_decoder(stream.slot_in(number), settings)
        sources.stops[stream.slot] = max(changes[0].offset, taken) if changes else NEVER
        (self._changing.add if changes else self._changing.discard)(stream.slot)
        return bool(due and changes)

    def _warn_at_start(self, output: StepOutput) -> None:
        """Warn of a denoiser's band with the first audio, so that a resumed stream does not."""
        for slot in self._unstarted.intersection(output.slots.tolist()):
            if not self.first.sources.taken[slot]:
                continue
            self._unstarted.remove(slot)
            stream, events = self._streams[slot], list[Event]()
            for number, stage in enumerate(self.stages):
                if stage.makes_audio:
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
        self._changing.discard(slot)
        self._unstarted.discard(slot)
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
