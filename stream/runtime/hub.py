"""The hub: named streams that any thread may feed. The work is done by whoever asks for results."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, Self, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.engine.runtime.structs import ENCODED, FLOATS
from voxloom.stream.audio import mistakes
from voxloom.stream.audio.encodings import Bytes, as_packet, as_packets
from voxloom.stream.errors import AudioError, StreamError, warn
from voxloom.stream.results import Batch, Result, joined
from voxloom.stream.runtime.inbox import piece
from voxloom.stream.runtime.runner import News
from voxloom.stream.runtime.slots import LIVE, TURN, Slots

T = TypeVar("T")


class Stream:
    """One stream of a hub."""

    def __init__(self, hub: "Hub", id: Hashable, slot: int) -> None:
        sources = hub._slots.sources
        self.id, self.rate, self.encoding = id, sources.rates.item(slot), sources.encodings[slot]
        self._hub, self._slot, self._width = hub, slot, sources.widths.item(slot)
        self._inbox, self._fed = hub._slots.inbox, sources.fed.data
        self._unchecked = -1  # Bytes up to this offset need no check. The hub works that out.
        self._length: int | None = None  # once it has finished

    @property
    def offset(self) -> int:
        """The bytes fed, an array's samples as if encoded."""
        return self._fed[self._slot] if self._length is None else self._length

    def feed(self, audio: Bytes | ArrayLike, timeout: float | None = 1.0) -> None:
        """Copy and queue bytes in the stream's encoding, or an array of int16 or floats.

        At the buffer's limit, wait `timeout` for a `poll`, then raise without taking the audio.
        """
        if type(audio) is bytes:  # Written out flat: a call costs a twentieth of a frame's step.
            inbox, slot, size = self._inbox, self._slot, len(audio)
            with inbox.lock:
                if (offset := self._fed[slot] + size) <= self._unchecked and not self._hub._waiting:
                    inbox.pieces += piece(slot, size, ENCODED)
                    inbox.audio += audio
                    self._fed[slot] = offset
                    return
        self._hub._feed(self, as_packet(audio, self._width), timeout)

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

    def snapshot(self) -> bytes:
        """The stream after all the audio fed so far, whose results still come through `poll`."""
        return self._hub._work(self._hub._snapshot, self)

    def __repr__(self) -> str:
        return f"Stream({self.id!r}, rate={self.rate}, encoding={self.encoding!r})"


