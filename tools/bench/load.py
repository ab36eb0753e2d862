"""Telephone calls in real time, to load a server with: 8 kHz mu-law in 20 ms packets."""

import gc
import math
import os
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import Batch, Client, Event, Pipeline, Result, ragged
from voxloom.stream.audio.encodings import ENCODINGS, encode
from voxloom.stream.audio.given import opened
from voxloom.stream.audio.resample import Resampler
from voxloom.stream.net.client.result_queue import packed

RATE, PACKET, PERIOD = 8000, 160, 0.02
BOUND = 50.0  # milliseconds, at the 99th percentile
_SCRIPTS = 13  # different calls, so that a result that went to the wrong one is seen
_CYCLE = 8  # packets: calls start over so many, so that their frames do not end together
_ANSWER = 0.2  # seconds from a call's arrival to its first word
_TICK = 0.004  # seconds between rounds of sending
_HOPELESS = 2.0  # seconds of delay at which a run is given up


class Server(Protocol):
    """What the load needs of a hub."""

    def open(self, id: int, rate: int, encoding: str) -> Any: ...
    def poll(self, timeout: float) -> dict[Hashable, Result]: ...


class Scripts:
    """What the calls say, and what a pipeline makes of it."""

    def __init__(self, pipeline: Pipeline, recording: Path, seconds: float) -> None:
        self.length = max(round(seconds / PERIOD), 1)  # packets
        codes = encoded(recording, RATE, "mulaw")
        shape, shift = (self.length, PACKET), len(codes) // _SCRIPTS
        self.packets = np.stack(
            [np.resize(np.roll(codes, n * shift), shape) for n in range(_SCRIPTS)]
        )
        decode = ENCODINGS["mulaw"].decode
        self.expected = [pipeline.score(decode(sound.tobytes()), RATE) for sound in self.packets]
        with pipeline.hub(slots=1) as hub:
            stream = hub.open(0, RATE, "mulaw")
            counts = [len(stream.run(packet).scores) for packet in self.packets[0]]
        self.completing = np.arange(self.length).repeat(counts)  # each frame's last packet


def encoded(recording: Path, rate: int, encoding: str) -> Array:
    """A recording, after some silence, with an item a sample."""
    with opened(recording, None, None) as (_, blocks, own):
        samples = np.concatenate([np.zeros(RATE, np.float32), *blocks])
        if own != rate:
            one = np.zeros(1, np.int64)
            samples = Resampler(own, rate).push(one, samples, one + len(samples), one == 0)[0]
    kind = {1: "u1", 2: "<i2", 4: "<f4"}[ENCODINGS[encoding].width]
    return np.frombuffer(encode(samples, encoding), kind)


@dataclass(frozen=True)
class Trial:
    calls: int
    p50: float  # milliseconds, from when a frame's last packet was due to its result
    p99: float
    longest: float
    lost: int  # frames
    wrong: int  # calls
    server_busy: float  # shares of their cores
    load_busy: float
    stolen: float  # seconds for which a hypervisor ran something else on our cores
    megabytes: float  # the server's peak resident size

    @property
    def holds(self) -> bool:
        return self.within(BOUND)

    def within(self, bound: float) -> bool:
        return self.p99 < bound and not self.wrong


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _clocks(pid: int) -> Array:
    stolen = int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")
    return np.array([time.perf_counter(), cpu_seconds(pid), time.process_time(), stolen])


def run(
    server: Server, pid: int, scripts: Scripts, calls: int, singly: bool, over: float | None = None
) -> Trial:
    """Unless `singly`, a `Client` gets the array calls. Other servers need only be within 1e-3.

    With `over`, calls arrive during so many seconds, and those that are refused as `full` are left
    out of the trial. With 0, all arrive before any speaks.
    """
    exact, order = isinstance(server, Client), np.random.default_rng(0).permutation(calls)
    starts = np.arange(calls) % _CYCLE  # in packets
    arrivals = deque(
        zip((np.arange(calls) / calls * (over or 0)).tolist(), order.tolist(), strict=True)
    )
    if over:
        starts[order] += ((np.arange(calls) / calls * over + _ANSWER) / PERIOD).astype(np.int64)
    ledger, streams = _Ledger(scripts, starts, 0 if exact else 1e-3), dict[int, Any]()

    def arrive(until: float) -> None:
        while arrivals and arrivals[0][0] <= until:
            call = arrivals.popleft()[1]
            if isinstance(server, Client) and over is not None:
                streams[call] = server.open(call, RATE, "mulaw", wait=False)
            else:
                streams[call] = server.open(call, RATE, "mulaw")

    def feed(ids: Sequence[int], packets: Array) -> None:
        if isinstance(server, Client) and not singly:
            return server.feed_many(ids, packets)
        for id, packet in zip(ids, packets.view(f"V{PACKET}").ravel().tolist(), strict=True):
            streams[id].feed(packet)

    def poll(timeout: float) -> None:
        arrive(time.perf_counter() - ledger.started)
        if isinstance(server, Client) and not singly:
            for batch in server.poll_batches(timeout):
                for call in cast(dict[int, str], batch.errors):
                    if streams[call].error.code == "full":
                        streams.pop(call).abort()
                        ledger.refuse(call)
                ledger.record(batch)
        elif results := server.poll(timeout):
            ledger.record(packed(results))

    arrive(0)
    while over == 0 and not all(stream.worker for stream in streams.values()):
        poll(PERIOD)
    gc.collect()
    gc.disable()
    try:
        before, ledger.started = _clocks(pid), time.perf_counter()
        deadline = _talk(feed, poll, scripts, ledger)
        elapsed, theirs, ours, stolen = _clocks(pid) - before
        while ledger.missing and time.perf_counter() < deadline:
            poll(_TICK)
    finally:
        gc.enable()
    lost, (p50, p99, longest) = ledger.missing, [math.inf] * 3
    if not lost:
        p50, p99, longest = np.percentile(np.concatenate(ledger.latencies), [50, 99, 100]) * 1000
    if exact and not lost:
        for stream in streams.values():
            stream.finish(wait=False)
        while ledger.open:
            poll(_TICK)
    peak = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    usage = theirs / elapsed, ours / elapsed, stolen, int(peak) * 1024 / 1e6
    return Trial(len(streams), p50, p99, longest, lost, int(ledger.wrong.sum()), *usage)


