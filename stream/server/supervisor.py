"""Keeps a server's processes running, and takes them along when it ends."""

import json
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Self

import msgspec

from voxloom.stream.errors import ManifestError, StreamError
from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import HEARTBEAT, Restarts
from voxloom.stream.processes import Subprocess, wait_for_any
from voxloom.stream.server import roles

FROZEN = 8.0  # seconds without a heartbeat, after which a child is killed
_FROZEN_AT_START = 120.0  # A library that reads a model may keep Python's lock for long.
_LONGEST_PAUSE = 30.0  # seconds before a restart
_STEADY = 30.0  # seconds that a child must serve, for its earlier ends to be forgotten
_DRAIN_POLL = 0.05  # seconds between looks at a gateway that drains
_FAILING = 3  # ends in a row, from which a child is reported


class Child(Subprocess):
    def __init__(self, role: roles.Role, name: str) -> None:
        self.role, self.name = role, name
        self.ends = self.streak = 0  # how often it has ended, in all and in a row
        self.cause, self.status = "", 0  # why it last ended, and with what exit status
        super().__init__(roles.__name__, *role.descriptors())

    def start(self) -> None:
        super().start()
        with suppress(OSError):  # It may have died already, which its output will show.
            self.tell(json.dumps(msgspec.to_builtins(self.role.lent_to(self.process.pid))))
        self.report = roles.StartReport([])
        self.ready: float | None = None  # since when
        self.due: float | None = None  # when it will start again, if it has ended
        self.silence, self._frozen = 0.0, False
        log("process started", process=self.role.name, child=self.process.pid)

    def read(self, now: float) -> bool:
        """Read what it has written. Returns whether it still runs."""
        lines, self.silence = [self.lines.popleft() for _ in range(len(self.lines))], 0.0
        for line in filter(str.strip, lines):
            self.report = roles.StartReport(*json.loads(line))
            if self.report.error is None:
                self.ready = now
        if not all(lines):
            self.status = self.reap()
            end = "froze, and was killed" if self._frozen else f"ended with status {self.status}"
            self.cause = self.report.error or f"the {self.role.name} {end}"
        return all(lines)

    def note_silence(self, seconds: float) -> None:
        """Count these seconds without a heartbeat, and kill it if there have been too many."""
        self.silence += seconds
        if self.silence > (FROZEN if self.ready else _FROZEN_AT_START) and not self._frozen:
            log("process frozen", "error", process=self.role.name, child=self.process.pid)
            self._frozen = True
            self.process.kill()


class Supervisor:
    def __init__(self) -> None:
        self.children: list[Child] = []
        self.shared = ExitStack()  # It closes what gateways inherit, as they begin to drain.
        self._listened = time.monotonic()

    def add(self, role: roles.Role) -> None:
        """Start a process, without waiting for it."""
        number = 1 + sum(child.role.name == role.name for child in self.children)
        self.children.append(Child(role, f"{role.name} {number}"))

    def remove(self, child: Child) -> None:
        """Stop a process for good."""
        self.children.remove(child)
        child.reap()

    def start(self, group: Sequence[roles.Role]) -> None:
        """Start these together, and wait until all are ready. Earlier children are kept running."""
        known = len(self.children)
        for role in group:
            self.add(role)
        while starting := [child for child in self.children[known:] if not child.ready]:
            # The first in order is the one reported, whichever failed first.
            if (first := starting[0]).due == math.inf:
                if first.report.bad_manifest:
                    raise ManifestError(first.cause)
                raise StreamError("start", first.cause)
            self.supervise(HEARTBEAT, never_restart=starting)

    def supervise(self, timeout: float, never_restart: Sequence[Child] = ()) -> list[Child]:
        """Restart whatever ends or freezes, ever more slowly if it keeps on. Returns what ended."""
        dues = [child.due - time.monotonic() for child in self.children if child.due is not None]
        ended = self._listen(min([timeout, *dues]))
        for child in ended:
            if child in never_restart:
                child.due = math.inf
            else:
                self._schedule_restart(child)
        now = time.monotonic()
        for child in self.children:
            if child.due is not None and now >= child.due:
                child.start()
            elif child.streak and child.ready and now > child.ready + _STEADY:
                child.streak = 0
                self._report()
        return ended

    def _listen(self, timeout: float) -> list[Child]:
        """Wait for any child to write. Returns those that have ended."""
        running = [child for child in self.children if child.due is None]
        readable = wait_for_any(running, timeout)
        # A pause of our own, or of the whole machine, is not held against them.
        now = time.monotonic()
        elapsed, self._listened = min(now - self._listened, 2 * HEARTBEAT), now
        for child in running:
            if child not in readable:
                child.note_silence(elapsed)
        return [child for child in readable if not child.read(now)]

    def _schedule_restart(self, child: Child) -> None:
        pause = min(0.1 * 2 ** min(child.streak, 20), _LONGEST_PAUSE) if child.streak else 0
        child.ends, child.streak = child.ends + 1, child.streak + 1
        child.ready, child.due = None, time.monotonic() + pause
        log("process ended", "error", child=child.process.pid, cause=child.cause)
        if child.streak >= _FAILING:
            log(
                "process keeps ending", "error", process=child.name, times=child.streak, pause=pause
            )
        self._report()

    def _report(self) -> None:
        """Tell the coordinator of the restarts, for `status` and the metrics."""
        restarts = [
            Restarts(child.name, child.ends, child.streak >= _FAILING, child.cause[:500])
            for child in self.children
            if child.ends
        ]
        for child in self.children:
            if isinstance(child.role, roles.CoordinatorRole):
                child.role.restarts = restarts
                # Writing to a frozen coordinator could block.
                if child.due is None and child.silence < 2 * HEARTBEAT:
                    child.tell(msgspec.json.encode(restarts).decode())

    def close(self) -> None:
        """Gateways drain first, and workers go next, so that their last messages get through."""
        self._drain()
        workers = [child for child in self.children if isinstance(child.role, roles.WorkerRole)]
        _stop(workers)
        _stop(self.children)

    def _drain(self) -> None:
        """Let the gateways' calls finish. A worker that ends meanwhile is still replaced."""
        gateways, seconds = list[Child](), 0.0
        for child in list(self.children):
            if isinstance(child.role, roles.GatewayRole):
                self.children.remove(child)
                child.terminate()
                gateways.append(child)
                seconds = child.role.settings.drain_timeout
        self.shared.close()
        deadline = time.monotonic() + seconds
        with suppress(KeyboardInterrupt, SystemExit):  # A second signal ends the wait.
            while any(x.process.poll() is None for x in gateways) and time.monotonic() < deadline:
                self.supervise(_DRAIN_POLL)
        _stop(gateways)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _stop(children: Sequence[Child]) -> None:
    for child in children:
        child.dismiss()
    for child in children:
        child.reap()
