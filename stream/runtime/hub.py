"""The hub: named streams that any thread may feed. The work is done by whoever asks for results."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Literal, Self, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.engine.structs import ENCODED, FLOATS
from voxloom.stream.audio import pairing
from voxloom.stream.audio.packets import Packets, as_packet, overflow
from voxloom.stream.audio.pairing import Audio, FarEnd, Pairing
from voxloom.stream.errors import AudioError, StreamError
from voxloom.stream.results import Batch, Result, joined
from voxloom.stream.runtime.chain import Chain
from voxloom.stream.runtime.inbox import packet_record
from voxloom.stream.runtime.iteration import Condition, EventIterator, Waiter
from voxloom.stream.runtime.output import StepOutput
from voxloom.stream.runtime.slots import LIVE_SHARE, SHARE

T = TypeVar("T")


class Stream(EventIterator):
    """One stream of a hub."""

    def __init__(self, hub: "Hub", id: Hashable, slot: int, far_end: FarEnd) -> None:
        sources = hub._input.sources
        self._hub, self._slot, self._format = hub, slot, sources.formats[slot]
        self.id, self.rate, self.encoding = id, sources.rates.item(slot), self._format.encoding
        # These view the hub's arrays until it finishes, and are quicker than NumPy.
        self._fed: memoryview | dict[int, int] = hub._views[0]
        self._unchecked: memoryview | dict[int, int] = hub._views[1]
        self._inbox, self._finished = hub._input.inbox, False
        self._pairing = pairing.pairing_for(id, far_end, self._format, self.rate, self.offset)
        self._last = -1, False, 0, b""  # the size of its last plain bytes, and their `_packet`

    @property
    def offset(self) -> int:
        """The bytes fed, an array's samples as if encoded."""
        return self._fed[self._slot]

    def feed(
        self, audio: Audio, timeout: float | None = 1.0, *, far_end: Audio | None = None
    ) -> None:
        """Copy and queue bytes in the stream's encoding, or an array of int16 or floats.

        At the buffer's limit, wait `timeout` for a `poll`, then raise without taking the audio.
        `far_end` is what was played meanwhile, and is as long. Left out, it is silence.
        """
        size, floats, advance, record = self._last
        if type(audio) is not bytes or len(audio) != size or far_end is not None:
            audio, floats, advance, record = self._packet(audio, far_end)
        inbox, fed, slot = self._inbox, self._fed, self._slot
        try:  # This is `with lock: inbox.put(...)` written out, which takes half as long.
            inbox.lock.acquire()
            offset = fed[slot] + advance
            if offset > self._unchecked[slot] or (floats and offset % self._format.width):
                packets = Packets([self.id], audio, np.array([len(audio)]), floats)
                self._hub._admit(self._own_slot, packets, timeout)
                offset = fed[slot] + advance
            inbox.packets += record
            inbox.audio += audio
            fed[slot] = offset
            if self._pairing:
                self._pairing.commit()
            if self._hub._waiting:
                self._hub._changed.notify_all()
        finally:
            try:  # noqa: SIM105
                inbox.lock.release()
            except RuntimeError:  # Ctrl-C came while it waited for the lock.
                pass

    def run(self, audio: Audio, *, far_end: Audio | None = None) -> Result:
        """Feed, wait until all the stream's audio has run, and take its result, even if empty."""
        self.feed(audio, far_end=far_end)
        return self._hub._caught_up(self._hub._run, self)

    @overload
    def finish(self, wait: Literal[True] = True) -> Result: ...
    @overload
    def finish(self, wait: bool) -> Result | None: ...
    def finish(self, wait: bool = True) -> Result | None:
        """End the stream and free its slot. Returns the rest, or without `wait`, `poll` does."""
        return self._hub._finish(self, wait)

    def flush(self) -> None:
        """End the utterance at this sample, and keep the stream. A "flushed" follows its events."""
        self._hub._work(self._hub._flush, self)

    def configure(self, settings: Mapping[str, object]) -> None:
        """Change decoder keys for this stream, from the next sample fed."""
        self._hub._work(lambda _: self._hub._configure(self, settings), None)

    def abort(self) -> None:
        """Drop the stream with its audio and unread results. It does nothing if that is gone."""
        self._hub._work(self._hub._abort, self)

    def snapshot(self) -> bytes:
        """Save the stream after all the audio fed so far. Its results still come by `poll`."""
        return self._hub._caught_up(self._hub._snapshot, self)

    def __repr__(self) -> str:
        return f"Stream({self.id!r}, rate={self.rate}, encoding={self.encoding!r})"

    def _packet(self, audio: Audio, far_end: Audio | None) -> tuple[bytes, bool, int, bytes]:
        """Give what is fed as bytes, whether those are floats, their advance and their record."""
        if self._pairing:
            data, floats = self._pairing.join(audio, far_end)
        elif far_end is not None:
            raise pairing.unpaired(self.id)
        else:
            data, floats = (
                (audio, False) if type(audio) is bytes else as_packet(audio, self._format)
            )
        record = packet_record(self._slot, size := len(data), FLOATS if floats else ENCODED)
        if not (floats or self._pairing):
            self._last = size, False, size, record
        return data, floats, self._format.advance(size, floats), record

    def _own_slot(self) -> Array:
        self._hub._check(self)
        return np.array([self._slot])

    async def _take_result(self) -> bool:
        hub, waiter = self._hub, Waiter()
        with hub._feeding:
            hub._waiting += 1
            hub._changed.listeners.add(waiter.wake)
            if hub._has_work_for(self):
                waiter.wake()  # It waits even so, which lets other tasks run between steps.
        try:
            await waiter.wait()
        finally:
            with hub._feeding:
                hub._waiting -= 1
                hub._changed.listeners.discard(waiter.wake)
        return not hub._has_work_for(self) or hub._work(hub._iterate, self)


