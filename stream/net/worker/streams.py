"""A worker's streams of one pipeline: the array layer, plus offsets, credit and snapshots."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import snapshots
from voxloom.stream.audio.resample import MAX_RATE
from voxloom.stream.corpus.horizon import lag_of
from voxloom.stream.errors import ManifestError, StreamError
from voxloom.stream.net.protocol import (
    ANSWER,
    END,
    MAX_INLINE,
    MAX_STATE,
    SLACK,
    SNAPSHOT,
    WINDOW,
    Behind,
    Configure,
    Configured,
    Offer,
    Open,
    Opened,
    Scored,
)
from voxloom.stream.net.worker import replies, sequencing
from voxloom.stream.net.worker.admission import Costs
from voxloom.stream.net.worker.saving import Saving
from voxloom.stream.net.worker.scheduling import Schedule
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.runtime.chain import Chain, fingerprint, state_size
from voxloom.stream.runtime.output import StepOutput
from voxloom.stream.runtime.slots import LIVE_SHARE, SHARE

_LEAST_SHARE = 512  # samples
_CHANGES = 16 << 20  # bytes of one stream's settings that wait for their audio
_SAVING, _SAVED_TOGETHER = 0.005, 32  # seconds of a step for the snapshots asked for, and streams


class ServedStreams:
    def __init__(
        self, pipeline: Pipeline, slots: int, base: int, clock: Callable[[], float]
    ) -> None:
        """A client knows slot `s` here as `base + s`."""
        self.base, self.clock = base, clock
        if (
            size := max(state_size(pipeline.stage_list, rate) for rate in pipeline.rates)
        ) > MAX_STATE:
            sizes = f"{size >> 20:,} MiB, and a server can move {MAX_STATE >> 20} MiB"
            raise ManifestError(f"{pipeline.name}: a stream's state takes {sizes}")
        self._chain = Chain(pipeline.stage_list, slots)
        self._input, self._sources = self._chain.first, self._chain.first.sources
        self.offer = offer_of(pipeline)
        # Each rate is compiled now, since doing that later would stall every stream.
        self.offer.rates = [rate for rate in pipeline.rates if self.runs_at(rate)]
        self.owners = np.zeros(slots, np.int64)  # each slot's session; 0 while it is free
        self.epochs = np.zeros(slots, np.int64)
        self._credit = np.zeros(slots, np.int64)  # offsets, in bytes
        self._saving = Saving(slots, size)
        self._awaited = np.zeros(slots, np.bool_)  # A row is owed once its audio has run.
        self.schedule, self.costs = Schedule(slots), Costs()
        self.fell_behind = 0
        self.held: set[int] = set()  # slots that may not run for now
        self._changes: dict[int, list[tuple[int, int]]] = {}  # each one's offset and bytes
        self._next_saved: int | None = None  # the slot whose snapshot the last step left over
        self._done, self._took = 1.0, 1 / SHARE  # samples and seconds of late, in time left over

    @property
    def busy(self) -> bool:
        inbox = self._input.inbox
        left = inbox.packets or not inbox.backlogs.keys() <= self.held
        return bool(left) or self._next_saved is not None

    @property
    def queued_seconds(self) -> float:
        return float((self._queued() / self._sources.rates).sum())

    def runs_at(self, rate: int) -> bool:
        """The stages of a list may fit together at only some of their rates."""
        try:
            self._chain.prepare(rate)
        except ManifestError:
            return False
        return True

    def cost(self, rate: int | None = None) -> float:
        """The share of a core that a call takes, as rehearsed."""
        return self.costs.of_call(min(abs(rate or self.offer.rates[-1]), MAX_RATE))

    def open(
        self, owner: int, request: Open, snapshot: bytes | None, pieces: bool, seated: bool
    ) -> Opened:
        """With `pieces`, its client can take a snapshot in pieces."""
        rate = self.offer.rates[-1] if request.rate is None and not snapshot else request.rate
        try:
            slot = self._chain.open(
                rate, request.encoding, snapshot, request.settings, request.want
            )
        except ManifestError as error:
            raise StreamError(
                "rate", f"{self.offer.name} cannot run at this rate: {error}"
            ) from None
        sources = self._sources
        mark = fingerprint(self._chain.stages, sources.rates.item(slot)).hex()
        if request.fingerprint not in (None, mark):
            self._chain.close(slot)
            raise snapshots.refusal("the stream began with other weights or settings")
        rate, offset, format = (
            sources.rates.item(slot),
            sources.fed.item(slot),
            sources.formats[slot],
        )
        self.owners[slot], self.epochs[slot] = owner, request.epoch
        self._credit[slot] = offset + format.offset(WINDOW)
        self._saving.open(slot, offset, format.offset(rate) * request.snapshots, pieces)
        self.schedule.open(slot, self.cost(rate), request.live, seated, self.clock())
        return Opened(
            *(request.epoch, self.base + slot, rate, format.encoding, offset),
            *(format.offset(WINDOW), self._chain.width_at(rate), self.offer.audio, mark),
            flags=END | SNAPSHOT | ANSWER,
            configurable=True,
            stages=self._chain.widths,
        )

    def configure(self, slot: int, request: Configure, size: int) -> Configured:
        """The request took `size` bytes, which count until its audio has been run."""
        taken = self._sources.taken.item(slot)
        changes = self._changes[slot] = [x for x in self._changes.get(slot, ()) if x[0] > taken]
        if sum(each for _, each in changes) > _CHANGES:
            return Configured(request.epoch, f"{_CHANGES >> 20} MiB of changes wait already")
        try:
            self._chain.configure(slot, request.settings, request.offset)
        except StreamError as error:
            return Configured(request.epoch, str(error))
        changes.append((request.offset, size))
        return Configured(request.epoch)

    def close(self, slot: int) -> None:
        if self.owners[slot]:  # otherwise its last step has freed it
            self._chain.close(slot)
            self.owners[slot] = 0
        self._saving.close(slot)
        self.schedule.close(slot)
        self._awaited[slot] = False
        self._changes.pop(slot, None)

    def feed(
        self, chunks: Array, at: Array, data: Array, floats: bool, stall: float = 0.0
    ) -> dict[int, StreamError]:
        """Queue chunks of open streams. Returns the slots that must be closed, and why."""
        sources = self._sources
        position = sequencing.Position(
            sources.fed, self._credit, sources.formats.of().width, self._input.ending
        )
        new = sequencing.sift(chunks, at, data, floats, position)
        wrong = self._input.find_files(new.slots, new.data.data, new.sizes, floats)
        formats = sources.formats.of(new.slots)
        idle = self._input.queued(new.slots) < formats.width
        seconds = formats.advance(new.sizes, floats) / formats.offset(sources.rates[new.slots])
        self.schedule.hear(new.slots, seconds, idle, self.clock(), stall)
        self._input.feed(new.slots, new.data.data, new.sizes, floats)
        if new.flags.any():
            self._input.end(new.slots[new.flags & END > 0])
            self._saving.asked[new.slots[new.flags & SNAPSHOT > 0]] = True
            self._awaited[new.slots[new.flags & ANSWER > 0]] = True
        return new.faults | {slot: StreamError("failed", str(why)) for slot, why in wrong.items()}

    def review(self, remind: bool) -> Iterator[tuple[int, Behind]]:
        """Sort the streams anew. Yields notices of delay by session: all, if to `remind`."""
        schedule, were = self.schedule, self.schedule.late
        schedule.review(self._queued() / self._sources.rates, self.clock())
        self.fell_behind += int(np.count_nonzero(schedule.late & ~were))
        notices: dict[int, Behind] = {}
        for slot in np.flatnonzero(schedule.late | were if remind else schedule.late ^ were):
            delay = round(schedule.delays.item(slot), 3) * schedule.late.item(slot)
            notice = notices.setdefault(self.owners.item(slot), Behind([]))
            notice.streams.append((self.epochs.item(slot), delay))
        yield from notices.items()

    def run_first(self) -> tuple[list[StepOutput], int, float]:
        """Run the seated streams. Also gives their samples, and the time that rehearsal expects."""
        slots, first = self._waiting()
        held, slots = set(slots[~first].tolist()), slots[first]
        if not len(slots):
            return [] if held or not self.busy else self._chain.step(LIVE_SHARE, self.held), 0, 0.0
        samples = np.minimum(self._queued(slots), LIVE_SHARE)
        seconds = samples / self._sources.rates[slots]
        expected = float(seconds @ self.schedule.costs[slots]) + self.costs.waste(seconds.sum())
        return self._chain.step(LIVE_SHARE, held | self.held), int(samples.sum()), expected

    def run_rest(self, seconds: float, least: int) -> tuple[list[StepOutput], int]:
        """Run the others for about so long, in turns, and at least so many of them."""
        if not self.busy:
            return [], 0
        slots, first = self._waiting()
        if not len(slots := slots[~first]):
            return [], 0
        budget, started = int(self._done / self._took * seconds), self.clock()
        count = min(max(budget // _LEAST_SHARE, least), len(slots))
        share = min(max(budget // count, _LEAST_SHARE), SHARE)
        slots = self.schedule.queue(slots, count, started)
        samples = int(np.minimum(self._queued(slots[:count]), share).sum())
        output = self._chain.step(share, {*slots[count:].tolist(), *self.held})
        self._done = 0.75 * self._done + max(samples, 1)
        self._took = 0.75 * self._took + max(self.clock() - started, 1e-6)
        return output, samples

    def report(self, output: StepOutput, save: bool = False) -> list[tuple[int, bytes]]:
        """A turn's messages, by session. Its ended and failed streams must then be closed."""
        output = self._chain.wants.filter(output) if self._chain.wants.selective else output
        slots = output.slots.copy()
        offsets, widths = self._sources.taken[slots], self._sources.formats.of(slots).width
        due = ((offsets >= self._saving.due[slots]) | save) & ~self._saving.apart[slots]
        told = output.has_news() | due
        told |= offsets + (WINDOW - SLACK) * widths >= self._credit[slots]
        if (answered := self._awaited[slots]).any():
            told |= (answered := answered & (self._input.queued(slots) == 0))
            self._awaited[slots[answered]] = False
        if output.errors or output.ended:
            failed = slots.searchsorted(list(output.errors))
            due[failed] = due[slots.searchsorted(list(output.ended))] = False
            # Or its client would take the row for an answer, and miss the error that follows it.
            offsets[failed] = (self._credit[slots] - WINDOW * widths)[failed]
        saved = {}
        if len(chosen := np.flatnonzero(due)):
            taken = zip(chosen.tolist(), self._small_snapshots(slots[due]), strict=True)
            saved = {i: snapshot for i, snapshot in taken if snapshot}
        self._credit[slots[told]] = (offsets + WINDOW * widths)[told]
        owners, epochs = self.owners[slots], self.epochs[slots]
        self.owners[list(output.ended)] = 0
        return list(replies.pack(output, told, owners, epochs, offsets, saved))

    def snapshots(self, everyone: bool = False) -> Iterator[tuple[int, bytes]]:
        """The messages that carry the snapshots that were asked for, and the answers still owed."""
        slots = np.flatnonzero(self.owners) if everyone else self._caught_up(self._saving.asked)
        slots = slots[~self._saving.apart[slots]]
        slots = np.roll(slots, -slots.searchsorted(self._next_saved or 0))
        self._next_saved, deadline = None, self.clock() + _SAVING
        for at in range(0, len(slots), _SAVED_TOGETHER):
            if at and not everyone and self.clock() > deadline:
                self._next_saved = slots.item(at)
                break
            group = np.sort(slots[at : at + _SAVED_TOGETHER])
            yield from self.report(replies.empty(group), save=True)
        if len(slots := self._caught_up(self._awaited)):
            yield from self.report(replies.empty(slots))

    def owed_large(self) -> list[int]:
        """The streams that are due a snapshot in pieces, the most urgent first."""
        saving = self._saving
        if not len(slots := np.flatnonzero(saving.apart)):
            return []
        overdue = self._sources.taken[slots] - saving.due[slots]
        overdue[saving.asked[slots] & (self._input.queued(slots) == 0)] = 1 << 62
        owed = (overdue >= 0) & ~self._input.ending[slots]
        return list(slots[owed][np.argsort(-overdue[owed])].tolist())

    def large_snapshot(self, slot: int) -> tuple[int, bytes]:
        """With its offset."""
        (snapshot,) = self._chain.snapshots(slots := np.array([slot]))
        self._saving.measure(slots, sizes := np.array([len(snapshot)]))
        self._sent(slots, sizes)
        return self._sources.taken.item(slot), snapshot

    def hasten_large(self) -> None:
        self._saving.due[self._saving.apart] = 0

    def _small_snapshots(self, slots: Array) -> list[bytes | None]:
        """None for one that turns out large: it is then owed, if its client can take pieces."""
        taken = self._chain.snapshots(slots)
        apart = self._saving.measure(slots, sizes := np.array([*map(len, taken)]))
        # Any other client could not send it back, and does better with an older one.
        asked = self._saving.asked[slots] & (self._input.queued(slots) == 0)
        fit = ~apart & ((sizes <= MAX_INLINE) | asked)
        self._sent(slots[~apart], sizes[~apart])
        return [x if fits else None for x, fits in zip(taken, fit.tolist(), strict=True)]

    def _sent(self, slots: Array, sizes: Array) -> None:
        self._saving.sent(slots, self._sources.taken[slots], sizes)
        self._saving.asked[slots] &= self._input.queued(slots) > 0

    def _caught_up(self, among: Array) -> Array:
        slots = np.flatnonzero(among)
        return np.asarray(slots[self._input.queued(slots) == 0]) if len(slots) else slots

    def _waiting(self) -> tuple[Array, Array]:
        """The streams that have audio to run, and whether each goes first."""
        queued = self._input.queued()
        queued[list(self.held)] = 0
        slots = np.flatnonzero(queued)
        return slots, self.schedule.first(slots)

    def _queued(self, slots: Array | slice = slice(None)) -> Array:
        """Each slot's samples that wait."""
        return self._sources.formats.of(slots).samples(self._input.queued(slots))


def offer_of(pipeline: Pipeline) -> Offer:
    offer = Offer(pipeline.name, list(pipeline.rates), pipeline.makes_audio, pipeline.subject)
    offer.lag = lag if math.isfinite(lag := lag_of(pipeline)) else None
    for stage in pipeline.stage_list:
        layout = stage.at(pipeline.rates[-1]).layout
        offer.subjects[stage.name] = stage.decoder.subject
        if stage.makes_audio:
            offer.gated_audio = stage.gated
        if stage.decoder.subject == "words":
            offer.language = offer.language or stage.manifest.language
        offer.keywords += stage.decoder.keywords(layout)
        if stage.gives_scores:
            offer.stages.append(Scored(stage.name, layout.width, layout.seconds(1), stage.gated))
    return offer
