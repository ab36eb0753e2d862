"""The hub: named streams that any thread may feed. The work is done by whoever asks for results."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Literal, Self, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.engine.structs import ENCODED, FLOATS
from voxloom.stream.audio.encodings import Bytes
from voxloom.stream.audio.packets import as_packet, as_packets
from voxloom.stream.audio.sample_format import SampleFormat
from voxloom.stream.errors import AudioError, StreamError
from voxloom.stream.results import Batch, Result, joined
from voxloom.stream.runtime.chain import Chain
from voxloom.stream.runtime.inbox import piece
from voxloom.stream.runtime.output import StepOutput
from voxloom.stream.runtime.slots import LIVE, TURN

T = TypeVar("T")


class Stream:
    """One stream of a hub."""

    def __init__(self, hub: "Hub", id: Hashable, slot: int) -> None:
        sources = hub._slots.sources
        self.id, self.rate, self.encoding = id, sources.rates.item(slot), sources.encodings[slot]
        self._hub, self._slot, self._width = hub, slot, sources.widths.item(slot)
        # Its entries in the hub's arrays, until it finishes. A view is quicker than NumPy.
        self._fed, self._unchecked = (
            x[slot : slot + 1].data for x in (sources.fed, hub._unchecked)
        )
        self._inbox, self._finished = hub._slots.inbox, False

    @property
    def offset(self) -> int:
        """The bytes fed, an array's samples as if encoded."""
        return self._fed[0]

    def feed(self, audio: Bytes | ArrayLike, timeout: float | None = 1.0) -> None:
        """Copy and queue bytes in the stream's encoding, or an array of int16 or floats.

        At the buffer's limit, wait `timeout` for a `poll`, then raise without taking the audio.
        """
        kind, width = ENCODED, self._width
        if type(audio) is not bytes:
            audio, floats = as_packet(audio, SampleFormat.of(self.encoding))
            kind = FLOATS if floats else ENCODED
        inbox, fed, size = self._inbox, self._fed, len(audio)
        with inbox.lock:  # This is `Inbox.put` written out: a call costs a twentieth of a step.
            offset = fed[0] + (size // 4 * width if kind else size)
            if offset > self._unchecked[0] or (kind and offset % width):
                self._hub._admit(self._own_slot, audio, np.array([size]), bool(kind), timeout)
                offset = fed[0] + (size // 4 * width if kind else size)
            inbox.pieces += piece(self._slot, size, kind)
            inbox.audio += audio
            fed[0] = offset
            if self._hub._waiting:
                self._hub._changed.notify_all()

    def run(self, audio: Bytes | ArrayLike) -> Result:
        """Feed, wait until all the stream's audio has run, and take its news, which may be none."""
        self.feed(audio)
        return self._hub._work(self._hub._run, self)

    @overload
    def finish(self, wait: Literal[True] = True) -> Result: ...
    @overload
    def finish(self, wait: bool) -> Result | None: ...
    def finish(self, wait: bool = True) -> Result | None:
        """Flush and free the slot. Returns the rest, which without `wait` comes through `poll`."""
        return self._hub._finish(self, wait)

    def configure(self, settings: Mapping[str, object]) -> None:
        """Change decoder keys for this stream, from the next sample fed."""
        self._hub._work(lambda _: self._hub._configure(self, settings), None)

    def abort(self) -> None:
        """Drop the stream with its audio and unread results. It does nothing if that is gone."""
        self._hub._work(self._hub._abort, self)

    def snapshot(self) -> bytes:
        """The stream after all the audio fed so far, whose results still come through `poll`."""
        return self._hub._work(self._hub._snapshot, self)

    def __repr__(self) -> str:
        return f"Stream({self.id!r}, rate={self.rate}, encoding={self.encoding!r})"

    def _own_slot(self) -> Array:
        self._hub._check(self)
        return np.array([self._slot])


class Hub:
    """Runs many streams together. It has no thread of its own."""

    def __init__(self, slots: Chain, default_rate: int, buffer_seconds: float) -> None:
        if not buffer_seconds > 0:
            raise ValueError(f"buffer_seconds must be above 0, not {buffer_seconds}")
        self.slots = slots.slots
        self._default_rate, self._buffer_seconds = default_rate, buffer_seconds
        self._turnstile = threading.Lock()
        # `_busy` is held while the engine runs, and guards these:
        self._busy = threading.RLock()  # Ctrl-C can leave it held, and `close` must get past
        self._slots = slots
        self._ids: list[Hashable] = [None] * self.slots  # by slot
        self._streams: dict[Hashable, Stream] = {}  # until the final result is delivered
        self._news: dict[Hashable, list[Result]] = {}  # made by calls that wanted something else
        self._owed: dict[Hashable, list[Result]] = {}  # to a `finish` that waits
        self._interrupted = False  # part way through its work, so audio may be lost or doubled
        # `_mail` is only held briefly, so that feeding never waits for the engine. It guards these:
        self._mail, self._changed = slots.inbox.lock, threading.Condition(slots.inbox.lock)
        self._open: dict[Hashable, int] = {}  # the slots of the streams that may be fed
        self._unchecked = np.full(self.slots, -1)  # the offset up to which feeding needs no check
        self._waiting = 0  # calls
        self._closed = False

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
    ) -> Stream:
        """Start a stream, by default of "s16le" at the pipeline's highest rate, or resume one.

        If the hub is full, wait `timeout` for a slot. A refusal is a `StreamError`.
        `settings` are decoder keys, and `want` has some of scores, events, audio and utterances.
        Without `wait`, a full hub refuses at once. `live` matters only to a server.
        """
        timeout = timeout if wait else 0
        if rate is None and snapshot is None:
            rate = self._default_rate

        def take_slot(last_try: bool) -> Stream | None:
            self._check()
            if id in self._streams:
                raise StreamError("duplicate", f"there is already a stream {id!r}")
            while not self._slots.free and len(self._open) < self.slots:
                self._step()  # a stream that has ended need not keep its slot
            if not self._slots.free and not last_try:
                return None
            slot = self._slots.open(rate, encoding, snapshot, settings, want)
            self._unchecked[slot] = -1
            stream = self._streams[id] = Stream(self, id, slot)
            self._ids[slot], self._open[id] = id, slot
            return stream

        deadline = _deadline(timeout)
        while not (stream := self._work(take_slot, _left(deadline) == 0)):
            with self._mail:
                self._wait(lambda: len(self._open) < self.slots, deadline)
        return stream

    def feed_many(
        self,
        ids: Sequence[Hashable],
        audio: Bytes | ArrayLike,
        sizes: ArrayLike | None = None,
        timeout: float | None = 1.0,
    ) -> None:
        """Feed a packet to each of `ids`, or raise and feed none. No id may repeat.

        The packets follow one another in `audio`, or are the rows of an array. `sizes` counts
        each one's bytes, or an array's elements; without it, they are all of one size.
        """
        _, data, lengths, floats = as_packets(ids, audio, sizes)
        sources = self._slots.sources

        def slots_of_ids() -> Array:
            self._check()
            try:
                return np.fromiter(map(self._open.__getitem__, ids), np.int64, len(ids))
            except KeyError as error:
                self._check(self._streams.get(id := error.args[0]))
                raise StreamError("unknown", f"there is no stream {id!r}") from None

        with self._mail:
            slots = slots_of_ids()
            if floats or (sources.fed[slots] + lengths > self._unchecked[slots]).any():
                slots = self._admit(slots_of_ids, data, lengths, floats, timeout)
            self._slots.inbox.put_many(slots, data, lengths, FLOATS if floats else ENCODED)
            if self._waiting:
                self._changed.notify_all()

    def poll(self, timeout: float | None = 0) -> dict[Hashable, Result]:
        """Give every stream a turn, and return the news. Wait `timeout` for some; None: for ever.

        The answer is empty only if all the audio fed has been run, or the hub has been closed.
        """
        results = self._work(self._poll, None)
        return results if results or timeout == 0 else self._await(self._poll, timeout)

    def poll_batches(self, timeout: float | None = 0) -> list[Batch]:
        """The same news in arrays, oldest first, with no object made for each stream."""
        return self._await(self._poll_batches, timeout)

    def close(self) -> None:
        """Drop the streams that are still open, and wake any call that waits."""
        with self._busy:
            self._closed = True
            self._stop_feeding()
            self._slots.inbox.take()
            for slot in () if self._interrupted else np.flatnonzero(self._slots.sources.natives):
                self._slots.close(int(slot))
            for held in (self._streams, self._news, self._owed, self._open):
                held.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _admit(
        self,
        find: Callable[[], Array],
        data: bytes,
        sizes: Array,
        floats: bool,
        timeout: float | None,
    ) -> Array:
        """Wait until the slots that `find` gives can take these packets, or raise. Hold `_mail`."""
        sources, deadline = self._slots.sources, _deadline(timeout)

        def limits(slots: Array) -> Array:
            room = (self._buffer_seconds * sources.rates[slots] * sources.widths[slots]).clip(
                0, 2**62
            )
            return np.asarray(sources.taken[slots] + room, np.int64)

        def overfull(slots: Array) -> Array:
            ends = sources.fed[slots] + (sizes // 4 * sources.widths[slots] if floats else sizes)
            return np.asarray(slots[(ends > limits(slots)) & (self._slots.queued(slots) > 0)])

        while len(full := overfull(slots := find())):
            if not self._wait(lambda: not len(overfull(find())), deadline):
                raise StreamError(
                    "overflow",
                    f"stream {self._ids[full[0]]!r} would have over {self._buffer_seconds:g} s of "
                    "audio waiting: call poll(), then feed this again",
                )
        if floats and len(split := slots[sources.fed[slots] % sources.widths[slots] > 0]):
            raise AudioError(f"stream {self._ids[split[0]]!r} is part way through a sample's bytes")
        for slot, error in self._slots.vet(slots, data, sizes, floats).items():
            raise AudioError(f"stream {self._ids[slot]!r}: {error}")
        self._unchecked[slots] = np.where(self._slots.vetted[slots], limits(slots), -1)
        return slots

    def _finish(self, stream: Stream, wait: bool) -> Result | None:
        def end(_: None) -> None:
            with self._mail:
                self._check(stream)
                self._slots.end([stream._slot])
                self._retire(stream)
            if wait:
                self._owed[stream.id] = self._news.pop(stream.id, [])

        def advance(_: None) -> Result | None:
            self._check()
            if (rest := self._owed[stream.id]) and rest[-1].final:
                del self._owed[stream.id], self._streams[stream.id]
                return joined(rest)
            self._step(stream)
            return None

        self._work(end, None)
        result = None
        while wait and not result:
            result = self._work(advance, None)  # a turn at a time, so that other threads get theirs
        return result

    # These are called through `_work`.

    def _poll(self, _: None) -> dict[Hashable, Result]:
        results: dict[Hashable, Result] = {}
        if self._news or self._owed:
            while self._slots.busy:
                self._step()
                if self._news:
                    break
            return {id: self._deliver(id) for id in list(self._news)}
        while not results and self._slots.busy and not self._closed:
            for news in self._turn():
                results = results | news.results(self._ids) if results else news.results(self._ids)
                for slot in news.ended:
                    del self._streams[self._ids[slot]]
        return results

    def _poll_batches(self, _: None) -> list[Batch]:
        if self._owed:
            return [Batch.of(*each) for each in self._poll(None).items()]
        batches = [Batch.of(id, self._deliver(id)) for id in list(self._news)]
        while self._slots.busy and not self._closed:
            for news in self._turn():
                batches += [news.batch(self._ids)] if news.has_news().any() else []
                for slot in news.ended:
                    del self._streams[self._ids[slot]]
            if batches:
                break
        return batches

    def _run(self, stream: Stream) -> Result:
        self._catch_up(stream)
        if stream.id in self._news:
            return self._deliver(stream.id)
        chain, nothing = self._slots, np.zeros(0, np.float32)
        audio = nothing if any(part.makes_audio for part in chain.parts) else None
        return Result(
            nothing.reshape(0, chain.width_at(stream.rate)), [], audio, widths=chain.widths
        )

    def _configure(self, stream: Stream, settings: Mapping[str, object]) -> None:
        self._check(stream)
        self._slots.configure(stream._slot, settings, stream.offset)

    def _abort(self, stream: Stream) -> None:
        if self._streams.get(stream.id) is stream and stream.id not in self._owed:
            news = self._news.pop(stream.id, None)
            with self._mail:
                self._retire(stream)
            if not (news and news[-1].final):
                self._slots.close(stream._slot)
            del self._streams[stream.id]

    def _retire(self, stream: Stream) -> None:
        """Take no more audio from a stream. Hold `_mail`."""
        stream._fed, stream._unchecked = np.array([stream.offset]).data, np.array([-1]).data
        stream._finished = True
        self._open.pop(stream.id, None)

    def _snapshot(self, stream: Stream) -> bytes:
        self._catch_up(stream)
        return self._slots.snapshots(np.array([stream._slot]))[0]

    def _catch_up(self, stream: Stream) -> None:
        self._check(stream)
        taken, slot, offset = self._slots.sources.taken, stream._slot, stream.offset
        while taken.item(slot) < offset:
            self._step(stream)

    def _turn(self, turn: int = TURN) -> list[StepOutput]:
        slots = self._slots
        return (
            [x.wanted(slots.wants) for x in slots.step(turn)] if slots.choosy else slots.step(turn)
        )

    def _step(self, stream: Stream | None = None) -> None:
        """Take a turn, and keep its news. For one stream, it is no longer than that needs."""
        turn = TURN
        if stream:
            waiting = stream.offset - self._slots.sources.taken.item(stream._slot)
            turn = min(waiting // stream._width + LIVE, TURN)
        for news in self._turn(turn):
            for id, result in news.results(self._ids).items():
                (self._owed if id in self._owed else self._news).setdefault(id, []).append(result)

    def _deliver(self, id: Hashable) -> Result:
        result = joined(self._news.pop(id))
        if result.final:
            del self._streams[id]
        return result

    def _work(self, job: Callable[..., T], argument: object) -> T:
        """Do a job with the engine to oneself, and then wake whoever waits for what it changed."""
        with self._turnstile:  # without it, a thread that polls in a loop would keep others out
            self._busy.acquire()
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
            self._busy.release()
            if self._waiting:
                with self._mail:
                    self._changed.notify_all()

    def _await(self, job: Callable[[None], T], timeout: float | None) -> T:
        deadline = _deadline(timeout)
        while not (news := self._work(job, None)) and not self._closed and _left(deadline) != 0:
            with self._mail:
                self._wait(lambda: self._slots.busy or bool(self._news), deadline)
        return news

    def _wait(self, ready: Callable[[], bool], deadline: float | None) -> bool:
        """Until `ready` or the hub is out of use. False if time ran out. `_mail` must be held."""
        self._waiting += 1
        try:
            return self._changed.wait_for(
                lambda: self._closed or self._interrupted or ready(), _left(deadline)
            )
        finally:
            self._waiting -= 1

    def _stop_feeding(self) -> None:
        with self._mail:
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
