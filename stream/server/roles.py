"""The kinds of server process, each as its settings and a `run`.

Run as a module, this is a supervisor's child. It reads its role as a line of JSON, and answers with
a `StartReport`. It also writes an empty line every second, as its heartbeat.
"""

import json
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from voxloom.engine import system
from voxloom.engine.errors import ModelError
from voxloom.stream.errors import ManifestError, StreamError, collecting
from voxloom.stream.gateways.scoreboard import Scoreboard
from voxloom.stream.gateways.settings import GatewaySettings
from voxloom.stream.net import logs, metrics
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.arguments import hide_arguments
from voxloom.stream.net.coordinator import Coordinator
from voxloom.stream.net.keys import UserKeys
from voxloom.stream.net.protocol import HEARTBEAT, Restarts
from voxloom.stream.net.proxy import Proxy
from voxloom.stream.net.sockets import Sockets
from voxloom.stream.net.worker.loop import Worker
from voxloom.stream.net.worker.service import Limits
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.processes import join_parent

Ready = Callable[[Address, list[str]], None]  # is told where a process is, and its pipelines' names


class StartReport(NamedTuple):
    """What a child says once it is ready, or has found that it cannot start."""

    pipelines: list[str]
    error: str | None = None
    bad_manifest: bool = False


class Role(msgspec.Struct, kw_only=True, tag=lambda name: name.removesuffix("Role").lower()):
    server: Address
    keys: str | None = None
    secret: str | None = None  # the user's own key, which stands in for a folder of them
    insecure: bool = False
    log_level: str = "info"

    @property
    def name(self) -> str:
        return str(self.__struct_config__.tag)

    def descriptors(self) -> tuple[list[int], list[int]]:
        """Those of the files and of the sockets that its process shares with the supervisor."""
        return [], []

    def lent_to(self, child: int) -> "Role":
        """The role as it is sent to the process with this id."""
        return self

    def run(self, ready: Ready) -> None:
        logs.to_standard_error(self.name, self.log_level)
        with Sockets(UserKeys(self.secret) if self.secret else self.keys, self.insecure) as sockets:
            self._serve(sockets, ready)

    def _serve(self, sockets: Sockets, ready: Ready) -> None:
        raise NotImplementedError


class CoordinatorRole(Role, kw_only=True):
    metrics: Address | None = None
    token: str | None = None  # that readers of the metrics must give
    restarts: list[Restarts] = []  # A supervisor sends the new list after each change.

    def _serve(self, sockets: Sockets, ready: Ready) -> None:
        coordinator = Coordinator(sockets, self.server, self.restarts)
        if self.metrics:
            metrics.serve(self.metrics, coordinator.directory, self.token)
        ready(self.server, [])
        coordinator.run()


class ProxyRole(Role, kw_only=True):
    def _serve(self, sockets: Sockets, ready: Ready) -> None:
        proxy = Proxy(sockets, self.server)
        ready(self.server, [])
        proxy.run()


class WorkerRole(Role, kw_only=True):
    models: list[str]
    bind: Address
    advertise: str | None = None
    settings: dict[str, Any] = {}
    limits: Limits = Limits()

    def _serve(self, sockets: Sockets, ready: Ready) -> None:
        with collecting(warnings := list[str]()):
            pipelines = [Pipeline.load(model, self.settings) for model in self.models]
        for text in warnings:
            logs.log("model warning", "warning", text=text)
        worker = Worker(sockets, pipelines, self.limits, self.server, self.bind, self.advertise)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: worker.stop())
        worker.run(lambda: ready(worker.address, [each.name for each in pipelines]))


class GatewayRole(Role, kw_only=True):
    settings: GatewaySettings
    listeners: dict[str, list[int]] = {}  # descriptors by protocol; without them, it binds its own
    scoreboard: int | None = None  # a descriptor
    number: int = 0  # of its row there
    loans: tuple[int, dict[str, list[str]]] | None = None  # by which a child takes those two

    def descriptors(self) -> tuple[list[int], list[int]]:
        files = [] if self.scoreboard is None else [self.scoreboard]
        return files, [descriptor for each in self.listeners.values() for descriptor in each]

    def lent_to(self, child: int) -> Role:
        if self.scoreboard is None:
            return self
        sockets = {
            name: [system.lend_socket(descriptor, child) for descriptor in descriptors]
            for name, descriptors in self.listeners.items()
        }
        return msgspec.structs.replace(self, loans=(system.lend_file(self.scoreboard), sockets))

    def _serve(self, sockets: Sockets, ready: Ready) -> None:
        from voxloom.stream.gateways.gateway import Gateway  # The others start without asyncio.
        from voxloom.stream.net.client.asynchronous import AsyncClient

        access = self.settings.access
        hide_arguments(access.token, access.twilio_secret)
        connect = partial(AsyncClient, str(self.server), keys=sockets.keys, insecure=self.insecure)
        listeners, board = None, None
        if self.loans:
            file, loans = self.loans
            listeners = {name: [*map(system.borrow_socket, each)] for name, each in loans.items()}
            board = Scoreboard(system.borrow_file(file), self.number)
        gateway = Gateway(self.settings, connect, listeners, board)
        if not gateway.run(lambda: ready(self.server, [])):
            sys.exit(1)


def _child() -> None:
    hear, say = join_parent()
    role = msgspec.convert(
        json.loads(hear()), CoordinatorRole | ProxyRole | WorkerRole | GatewayRole
    )

    def beat() -> None:
        with suppress(OSError):  # The parent has gone.
            while True:
                say("")
                time.sleep(HEARTBEAT)

    def follow(restarts: list[Restarts]) -> None:
        while True:
            restarts[:] = msgspec.json.decode(hear(), type=list[Restarts])

    threading.Thread(target=beat, daemon=True).start()
    if isinstance(role, CoordinatorRole):
        threading.Thread(target=follow, args=[role.restarts], daemon=True).start()
    try:
        role.run(lambda _, names: say(json.dumps(StartReport(names))))
    except (ManifestError, ModelError, OSError, StreamError) as error:
        say(json.dumps(StartReport([], str(error), isinstance(error, ManifestError))))
        sys.exit(1)


if __name__ == "__main__":
    _child()
