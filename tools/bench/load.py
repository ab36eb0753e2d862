"""Telephone calls in real time, to load a server with: 8 kHz mu-law in 20 ms packets."""

import gc
import math
import os
import time
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import Batch, Client, Event, Hub, Pipeline, Result, ragged
from voxloom.stream.audio.encodings import ENCODINGS, encode
from voxloom.stream.audio.given import opened
from voxloom.stream.audio.resample import Resampler
from voxloom.stream.net.client.blocking import RemoteStream
from voxloom.stream.net.worker.cadence import Cadence
from voxloom.stream.results import joined
from voxloom.stream.runtime.chain import Chain

RATE, PACKET, PERIOD = 8000, 160, 0.02
BOUND, CHUNK_BOUND = 50.0, 250.0  # milliseconds at the 99th percentile, for frames and for chunks
ANSWER_BOUND = 2000.0  # and for utterances
# Calls differ, so that a result that went to the wrong one is seen. Utterances are slow to check.
_SCRIPTS, _ANSWERED_SCRIPTS = 13, 3
_SPREAD = 8  # the fewest packets over which the calls' starts are spread
_UTTERANCE = 4.0  # seconds over which they are spread if their utterances are answered
_TICK = 0.004  # seconds between rounds of sending
_HOPELESS = 2.0  # seconds of delay at which a run is given up


class Scripts:
    """What the calls say, and what a pipeline makes of it."""

    def __init__(self, pipeline: Pipeline, recording: Path, seconds: float) -> None:
        self.length = max(round(seconds / PERIOD), 1)  # packets
        self.answering = {stage.name for stage in pipeline.stage_list if stage.hears_utterances}
        self.count = _ANSWERED_SCRIPTS if self.answering else _SCRIPTS
        codes = encoded(recording, RATE, "mulaw")
        shape, shift = (self.length, PACKET), len(codes) // self.count
        self.packets = np.stack(
            [np.resize(np.roll(codes, n * shift), shape) for n in range(self.count)]
        )
        # An echo canceller is told that each call was played what the next one says.
        self.played = np.roll(self.packets, -1, axis=0) if pipeline.takes_far_end else None
        given, self.expected = self._rehearse(pipeline)
        counts = [len(result.scores) for result in given[0]]
        self.completing = np.arange(self.length).repeat(counts)  # each frame's last packet
        self.asking = [  # the packet that asks for each of an utterance stage's events
            [n for n, result in enumerate(own) for x in result.events if x.stage in self.answering]
            for own in given
        ]
        cadence = Cadence.of(pipeline)
        grain = _UTTERANCE if self.answering else cadence.grain
        self.spread = max(round(grain / PERIOD), _SPREAD)  # so that frames do not end together
        self.bound = ANSWER_BOUND if self.answering else CHUNK_BOUND if cadence.hold else BOUND

    def far_end(self, scripts: Array, turns: Array | int) -> Array | None:
        return None if self.played is None else self.played[scripts, turns]

    def _rehearse(self, pipeline: Pipeline) -> tuple[list[list[Result]], list[Result]]:
        """Give each script's result for every packet, with no wait for answers, and its whole."""
        ids, paired = np.arange(self.count), self.played is not None
        with Hub(Chain(pipeline.stage_list, self.count, live=False), RATE, 1) as hub:
            streams = [hub.open(id, RATE, "mulaw", far_end=paired) for id in ids.tolist()]
            given: list[list[Result]] = [[] for _ in streams]
            for n in range(self.length):
                hub.feed_many(ids.tolist(), self.packets[:, n], far_end=self.far_end(ids, n))
                for own, stream in zip(given, streams, strict=True):
                    own.append(stream.run(b"", far_end=b"" if paired else None))
            return given, [
                joined([*own, x.finish()]) for own, x in zip(given, streams, strict=True)
            ]


def encoded(recording: Path, rate: int, encoding: str) -> Array:
    """Encode a recording, after some silence. The array has one item for each sample."""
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

    def within(self, bound: float) -> bool:
        return self.p99 < bound and not self.wrong


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _clocks(pid: int) -> Array:
    """Seconds of wall time, of that process's CPU, of our own, and of time that was stolen."""
    stolen = int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")
    return np.array([time.perf_counter(), cpu_seconds(pid), time.process_time(), stolen])


