"""The array layer, for one stage: streams known by slot number, fed and run many at a time.

It is for one thread. `Chain` adds the other stages, and `Hub` adds names, locks and limits.
"""

import math
from collections.abc import Callable, Set
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.engine.runtime import arguments
from voxloom.engine.runtime.threads import Helpers
from voxloom.engine.runtime.turn import Made
from voxloom.engine.structs import ENCODED, END, FLOATS, PIECE
from voxloom.stream import snapshots
from voxloom.stream.audio import mistakes
from voxloom.stream.audio.encodings import ENCODINGS, Bytes, named
from voxloom.stream.audio.resample import USUAL_RATES, checked_rate
from voxloom.stream.decoders.base import Settings
from voxloom.stream.errors import AudioError, StreamError
from voxloom.stream.runtime.inbox import Inbox
from voxloom.stream.runtime.output import StepOutput
from voxloom.stream.runtime.records import Sources
from voxloom.stream.runtime.runner import Runner
from voxloom.stream.stages.loaded import LoadedStage

TURN = 1 << 16  # samples of one stream in one step
MAX_SLOTS = 1 << 17
MAX_ODD_RATES = 64  # in use at once: each has a filter, and a row of history for every slot
_BUDGET = 1 << 21  # samples that streams with a backlog share in a step, which bounds memory,
LIVE = 2048  # though each may have so many: a live stream seldom has more
_SLOW = 1 << 13, 1 << 15, 512  # for a slow decoder: a stream's most, the budget, and its least


