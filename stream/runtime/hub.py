"""The hub: named streams that any thread may feed. The work is done by whoever asks for results."""

import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, Literal, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.encodings import ENCODINGS, Bytes, as_packet, as_packets
from voxloom.stream.errors import AudioError, StreamError
from voxloom.stream.results import Batch, Result, joined
from voxloom.stream.runtime.slots import Bank


class Stream:
    """One stream of a hub. `offset` counts the bytes fed, an array's samples as if encoded."""

    def __init__(
        self, hub: "Hub", id: Hashable, slot: int, rate: int, encoding: str, offset: int
    ) -> None:
        self.id, self.rate, self.encoding, self.offset = id, rate, encoding, offset
        self._hub, self._slot, self._width = hub, slot, ENCODINGS[encoding].width
        self._finished = False
        self._rest: list[Result] | None = None  # gathers its results while `finish` waits
        self._unsent = 0  # bytes fed that the bank has not been given yet

    def feed(self, audio: Bytes | ArrayLike, timeout: float | None = 1.0) -> None:
        """Copy and queue bytes in the stream's encoding, or an array of int16 or floats.

        At the buffer's limit, wait `timeout` for a `poll`, then raise without taking the audio.
        """
        packet = as_packet(audio, self._width)
        size = len(packet) if isinstance(packet, bytes) else len(packet) * self._width
        self._hub._feed(self, packet, size, timeout)

    def run(self, audio: Bytes | ArrayLike) -> Result:
        """Feed, wait until all the stream's audio has run, and take its news, which may be none."""
        self.feed(audio)
        return self._hub._run(self)

    @overload
    def finish(self, wait: Literal[True] = True) -> Result: ...
    @overload
    def finish(self, wait: bool) -> Result | None: ...
    def finish(self, wait: bool = True) -> Result | None:
        """Flush and free the slot. Returns the rest, which without `wait` comes through `poll`."""
        return self._hub._finish(self, wait)

    def snapshot(self) -> bytes:
        """The stream after all the audio fed so far, whose results still come through `poll`."""
        return self._hub._snapshot(self)

    def __repr__(self) -> str:
        return f"Stream({self.id!r}, rate={self.rate}, encoding={self.encoding!r})"


