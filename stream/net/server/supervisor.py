"""Keeps a server's processes running, and takes them along when it ends."""

import json
import os
import selectors
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import msgspec

from voxloom.stream.errors import ManifestError, StreamError
from voxloom.stream.net.logs import log
from voxloom.stream.net.server import roles

_LONGEST_PAUSE = 30.0  # seconds before a restart; a child that lived this long restarts at once


class Child:
    def __init__(self, role: roles.Role) -> None:
        self.role = role
        self.pause = 0.0
        self.pipelines: list[str] = []  # their names, once it is ready
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", roles.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
            start_new_session=True,  # Ctrl-C is for the supervisor, which stops children in order
        )
        assert self.process.stdin
        assert self.process.stdout
        self.lifeline, self.voice = self.process.stdin, self.process.stdout
        with suppress(BrokenPipeError):  # its death is seen on `voice`
            self.lifeline.write(json.dumps(msgspec.to_builtins(self.role)).encode() + b"\n")
        self.started = time.monotonic()
        log("process started", process=self.role.name, child=self.process.pid)

    def hear(self) -> Exception | None:
        """None once it is ready. Otherwise it has ended, and this is why."""
        line = self.voice.readline().decode().strip()
        if line.startswith(roles.READY):
            self.pipelines = json.loads(line.removeprefix(roles.READY))
            return None
        status = self.reap()
        if not line:
            return StreamError("start", f"the {self.role.name} ended with status {status}")
        manifest, cause = json.loads(line)
        return ManifestError(cause) if manifest else StreamError("start", cause)

    def reap(self) -> int:
        self.lifeline.close()
        try:
            self.process.wait(roles.GRACE)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self.voice.close()
        return self.process.wait()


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
        """Workers go first, so that their last words are passed on."""
        workers = [child for child in self.children if isinstance(child.role, roles.WorkerRole)]
        for group in (workers, self.children):
            for child in group:
                child.lifeline.close()
            for child in group:
                child.reap()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