def _talk(
    feed: Callable[[Sequence[int], Array], None],
    poll: Callable[[float], None],
    scripts: Scripts,
    ledger: "_Ledger",
) -> float:
    """Send every packet when it is due, or give up. Returns until when to wait for the rest."""
    calls, started = len(ledger.starts), ledger.started
    sent, total = 0, (scripts.length + int(ledger.starts.max())) * calls
    while sent < total:
        now = time.perf_counter()
        due = min(int((now - started) / PERIOD * calls) + 1, total)
        if (due - sent) / calls * PERIOD > _HOPELESS:
            return now
        for first in range(sent, due, calls):
            turns, ids = np.divmod(np.arange(first, min(first + calls, due)), calls)
            turns -= ledger.starts[ids]
            talking = (turns >= 0) & (turns < scripts.length) & ledger.admitted[ids]
            feed(ids[talking].tolist(), scripts.packets[ids[talking] % _SCRIPTS, turns[talking]])
        sent = due
        while (left := now + _TICK - time.perf_counter()) > 0:
            poll(left)
        poll(0)
    return time.perf_counter() + _HOPELESS


class _Ledger:
    """Times and checks results as they come, in arrays, since it shares the load's core."""

    def __init__(self, scripts: Scripts, starts: Array, tolerance: float) -> None:
        self._scripts, self._tolerance, calls = scripts, tolerance, len(starts)
        self.starts, self.admitted = starts, np.ones(calls, np.bool_)
        self._values = np.stack([_values(result) for result in scripts.expected])
        self._frames, self._checked = np.zeros((2, calls), np.int64)
        self._events: dict[Hashable, list[Event]] = {call: [] for call in range(calls)}
        self.missing, self.open = calls * len(scripts.completing), calls  # frames, and calls
        self.wrong = np.zeros(calls, np.bool_)
        self.latencies: list[Array] = []  # seconds
        self.started = time.perf_counter()

    def refuse(self, call: int) -> None:
        self.admitted[call] = False
        self.missing, self.open = self.missing - len(self._scripts.completing), self.open - 1

    def record(self, batch: Batch) -> None:
        now, calls = time.perf_counter() - self.started, np.array(batch.ids)
        if self.missing:  # after that come only the frames that `finish` flushes
            turns = self._scripts.completing[ragged.ramps(self._frames[calls], batch.frames)]
            delays = (self.starts[calls] + calls / len(self._frames)).repeat(batch.frames)
            self.latencies.append(np.asarray(now - (turns + delays) * PERIOD, np.float32))
            self._frames[calls] += batch.frames
            self.missing -= len(turns)
        counts = batch.frames * batch.scores.shape[1] if batch.audio is None else batch.samples
        owners, places = calls.repeat(counts), ragged.ramps(self._checked[calls], counts)
        errors = abs(_values(batch) - self._values[owners % _SCRIPTS, places])
        self.wrong[owners[~(errors <= self._tolerance)]] = True
        self._checked[calls] += counts
        for call, events in batch.events.items():
            self._events[call] += events
        for call in cast(dict[int, int], batch.ended):
            whole = self._checked[call] == self._values.shape[1]
            right = whole and self._events[call] == self._scripts.expected[call % _SCRIPTS].events
            self.wrong[call], self.open = self.wrong[call] or not right, self.open - 1


def _values(news: Result | Batch) -> Array:
    return news.scores.ravel() if news.audio is None else news.audio