class Hub:
    """Runs many streams together. It has no thread of its own."""

    def __init__(self, slots: Slots, default_rate: int, buffer_seconds: float) -> None:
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
        self._waiting = 0  # calls
        self._closed = self._warned = False

    def open(
        self,
        id: Hashable,
        rate: int | None = None,
        encoding: str | None = None,
        snapshot: bytes | None = None,
        timeout: float | None = 0,
    ) -> Stream:
        """Start a stream, by default of "s16le" at the pipeline's highest rate, or resume one.

        If the hub is full, wait `timeout` for a slot. A refusal is a `StreamError`.
        """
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
            slot = self._slots.open(rate, encoding, snapshot)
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
        data, floats, lengths = as_packets(audio, len(ids), sizes)
        sources, deadline = self._slots.sources, _deadline(timeout)
        if len(set(ids)) < len(ids):
            raise ValueError("an id is given more than once")

        def slots_of_ids() -> Array:
            self._check()
            try:
                return np.fromiter(map(self._open.__getitem__, ids), np.int64, len(ids))
            except KeyError as error:
                self._check(self._streams.get(id := error.args[0]))
                raise StreamError("unknown", f"there is no stream {id!r}") from None

        def overfull(slots: Array) -> Array:
            widths, waiting = sources.widths[slots], self._slots.queued(slots)
            total = waiting + (lengths // 4 * widths if floats else lengths)
            limits = self._buffer_seconds * sources.rates[slots] * widths
            return np.asarray(slots[(waiting > 0) & (total > limits)])

        with self._mail:
            while len(full := overfull(slots := slots_of_ids())):
                if not self._wait(lambda: not len(overfull(slots)), deadline):
                    raise self._overflow(self._ids[full[0]])
            if floats and len(split := slots[sources.fed[slots] % sources.widths[slots] > 0]):
                raise _split_sample(self._ids[split[0]])
            for slot, error in ({} if floats else self._slots.vet(slots, data, lengths)).items():
                raise AudioError(f"stream {self._ids[slot]!r}: {error}")
            if floats or ((sources.widths[slots] == 4) & (sources.fed[slots] % 4 == 0)).all():
                self._check_scale("the audio fed", data, 0)
            self._slots.feed(slots, data, lengths, floats)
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

    def _feed(self, stream: Stream, packet: bytes | Array, timeout: float | None) -> None:
        slot, width, taken = stream._slot, stream._width, self._slots.sources.taken
        limit = self._buffer_seconds * stream.rate * width
        encoded = isinstance(packet, bytes)
        size = len(packet) * (1 if encoded else width)

        def fits() -> bool:
            self._check(stream)
            waiting = stream.offset - taken.item(slot)
            return bool(not waiting or waiting + size <= limit)

        with self._mail:
            if not fits() and not (self._wait(fits, _deadline(timeout)) and fits()):
                raise self._overflow(stream.id)
            if not encoded and stream.offset % width:
                raise _split_sample(stream.id)
            data = packet if isinstance(packet, bytes) else packet.tobytes()
            if encoded and slot in self._slots.heads:
                try:
                    self._slots.vet_one(slot, data)
                except AudioError as error:
                    raise AudioError(f"stream {stream.id!r}: {error}") from None
            if floats := not encoded or width == 4:
                self._check_scale(f"stream {stream.id!r}", data, stream.offset * encoded)
            self._slots.inbox.put(slot, data, ENCODED if encoded else FLOATS, size)
            if slot not in self._slots.heads and (self._warned or not floats):
                stream._unchecked = int(min(taken.item(slot) + limit, 1 << 62))
            if self._waiting:
                self._changed.notify_all()

    def _finish(self, stream: Stream, wait: bool) -> Result | None:
        def end(_: None) -> None:
            with self._mail:
                self._check(stream)
                self._slots.end([stream._slot])
                stream._length, stream._unchecked = stream.offset, -1
                del self._open[stream.id]
                self._changed.notify_all()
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
            for news in self._slots.step():
                results = results | news.results(self._ids) if results else news.results(self._ids)
                for slot in news.ended:
                    del self._streams[self._ids[slot]]
        return results

    def _poll_batches(self, _: None) -> list[Batch]:
        if self._owed:
            return [Batch.of(*each) for each in self._poll(None).items()]
        batches = [Batch.of(id, self._deliver(id)) for id in list(self._news)]
        while self._slots.busy and not self._closed:
            batches += [
                self._batch(news) for news in self._slots.step() if news.streams[:, 1:].any()
            ]
            if batches:
                break
        return batches

    def _run(self, stream: Stream) -> Result:
        self._catch_up(stream)
        if stream.id in self._news:
            return self._deliver(stream.id)
        stage = self._slots.stage_of(stream._slot)
        audio = None if stage.skip is None else np.zeros(0, np.float32)
        return Result(np.zeros((0, stage.layout.width), np.float32), [], audio)

    def _snapshot(self, stream: Stream) -> bytes:
        self._catch_up(stream)
        return self._slots.snapshots(np.array([stream._slot]))[0]

    def _catch_up(self, stream: Stream) -> None:
        self._check(stream)
        taken, slot, offset = self._slots.sources.taken, stream._slot, stream.offset
        while taken.item(slot) < offset:
            self._step(stream)

    def _step(self, stream: Stream | None = None) -> None:
        """Take a turn, and keep its news. For one stream, it is no longer than that needs."""
        turn = TURN
        if stream:
            waiting = stream.offset - self._slots.sources.taken.item(stream._slot)
            turn = min(waiting // stream._width + LIVE, TURN)
        for news in self._slots.step(turn):
            for id, result in news.results(self._ids).items():
                (self._owed if id in self._owed else self._news).setdefault(id, []).append(result)

    def _deliver(self, id: Hashable) -> Result:
        result = joined(self._news.pop(id))
        if result.final:
            del self._streams[id]
        return result

    def _batch(self, news: News) -> Batch:
        def named(by_slot: dict[int, T]) -> dict[Hashable, T]:
            return {self._ids[slot]: value for slot, value in by_slot.items()}

        for slot in news.ended:
            del self._streams[self._ids[slot]]
        return Batch(
            list(map(self._ids.__getitem__, news.slots.tolist())),
            news.frames.copy(),
            news.scores.copy(),
            news.samples.copy(),
            None if news.audio is None else news.audio.copy(),
            named(news.events),
            named(news.errors),
            named(news.ended),
        )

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
            for stream in self._streams.values():
                stream._unchecked = -1
            self._changed.notify_all()

    def _check(self, stream: Stream | None = None) -> None:
        if self._closed:
            raise StreamError("closed", "the hub is closed")
        if self._interrupted:
            raise StreamError("interrupted", "the hub was interrupted at work: make a new one")
        if stream is not None and stream._length is not None:
            raise StreamError("finished", f"stream {stream.id!r} has finished")

    def _check_scale(self, name: str, floats: bytes, offset: int) -> None:
        if not self._warned and mistakes.too_loud(floats, offset):
            self._warned = True
            warn(f"{name}: {mistakes.INT16_SCALE}")

    def _overflow(self, id: Hashable) -> StreamError:
        waiting = f"over {self._buffer_seconds:g} s of audio waiting"
        return StreamError(
            "overflow", f"stream {id!r} would have {waiting}: call poll(), then feed this again"
        )


def _split_sample(id: Hashable) -> AudioError:
    return AudioError(f"stream {id!r} is part way through a sample's bytes")


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


def _left(deadline: float | None) -> float | None:
    return deadline and min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)
