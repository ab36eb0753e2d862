"""`python -m benchmarks gateway --burst`: three times the calls that a gateway holds, at once."""

import gc
import math
import os
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import click
import numpy as np

from benchmarks.callers import PATIENCE, PROTOCOLS, Callers, dial, request
from benchmarks.gateway import gateway
from benchmarks.peers.plain_server import MODEL
from voxloom.engine.system import open_files
from voxloom.stream import Pipeline
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.subscriber import Subscriber
from voxloom.stream.net.sockets import Sockets
from voxloom.tools.bench import trials
from voxloom.tools.bench.load import PERIOD, Scripts, Trial
from voxloom.tools.output.table import print_table

_BOUND = 100.0  # milliseconds at the 99th percentile
_OVERLOAD = 3
_SHARE = 0.5  # of a core for the gateway, so that it fills before the callers' core does
_RIVAL = f"""
import os, time
parent, period = os.getppid(), 0.0005
while os.getppid() == parent:
    began = time.perf_counter()
    while time.perf_counter() < began + {1 - _SHARE} * period:
        pass
    time.sleep({_SHARE} * period - 0.00005)  # Linux adds 50 microseconds to a sleep.
"""
_MOST = 10_000  # calls
_PHASES = 10  # rounds of sending for each packet
_TRIAL = 3.0  # seconds of each try of the search
_HEADINGS = ["path", "holds", "offered", "admitted", "refused", "last answer s", "p50 ms", "p99 ms"]
_HEADINGS += ["p99 until then", "max ms", "wrong", "load's CPU"]


def run(capacity: int | None, paths: list[str], seconds: float, runs: int, speech: Path) -> None:
    """Without a `capacity`, it is searched for, with calls that all connect before they speak."""
    open_files(_MOST + 256)
    pipeline, rows, held = Pipeline.load(MODEL), list[tuple[object, ...]](), 0
    short, scripts = Scripts(pipeline, speech, _TRIAL), Scripts(pipeline, speech, seconds)
    with trials.served(MODEL, _MOST) as (server, _), gateway(server) as (http, pid), _slowed(pid):
        for path in paths:
            attempt = partial(_trial, pipeline, short, server, http, path)
            if not (most := capacity or getattr(trials.most(attempt, 300, _BOUND), "calls", 0)):
                raise click.ClickException("the gateway holds no calls")
            for _ in range(runs):
                with _following(server) as subscriber, ExitStack() as lines:
                    burst = _Burst(pipeline, scripts, path)
                    burst.dial(http, _OVERLOAD * most, lines)
                    began = np.array([time.perf_counter(), time.process_time()])
                    burst.talk(subscriber)
                    elapsed, busy = [time.perf_counter(), time.process_time()] - began
                    wrong = burst.hang_up(subscriber)
                wrong += _OVERLOAD * most - burst.admitted - burst.refused
                p50, p99, longest = _percentiles(burst.latencies)
                early = _percentiles(burst.latencies[: burst.early_events])[1]
                held += bool(p99 < _BOUND and not early >= _BOUND and not wrong)
                counts = (f"{x:,}" for x in (most, _OVERLOAD * most, burst.admitted, burst.refused))
                times = (f"{x:.1f}" for x in (burst.last_answer, p50, p99, early, longest))
                rows.append((path, *counts, *times, wrong, f"{busy / elapsed:.0%}"))
    print_table([_HEADINGS, *rows], "<>")
    click.echo(f"With {_SHARE:.0%} of a core, calls were on time in {held} of {len(rows)} runs.")
    if held < len(rows):
        sys.exit(1)


def _trial(
    pipeline: Pipeline, scripts: Scripts, server: Address, http: Address, path: str, calls: int
) -> Trial:
    with _following(server) as subscriber, ExitStack() as lines:
        dialled = [lines.enter_context(dial(http, path)) for _ in range(calls)]
        load = Callers(pipeline, scripts, dialled, path)
        load.talk(subscriber)
        wrong = load.hang_up(subscriber)
    return trials.shown(path, Trial(calls, *_percentiles(load.latencies), 0, wrong, 0, 0, 0, 0))


