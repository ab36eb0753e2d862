"""A worker's streams of one pipeline: a chain, with the protocol's credit and replies."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import snapshots
from voxloom.stream.audio.resample import MAX_RATE
from voxloom.stream.corpus.listing import lag_of
from voxloom.stream.errors import ManifestError, StreamError
from voxloom.stream.net import protocol
from voxloom.stream.net.protocol import (
    ANSWER,
    END,
    MAX_STATE,
    SLACK,
    SNAPSHOT,
    WINDOW,
    Behind,
    Configure,
    Configured,
    Flushed,
    Offer,
    Open,
    Opened,
    Scored,
)
from voxloom.stream.net.worker import replies, sequencing
from voxloom.stream.net.worker.admission import CallCosts
from voxloom.stream.net.worker.cadence import Cadence
from voxloom.stream.net.worker.saving import Saver
from voxloom.stream.net.worker.scheduling import StreamSchedule
from voxloom.stream.net.worker.transfers import Reply
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.runtime.chain import Chain, fingerprint, state_size
from voxloom.stream.runtime.output import StepOutput
from voxloom.stream.runtime.slots import LIVE_SHARE, SHARE
from voxloom.stream.utterances.base import UtteranceSettings

_LEAST_SHARE = 512  # samples that a stream runs at a time in the background, or else a frame
_CHANGES = 16 << 20  # bytes of one stream's settings that wait for their audio
_SAVING = 0.005  # seconds of a step for the snapshots that clients have asked for
_SAVED_TOGETHER = 32  # streams
_UTTERANCE_PERIOD = 4.0  # seconds from one utterance of a call to the next


class _PendingChange(NamedTuple):
    offset: int
    size: int  # the bytes of its request


class ServedStreams:
    def __init__(
        self, pipeline: Pipeline, slots: int, base: int, clock: Callable[[], float]
    ) -> None:
        """A client knows slot `s` here as `base + s`."""
        self.base, self.clock = base, clock
        size = max(state_size(pipeline.stage_list, rate) for rate in pipeline.rates)
        if size > MAX_STATE:
            sizes = f"{size >> 20:,} MiB, and a server can move {MAX_STATE >> 20} MiB"
            raise ManifestError(f"{pipeline.name}: a stream's state takes {sizes}")
        self._chain = Chain(pipeline.stage_list, slots)
        self._input, self._sources = self._chain.first, self._chain.first.sources
        self.offer, self.heard = offer_of(pipeline), self._chain.heard
        # Each rate is compiled now, since doing that later would stall every stream.
        self.offer.rates = [rate for rate in pipeline.rates if self.runs_at(rate)]
        self.owners = np.zeros(slots, np.int64)  # each slot's session; 0 while it is free
        self.epochs = np.zeros(slots, np.int64)
        self._credit = np.zeros(slots, np.int64)  # offsets, in bytes
        self.saver = Saver(self._chain, slots, size)
        self._awaited = np.zeros(slots, np.bool_)  # A row is owed once its audio has run.
        self.schedule, self.costs = StreamSchedule(slots), CallCosts()
        self.cadence, self.fell_behind = Cadence.of(pipeline), 0
        self.held: set[int] = set()  # slots that may not run for now
        self._changes: dict[int, list[_PendingChange]] = {}
        self._flushes: dict[int, int] = {}  # how many each client has been told of
        self._next_saved: int | None = None  # the slot whose snapshot the last step left over
        self._done, self._took = 1.0, 1 / SHARE  # the background's recent samples and seconds

    @property
    def busy(self) -> bool:
        """Whether audio or snapshots wait that could be dealt with now."""
        inbox = self._input.inbox
        left = inbox.packets or inbox.backlogs.keys() - self.held - self._chain.stalled
        return bool(left or self._chain.ready) or self._next_saved is not None

    @property
    def answer_cost(self) -> float:
        """The share of a core that a call's utterances take."""
        return sum(each.seconds for each in self.heard.answerers.values()) / _UTTERANCE_PERIOD

    @property
    def queued_seconds(self) -> float:
        return float((self._queued() / self._sources.rates).sum())

    def runs_at(self, rate: int) -> bool:
        """Whether it can run at this rate. A list's stages may fit together at only some."""
        try:
            self._chain.prepare(rate)
        except ManifestError:
            return False
        return True

    def cost(self, rate: int | None = None) -> float:
        """The share of a core that a call takes, as the warm-up measured it."""
        return self.costs.of_call(min(abs(rate or self.offer.rates[-1]), MAX_RATE))

    def open(
        self, owner: int, request: Open, snapshot: bytes | None, pieces: bool, admitted: bool
    ) -> Opened:
        """Open a stream of session `owner`. With `pieces`, it takes snapshots in pieces."""
        rate = self.offer.rates[-1] if request.rate is None and not snapshot else request.rate
        try:
            slot = self._chain.open(
                rate,
                request.encoding,
                snapshot,
                request.settings,
                request.want,
                file=request.live is False,
                far_end=request.far_end,
            )
        except ManifestError as error:
            cause = f"{self.offer.name} cannot run at this rate: {error}"
            raise StreamError("rate", cause) from None
        rate = self._sources.rates.item(slot)
        mark = fingerprint(self._chain.stages, rate).hex()
        if request.fingerprint not in (None, mark):
            self._chain.close(slot)
            raise snapshots.refusal("the stream began with other weights or settings")
        offset, format = self._sources.fed.item(slot), self._sources.formats[slot]
        self.owners[slot], self.epochs[slot] = owner, request.epoch
        self._credit[slot] = offset + format.offset(WINDOW)
        self.heard.urgent[slot] = request.live is not False
        self.saver.open(slot, offset, format.offset(rate) * request.snapshots, pieces)
        self.schedule.open(slot, self.cost(rate), request.live, admitted, self.clock())
        return Opened(
            *(request.epoch, self.base + slot, rate, format.encoding, offset),
            *(format.offset(WINDOW), self._chain.width_at(rate), self.offer.audio, mark),
            flags=END | SNAPSHOT | ANSWER,
            configurable=True,
            stages=self._chain.widths,
            far_end=format.channels > 1,
            flushes=self._chain.flushes(slot),
        )

    def configure(self, slot: int, request: Configure, size: int) -> Configured:
        """Change a stream's settings. The request's `size` counts until its audio has been run."""
        taken = self._sources.taken.item(slot)
        changes = self._changes[slot] = [x for x in self._changes.get(slot, ()) if x.offset > taken]
        if sum(change.size for change in changes) > _CHANGES:
            return Configured(request.epoch, f"{_CHANGES >> 20} MiB of changes wait already")
        try:
            self._chain.configure(slot, request.settings, request.offset)
        except StreamError as error:
            return Configured(request.epoch, str(error))
        changes.append(_PendingChange(request.offset, size))
        return Configured(request.epoch)

    def flush(self, slot: int, offset: int) -> None:
        self._flushes.setdefault(slot, self._chain.flushes(slot))
        self._chain.flush(slot, offset)

    def close(self, slot: int) -> None:
        if self.owners[slot]:  # Otherwise its last step has freed it.
            self._chain.close(slot)
            self.owners[slot] = 0
        self.saver.close(slot)
        self.schedule.close(slot)
        self._awaited[slot] = False
        self._changes.pop(slot, None)
        self._flushes.pop(slot, None)

    def owns(self, slots: Array, sessions: Array, epochs: Array) -> Array:
        """Whether each of these slots, which may be any numbers, has that session's stream."""
        known = (slots >= 0) & (slots < len(self.owners))
        known &= self.owners.take(slots, mode="clip") == sessions
        return np.asarray(known & (self.epochs.take(slots, mode="clip") == epochs))

    def feed(
        self, slots: Array, chunks: Array, data: Array, floats: bool, stall: float = 0.0
    ) -> dict[int, StreamError]:
        """Queue chunks for the streams in `slots`. Returns those that must be closed, and why."""
        sources, pool = self._sources, self._input
        new = sequencing.sift(slots, chunks, floats, pool, self._credit)
        if new.kept is not None:
            slots, (chunks, data) = slots[new.kept], sequencing.only(new.kept, chunks, data)
        sizes, widths = chunks["size"].astype(np.int64), sources.formats.of(new.slots).width
        wrong = pool.find_files(slots, data.data, sizes, floats, chunks["offset"])
        seconds, idle = new.advances / (sources.rates[new.slots] * widths), pool.queued(new.slots)
        self.schedule.receive(new.slots, seconds, idle < widths, self.clock(), stall)
        pool.inbox.put_many(slots, data.data, sizes, floats)
        if new.flags.any():
            self._input.end(new.slots[new.flags & END > 0])
            self.saver.asked[new.slots[new.flags & SNAPSHOT > 0]] = True
            self._awaited[new.slots[new.flags & ANSWER > 0]] = True
        return new.faults | {slot: StreamError("failed", str(why)) for slot, why in wrong.items()}

    def review(self, remind: bool) -> Iterator[tuple[int, Behind]]:
        """Yield a notice for each session whose calls have become late or have caught up.

        With `remind`, calls that were already late are in it too.
        """
        schedule, were = self.schedule, self.schedule.late
        schedule.review(self._queued() / self._sources.rates, self.clock())
        self.heard.urgent[:] = schedule.live
        self.fell_behind += int(np.count_nonzero(schedule.late & ~were))
        notices: dict[int, Behind] = {}
        for slot in np.flatnonzero(schedule.late | were if remind else schedule.late ^ were):
            delay = round(schedule.delays.item(slot), 3) * schedule.late.item(slot)
            notice = notices.setdefault(self.owners.item(slot), Behind([]))
            notice.streams.append((self.epochs.item(slot), delay))
        yield from notices.items()

    def run_admitted(self) -> tuple[list[StepOutput], int, float]:
        """Run the admitted calls. Returns outputs, samples, and the time that warm-up predicts."""
        slots, first = self._waiting()
        held = set(slots[~first].tolist())
        slots = slots[first] if held else slots
        if not len(slots):
            return [] if held or not self.busy else self._chain.step(LIVE_SHARE, self.held), 0, 0.0
        share, sources = max(LIVE_SHARE, self._input.frame), self._sources
        samples, rates = np.minimum(self._queued(slots), share), sources.rates[slots]
        seconds = samples / rates
        if self.cadence.hold:
            start = sources.formats.of(slots).samples(sources.taken[slots]) / rates
            seconds = self.cadence.worked(start, seconds)
        expected = float(seconds @ self.schedule.costs[slots]) + self.costs.waste(seconds.sum())
        return self._chain.step(share, held | self.held), int(samples.sum()), expected

    def run_background(self, seconds: float, least: int) -> tuple[list[StepOutput], int]:
        """Run at least `least` of the other streams, taking turns, for about so many seconds."""
        if not self.busy:
            return [], 0
        slots, first = self._waiting()
        if not len(slots := slots[~first]):
            return [], 0
        # Short steps may have completed no frame, so their speed is not trusted for a longer one.
        budget, started = int(self._done * min(seconds / self._took, 1)), self.clock()
        smallest = max(_LEAST_SHARE, self._input.frame)
        count = min(max(budget // smallest, least), len(slots))
        share = min(max(budget // count, smallest), SHARE)
        slots = self.schedule.queue(slots, count, started)
        samples = int(np.minimum(self._queued(slots[:count]), share).sum())
        outputs = self._chain.step(share, {*slots[count:].tolist(), *self.held})
        self._done = 0.75 * self._done + max(samples, 1)
        self._took = 0.75 * self._took + max(self.clock() - started, 1e-6)
        return outputs, samples

    def report(self, output: StepOutput, save: bool = False) -> list[Reply]:
        """The messages for a turn's output. Its ended and failed streams must then be closed."""
        output = self._chain.wants.filter(output) if self._chain.wants.selective else output
        slots = output.slots.copy()
        offsets, widths = self._sources.taken[slots], self._sources.formats.of(slots).width
        due = ((offsets >= self.saver.due[slots]) | save) & ~self.saver.large[slots]
        if due.any() and (unsettled := self._chain.unsettled):
            due &= ~np.isin(slots, unsettled)
        told = output.has_output() | due
        told |= offsets + (WINDOW - SLACK) * widths >= self._credit[slots]
        if (answered := self._awaited[slots]).any():
            told |= (answered := answered & (self._input.queued(slots) == 0))
            self._awaited[slots[answered]] = False
        if output.errors or output.ended:
            failed = slots.searchsorted(list(output.errors))
            due[failed] = due[slots.searchsorted(list(output.ended))] = False
            # A failed stream's offset stays, or its client would take the row for a success.
            offsets[failed] = (self._credit[slots] - WINDOW * widths)[failed]
        saved = {}
        if len(chosen := np.flatnonzero(due)):
            taken = zip(chosen.tolist(), self.saver.take_small(slots[due]), strict=True)
            saved = {i: snapshot for i, snapshot in taken if snapshot}
        places = told.nonzero()[0]
        self._credit[slots[places]] = (offsets + WINDOW * widths)[places]
        messages = list(replies.pack(output, places, self.owners, self.epochs, offsets, saved))
        for slot in output.ended:
            self.owners[slot] = 0
        if len(slots) == 1 and slots.item() in self._flushes:  # A flush has an output to itself.
            messages += self._new_flushes(slots.item())
        return messages

    def snapshots(self, everyone: bool = False) -> Iterator[Reply]:
        """The messages that carry the snapshots that were asked for, and the answers still owed."""
        slots = np.flatnonzero(self.owners) if everyone else self._caught_up(self.saver.asked)
        slots = slots[~self.saver.large[slots]]
        if self._next_saved:
            slots = np.roll(slots, -slots.searchsorted(self._next_saved))
        self._next_saved, deadline = None, self.clock() + _SAVING
        for at in range(0, len(slots), _SAVED_TOGETHER):
            if at and not everyone and self.clock() > deadline:
                self._next_saved = slots.item(at)
                break
            group = np.sort(slots[at : at + _SAVED_TOGETHER])
            yield from self.report(replies.empty(group), save=True)
        if len(slots := self._caught_up(self._awaited)):
            yield from self.report(replies.empty(slots))

    def _new_flushes(self, slot: int) -> Iterator[Reply]:
        if self.owners[slot] and (count := self._chain.flushes(slot)) > self._flushes[slot]:
            self._flushes[slot] = count
            yield self.owners.item(slot), protocol.encode(Flushed(self.epochs.item(slot), count))

    def _caught_up(self, among: Array) -> Array:
        """The slots that are set in `among` and have no audio waiting."""
        slots = among[: self._input.used].nonzero()[0]
        return np.asarray(slots[self._input.queued(slots) == 0]) if len(slots) else slots

    def _waiting(self) -> tuple[Array, Array]:
        """The streams that have audio to run, and whether each goes first."""
        used = slice(self._input.used)
        queued = self._sources.fed[used] != self._sources.taken[used]
        queued[list(self.held | self._chain.stalled)] = False
        slots = queued.nonzero()[0]
        return slots, self.schedule.runs_first(slots)

    def _queued(self, slots: Array | slice = slice(None)) -> Array:
        """Each slot's samples that wait."""
        return self._sources.formats.of(slots).samples(self._input.queued(slots))


def offer_of(pipeline: Pipeline) -> Offer:
    offer = Offer(pipeline.name, list(pipeline.rates), pipeline.makes_audio, pipeline.subject)
    offer.lag = lag if math.isfinite(lag := lag_of(pipeline)) else None
    offer.far_end = pipeline.takes_far_end
    for stage in pipeline.stage_list:
        layout = stage.at(pipeline.rates[-1]).layout
        offer.subjects[stage.name] = stage.decoder.subject
        if stage.makes_audio:
            offer.gated_audio = stage.gated
        if stage.decoder.subject == "words":
            offer.language = offer.language or stage.manifest.language
            offer.recogniser = stage.name
            offer.hotwords = "hotwords" in stage.decoder.__struct_fields__
            offer.detects = getattr(stage.decoder, "language", None) == "auto"
            if isinstance(stage.decoder, UtteranceSettings):
                offer.languages = [*stage.decoder.languages(layout.locate)]
        if isinstance(stage.decoder, UtteranceSettings):
            offer.utterance_stages.append(stage.name)
        if "keywords" in stage.decoder.__struct_fields__:
            offer.spellers.append(stage.name)
        offer.keywords += stage.decoder.wake_words(layout)
        if stage.gives_scores:
            offer.stages.append(Scored(stage.name, layout.width, layout.seconds(1), stage.gated))
    return offer
