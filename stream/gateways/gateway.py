"""A gateway process: its ports, and how it starts and stops."""

import asyncio
import gc
import signal
import socket
import time
from collections.abc import Callable, Mapping
from functools import partial

from voxloom.engine import system
from voxloom.stream.errors import StreamError
from voxloom.stream.extras import needing
from voxloom.stream.gateways.audiosocket import AudioSocket
from voxloom.stream.gateways.connections import TICK, Connections
from voxloom.stream.gateways.discovery import announce
from voxloom.stream.gateways.listeners import Adopt, accept, bind
from voxloom.stream.gateways.scoreboard import Scoreboard
from voxloom.stream.gateways.sessions import ClientPool
from voxloom.stream.gateways.settings import PROCESS_CONNECTIONS, GatewaySettings
from voxloom.stream.gateways.wyoming import Wyoming
from voxloom.stream.net.client.asynchronous import AsyncClient
from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import HEARTBEAT
from voxloom.stream.processes import handling_stops

_FINISH_TIMEOUT = 5.0  # seconds for the last results of the calls that a drain cuts short
_ABORT_TIMEOUT = 1.0  # seconds to tell the peers whose streams did not end in that time
_SPARE_FILES = 256  # descriptors, for the server's workers and for requests


class Gateway:
    def __init__(
        self,
        settings: GatewaySettings,
        connect: Callable[..., AsyncClient],
        listeners: Mapping[str, list[socket.socket]] | None = None,
        board: Scoreboard | None = None,
    ) -> None:
        """`connect` takes the arguments of a client that follow its address.

        Gateways behind the same ports are given their sockets by protocol, and their scoreboard.
        """
        board, total = board or Scoreboard(), settings.max_connections
        self._settings, self._listeners = settings, listeners or {}
        self.pool = ClientPool(connect, settings.model, board)
        limit = _capacity(total or PROCESS_CONNECTIONS)
        self.connections = Connections(limit, settings.peer_timeout, board, total)
        self._hurry = False  # whether to stop without waiting for calls to end

    def run(self, ready: Callable[[], None]) -> bool:
        """Serve until SIGTERM or Ctrl-C. Returns whether every stream gave its last results."""
        if not self._settings.http or system.WINDOWS:  # uvloop is an extra, and not for Windows.
            return asyncio.run(self._serve(ready))
        with needing("gateway"):
            import uvloop  # Under hundreds of calls, it takes a third off the slowest answers.
        return uvloop.run(self._serve(ready))

    def listen(self) -> None:
        """Accept connections for as long as the pool is open."""
        for name, address in self._settings.ports().items():
            adopt, listeners = self._adopter(name), self._listeners.get(name) or bind(address)
            for listener in listeners:
                self.pool.spawn(accept(listener, self.connections, adopt))
            if name == "wyoming" and not self.connections.board.number:
                self.pool.spawn(announce(listeners, self.pool.inventory))

    def _adopter(self, protocol: str) -> Adopt:
        settings, pool, peers = self._settings, self.pool, self.connections
        if protocol == "wyoming":
            return partial(peers.adopt, partial(Wyoming, pool, languages=settings.languages))
        if protocol == "audiosocket":
            handler = partial(AudioSocket, pool, return_audio=settings.return_audio)
            return partial(peers.adopt, handler)
        with needing("gateway"):
            from voxloom.stream.gateways.http import HttpServer
            from voxloom.stream.gateways.routes import Routes
        return partial(HttpServer(peers, Routes(settings, pool, peers).route).adopt, settings.tls())

    async def _serve(self, ready: Callable[[], None]) -> bool:
        stop, pool, inventory = asyncio.Event(), self.pool, self.pool.inventory
        loop = asyncio.get_running_loop()

        def on_signal(number: int) -> None:
            self._hurry = stop.is_set() or number == signal.SIGINT
            stop.set()

        async with pool, pool.connect(connect_timeout=2 * HEARTBEAT) as client:
            await inventory.refresh(client)
            if inventory.error and inventory.error.code == "denied":
                raise inventory.error
            if inventory.offers:
                inventory.offer()  # This raises if the default model is not served.
            self.listen()
            pool.spawn(self._watch_server(client))
            pool.spawn(self.connections.watch())
            gc.freeze()  # A full collection would walk every module, with all calls waiting.
            with handling_stops(lambda number: loop.call_soon_threadsafe(on_signal, number)):
                ready()
                await stop.wait()
                return await self._drain()

    async def _watch_server(self, client: AsyncClient) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT / 2 if self.pool.inventory.workers else TICK)
            await self.pool.inventory.refresh(client)

    async def _drain(self) -> bool:
        """Refuse new calls, let the others go on for a while, and then finish them."""
        connections = self.connections
        connections.draining, stopping = True, StreamError("draining", "the gateway is stopping")
        connections.board.report(connections.state)
        log("draining", connections=len(connections))
        await _until(lambda: self._hurry or not self._stream_ids(), self._settings.drain_timeout)
        for connection in list(connections):
            if not connection.handler.closing:  # One that has sent everything is not cut short.
                connection.handler.close(stopping)
        await _until(lambda: not connections, _FINISH_TIMEOUT)
        if lost := self._stream_ids():
            log("streams abandoned", "error", count=len(lost), ids=lost[:100])
            # Through a proxy, a bare close could pass for the end of a whole answer.
            for connection in list(connections):
                connection.handler.abort(stopping)
            await _until(lambda: not connections, _ABORT_TIMEOUT)
        return not lost

    def _stream_ids(self) -> list[str]:
        return [session.id for each in self.connections for session in each.handler.sessions]


async def _until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(TICK / 5)


def _capacity(wanted: int) -> int:
    """How many connections this process can have."""
    # Some connections are not counted until they have spoken.
    files = system.open_files(4 * wanted + _SPARE_FILES)
    capacity = min(wanted, max(files - _SPARE_FILES, files // 2))
    if capacity < wanted:
        log("few files", "warning", connections=capacity, advice="raise `ulimit -n`")
    return capacity