def _percentiles(latencies: list[float]) -> tuple[float, float, float]:
    median, high, longest = 1000 * np.percentile(latencies or [math.nan], [50, 99, 100])
    return median, high, longest


@contextmanager
def _following(server: Address) -> Iterator[Subscriber]:
    with trials.one_core(), Sockets() as sockets:
        subscriber = Subscriber(sockets, server)
        subscriber.confirm(PATIENCE)
        yield subscriber


@contextmanager
def _slowed(pid: int) -> Iterator[None]:
    """Leave a process only the gaps in a rival's work. They are short, so its core seems slower."""
    for thread in Path(f"/proc/{pid}/task").iterdir():
        os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    with trials.other_core():
        rival = subprocess.Popen([sys.executable, "-c", _RIVAL])
    with rival:
        try:
            yield
        finally:
            rival.kill()


class _Burst(Callers):
    """Each call speaks from the moment that its handshake is answered, as Twilio's do."""

    def __init__(self, pipeline: Pipeline, scripts: Scripts, path: str) -> None:
        super().__init__(pipeline, scripts, [], path)
        self._path, self._waiting = path, selectors.DefaultSelector()
        self._firsts: list[int] = []  # for each call, the round of its first packet
        self.admitted = self.refused = 0
        self.last_answer, self.early_events = 0.0, 0  # its time, and the events before it

    def dial(self, address: Address, calls: int, lines: ExitStack) -> None:
        """No connect waits, since the system's backlog may be shorter than the burst."""
        lines.enter_context(self._waiting)
        for _ in range(calls):
            line = lines.enter_context(socket.socket())
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            line.setblocking(False)
            line.connect_ex((address.host, address.port))
            self._waiting.register(line, selectors.EVENT_WRITE, line)
        self._request = request(address, self._path)

    def talk(self, subscriber: Subscriber) -> None:
        length, step, done = self._scripts.length, PERIOD / _PHASES, 0
        gc.collect()
        gc.disable()
        self._started = time.perf_counter()
        try:
            while (self._waiting.get_map() and done * step < PATIENCE) or (
                self._firsts and done < self._firsts[-1] + (length + 1) * _PHASES
            ):
                for key, _ in self._waiting.select(0):
                    if key.events == selectors.EVENT_READ:
                        self._take_answer(key.data, done)
                    else:
                        key.data.sendall(self._request)
                        self._waiting.modify(key.data, selectors.EVENT_READ, key.data)
                for number in range(done, done := int(self._now() / step) + 1):
                    for call in range(number % _PHASES, self.admitted, _PHASES):
                        if 0 <= (turn := (number - self._firsts[call]) // _PHASES) < length:
                            self._lines[call].sendall(self._messages[call % len(self._turns)][turn])
                self._listen(subscriber, step)
        finally:
            gc.enable()

    def _take_answer(self, line: socket.socket, next_round: int) -> None:
        self._waiting.unregister(line)
        line.setblocking(True)
        answer, call = line.recv(4096), self.admitted
        self.last_answer, self.early_events = self._now(), len(self.latencies)
        if not answer.startswith(b"HTTP/1.1 101"):
            self.refused += answer.startswith(b"HTTP/1.1 503") and b"has no time" in answer
            return line.close()
        line.sendall(PROTOCOLS[self._path][0](str(call)))
        self._lines.append(line)
        self._events.append([])
        self._firsts.append(next_round + (call - next_round) % _PHASES)
        self.admitted, self._open = call + 1, self._open + 1

    def _now(self) -> float:
        return time.perf_counter() - self._started

    def _first_due(self, call: int) -> float:
        return self._firsts[call] / _PHASES