class CallLoad:
    """Calls that speak in real time through a client's array calls, with every result checked.

    Results are timed and checked in arrays, since that work shares the core that sends the audio.
    """

    tolerance = 0.0

    def __init__(self, client: Client, scripts: Scripts, calls: int) -> None:
        self.client, self.scripts, self.calls = client, scripts, calls
        self.streams: dict[int, RemoteStream] = {}
        # These packets go by before each call speaks. Chunks fall due in clumps, as real ones do.
        self.starts = np.random.default_rng(0).integers(scripts.spread, size=calls)
        self.started = time.perf_counter()
        self.missing = calls * len(scripts.completing)  # the frames that have no result yet
        self._expected = np.stack([_values(result) for result in scripts.expected])
        self._frames, self._checked = np.zeros((2, calls), np.int64)
        self._script = np.arange(calls) % scripts.count
        self._events: dict[Hashable, list[Event]] = {call: [] for call in range(calls)}
        self._wrong = np.zeros(calls, np.bool_)
        self._latencies: list[Array] = []  # in seconds
        self._answered = np.zeros(calls, np.int64)
        self._waits: list[float] = []  # the latencies of those answers
        self._ended = 0

    def open(self) -> None:
        for call in np.random.default_rng(0).permutation(self.calls).tolist():
            self.streams[call] = self.open_call(call)

    def open_call(self, call: int, wait: bool = True) -> RemoteStream:
        paired = self.scripts.played is not None
        return self.client.open(call, RATE, "mulaw", wait=wait, far_end=paired)

    def feed(self, calls: Array, packets: Array, far_end: Array | None) -> None:
        self.client.feed_many(calls.tolist(), packets, far_end=far_end)

    def poll(self, timeout: float) -> None:
        for batch in self.client.poll_batches(timeout):
            self.record(batch)

    def finish(self) -> None:
        for stream in self.streams.values():
            stream.finish(wait=False)
        while self._ended < len(self.streams):
            self.poll(_TICK)

    def run(self, pid: int) -> Trial:
        """Make the calls, and measure the server whose process this is."""
        self.open()
        gc.collect()
        gc.disable()
        try:
            before, self.started = _clocks(pid), time.perf_counter()
            deadline = self._talk()
            elapsed, theirs, ours, stolen = _clocks(pid) - before
            while (self.missing or self._unanswered()) and time.perf_counter() < deadline:
                self.poll(_TICK)
        finally:
            gc.enable()
        p50 = p99 = longest = math.inf
        if not (self.missing or self._unanswered()):
            latencies = np.array(self._waits) if self._waits else np.concatenate(self._latencies)
            p50, p99, longest = np.percentile(latencies, [50, 99, 100]) * 1000
            self.finish()
        peak = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
        usage = theirs / elapsed, ours / elapsed, stolen, int(peak) * 1024 / 1e6
        wrong = int(self._wrong.sum())
        return Trial(len(self.streams), p50, p99, longest, self.missing, wrong, *usage)

    def _unanswered(self) -> bool:
        asking, calls = self.scripts.asking, self.streams if self.scripts.answering else ()
        return any(self._answered[call] < len(asking[self._script[call]]) for call in calls)

    def _talk(self) -> float:
        """Send every packet when it is due, or give up. Returns until when to wait for the rest."""
        calls, scripts = self.calls, self.scripts
        sent, total = 0, (scripts.length + int(self.starts.max())) * calls
        while sent < total:
            now = time.perf_counter()
            due = min(int((now - self.started) / PERIOD * calls) + 1, total)
            if (due - sent) / calls * PERIOD > _HOPELESS:
                return now
            for first in range(sent, due, calls):
                turns, ids = np.divmod(np.arange(first, min(first + calls, due)), calls)
                turns -= self.starts[ids]
                talking = (turns >= 0) & (turns < scripts.length)
                said = self._script[ids[talking]], turns[talking]
                self.feed(ids[talking], scripts.packets[said], scripts.far_end(*said))
            sent = due
            while (left := now + _TICK - time.perf_counter()) > 0:
                self.poll(left)
            self.poll(0)
        return time.perf_counter() + max(_HOPELESS, 3 * scripts.bound / 1000)

    def record(self, batch: Batch) -> None:
        now, calls = time.perf_counter() - self.started, np.array(batch.ids)
        if self.missing:  # After that come only the frames that `finish` flushes.
            turns = self.scripts.completing[ragged.ramps(self._frames[calls], batch.frames)]
            delays = (self.starts[calls] + calls / self.calls).repeat(batch.frames)
            self._latencies.append(np.asarray(now - (turns + delays) * PERIOD, np.float32))
            self._frames[calls] += batch.frames
            self.missing -= len(turns)
        counts = batch.frames * batch.scores.shape[1] if batch.audio is None else batch.samples
        owners, places = calls.repeat(counts), ragged.ramps(self._checked[calls], counts)
        errors = abs(_values(batch) - self._expected[self._script[owners], places])
        self._wrong[owners[~(errors <= self.tolerance)]] = True
        self._checked[calls] += counts
        for call, events in cast(dict[int, list[Event]], batch.events).items():
            self._events[call] += events
            if self.scripts.answering:
                self._time_answers(call, events, now)
        for call in cast(dict[int, int], batch.ended):
            events, expected = self._events[call], self.scripts.expected[self._script[call]].events
            if self.scripts.answering:  # Answers fall among the other events when they are ready.
                events, expected = (sorted(x, key=_stage) for x in (events, expected))
            self._wrong[call] |= (
                self._checked[call] != self._expected.shape[1] or events != expected
            )
            self._ended += 1

    def _time_answers(self, call: int, events: list[Event], now: float) -> None:
        count = sum(event.stage in self.scripts.answering for event in events)
        turns = self.scripts.asking[self._script[call]][self._answered[call] :][:count]
        self._waits += [now - (x + self.starts[call] + call / self.calls) * PERIOD for x in turns]
        self._answered[call] += count


class SingleCallLoad(CallLoad):
    """The same calls, with a `feed` for each packet and a `Result` for each stream."""

    def feed(self, calls: Array, packets: Array, far_end: Array | None) -> None:
        each = packets.view(f"V{PACKET}").ravel().tolist()
        played = [None] * len(each) if far_end is None else far_end
        for call, packet, other in zip(calls.tolist(), each, played, strict=True):
            self.streams[call].feed(packet, far_end=other)

    def poll(self, timeout: float) -> None:
        if results := self.client.poll(timeout):
            self.record(Batch.of(results))


def _stage(event: Event) -> str:
    return event.stage or ""


def _values(results: Result | Batch) -> Array:
    return results.scores.ravel() if results.audio is None else results.audio
