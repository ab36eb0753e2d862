"""Keeps a server's processes running, and takes them along when it ends."""

import json
import math
import os
import selectors
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import msgspec

from voxloom.stream.errors import ManifestError, StreamError
from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import HEARTBEAT, Restarts
from voxloom.stream.processes import Subprocess
from voxloom.stream.server import roles

FROZEN = 8.0  # seconds without a sign of life, after which a child is killed
_FROZEN_AT_START = 120.0  # a library that reads a model may keep Python's lock for long
_LONGEST_PAUSE = 30.0  # seconds before a restart
_STEADY = 30.0  # seconds that a child must serve, for its earlier ends to be forgiven
_GLANCE = 0.05  # seconds between looks at a gateway that drains
_FAILING = 3  # ends in a row, from which it is reported


class Child(Subprocess):
    def __init__(self, role: roles.Role, name: str) -> None:
        self.role, self.name = role, name
        self.pipelines: list[str] = []  # their names, once it is ready
        self.ends = self.streak = 0  # in all, and in a row
        self.cause, self.status = "", 0  # of the last
        super().__init__(roles.__name__)

    def start(self) -> None:
        super().start()
        self.tell(json.dumps(msgspec.to_builtins(self.role)))
        self.ready: float | None = None  # since when
        self.due: float | None = None  # when it will start again, if it has ended
        self.silence, self._frozen, self._unread, self._complaint = 0.0, False, b"", ""
        log("process started", process=self.role.name, child=self.process.pid)

    def hear(self, now: float) -> Exception | None:
        """Read what it has said. If it has ended, returns why."""
        data, self.silence = os.read(self.voice.fileno(), 1 << 16), 0.0
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in map(bytes.decode, filter(None, lines)):
            if line.startswith(roles.READY):
                self.ready, self.pipelines = now, json.loads(line.removeprefix(roles.READY))
            else:
                self._complaint = line
        if data:
            return None
        self.status = self.reap()
        if not self._complaint:
            end = "froze, and was killed" if self._frozen else f"ended with status {self.status}"
            return StreamError("start", f"the {self.role.name} {end}")
        manifest, cause = json.loads(self._complaint)
        return ManifestError(cause) if manifest else StreamError("start", cause)

    def miss(self, seconds: float) -> None:
        """It has said nothing for so much longer."""
        self.silence += seconds
        if self.silence > (FROZEN if self.ready else _FROZEN_AT_START) and not self._frozen:
            log("process frozen", "error", process=self.role.name, child=self.process.pid)
            self._frozen = True
            self.process.kill()


class Supervisor:
    def __init__(self) -> None:
        self.children: list[Child] = []
        self._tended = time.monotonic()

    def start(self, group: Sequence[roles.Role]) -> None:
        """Start these together, and wait until all are ready."""
        known, failed = len(self.children), dict[Child, Exception]()
        for role in group:
            number = 1 + sum(child.role.name == role.name for child in self.children)
            self.children.append(Child(role, f"{role.name} {number}"))
        while starting := [child for child in self.children[known:] if not child.ready]:
            if starting[0] in failed:  # the first in order, whichever was the first to say so
                raise failed[starting[0]]
            for child, cause in self._listen(HEARTBEAT):
                if child in starting:
                    failed[child], child.due = cause, math.inf
                else:
                    self._mourn(child, cause)
            self._revive()  # a worker is never ready without its coordinator

    def tend(self, timeout: float) -> list[Child]:
        """Restart whatever ends or freezes, ever more slowly if it keeps on. Returns what ended."""
        dues = [child.due - time.monotonic() for child in self.children if child.due is not None]
        ended = self._listen(min([timeout, *dues]))
        for child, cause in ended:
            self._mourn(child, cause)
        self._revive()
        return [child for child, _ in ended]

    def _revive(self) -> None:
        now = time.monotonic()
        for child in self.children:
            if child.due is not None and now >= child.due:
                child.start()
            elif child.streak and child.ready and now > child.ready + _STEADY:
                child.streak = 0
                self._report()

    def _listen(self, timeout: float) -> list[tuple[Child, Exception]]:
        running = [child for child in self.children if child.due is None]
        with selectors.DefaultSelector() as selector:
            for child in running:
                selector.register(child.voice, selectors.EVENT_READ, child)
            speaking = [key.data for key, _ in selector.select(timeout)]
        # A pause of our own, or of the whole machine, is not held against them.
        now = time.monotonic()
        elapsed, self._tended = min(now - self._tended, 2 * HEARTBEAT), now
        for child in running:
            if child not in speaking:
                child.miss(elapsed)
        return [(child, cause) for child in speaking if (cause := child.hear(now))]

    def _mourn(self, child: Child, cause: Exception) -> None:
        pause = min(0.1 * 2 ** min(child.streak, 20), _LONGEST_PAUSE) if child.streak else 0
        child.ends, child.streak, child.cause = child.ends + 1, child.streak + 1, str(cause)
        child.ready, child.due = None, time.monotonic() + pause
        log("process ended", "error", child=child.process.pid, cause=child.cause)
        if child.streak >= _FAILING:
            log(
                "process keeps ending", "error", process=child.name, times=child.streak, pause=pause
            )
        self._report()

    def _report(self) -> None:
        """Tell the coordinator, for `status` and the metrics."""
        restarts = [
            Restarts(child.name, child.ends, child.streak >= _FAILING, child.cause[:500])
            for child in self.children
            if child.ends
        ]
        for child in self.children:
            if isinstance(child.role, roles.CoordinatorRole):
                child.role.restarts = restarts
                if child.due is None and child.silence < 2 * HEARTBEAT:  # or we might block
                    child.tell(msgspec.json.encode(restarts).decode())

    def close(self) -> None:
        """Gateways drain first, and workers go next, so that all last words are passed on."""
        for child in list(self.children):
            if isinstance(child.role, roles.GatewayRole):
                self._drain(child, child.role.settings.drain_timeout)
        workers = [child for child in self.children if isinstance(child.role, roles.WorkerRole)]
        for group in (workers, self.children):
            for child in group:
                child.dismiss()
            for child in group:
                child.reap()

    def _drain(self, gateway: Child, seconds: float) -> None:
        """Its calls go on for a while, so a worker that ends meanwhile is still replaced."""
        self.children.remove(gateway)
        gateway.process.terminate()
        deadline = time.monotonic() + seconds
        with suppress(KeyboardInterrupt, SystemExit):  # a second signal, which means at once
            while gateway.process.poll() is None and time.monotonic() < deadline:
                self.tend(_GLANCE)
        gateway.reap()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
