"""A gateway process: its ports, what it knows of the server, and how it stops."""

import asyncio
import gc
import os
import signal
import time
from collections.abc import Awaitable, Callable
from functools import partial

from voxloom.stream.errors import StreamError
from voxloom.stream.extras import needing
from voxloom.stream.gateways.audiosocket import AudioSocket
from voxloom.stream.gateways.connections import TICK, Connections, Protocol, TcpConnection
from voxloom.stream.gateways.native import Native
from voxloom.stream.gateways.sessions import Sessions
from voxloom.stream.gateways.settings import GatewaySettings
from voxloom.stream.gateways.twilio import Twilio
from voxloom.stream.gateways.vosk import Vosk
from voxloom.stream.gateways.wyoming import Wyoming
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.asynchronous import AsyncClient
from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import HEARTBEAT, Listing
from voxloom.stream.resources import open_files

FAREWELL = 5.0  # seconds for the last results of the calls that a drain cuts short
_SPARE_FILES = 256  # descriptors, for the server's workers and for requests


class Gateway:
    def __init__(self, settings: GatewaySettings, connect: Callable[..., AsyncClient]) -> None:
        """`connect` takes the arguments of a client that follow its address."""
        self._settings, self._connect = settings, connect
        self._sessions = Sessions(connect)
        self._sessions.default = settings.model
        self._connections = Connections(_room(settings.max_connections), settings.peer_timeout)
        self._workers: list[Listing] = []
        self._trouble: StreamError | None = None  # with the server
        self._hurry = False

    def run(self, ready: Callable[[], None]) -> bool:
        """Serve until SIGTERM or Ctrl-C. Returns whether every stream gave its last results."""
        if not self._settings.http:  # which alone needs the extra
            return asyncio.run(self._serve(ready))
        with needing("gateway"):
            import uvloop  # under hundreds of calls, it takes a third off the slowest answers
        return uvloop.run(self._serve(ready))

    async def _serve(self, ready: Callable[[], None]) -> bool:
        stop, sessions = asyncio.Event(), self._sessions

        def on_signal(number: int) -> None:
            self._hurry = stop.is_set() or number == signal.SIGINT
            stop.set()

        async with sessions, self._connect(connect_timeout=2 * HEARTBEAT) as watcher:
            await self._look(watcher)
            if self._trouble and self._trouble.code == "denied":
                raise self._trouble
            if sessions.offers:
                sessions.offer()
            servers = await self._listen()
            sessions.spawn(self._watch(watcher))
            sessions.spawn(self._connections.watch())
            for number in signal.SIGTERM, signal.SIGINT:
                asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
            gc.freeze()  # or a full collection would walk every module, with all calls waiting
            ready()
            await stop.wait()
            whole = await self._drain()
            for server in servers:
                server.close()
            return whole

    async def _listen(self) -> list[asyncio.Server]:
        settings, sessions, servers = self._settings, self._sessions, []
        if settings.http:
            with needing("gateway"):
                from voxloom.stream.gateways.routes import Routes
            paths: dict[str, Protocol] = {
                "/stream": partial(Native, sessions),
                "/twilio": partial(Twilio, sessions, return_audio=settings.return_audio),
                "/vosk": partial(Vosk, sessions, rate=settings.vosk_rate),
            }
            routes = Routes(self._connections, settings.access, paths, self._status, self._obstacle)
            servers.append(
                await _bound(settings.http, routes.listen(settings.http, settings.tls()))
            )
        plain: list[tuple[Address | None, Protocol]] = [
            (settings.wyoming, partial(Wyoming, sessions, languages=settings.languages)),
            (
                settings.audiosocket,
                partial(AudioSocket, sessions, return_audio=settings.return_audio),
            ),
        ]
        for address, protocol in plain:
            if address:
                accept = partial(TcpConnection, self._connections, protocol)
                listening = asyncio.get_running_loop().create_server(
                    accept, address.host, address.port, backlog=self._connections.most
                )
                servers.append(await _bound(address, listening))
        return servers

    async def _watch(self, watcher: AsyncClient) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT / 2 if self._workers else TICK)
            await self._look(watcher)

    async def _look(self, watcher: AsyncClient) -> None:
        try:
            self._workers, trouble = await watcher.status(), None
        except StreamError as error:
            self._workers, trouble = [], error
            if not self._trouble:
                log("server lost", "warning", code=error.code, cause=str(error))
        self._trouble = trouble
        # A model is never forgotten: a call for one whose workers are restarting waits for them.
        offers = {offer.name: offer for offer in self._sessions.offers}
        offers |= {offer.name: offer for worker in self._workers for offer in worker.models}
        default = self._settings.model
        self._sessions.offers = sorted(offers.values(), key=lambda offer: offer.name != default)

    def _obstacle(self) -> StreamError | None:
        if refusal := self._connections.refusal() or self._trouble:
            return refusal
        if not self._workers:
            return StreamError("unavailable", "the server has no workers")
        model = self._settings.model or self._sessions.offers[0].name
        if not any(worker.free > 0 and worker.has_time(model) for worker in self._workers):
            return StreamError("full", f"no worker has room for a call of {model}")
        return None

    def _status(self) -> object:
        counts = {"connections": len(self._connections)}
        return counts | {"models": self._sessions.offers, "workers": self._workers}

    async def _drain(self) -> bool:
        """Refuse new calls, let the others go on for a while, and then finish them."""
        connections = self._connections
        connections.draining = True
        log("draining", connections=len(connections))
        await _until(
            lambda: self._hurry or not any(each.handler.live for each in connections),
            self._settings.drain_timeout,
        )
        for connection in list(connections):
            if not connection.handler.leaving:  # or it has sent all, and is not cut short
                connection.handler.leave(connections.refusal())
        await _until(lambda: not connections, FAREWELL)
        lost = [session.id for each in connections for session in each.handler.live]
        if lost:
            log("streams abandoned", "error", count=len(lost), ids=lost[:100])
        return not lost


async def _until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(TICK / 5)


async def _bound(address: Address, listening: Awaitable[asyncio.Server]) -> asyncio.Server:
    try:
        return await listening
    except OSError as error:
        number = error.errno or 0  # asyncio's own text repeats the address
        cause = os.strerror(number) if number > 0 else error.strerror or error
        raise StreamError(
            "address", f"cannot listen on {address.host}:{address.port}: {cause}"
        ) from None


def _room(wanted: int) -> int:
    """How many connections this process can have."""
    files = open_files(4 * wanted + _SPARE_FILES)  # some are not counted until they have spoken
    room = min(wanted, max(files - _SPARE_FILES, files // 2))
    if room < wanted:
        log("few files", "warning", connections=room, advice="raise `ulimit -n`")
    return room
