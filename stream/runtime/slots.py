"""One stage's pool of slots: streams known by number, and fed and run many at a time.

It is for one thread. `Chain` joins the pools of several stages, and `Hub` adds names and locks.
"""

import math
from collections.abc import Callable, Set
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.engine.runtime import arguments
from voxloom.engine.runtime.threads import Helpers
from voxloom.engine.runtime.turn import TurnOutput
from voxloom.engine.structs import END, FLOATS, PACKET
from voxloom.stream import snapshots
from voxloom.stream.audio import mistakes
from voxloom.stream.audio.encodings import Bytes, named
from voxloom.stream.audio.resample import USUAL_RATES, checked_rate
from voxloom.stream.audio.sample_format import SampleFormat
from voxloom.stream.decoders.base import Settings
from voxloom.stream.errors import AudioError, StreamError
from voxloom.stream.runtime.inbox import Inbox
from voxloom.stream.runtime.output import StepOutput
from voxloom.stream.runtime.records import Sources
from voxloom.stream.runtime.runner import Runner
from voxloom.stream.stages.loaded import LoadedStage

SHARE = 1 << 16  # samples of one stream in one step
LIVE_SHARE = 2048  # A live stream seldom has more waiting.
MAX_SLOTS = 1 << 17
MAX_ODD_RATES = 64  # in use at once: each has a filter, and a row of history for every slot
NO_USE_FOR_FAR_END = (
    "this pipeline has no use for a far end: leave that out, "
    "or put an echo canceller first, as in dtln-aec:FOLDER+silero-vad"
)


class _Budget(NamedTuple):
    """The samples that a step may run. Streams with a backlog share `total`, to bound memory."""

    most: int  # of one stream
    total: int
    least: int  # that each stream may have, whatever the total; or a frame, if that is longer