class Slots:
    def __init__(
        self,
        stage_at: Callable[[int], LoadedStage],
        slots: int,
        threads: int = 1,
        backend: str = "native",
        live: bool = True,
        slow: bool = False,
    ) -> None:
        """If they are `live`, it never stops to compile faster code for one long stream.

        Live streams whose audio goes to a `slow` decoder get less of it run in each step.
        """
        self.slots = arguments.positive("slots", slots)
        if slots > MAX_SLOTS:
            raise ValueError(f"slots must be at most {MAX_SLOTS:,}, not {slots:,}")
        self._stage_at, self._backend = stage_at, backend
        self._threads = arguments.positive("threads", threads)
        self._helpers = Helpers(self._threads - 1)
        self._may_compile = not live and backend == "native"
        self._runners: dict[int, Runner] = {}  # by native rate
        self.sources = Sources(self.slots)
        self.inbox = Inbox(self.sources)  # bounding it is for callers
        self.ending = np.zeros(self.slots, np.bool_)
        self.vetted = np.zeros(self.slots, np.bool_)
        self._heads = [b""] * self.slots  # the first bytes of the others
        self._free = list(reversed(range(self.slots)))
        self._in_use: list[Runner] = []
        self._shrink = 1.0
        self._limits = _SLOW if live and slow else (1 << 62, _BUDGET, LIVE)

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return bool(self.inbox.pieces or self.inbox.backlogs)

    def queued(self, slots: Array | slice = slice(None)) -> Array:
        """The bytes that wait."""
        return np.asarray(self.sources.fed[slots] - self.sources.taken[slots])

    def is_open(self, slot: int) -> bool:
        return bool(self.sources.natives[slot])

    def prepare(self, rate: int) -> LoadedStage:
        """Load and compile what streams of this rate need, which otherwise the first one does."""
        stage = self._stage_at(rate)
        if stage.rate not in self._runners:
            self._runners[stage.rate] = Runner(stage, self.sources, self._threads, self._backend)
        return stage

    def take(
        self,
        rate: int | None,
        encoding: str | None = None,
        snapshot: bytes | None = None,
        decoder: Settings | None = None,
    ) -> int:
        """Take a slot for a new stream, or for one that goes on from a snapshot."""
        encoding = encoding and named(encoding)
        saved = None if snapshot is None else snapshots.decode(snapshot)
        if saved is not None:
            if rate not in (None, saved.rate) or encoding not in (None, saved.encoding):
                raise snapshots.refusal(f"it is of {saved.encoding} at {saved.rate} Hz")
            rate, encoding = saved.rate, saved.encoding
        encoding, rate = named(encoding or "s16le"), checked_rate(rate)
        if not self._free:
            raise StreamError("full", f"all {self.slots} slots are in use")
        native = self.prepare(rate).rate
        if rate != native and rate not in USUAL_RATES:
            self._check_room_for(rate)
        offset = self._runners[native].open(self._free[-1], rate, encoding, saved, decoder)
        slot, sources = self._free.pop(), self.sources
        sources.natives[slot], sources.rates[slot] = native, rate
        sources.encodings[slot], sources.widths[slot] = encoding, ENCODINGS[encoding].width
        sources.fed[slot] = sources.taken[slot] = offset
        self.vetted[slot] = offset > 0
        self._take_stock()
        return slot

    def set_decoder(self, slot: int, settings: Settings) -> None:
        self._runner(slot).configure(slot, settings)

    def tap(self, slot: int, into: Array | None = None) -> None:
        """Give out a stream's decoded samples too: in `into` while they fit, or in the output."""
        self._runner(slot).tap(slot, into)

    def fail(self, slot: int, error: str) -> None:
        """Drop a stream's later audio, and give this error at its end."""
        self._runner(slot).fail(slot, error)

    def samples(self, slot: int) -> int:
        """Those of a stream that have had their turn."""
        return int(self.sources.taken.item(slot) // self.sources.widths.item(slot))

    def rows(self, slot: int) -> int:
        return int(self._runner(slot).records.streams["rows"][slot])

    def reach(self, slot: int) -> float:
        decoder, place = self._runner(slot).decoding.of(slot)
        return decoder.reach(place, self.rows(slot))

    def vet(self, slots: Array, data: Bytes, sizes: Array, floats: bool) -> dict[int, AudioError]:
        """Before `feed`: the streams that their first bytes show to be files, not raw samples."""
        sources, errors = self.sources, {}
        if floats:
            self.vetted[slots[sizes > 0]] = True
        elif len(new := np.flatnonzero(~self.vetted[slots])):
            columns = slots, sources.fed[slots], sizes.cumsum() - sizes, sizes
            for slot, fed, at, size in np.transpose(columns)[new].tolist():
                head = self._heads[slot][:fed] + data[at : at + min(size, mistakes.HEAD)]
                try:
                    rate, encoding = sources.rates.item(slot), sources.encodings[slot]
                    self.vetted[slot] = mistakes.check_start(head, rate, encoding)
                    self._heads[slot] = b"" if self.vetted[slot] else head
                except AudioError as error:
                    errors[slot] = error
        return errors

    def feed(self, slots: ArrayLike, data: Bytes, sizes: ArrayLike, floats: bool = False) -> None:
        """Queue packets that follow one another in `data`: `sizes[i]` bytes for `slots[i]`.

        They are in the streams' encodings, or else float32, which may not follow part of a sample.
        No slot may repeat.
        """
        chosen, raw = self._live(slots), np.frombuffer(data, np.uint8).data
        lengths = arguments.counts(np.asarray(sizes), len(chosen))
        if lengths.sum() != len(raw) or (floats and (lengths % 4).any()):
            raise ValueError(f"sizes that add up to {lengths.sum()} do not fit the data")
        self.inbox.put_many(chosen, raw, lengths, FLOATS if floats else ENCODED)

    def end(self, slots: ArrayLike) -> None:
        """No more audio will come. The step that ends such a stream frees its slot."""
        sources = self.sources
        for slot in self._live(slots).tolist():
            rate, width = sources.rates.item(slot), sources.widths.item(slot)
            coming = sources.fed.item(slot) // width - sources.taken.item(slot) // width
            frames = self._runner(slot).records.frames_in_all(slot, rate, coming)
            self.inbox.put(slot, int(frames).to_bytes(8, "little"), END, 0)
            self.ending[slot] = True

    def step(self, turn: int = TURN, held: Set[int] = frozenset()) -> list[StepOutput]:
        """Give a turn to every stream that has work, unless it is `held`."""
        most, budget, least = self._limits
        inbox, share = self.inbox, min(math.ceil(turn * self._shrink), most)
        pieces, audio = inbox.take()
        if inbox.backlogs or held or len(audio) > budget:
            behind = int(np.count_nonzero(self.queued() > least * self.sources.widths))
            share = min(share, max(budget // (behind or 1), least))
            inbox.add_backlogs(pieces, audio, share, held)
        news, left = [], 0
        for runner in self._in_use:
            if self._threads == 1:
                turns = [runner.turns[0].run(pieces, audio, share, 0, self.slots)]
            else:
                turns = self._share_out(runner, pieces, audio, share)
            for made in turns:
                if len(made[0]):
                    news.append(runner.decode(made))
                    left |= made[-1]
                    if self._may_compile:
                        runner.stage.model.frame_groups.consider(news[-1].frames)
        if left:
            inbox.keep(pieces, audio)
        for each in news:
            for slot in each.ended:
                self._release(slot)
        return news

    def close(self, slot: int) -> None:
        """Free a slot at once, with no flush."""
        self._release(slot)
        self.inbox.drop(slot)

    def snapshots(self, slots: Array) -> list[bytes]:
        """Streams as of their last step. Audio that is still queued lies after their offsets."""
        rates, saved = self.sources.rates[slots], dict[int, bytes]()
        for rate in set(rates.tolist()):
            own = slots[rates == rate]
            taken = self._runner(own.item(0)).save(own, rate)
            saved.update(zip(own.tolist(), taken, strict=True))
        return [saved[slot] for slot in slots.tolist()]

    def _check_room_for(self, odd_rate: int) -> None:
        used = {x for own, r in self._runners.items() for x in r.records.filters if x != own}
        if odd_rate not in used and len(used - USUAL_RATES) >= MAX_ODD_RATES:
            cause = f"{MAX_ODD_RATES} unusual rates are in use, the most at once"
            raise StreamError("rate", f"{cause}: send a usual one, such as 16,000 or 44,100 Hz")

    def _share_out(
        self, runner: Runner, pieces: bytearray, audio: bytearray, share: int
    ) -> list[Made]:
        """Give each thread a range of slots, with about as many pieces as the others."""
        slots = np.sort(np.frombuffer(pieces, PIECE.dtype)["slot"])
        cuts = [slots.item(own.start) for own in self._helpers.shares(len(slots))[1:]]
        ranges = list(pairwise([0, *(max(cut, 0) for cut in cuts), self.slots]))
        turns: dict[int, Made] = {}

        def run(number: int) -> bool:
            turns[number] = runner.turns[number].run(pieces, audio, share, *ranges[number])
            return False

        self._helpers.share_out(run, range(len(ranges)))
        return [turns[number] for number in sorted(turns)]

    def _release(self, slot: int) -> None:
        sources = self.sources
        self._runner(slot).close(slot, sources.rates.item(slot))
        sources.natives[slot], sources.taken[slot], self.ending[slot] = 0, sources.fed[slot], False
        self._free.append(slot)
        self._take_stock()

    def _take_stock(self) -> None:
        """Resampling and overlapping frames multiply audio; past a point, a turn shrinks."""
        self._in_use = [runner for runner in self._runners.values() if runner.records.filters]
        self._shrink = 1.0
        for runner in self._in_use:
            stage, slowest = runner.stage, min(runner.records.filters)
            growth = stage.rate / slowest * stage.framing.size / stage.framing.hop
            self._shrink = min(self._shrink, 8 / growth)

    def _runner(self, slot: int) -> Runner:
        if not 0 <= slot < self.slots or not self.is_open(slot):
            raise ValueError(f"slot {slot} is not open")
        return self._runners[self.sources.natives.item(slot)]

    def _live(self, slots: ArrayLike) -> Array:
        chosen = np.asarray(slots, np.int64).reshape(-1)
        known = len(chosen) == 0 or 0 <= chosen.min() <= chosen.max() < self.slots
        if not known or not self.sources.natives[chosen].all() or self.ending[chosen].any():
            raise ValueError("a slot is not open, or its stream has ended")
        return chosen
