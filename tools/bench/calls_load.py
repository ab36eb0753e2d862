"""Telephone calls in real time, to load a server with: 8 kHz mu-law in 20 ms packets."""

import gc
import time
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import Pipeline, Result
from voxloom.stream.audio.encodings import ENCODINGS, as_int16
from voxloom.stream.audio.given import opened
from voxloom.stream.audio.resample import Resampler
from voxloom.stream.results import joined

RATE, PACKET, PERIOD = 8000, 160, 0.02
_SCRIPTS = 13  # different calls, so that a result that went to the wrong one is seen
_CYCLE = 8  # packets: calls start over so many, so that their frames do not end together
_TICK = 0.004  # seconds between rounds of sending
_HOPELESS = 2.0  # seconds of delay at which a run is given up


class Server(Protocol):
    """What the load needs of a hub."""

    def open(self, id: int, rate: int, encoding: str) -> Any: ...
    def poll(self, timeout: float) -> Mapping[Hashable, Result]: ...


class Scripts:
    """What the calls say, and what a pipeline makes of it."""

    def __init__(self, pipeline: Pipeline, recording: Path, seconds: float) -> None:
        self.length = max(round(seconds / PERIOD), 1)  # packets
        codes = encoded(recording, RATE, "mulaw")
        sounds = [
            np.resize(np.roll(codes, n * len(codes) // _SCRIPTS), (self.length, PACKET))
            for n in range(_SCRIPTS)
        ]
        self.packets = [[packet.tobytes() for packet in sound] for sound in sounds]
        decode = ENCODINGS["mulaw"].decode
        self.expected = [pipeline.score(decode(sound.tobytes()), RATE) for sound in sounds]
        with pipeline.hub(slots=1) as hub:
            stream, counts = hub.open(0, RATE, "mulaw"), []
            for packet in self.packets[0]:
                stream.feed(packet)
                counts.append(sum(len(result.scores) for result in hub.poll().values()))
        self.completing = np.arange(self.length).repeat(counts)  # each frame's last packet


def encoded(recording: Path, rate: int, encoding: str) -> Array:
    """A recording, after some silence, with an item a sample."""
    with opened(recording, None, None) as (_, blocks, own):
        samples = np.concatenate([np.zeros(RATE, np.float32), *blocks])
        if own != rate:
            one = np.zeros(1, np.int64)
            samples = Resampler(own, rate).push(one, samples, one + len(samples), one == 0)[0]
    if (width := ENCODINGS[encoding].width) > 1:
        return as_int16(samples) if width == 2 else samples
    levels = ENCODINGS[encoding].decode(bytes(range(256)))
    order = np.argsort(levels)
    borders = (levels[order][1:] + levels[order][:-1]) / 2
    return np.asarray(order[borders.searchsorted(samples)], np.uint8)


@dataclass(frozen=True)
class Outcome:
    latencies: Array  # seconds, from when each frame's last packet was due to its result
    lost: int  # frames
    wrong: int  # calls
    server_busy: float  # shares of their cores
    load_busy: float


def run(
    server: Server, scripts: Scripts, calls: int, exact: bool, server_time: Callable[[], float]
) -> Outcome:
    """Unless `exact`, only the first calls' scores are checked, and only to 1e-3."""
    streams = [server.open(call, RATE, "mulaw") for call in range(calls)]
    ledger = _Ledger(scripts, calls, exact)
    # In the order in which their packets fall due: how to feed each, what, and from which round.
    lines = [
        (stream.feed, scripts.packets[call % _SCRIPTS], call % _CYCLE)
        for call, stream in enumerate(streams)
    ]
    gc.collect()
    gc.disable()
    try:
        started, before = time.perf_counter(), np.array([server_time(), time.process_time()])
        whole = _talk(server, lines, scripts.length, ledger, started)
        busy = ([server_time(), time.process_time()] - before) / (time.perf_counter() - started)
        deadline = time.perf_counter() + _HOPELESS
        while whole and ledger.frames < calls * len(scripts.completing):
            if time.perf_counter() > deadline:
                break
            ledger.record(server.poll(_TICK))
    finally:
        gc.enable()
    latencies = ledger.latencies(started)
    lost = calls * len(scripts.completing) - len(latencies)
    if exact and not lost:
        for stream in streams:
            stream.finish(wait=False)
        while ledger.ended < calls:
            ledger.record(server.poll(_TICK))
    return Outcome(latencies, lost, 0 if lost else ledger.wrong(), *busy)


def _talk(
    server: Server,
    lines: Sequence[tuple[Callable[[bytes], None], list[bytes], int]],
    length: int,
    ledger: "_Ledger",
    started: float,
) -> bool:
    """Send every packet when it is due. False if that was given up."""
    calls, sent = len(lines), 0
    total = (length + _CYCLE - 1) * calls
    while sent < total:
        now = time.perf_counter()
        due = min(int((now - started) / PERIOD * calls) + 1, total)
        if (due - sent) / calls * PERIOD > _HOPELESS:
            return False
        while sent < due:
            turn, first = divmod(sent, calls)
            for feed, packets, delay in lines[first : first + due - sent]:
                if 0 <= turn - delay < length:
                    feed(packets[turn - delay])
            sent = min(due, (turn + 1) * calls)
        ledger.record(server.poll(max(now + _TICK - time.perf_counter(), 0)))
    return True


class _Ledger:
    """When results came, and their checksums. It is light, since it shares the load's core."""

    def __init__(self, scripts: Scripts, calls: int, exact: bool) -> None:
        self._scripts, self._calls = scripts, calls
        self.frames = self.ended = 0
        self._arrivals: list[tuple[float, Array]] = []  # a time, and the call of each frame
        self._sums = [0] * calls
        self._events: list[list[object]] = [[] for _ in range(calls)]
        self._kept: dict[Hashable, list[Result]] = {}
        if not exact:
            self._kept = {call: [] for call in range(min(calls, _SCRIPTS))}

    def record(self, news: Mapping[Any, Result]) -> None:
        if not news:
            return
        now, sums, counts = time.perf_counter(), self._sums, []
        for call, result in news.items():
            counts.append(len(result.scores))
            sums[call] = zlib.crc32(_payload(result), sums[call])
            if result.events or result.final:
                self._events[call] += result.events
                self.ended += result.final
        for call in self._kept.keys() & news.keys():
            self._kept[call].append(news[call])
        self._arrivals.append((now, np.array(list(news), np.int32).repeat(counts)))
        self.frames += sum(counts)

    def latencies(self, started: float) -> Array:
        seen, parts = np.zeros(self._calls, np.int64), [np.empty(0)]
        for now, calls in self._arrivals:
            firsts = np.flatnonzero(np.diff(calls, prepend=-1))
            frames = seen[calls] + np.arange(len(calls))
            frames -= firsts.repeat(np.diff(firsts, append=len(calls)))
            np.add.at(seen, calls, 1)
            turns = self._scripts.completing[frames] + calls % _CYCLE + calls / self._calls
            parts.append(now - started - turns * PERIOD)
        return np.concatenate(parts)

    def wrong(self) -> int:
        expected = self._scripts.expected
        if self._kept:
            got = [joined(parts).scores for parts in self._kept.values()]
            pairs = zip(got, expected, strict=False)
            return sum(not np.allclose(x, y.scores[: len(x)], atol=1e-3) for x, y in pairs)
        right = [(zlib.crc32(_payload(result)), result.events) for result in expected]
        given = enumerate(zip(self._sums, self._events, strict=True))
        return sum(each != right[call % _SCRIPTS] for call, each in given)


def _payload(result: Result) -> Any:
    return result.scores if result.audio is None else result.audio
