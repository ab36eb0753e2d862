"""A worker's streams of one pipeline: the array layer, plus offsets, credit and snapshots."""

import time
from collections.abc import Iterator

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.errors import ManifestError, StreamError
from voxloom.stream.net.protocol import (
    ANSWER,
    END,
    MAX_INLINE,
    MAX_STATE,
    SLACK,
    SNAPSHOT,
    WINDOW,
    Configure,
    Configured,
    Offer,
    Open,
    Opened,
    Scored,
)
from voxloom.stream.net.worker import replies, sequencing
from voxloom.stream.net.worker.saving import Saving
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.runtime import snapshots
from voxloom.stream.runtime.chain import Chain, fingerprint, state_size
from voxloom.stream.runtime.news import News
from voxloom.stream.runtime.slots import TURN

_BULK_SECONDS = 0.005  # of each step, for streams with a backlog
_SHORTEST_TURN = 512  # samples


class ServedStreams:
    def __init__(self, pipeline: Pipeline, slots: int, base: int) -> None:
        """A client knows slot `s` here as `base + s`."""
        self.base, self.state_size = (
            base,
            max(state_size(pipeline.parts, x) for x in pipeline.rates),
        )
        if self.state_size > MAX_STATE:
            sizes = f"{self.state_size >> 20:,} MiB, and a server can move {MAX_STATE >> 20} MiB"
            raise ManifestError(f"{pipeline.name}: a stream's state takes {sizes}")
        self._slots = Chain(pipeline.parts, slots)
        self._sources = self._slots.sources
        for rate in pipeline.rates:  # now, since compiling later would stall every stream
            self._slots.prepare(rate)
        self.offer = offer_of(pipeline)
        self.owners = np.zeros(slots, np.int64)  # each slot's session; 0 while it is free
        self.epochs = np.zeros(slots, np.int64)
        self._credit = np.zeros(slots, np.int64)  # offsets, in bytes
        self._saving = Saving(slots, self.state_size)
        self._awaited = np.zeros(slots, np.bool_)  # for a row once its audio has run, news or none
        self._speed = float(TURN)  # samples a second, as lately measured

    @property
    def busy(self) -> bool:
        return self._slots.busy

    @property
    def queued_seconds(self) -> float:
        return float((self._queued() / self._sources.rates).sum())

    def open(self, owner: int, request: Open, snapshot: bytes | None, pieces: bool) -> Opened:
        """With `pieces`, its client can take a snapshot in pieces."""
        rate = self.offer.rates[-1] if request.rate is None and not snapshot else request.rate
        slot = self._slots.open(rate, request.encoding, snapshot, request.settings, request.want)
        sources, parts = self._sources, self._slots.parts
        mark = fingerprint(parts, sources.rates.item(slot)).hex()
        if request.fingerprint not in (None, mark):
            self._slots.close(slot)
            raise snapshots.refusal("the stream began with other weights or settings")
        rate, width, offset = (x.item(slot) for x in (sources.rates, sources.widths, sources.fed))
        self.owners[slot], self.epochs[slot] = owner, request.epoch
        self._credit[slot] = offset + WINDOW * width
        self._saving.open(slot, offset, rate * width * request.snapshots, pieces)
        return Opened(
            *(request.epoch, self.base + slot, rate, sources.encodings[slot], offset),
            *(WINDOW * width, self._slots.width_at(rate), self.offer.audio, mark),
            flags=END | SNAPSHOT | ANSWER,
            configurable=True,
            stages=self._slots.widths,
        )

    def configure(self, slot: int, request: Configure) -> Configured:
        try:
            self._slots.configure(slot, request.settings, request.offset)
        except StreamError as error:
            return Configured(request.epoch, str(error))
        return Configured(request.epoch)

    def close(self, slot: int) -> None:
        if self.owners[slot]:  # otherwise its last step has freed it
            self._slots.close(slot)
            self.owners[slot] = 0
        self._saving.close(slot)
        self._awaited[slot] = False

    def feed(self, chunks: Array, at: Array, data: Array, floats: bool) -> dict[int, StreamError]:
        """Queue chunks of open streams. Returns the slots that must be closed, and why."""
        sources = self._sources
        position = sequencing.Position(
            sources.fed, self._credit, sources.widths, self._slots.ending
        )
        new = sequencing.sift(chunks, at, data, floats, position)
        wrong = self._slots.vet(new.slots, new.data.data, new.sizes, floats)
        self._slots.feed(new.slots, new.data.data, new.sizes, floats)
        if new.flags.any():
            self._slots.end(new.slots[new.flags & END > 0])
            self._saving.asked[new.slots[new.flags & SNAPSHOT > 0]] = True
            self._awaited[new.slots[new.flags & ANSWER > 0]] = True
        return new.faults | {slot: StreamError("failed", str(why)) for slot, why in wrong.items()}

    def step(self) -> list[News]:
        """Run all live audio, and as much of the backlogs as keeps the step short."""
        queued, started = self._queued(), time.perf_counter()
        behind = max(int(np.count_nonzero(queued > _SHORTEST_TURN)), 1)
        turn = min(max(int(self._speed * _BULK_SECONDS / behind), _SHORTEST_TURN), TURN)
        news = self._slots.step(turn)
        if taken := int(np.minimum(queued, turn).sum()):
            self._speed += (taken / (time.perf_counter() - started) - self._speed) / 4
        return news

    def report(self, news: News, save: bool = False) -> list[tuple[int, bytes]]:
        """A turn's messages, by session. Its ended and failed streams must then be closed."""
        news = news.wanted(self._slots.wants) if self._slots.choosy else news
        slots = news.slots.copy()
        offsets, widths = self._sources.taken[slots], self._sources.widths[slots]
        due = ((offsets >= self._saving.due[slots]) | save) & ~self._saving.apart[slots]
        told = news.has_news() | due
        told |= offsets + (WINDOW - SLACK) * widths >= self._credit[slots]
        if (answered := self._awaited[slots]).any():
            told |= (answered := answered & (self._slots.queued(slots) == 0))
            self._awaited[slots[answered]] = False
        if news.errors or news.ended:
            failed = slots.searchsorted(list(news.errors))
            due[failed] = due[slots.searchsorted(list(news.ended))] = False
            # Or its client would take the row for an answer, and miss the error that follows it.
            offsets[failed] = (self._credit[slots] - WINDOW * widths)[failed]
        saved = {}
        if len(chosen := np.flatnonzero(due)):
            taken = zip(chosen.tolist(), self._small_snapshots(slots[due]), strict=True)
            saved = {i: snapshot for i, snapshot in taken if snapshot}
        self._credit[slots[told]] = (offsets + WINDOW * widths)[told]
        owners, epochs = self.owners[slots], self.epochs[slots]
        self.owners[list(news.ended)] = 0
        return list(replies.pack(news, told, owners, epochs, offsets, saved))

    def snapshots(self, everyone: bool = False) -> Iterator[tuple[int, bytes]]:
        """The messages that carry the snapshots that were asked for, and the answers still owed."""
        slots = np.flatnonzero(self.owners) if everyone else self._caught_up(self._saving.asked)
        slots = slots[~self._saving.apart[slots]]
        for at in range(0, len(slots), 256):
            yield from self.report(replies.empty(slots[at : at + 256]), save=True)
        if len(slots := self._caught_up(self._awaited)):
            yield from self.report(replies.empty(slots))

    def owed_large(self) -> list[int]:
        """The streams that are due a snapshot in pieces, the most urgent first."""
        saving = self._saving
        if not len(slots := np.flatnonzero(saving.apart)):
            return []
        overdue = self._sources.taken[slots] - saving.due[slots]
        overdue[saving.asked[slots] & (self._slots.queued(slots) == 0)] = 1 << 62
        owed = (overdue >= 0) & ~self._slots.ending[slots]
        return list(slots[owed][np.argsort(-overdue[owed])].tolist())

    def large_snapshot(self, slot: int) -> tuple[int, bytes]:
        """With its offset."""
        (snapshot,) = self._slots.snapshots(slots := np.array([slot]))
        self._saving.measure(slots, sizes := np.array([len(snapshot)]))
        self._sent(slots, sizes)
        return self._sources.taken.item(slot), snapshot

    def hasten_large(self) -> None:
        self._saving.due[self._saving.apart] = 0

    def _small_snapshots(self, slots: Array) -> list[bytes | None]:
        """None for one that turns out large: it is then owed, if its client can take pieces."""
        taken = self._slots.snapshots(slots)
        apart = self._saving.measure(slots, sizes := np.array([*map(len, taken)]))
        # Any other client could not send it back, and does better with an older one.
        asked = self._saving.asked[slots] & (self._slots.queued(slots) == 0)
        fit = ~apart & ((sizes <= MAX_INLINE) | asked)
        self._sent(slots[~apart], sizes[~apart])
        return [x if fits else None for x, fits in zip(taken, fit.tolist(), strict=True)]

    def _sent(self, slots: Array, sizes: Array) -> None:
        self._saving.sent(slots, self._sources.taken[slots], sizes)
        self._saving.asked[slots] &= self._slots.queued(slots) > 0

    def _caught_up(self, among: Array) -> Array:
        slots = np.flatnonzero(among)
        return np.asarray(slots[self._slots.queued(slots) == 0]) if len(slots) else slots

    def _queued(self) -> Array:
        """Each slot's samples that wait."""
        return np.asarray(self._slots.queued() // self._sources.widths)


def offer_of(pipeline: Pipeline) -> Offer:
    offer = Offer(pipeline.name, list(pipeline.rates), pipeline.makes_audio, pipeline.subject)
    for part in pipeline.parts:
        layout = part.at(pipeline.rates[-1]).layout
        offer.keywords += part.decoder.keywords(layout)
        if not part.makes_audio:
            offer.stages.append(Scored(part.name, layout.width, layout.seconds(1), part.gated))
    return offer