class Hub:
    """Runs many streams together. It has no thread of its own."""

    def __init__(self, bank: Bank, default_rate: int, buffer_seconds: float) -> None:
        if not buffer_seconds > 0:
            raise ValueError(f"buffer_seconds must be above 0, not {buffer_seconds}")
        self.slots = bank.slots
        self._default_rate, self._buffer_seconds = default_rate, buffer_seconds
        self._turnstile = threading.Lock()
        # `_work` is held while the engine runs, and guards these:
        self._work = threading.RLock()  # Ctrl-C can leave it held, and `close` must get past
        self._bank = bank
        self._by_slot: dict[int, Stream] = {}
        self._by_id: dict[Hashable, Stream] = {}  # until the final result is delivered
        self._news: dict[Stream, list[Result]] = {}
        self._interrupted = False  # part way through its work, so audio may be lost or doubled
        # `_mail` is only held briefly, so that feeding never waits for the engine. It guards these:
        self._mail = threading.Condition()
        self._packets: list[tuple[Stream, bytes | Array]] = []
        self._changes = 0  # counts whatever a waiting call might be waiting for
        self._closed = False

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
        for final_try in self._tries(timeout):
            with self._working():
                if id in self._by_id:
                    raise StreamError("duplicate", f"there is already a stream {id!r}")
                if not self._bank.free:  # a stream that has ended need not keep its slot
                    for ended in [each for each in self._by_slot.values() if each._finished][:1]:
                        self._complete(ended)
                if self._bank.free or final_try:
                    slot = self._bank.open(rate, encoding, snapshot)
                    stream = Stream(self, id, slot, *self._bank.source(slot))
                    self._by_slot[slot] = self._by_id[id] = stream
                    break
        return stream

    def poll(self, timeout: float | None = 0) -> dict[Hashable, Result]:
        """Give every stream a turn, and return the news. Wait `timeout` for some; None: for ever.

        The answer is empty only if all the audio fed has been run, or the hub has been closed.
        """
        for _ in self._tries(timeout):
            with self._working(closed_ok=True):
                while self._bank.busy and not self._closed:
                    self._step()
                    if self._news:
                        break
                if self._news or self._closed:
                    return {stream.id: self._deliver(stream) for stream in list(self._news)}
        return {}

    def feed_many(
        self,
        ids: Sequence[Hashable],
        audio: Bytes | ArrayLike,
        sizes: ArrayLike | None = None,
        timeout: float | None = 1.0,
    ) -> None:
        data, floats, lengths = as_packets(audio, len(ids), sizes)
        for id, size, end in zip(ids, lengths.tolist(), lengths.cumsum().tolist(), strict=True):
            part = data[end - size : end]
            self._by_id[id].feed(np.frombuffer(part, np.float32) if floats else part, timeout)

    def poll_batches(self, timeout: float | None = 0) -> list[Batch]:
        return [Batch.of(id, result) for id, result in self.poll(timeout).items()]

    def close(self) -> None:
        """Drop the streams that are still open, and wake any call that waits."""
        with self._work, self._mail:
            for slot in () if self._interrupted else self._by_slot:
                self._bank.close(slot)
            for held in (self._by_slot, self._by_id, self._news, self._packets):
                held.clear()
            self._closed = True
            self._announce()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _feed(
        self, stream: Stream, packet: bytes | Array, size: int, timeout: float | None
    ) -> None:
        limit = self._buffer_seconds * stream.rate * stream._width

        def fits() -> bool:
            self._check(stream)
            waiting = stream._unsent + self._bank.queued.item(stream._slot) * stream._width
            return not waiting or waiting + size <= limit

        with self._mail:
            if not self._mail.wait_for(fits, timeout):
                raise StreamError(
                    "overflow",
                    f"stream {stream.id!r} would have over {self._buffer_seconds:g} s of audio "
                    "waiting: call poll(), then feed this again",
                )
            if not isinstance(packet, bytes) and stream.offset % stream._width:
                raise AudioError(f"stream {stream.id!r} is part way through a sample's bytes")
            if size:
                self._packets.append((stream, packet))
                stream.offset += size
                stream._unsent += size
                self._announce()

    def _finish(self, stream: Stream, wait: bool) -> Result | None:
        with self._working():
            with self._mail:
                self._check(stream)
                stream._finished = True
                self._send()
                self._bank.end([stream._slot])
                self._announce()
            if not wait:
                return None
            rest = stream._rest = self._news.pop(stream, [])
        while True:
            with self._working():  # taken anew for each turn, so that other threads get theirs
                if rest and rest[-1].final:
                    del self._by_id[stream.id]
                    return joined(rest)
                self._step(stream)

    def _run(self, stream: Stream) -> Result:
        with self._working():
            while self._bank.queued[stream._slot]:
                self._step(stream)
            if stream in self._news:
                return self._deliver(stream)
            stage = self._bank._group(stream._slot).stage
            audio = None if stage.skip is None else np.zeros(0, np.float32)
            return Result(np.zeros((0, stage.layout.width), np.float32), [], audio)

    def _snapshot(self, stream: Stream) -> bytes:
        with self._working():
            self._check(stream)
            while self._bank.queued[stream._slot]:
                self._step(stream)
            return self._bank.snapshot(stream._slot)

    def _complete(self, stream: Stream) -> None:
        while self._by_slot.get(stream._slot) is stream:
            self._step(stream)

    def _step(self, only: Stream | None = None) -> None:
        for batch in self._bank.step(only=None if only is None else only._slot):
            for slot, result in batch.results():
                stream = self._by_slot.pop(slot) if result.final else self._by_slot[slot]
                if stream._rest is None:
                    self._news.setdefault(stream, []).append(result)
                else:
                    stream._rest.append(result)
        with self._mail:
            self._announce()

    def _deliver(self, stream: Stream) -> Result:
        result = joined(self._news.pop(stream))
        if result.final:
            del self._by_id[stream.id]
        return result

    def _send(self) -> None:
        """Give the bank the packets that have come, a run of one kind in one call."""
        for is_bytes, run in groupby(self._packets, lambda item: isinstance(item[1], bytes)):
            parts: dict[int, list[Any]] = {}
            for stream, packet in run:
                parts.setdefault(stream._slot, []).append(packet)
            sizes = [sum(map(len, own)) for own in parts.values()]
            packets = [packet for own in parts.values() for packet in own]
            if is_bytes:
                self._bank.feed(list(parts), b"".join(packets), sizes)
            else:
                self._bank.feed_samples(list(parts), np.concatenate(packets), sizes)
        for stream, _ in self._packets:
            stream._unsent = 0
        self._packets.clear()

    @contextmanager
    def _working(self, closed_ok: bool = False) -> Iterator[None]:
        with self._turnstile:  # without it, a thread that polls in a loop would keep others out
            self._work.acquire()
        try:
            with self._mail:
                if not (closed_ok and self._closed):
                    self._check()
                self._send()
            yield
        except BaseException as error:
            self._interrupted |= not isinstance(error, Exception)
            raise
        finally:
            self._work.release()

    def _tries(self, timeout: float | None) -> Iterator[bool]:
        """Yield now and after each change, saying whether the time is up."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            seen = self._changes
            late = deadline is not None and time.monotonic() >= deadline
            yield late
            if late:
                return
            with self._mail:
                if self._changes == seen:
                    left = None if deadline is None else deadline - time.monotonic()
                    self._mail.wait(left and min(left, threading.TIMEOUT_MAX))

    def _announce(self) -> None:
        self._changes += 1
        self._mail.notify_all()

    def _check(self, stream: Stream | None = None) -> None:
        if self._closed:
            raise StreamError("closed", "the hub is closed")
        if self._interrupted:
            raise StreamError("interrupted", "the hub was interrupted at work: make a new one")
        if stream is not None and stream._finished:
            raise StreamError("finished", f"stream {stream.id!r} has finished")
