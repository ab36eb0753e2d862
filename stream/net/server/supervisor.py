"""Keeps a server's processes running, and takes them along when it ends."""

import json
import selectors
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import msgspec

from voxloom.stream.errors import ManifestError, StreamError
from voxloom.stream.net.logs import log
from voxloom.stream.net.server import roles
from voxloom.stream.processes import GRACE, Subprocess

_LONGEST_PAUSE = 30.0  # seconds before a restart; a child that lived this long restarts at once


class Child(Subprocess):
    def __init__(self, role: roles.Role) -> None:
        self.role = role
        self.pause = 0.0
        self.pipelines: list[str] = []  # their names, once it is ready
        super().__init__(roles.__name__)

    def start(self) -> None:
        super().start()
        self.tell(json.dumps(msgspec.to_builtins(self.role)))
        self.started = time.monotonic()
        log("process started", process=self.role.name, child=self.process.pid)

    def hear(self) -> Exception | None:
        """None once it is ready. Otherwise it has ended, and this is why."""
        line = self.voice.readline().strip()
        if line.startswith(roles.READY):
            self.pipelines = json.loads(line.removeprefix(roles.READY))
            return None
        status = self.reap()
        if not line:
            return StreamError("start", f"the {self.role.name} ended with status {status}")
        manifest, cause = json.loads(line)
        return ManifestError(cause) if manifest else StreamError("start", cause)


class Supervisor:
    def __init__(self) -> None:
        self.children: list[Child] = []

    def start(self, group: Sequence[roles.Role]) -> None:
        """Start these together, and wait until all are ready."""
        known = len(self.children)
        self.children.extend(Child(role) for role in group)
        for child in self.children[known:]:
            if cause := child.hear():
                raise cause

    def run(self) -> None:
        """Restart whatever ends, ever more slowly if it keeps ending. Never returns."""
        restarts: dict[Child, float] = {}
        with selectors.DefaultSelector() as selector:
            for child in self.children:
                selector.register(child.voice, selectors.EVENT_READ, child)
            while True:
                timeout = min(restarts.values()) - time.monotonic() if restarts else None
                for key, _ in selector.select(timeout):
                    child = key.data
                    selector.unregister(child.voice)
                    if cause := child.hear():
                        log("process ended", "error", child=child.process.pid, cause=str(cause))
                        if time.monotonic() - child.started > _LONGEST_PAUSE:
                            child.pause = 0
                        restarts[child] = time.monotonic() + child.pause
                        child.pause = min(max(2 * child.pause, 0.1), _LONGEST_PAUSE)
                    else:
                        selector.register(child.voice, selectors.EVENT_READ, child)
                for child in [each for each, due in restarts.items() if due <= time.monotonic()]:
                    del restarts[child]
                    child.start()
                    selector.register(child.voice, selectors.EVENT_READ, child)

    def close(self) -> None:
        """Gateways drain first, and workers go next, so that all last words are passed on."""
        for child in self.children:
            if isinstance(child.role, roles.GatewayRole):
                child.process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(child.role.settings.drain_timeout + GRACE)
        workers = [child for child in self.children if isinstance(child.role, roles.WorkerRole)]
        for group in (workers, self.children):
            for child in group:
                child.dismiss()
            for child in group:
                child.reap()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