_USUAL, _SLOW = _Budget(1 << 62, 1 << 21, LIVE_SHARE), _Budget(1 << 13, 1 << 15, 512)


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
        self.inbox = Inbox(self.sources)  # Callers must bound it.
        self.ending = np.zeros(self.slots, np.bool_)
        self.reserved: set[int] = set()  # These slots stay taken after their end, until `close`.
        self.known_raw = np.zeros(self.slots, np.bool_)  # Its first bytes were no file's header.
        self._heads = [b""] * self.slots  # the first bytes of the others
        self._free = list(reversed(range(self.slots)))
        self.used = 0  # No slot from this one on has ever been taken, so none need be looked at.
        self._in_use: list[Runner] = []
        self.frame_seconds = 0.0  # the longest of this stage and of those that it feeds
        self._shrink, self._highest_rate = 1.0, 0
        self._budget = _SLOW if live and slow else _USUAL

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return bool(self.inbox.packets or self.inbox.backlogs)

    @property
    def frame(self) -> int:
        """The samples that give any stream a frame. With fewer, only some would join a batch."""
        return round(self.frame_seconds * self._highest_rate)

    def queued(self, slots: Array | slice = slice(None)) -> Array:
        """Count the bytes that wait."""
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
        far_end: bool = False,
    ) -> int:
        """Take a slot for a new stream, or for one that goes on from a snapshot."""
        encoding = encoding and named(encoding)
        saved = None if snapshot is None else snapshots.decode(snapshot)
        if saved is not None:
            if rate not in (None, saved.rate) or encoding not in (None, saved.encoding):
                raise snapshots.refusal(f"it is of {saved.encoding} at {saved.rate} Hz")
            if far_end and not saved.far_end:
                raise snapshots.refusal("its stream has no far end")
            rate, encoding, far_end = saved.rate, saved.encoding, saved.far_end
        format, rate = SampleFormat.of(encoding or "s16le", 1 + far_end), checked_rate(rate)
        if not self._free:
            raise StreamError("full", f"all {self.slots} slots are in use")
        stage = self.prepare(rate)
        if format.channels > stage.framing.channels:
            raise StreamError("far_end", NO_USE_FOR_FAR_END)
        native = stage.rate
        if rate != native and rate not in USUAL_RATES:
            self._check_room_for(rate)
        offset = self._runners[native].open(self._free[-1], rate, format, saved, decoder)
        slot, sources = self._free.pop(), self.sources
        sources.natives[slot], sources.rates[slot], sources.formats[slot] = native, rate, format
        sources.fed[slot] = sources.taken[slot] = offset
        self.known_raw[slot], self.used = offset > 0, max(self.used, slot + 1)
        self._review_rates()
        return slot

    def set_decoder(self, slot: int, settings: Settings) -> None:
        self._runner(slot).configure(slot, settings)

    def tap(self, slot: int, into: Array | None = None) -> None:
        """Give out a stream's decoded samples too: in `into` while they fit, or in the output."""
        self._runner(slot).tap(slot, into)

    def fail(self, slot: int, error: str) -> None:
        """Drop a stream's later audio, and give this error at its end."""
        self._runner(slot).fail(slot, error)

    def blank(self, slot: int) -> StepOutput:
        return self._runner(slot).blank(slot)

    def flush(self, slot: int) -> StepOutput:
        """End a stream's utterance as of its last step. That voids the arrays of the step."""
        output = self._runner(slot).flush(slot)
        if self.ending[slot]:  # Its end has counted frames from where a recogniser last began.
            with self.inbox.lock:
                self.inbox.drop_end(slot)
                self.ending[slot] = False
                self.end([slot])
        return output

    def rows(self, slot: int) -> int:
        return int(self._runner(slot).records.streams["rows"][slot])

    def earliest_start(self, slot: int) -> float:
        decoder, place = self._runner(slot).decoding.of(slot)
        return decoder.earliest_start(place, self.rows(slot))

    def find_files(
        self, slots: Array, data: Bytes, sizes: Array, floats: bool, offsets: Array
    ) -> dict[int, AudioError]:
        """Before these packets are fed, find the streams whose first bytes are a file's."""
        sources, errors = self.sources, {}
        if floats:
            self.known_raw[slots[sizes > 0]] = True
        elif len(new := np.flatnonzero(~self.known_raw[slots])):
            columns = slots, offsets.astype(np.int64), sizes.cumsum() - sizes, sizes
            for slot, fed, at, size in np.transpose(columns)[new].tolist():
                if self.known_raw[slot] or slot in errors:  # An earlier packet has settled it.
                    continue
                head = self._heads[slot][:fed] + data[at : at + min(size, mistakes.HEAD)]
                try:
                    rate, encoding = sources.rates.item(slot), sources.formats[slot].encoding
                    self.known_raw[slot] = mistakes.check_start(head, rate, encoding)
                    self._heads[slot] = b"" if self.known_raw[slot] else head
                except AudioError as error:
                    errors[slot] = error
        return errors

    def feed(self, slots: ArrayLike, data: Bytes, sizes: ArrayLike, floats: bool = False) -> None:
        """Queue packets that follow one another in `data`: `sizes[i]` bytes for `slots[i]`.

        They are in the streams' encodings, or else float32, which may not follow part of a sample.
        No slot may repeat.
        """
        chosen, raw = self._checked(slots), np.frombuffer(data, np.uint8).data
        lengths = arguments.counts(np.asarray(sizes), len(chosen))
        split = floats and (lengths % self.sources.formats.of(chosen).float_width).any()
        if lengths.sum() != len(raw) or split:
            raise ValueError(f"sizes that add up to {lengths.sum()} do not fit the data")
        self.inbox.put_many(chosen, raw, lengths, floats)

    def feed_floats(self, slot: int, data: Bytes) -> None:
        """Queue float32 samples for one stream, with no checks."""
        self.inbox.put(slot, data, FLOATS, self.sources.formats[slot].advance(len(data), True))

    def end(self, slots: ArrayLike) -> None:
        """No more audio will come. The step that ends such a stream frees its slot."""
        sources = self.sources
        for slot in self._checked(slots).tolist():
            coming = sources.formats[slot].samples(sources.fed.item(slot)) - sources.samples(slot)
            frames = self._runner(slot).records.frames_in_all(
                slot, sources.rates.item(slot), coming
            )
            self.inbox.put(slot, int(frames).to_bytes(8, "little"), END, 0)
            self.ending[slot] = True

    def step(self, share: int = SHARE, held: Set[int] = frozenset()) -> list[StepOutput]:
        """Run up to `share` samples of each stream that is not `held`, in a turn for each rate."""
        most, total, least = self._budget
        inbox, frame = self.inbox, self.frame
        share = min(math.ceil(share * self._shrink), max(most, frame))
        packets, audio = inbox.take()
        if inbox.backlogs or held or len(audio) > total:
            least = max(least, frame)
            usual = self.sources.formats.of(used := slice(self.used)).width * least
            behind = int(np.count_nonzero(self.queued(used) > usual))
            share = min(share, max(total // (behind or 1), least))
            inbox.add_backlogs(packets, audio, share, held)
        outputs, left = [], 0
        for runner in self._in_use:
            if self._threads == 1:
                turns = [runner.turns[0].run(packets, audio, share, 0, self.slots)]
            else:
                turns = self._share_out(runner, packets, audio, share)
            for turn in turns:
                if len(turn.reports):
                    outputs.append(runner.decode(turn))
                    left |= turn.left
                    if self._may_compile:
                        runner.stage.model.frame_groups.consider(outputs[-1].frames)
        if left:
            inbox.keep(packets, audio)
        for output in outputs:
            for slot in output.ended:
                if slot not in self.reserved:
                    self._release(slot)
        return outputs

    def close(self, slot: int) -> None:
        """Free a slot at once, with no flush."""
        self._release(slot)
        self.reserved.discard(slot)
        self.inbox.drop(slot)

    def snapshots(self, slots: Array) -> list[bytes]:
        """Save streams as of their last step."""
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
        self, runner: Runner, packets: bytearray, audio: bytearray, share: int
    ) -> list[TurnOutput]:
        """Give each thread a range of slots, with about as many packets as the others."""
        slots = np.sort(np.frombuffer(packets, PACKET.dtype)["slot"])
        cuts = [slots.item(own.start) for own in self._helpers.shares(len(slots))[1:]]
        ranges = list(pairwise([0, *(max(cut, 0) for cut in cuts), self.slots]))
        turns: dict[int, TurnOutput] = {}

        def run(number: int) -> bool:
            turns[number] = runner.turns[number].run(packets, audio, share, *ranges[number])
            return False

        self._helpers.share_out(run, range(len(ranges)))
        return [turns[number] for number in sorted(turns)]

    def _release(self, slot: int) -> None:
        sources = self.sources
        self._runner(slot).close(slot, sources.rates.item(slot))
        sources.natives[slot], sources.taken[slot], self.ending[slot] = 0, sources.fed[slot], False
        self._free.append(slot)
        self._review_rates()

    def _review_rates(self) -> None:
        """Note the runners in use. A share shrinks if resampling and overlap multiply it much."""
        self._in_use = [runner for runner in self._runners.values() if runner.records.filters]
        self._highest_rate = max((max(x.records.filters) for x in self._in_use), default=0)
        self._shrink = 1.0
        for runner in self._in_use:
            stage, slowest = runner.stage, min(runner.records.filters)
            growth = stage.rate / slowest * stage.framing.size / stage.framing.hop
            self._shrink = min(self._shrink, 8 / growth)

    def _runner(self, slot: int) -> Runner:
        if not 0 <= slot < self.slots or not self.is_open(slot):
            raise ValueError(f"slot {slot} is not open")
        return self._runners[self.sources.natives.item(slot)]

    def _checked(self, slots: ArrayLike) -> Array:
        chosen = np.asarray(slots, np.int64).reshape(-1)
        known = len(chosen) == 0 or 0 <= chosen.min() <= chosen.max() < self.slots
        if not known or not self.sources.natives[chosen].all() or self.ending[chosen].any():
            raise ValueError("a slot is not open, or its stream has ended")
        return chosen