class Hub:
    """Runs many streams together. Only an utterance stage has a thread of its own."""

    def __init__(self, chain: Chain, default_rate: int, buffer_seconds: float) -> None:
        if not buffer_seconds > 0:
            raise ValueError(f"buffer_seconds must be above 0, not {buffer_seconds}")
        self.slots = chain.first.slots
        self._default_rate, self._buffer_seconds = default_rate, buffer_seconds
        self._turnstile = threading.Lock()
        # `_working` is held while the engine runs, and guards these:
        self._working = threading.RLock()  # Ctrl-C can leave it held, and `close` must get past
        self._chain, self._input = chain, chain.first
        self._ids: list[Hashable] = [None] * self.slots  # by slot
        self._streams: dict[Hashable, Stream] = {}  # until the final result is delivered
        self._pending: dict[Hashable, list[Result]] = {}  # left by calls for other streams
        self._finishing: dict[Hashable, list[Result]] = {}  # for a `finish` that waits
        self._interrupted = False  # part way through its work, so audio may be lost or doubled
        # `_feeding` is held only briefly, so that no feed waits for the engine. It guards these:
        self._feeding = chain.first.inbox.lock
        self._changed = Condition(self._feeding)
        self._open: dict[Hashable, int] = {}  # the slots of the streams that may be fed
        self._pairings: dict[Hashable, Pairing] = {}  # of those that are fed a far end
        self._unchecked = np.full(self.slots, -1)  # the offset up to which feeding needs no check
        self._views = chain.first.sources.fed.data, self._unchecked.data
        self._waiting = 0  # calls
        self._closed = False
        chain.heard.on_answer(self._changed.announce)

    def open(
        self,
        id: Hashable,
        rate: int | None = None,
        encoding: str | None = None,
        snapshot: bytes | None = None,
        timeout: float | None = 0,
        *,
        settings: Mapping[str, object] | None = None,
        want: Iterable[str] | None = None,
        wait: bool = True,
        live: bool | None = None,
        far_end: FarEnd = False,
    ) -> Stream:
        """Start a stream, by default of "s16le" at the pipeline's highest rate, or resume one.

        If the hub is full, wait `timeout` for a slot. A refusal is a `StreamError`.
        `settings` are decoder keys, and `want` has some of scores, events, audio and utterances.
        Without `wait`, a full hub refuses at once. A stream that is not `live` is a file.
        With `far_end`, the stream can be fed what was played too, for an echo canceller.
        """
        timeout, paired = timeout if wait else 0, pairing.checked_far_end(far_end)
        if rate is None and snapshot is None:
            rate = self._default_rate

        def may_free() -> bool:
            """A stream that has ended need not keep its slot."""
            return len(self._open) < self.slots and self._chain.busy

        def take_slot(last_try: bool) -> Stream | None:
            self._check()
            if id in self._streams:
                raise StreamError("duplicate", f"there is already a stream {id!r}")
            while not self._input.free and may_free():
                self._step()
            if not self._input.free and not last_try:
                return None
            slot = self._chain.open(rate, encoding, snapshot, settings, want, live is False, paired)
            self._unchecked[slot] = -1
            stream = self._streams[id] = Stream(self, id, slot, far_end)
            if stream._pairing:
                self._pairings[id] = stream._pairing
            self._ids[slot], self._open[id] = id, slot
            return stream

        deadline = _deadline(timeout)
        while not (stream := self._work(take_slot, _left(deadline) == 0)):
            with self._feeding:
                self._wait(lambda: bool(self._input.free) or may_free(), deadline)
        return stream

    def feed_many(
        self,
        ids: Sequence[Hashable],
        audio: Audio,
        sizes: ArrayLike | None = None,
        timeout: float | None = 1.0,
        *,
        far_end: Audio | None = None,
    ) -> None:
        """Feed a packet to each of `ids`, or raise and feed none. No id may repeat.

        The packets follow one another in `audio`, or are the rows of an array. `sizes` counts
        each one's bytes, or an array's elements; without it, they are all of one size.
        """
        packets, pairings = pairing.as_pairs(self._pairings, ids, audio, far_end, sizes)
        fed = self._input.sources.fed

        def slots_of_ids() -> Array:
            self._check()
            try:
                return np.fromiter(map(self._open.__getitem__, ids), np.int64, len(ids))
            except KeyError as error:
                self._check(self._streams.get(id := error.args[0]))
                raise StreamError("unknown", f"there is no stream {id!r}") from None

        with self._feeding:
            slots = slots_of_ids()
            if packets.floats or (fed[slots] + packets.sizes > self._unchecked[slots]).any():
                slots = self._admit(slots_of_ids, packets, timeout)
            self._input.inbox.put_many(slots, packets.data, packets.sizes, packets.floats)
            for each in pairings:
                each.commit()
            if self._waiting:
                self._changed.notify_all()

    def poll(self, timeout: float | None = 0) -> dict[Hashable, Result]:
        """Give every stream a turn, and take the results. Wait `timeout` for some; None: for ever.

        The answer is empty only if no audio can be run, or the hub has been closed.
        """
        results = self._work(self._poll, None)
        return results if results or timeout == 0 else self._await(self._poll, timeout)

    def poll_batches(self, timeout: float | None = 0) -> list[Batch]:
        """Take the same results in arrays, oldest first, with no object made for each stream."""
        return self._await(self._poll_batches, timeout)

    def close(self) -> None:
        """Drop the streams that are still open, and wake any call that waits."""
        with self._working:
            self._closed = True
            self._stop_feeding()
            self._input.inbox.take()
            for slot in () if self._interrupted else np.flatnonzero(self._input.sources.natives):
                self._chain.close(int(slot))
            for answerer in self._chain.heard.answerers.values():
                answerer.stop()
            for held in (self._streams, self._pending, self._finishing, self._open):
                held.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _admit(self, find: Callable[[], Array], packets: Packets, timeout: float | None) -> Array:
        """Holding `_feeding`, wait until the slots that `find` gives can take these, or raise."""
        sources, deadline = self._input.sources, _deadline(timeout)

        def limits(slots: Array) -> Array:
            samples = self._buffer_seconds * sources.rates[slots]
            return np.asarray(sources.formats.of(slots).offset(samples).clip(0, 2**62), np.int64)

        def overflowing(slots: Array) -> list[Hashable]:
            formats, waiting = sources.formats.of(slots), self._input.queued(slots)
            return packets.overflowing(formats, waiting, limits(slots))

        while full := overflowing(slots := find()):
            if not self._wait(lambda: not overflowing(find()), deadline):
                raise overflow(full[0], self._buffer_seconds)
        packets.check_whole(sources.formats.of(slots), sources.fed[slots])
        fed = sources.fed[slots]
        files = self._input.find_files(slots, packets.data, packets.sizes, packets.floats, fed)
        for slot, error in files.items():
            raise AudioError(f"stream {self._ids[slot]!r}: {error}")
        unchecked = sources.taken[slots] + limits(slots)
        self._unchecked[slots] = np.where(self._input.known_raw[slots], unchecked, -1)
        return slots

    def _finish(self, stream: Stream, wait: bool) -> Result | None:
        def end(_: None) -> None:
            with self._feeding:
                self._check(stream)
                if stream._pairing and (rest := stream._pairing.rest):  # so that it is warned of
                    self._input.inbox.put(stream._slot, rest, ENCODED, len(rest))
                self._input.end([stream._slot])
                self._retire(stream)
            if wait:
                self._finishing[stream.id] = self._pending.pop(stream.id, [])

        def is_over() -> bool:
            return any(result.final for result in self._finishing.get(stream.id, [])[-1:])

        def advance(_: None) -> Result | None:
            self._check()
            if is_over():
                del self._streams[stream.id]
                return stream._keep(joined(self._finishing.pop(stream.id)))
            self._step(stream)
            return None

        self._work(end, None)
        try:
            # It takes a turn at a time, so that other threads get theirs.
            while wait and not (result := self._work(advance, None)):
                with self._feeding:
                    self._wait(lambda: self._chain.busy or is_over(), None)
        except BaseException:  # Ctrl-C leaves the stream to `poll` and `abort`.
            with self._working:
                if results := self._finishing.pop(stream.id, None):
                    self._pending[stream.id] = results
            raise
        return result if wait else None

    def _caught_up(self, job: Callable[[Stream], T | None], stream: Stream) -> T:
        """Do a job that needs all a stream's audio run. Others may work while it is held back."""
        chain = self._chain
        while (done := self._work(job, stream)) is None:
            with self._feeding:
                self._wait(lambda: chain.busy or stream._slot not in chain.stalled, None)
        return done

    def _has_work_for(self, stream: Stream) -> bool:
        is_over = self._interrupted or self._streams.get(stream.id) is not stream
        return is_over or stream.id in self._pending or self._chain.busy

    # These are called through `_work`.

    def _poll(self, _: None) -> dict[Hashable, Result]:
        if self._pending or self._finishing:
            while self._step() and not self._pending:
                pass
            return {id: self._deliver(id) for id in list(self._pending)}
        found = self._collect(StepOutput.results, [])
        if len(found) == 1:
            return found[0]
        return {id: result for results in found for id, result in results.items()}

    def _poll_batches(self, _: None) -> list[Batch]:
        if self._finishing:
            return [Batch.of({id: result}) for id, result in self._poll(None).items()]
        batches = [Batch.of({id: self._deliver(id)}) for id in list(self._pending)]
        return self._collect(StepOutput.batch, batches)

    def _run(self, stream: Stream) -> Result | None:
        if not self._catch_up(stream):
            return None
        if self._chain.heard.asked and stream._slot in self._chain.ready:
            self._step(stream)
        if stream.id in self._pending:
            return self._deliver(stream.id)
        chain, nothing = self._chain, np.zeros(0, np.float32)
        audio = nothing if chain.makes_audio else None
        return Result(
            nothing.reshape(0, chain.width_at(stream.rate)), [], audio, widths=chain.widths
        )

    def _iterate(self, stream: Stream) -> bool:
        self._check()
        if self._streams.get(stream.id) is not stream:
            return False
        if stream.id not in self._pending:
            self._collect(self._keep, [], LIVE_SHARE)
        if stream.id in self._pending:
            stream._keep(self._deliver(stream.id))
        return True

    def _configure(self, stream: Stream, settings: Mapping[str, object]) -> None:
        self._check(stream)
        self._chain.configure(stream._slot, settings, stream.offset)

    def _flush(self, stream: Stream) -> None:
        self._check(stream)
        self._chain.flush(stream._slot, stream.offset)

    def _abort(self, stream: Stream) -> None:
        if self._streams.get(stream.id) is stream and stream.id not in self._finishing:
            results = self._pending.pop(stream.id, None)
            with self._feeding:
                self._retire(stream)
            if not (results and results[-1].final):
                self._chain.close(stream._slot)
            del self._streams[stream.id]

    def _retire(self, stream: Stream) -> None:
        """Take no more audio from a stream. Hold `_feeding`."""
        stream._fed, stream._unchecked = {stream._slot: stream.offset}, {stream._slot: -1}
        stream._finished = True
        self._open.pop(stream.id, None)
        self._pairings.pop(stream.id, None)

    def _snapshot(self, stream: Stream) -> bytes | None:
        if not self._catch_up(stream):
            return None
        snapshot = self._chain.snapshots(np.array([stream._slot]))[0]
        self._chain.hand_over(stream._slot)
        return snapshot

    def _catch_up(self, stream: Stream) -> bool:
        """Run a stream's audio and make its flushes. Says False if it must wait for an answer."""
        self._check(stream)
        taken, slot, offset = self._input.sources.taken, stream._slot, stream.offset
        while taken.item(slot) < offset or not self._chain.is_settled(slot):
            if not self._chain.busy:
                return False
            self._step(stream)
        return True

    def _collect(
        self,
        unpack: Callable[[StepOutput, list[Hashable]], T | None],
        found: list[T],
        share: int = SHARE,
    ) -> list[T]:
        """Step while audio waits, and add what `unpack` makes of the outputs to `found`.

        It stops after the first step that leaves anything in `found`.
        """
        chain = self._chain
        while chain.busy and not self._closed:
            for output in chain.step(share):
                wanted = chain.wants.filter(output) if chain.wants.selective else output
                if unpacked := unpack(wanted, self._ids):
                    found.append(unpacked)
                for slot in output.ended:
                    if (id := self._ids[slot]) not in self._pending and id not in self._finishing:
                        del self._streams[id]
            if found:
                break
        return found

    def _step(self, stream: Stream | None = None) -> bool:
        """Step if audio waits, and keep the results. For one stream, run no more than it needs."""
        share = SHARE
        if stream:
            waiting = stream.offset - self._input.sources.taken.item(stream._slot)
            share = min(stream._format.samples(waiting) + LIVE_SHARE, SHARE)
        return bool(self._collect(self._keep, [], share))

    def _keep(self, output: StepOutput, ids: list[Hashable]) -> bool:
        for id, result in output.results(ids).items():
            kept = self._finishing if id in self._finishing else self._pending
            kept.setdefault(id, []).append(result)
        return True

    def _deliver(self, id: Hashable) -> Result:
        result = joined(self._pending.pop(id))
        if result.final:
            del self._streams[id]
        return result

    def _work(self, job: Callable[..., T], argument: object) -> T:
        """Do a job with the engine to oneself, and then wake whoever waits for what it changed."""
        with self._turnstile:  # without it, a thread that polls in a loop would keep others out
            self._working.acquire()
        try:
            if self._interrupted and not self._closed:
                self._check()
            return job(argument)
        except BaseException as error:
            if not isinstance(error, Exception):
                self._interrupted = True
                self._stop_feeding()
            raise
        finally:
            self._working.release()
            if self._waiting:
                self._changed.announce()

    def _await(self, job: Callable[[None], T], timeout: float | None) -> T:
        deadline = _deadline(timeout)
        while not (results := self._work(job, None)) and not self._closed and _left(deadline) != 0:
            with self._feeding:
                self._wait(lambda: self._chain.busy or bool(self._pending), deadline)
        return results

    def _wait(self, ready: Callable[[], bool], deadline: float | None) -> bool:
        """Holding `_feeding`, wait for `ready` or the hub's end. Says False if time ran out."""
        self._waiting += 1
        try:
            return self._changed.wait_for(
                lambda: self._closed or self._interrupted or ready(), _left(deadline)
            )
        finally:
            self._waiting -= 1

    def _stop_feeding(self) -> None:
        with self._feeding:
            self._unchecked[:] = -1
            self._changed.notify_all()

    def _check(self, stream: Stream | None = None) -> None:
        if self._closed:
            raise StreamError("closed", "the hub is closed")
        if self._interrupted:
            raise StreamError("interrupted", "the hub was interrupted at work: make a new one")
        if stream is not None and stream._finished:
            raise StreamError("finished", f"stream {stream.id!r} has finished")


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


def _left(deadline: float | None) -> float | None:
    return deadline and min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)
