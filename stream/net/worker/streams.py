"""A worker's streams of one pipeline: the array layer, plus offsets, credit and snapshots."""

import time
from collections.abc import Iterator

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio import resample
from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.stream.errors import StreamError
from voxloom.stream.net.protocol import ANSWER, END, SLACK, SNAPSHOT, WINDOW, Offer, Open, Opened
from voxloom.stream.net.worker import replies, sequencing
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.runtime import snapshots
from voxloom.stream.runtime.group import Batch
from voxloom.stream.runtime.slots import TURN

SNAPSHOT_SECONDS = 2
_BULK_SECONDS = 0.005  # of each step, for streams with a backlog
_SHORTEST_TURN = 512  # samples
_NEVER = 1 << 62
_GOLDEN = 0.618033988749895  # its multiples spread evenly over 0..1


class Shelf:
    def __init__(self, pipeline: Pipeline, slots: int, base: int) -> None:
        """A client knows slot `s` of this shelf as `base + s`."""
        self.base = base
        self._bank = pipeline._bank(slots)
        for rate in pipeline.rates:  # now, since compiling later would stall every stream
            self._bank.prepare(rate)
        resample.prepare()
        self.offer = Offer(
            pipeline.name, list(pipeline.rates), pipeline.makes_audio, pipeline.subject
        )
        self.owners = np.zeros(slots, np.int64)  # each slot's session; 0 while it is free
        self.epochs = np.zeros(slots, np.int64)
        self._received = np.zeros(slots, np.int64)  # offsets, in bytes
        self._credit = np.zeros(slots, np.int64)
        self._snapshot_at = np.zeros(slots, np.int64)
        self._snapshot_every = np.zeros(slots, np.int64)
        self._widths = np.ones(slots, np.int64)
        self._rates = np.ones(slots, np.int64)
        self._ending = np.zeros(slots, np.bool_)
        self._asked = np.zeros(slots, np.bool_)  # for a snapshot, once its audio has been run
        self._awaited = np.zeros(slots, np.bool_)  # likewise for a row, even with no news
        self._speed = float(TURN)  # samples a second, as lately measured

    @property
    def busy(self) -> bool:
        return self._bank.busy

    @property
    def queued_seconds(self) -> float:
        return float((self._bank.queued / self._rates).sum())

    def open(self, owner: int, request: Open, snapshot: bytes | None) -> Opened:
        rate = self.offer.rates[-1] if request.rate is None and not snapshot else request.rate
        slot = self._bank.open(rate, request.encoding, snapshot)
        rate, encoding, offset = self._bank.source(slot)
        stage, width = self._bank.prepare(rate).stage, ENCODINGS[encoding].width
        if request.fingerprint not in (None, stage.fingerprint.hex()):
            self._bank.close(slot)
            raise snapshots.refusal("the stream began with other weights or settings")
        self.owners[slot], self.epochs[slot] = owner, request.epoch
        self._received[slot], self._credit[slot] = offset, offset + WINDOW * width
        self._widths[slot], self._rates[slot] = width, rate
        self._ending[slot] = self._asked[slot] = self._awaited[slot] = False
        every = SNAPSHOT_SECONDS * rate * width
        stagger = int(every * (1 - slot * _GOLDEN % 1))
        self._snapshot_at[slot] = offset + stagger if request.snapshots else _NEVER
        self._snapshot_every[slot] = every if request.snapshots else _NEVER
        return Opened(
            *(request.epoch, self.base + slot, rate, encoding, offset, WINDOW * width),
            *(stage.layout.width, self.offer.audio, stage.fingerprint.hex()),
            flags=END | SNAPSHOT | ANSWER,
        )

    def close(self, slot: int) -> None:
        if self.owners[slot]:  # otherwise its last step has freed it
            self._bank.close(slot)
            self.owners[slot] = 0
        self._asked[slot] = self._awaited[slot] = False

    def feed(self, chunks: Array, at: Array, data: Array, floats: bool) -> dict[int, StreamError]:
        """Queue chunks of open streams. Returns the slots that must be closed, and why."""
        position = sequencing.Position(self._received, self._credit, self._widths, self._ending)
        new = sequencing.sift(chunks, at, data, floats, position)
        if floats:
            self._bank.feed_samples(new.slots, new.data.view("<f4"), new.sizes // 4)
        else:
            self._bank.feed(new.slots, new.data.data, new.sizes)
        self._received[new.slots] += new.covered
        if new.flags.any():
            ending = new.slots[new.flags & END > 0]
            self._bank.end(ending)
            self._ending[ending] = True
            self._asked[new.slots[new.flags & SNAPSHOT > 0]] = True
            self._awaited[new.slots[new.flags & ANSWER > 0]] = True
        return new.faults

    def step(self) -> list[Batch]:
        """Run all live audio, and as much of the backlogs as keeps the step short."""
        queued = self._bank.queued
        before, started = int(queued.sum()), time.perf_counter()
        behind = max(int(np.count_nonzero(queued > _SHORTEST_TURN)), 1)
        turn = max(int(self._speed * _BULK_SECONDS / behind), _SHORTEST_TURN)
        batches = self._bank.step(min(turn, TURN))
        if before:
            speed = (before - int(queued.sum())) / (time.perf_counter() - started)
            self._speed += (speed - self._speed) / 4
        return batches

    def report(self, batch: Batch, save: bool = False) -> list[tuple[int, bytes]]:
        """A batch's messages, by session. Its final and failed streams must then be closed."""
        slots = batch.slots
        queued, widths = self._bank.queued[slots], self._widths[slots]
        received = self._received[slots]
        offsets = np.where(queued > 0, (received // widths - queued) * widths, received)
        due = (offsets >= self._snapshot_at[slots]) | save
        told = (batch.counts > 0) | (batch.audio_counts > 0) | batch.final | due
        told |= offsets + (WINDOW - SLACK) * widths >= self._credit[slots]
        told[slots.searchsorted(list(batch.events))] = True
        told |= (answered := self._awaited[slots] & (queued == 0))
        self._awaited[slots[answered]] = False
        failed = slots.searchsorted(list(batch.errors))
        due[failed] = False
        # Or its client would take the row for an answer, and miss the error that follows it.
        offsets[failed] = (self._credit[slots] - WINDOW * widths)[failed]
        due &= ~batch.final
        saved = {i: self._bank.snapshot(slots.item(i)) for i in np.flatnonzero(due).tolist()}
        self._snapshot_at[slots[due]] = offsets[due] + self._snapshot_every[slots[due]]
        self._credit[slots[told]] = (offsets + WINDOW * widths)[told]
        owners, epochs = self.owners[slots], self.epochs[slots]
        self.owners[slots[batch.final]] = 0
        return list(replies.pack(batch, told, owners, epochs, offsets, saved))

    def snapshots(self, everyone: bool = False) -> Iterator[tuple[int, bytes]]:
        """The messages that carry the snapshots that were asked for, and the answers still owed."""
        slots = np.flatnonzero(self.owners if everyone else self._asked & (self._bank.queued == 0))
        self._asked[slots] = False
        for at in range(0, len(slots), 256):
            yield from self.report(replies.empty(slots[at : at + 256]), save=True)
        if len(slots := np.flatnonzero(self._awaited & (self._bank.queued == 0))):
            yield from self.report(replies.empty(slots))
