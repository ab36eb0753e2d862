"""Where every socket is made, so that none escapes the rule: loopback, keys or `insecure`."""

import math
import os
import socket
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, Self

import zmq

from voxloom.stream.errors import StreamError
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.keys import Keys
from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import MAX_MESSAGE

Socket = zmq.Socket[bytes]
Folder = str | os.PathLike[str]

_DENIED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_LOST = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
_ADMITTED, _HUNG_UP = zmq.EVENT_HANDSHAKE_SUCCEEDED, zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_CURVE_OVERHEAD = 33  # bytes that encryption adds to a message before its size is checked
_NO_WAIT = int(zmq.DONTWAIT)


def guard(address: Address, secured: bool, insecure: bool) -> None:
    if not (address.loopback or secured or insecure):
        raise StreamError(
            "insecure",
            f"{address} is not a loopback address: give keys (see `voxloom keys`), "
            "or allow plain traffic with --insecure (insecure=True in Python)",
        )


class Sockets:
    """A ZeroMQ context and one party's keys."""

    def __init__(self, keys: Folder | None = None, insecure: bool = False) -> None:
        self.keys = None if keys is None else Keys(keys)
        self._insecure = insecure
        self._context = zmq.Context()
        self._listeners: list[Socket] = []
        self._connections: list[Connection] = []
        self._authenticator: Any = None

    def listen(
        self, kind: int, address: Address, admitted: Callable[[], Collection[str]], **options: Any
    ) -> Socket:
        """Bind. With keys, only a peer whose key is `admitted` at the time can connect."""
        limit = MAX_MESSAGE + _CURVE_OVERHEAD * (self.keys is not None)
        made = self._make(kind, address, {"maxmsgsize": limit} | options)
        self._listeners.append(made)
        if self.keys:
            made.zap_domain = self._admit(address, admitted)
            made.curve_server = True
        try:
            made.bind(str(address))
        except zmq.ZMQError as error:
            cause = os.strerror(error.errno or 0)
            raise StreamError("address", f"cannot listen on {address}: {cause}") from None
        return made

    def listen_for(self, roles: list[str], kind: int, address: Address, **options: Any) -> Socket:
        """Bind for those on the allow-lists of our own folder."""
        return self.listen(kind, address, lambda: self.admitted(*roles), **options)

    def admitted(self, *roles: str) -> set[str]:
        return {key for role in roles for key in self.keys.admitted(role)} if self.keys else set()

    def dial(
        self, kind: int, address: Address, key: str | None = None, **options: Any
    ) -> "Connection":
        """Connect to the server, or to the holder of `key`."""
        made = self._make(kind, address, options)
        connection = Connection(made, address)
        self._connections = [x for x in self._connections if not x.socket.closed] + [connection]
        try:
            if self.keys:
                made.curve_serverkey = (key or self.keys.server).encode()
            made.connect(str(address))
        except zmq.ZMQError as error:
            connection.close()
            raise StreamError("address", f"cannot connect to {address}: {error}") from None
        return connection

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        for listener in self._listeners:  # first: with no authenticator, it would admit any key
            listener.close()
        if self._authenticator:
            self._authenticator.stop()
        self._context.term()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _make(self, kind: int, address: Address, options: dict[str, Any]) -> Socket:
        guard(address, self.keys is not None, self._insecure)
        made: Socket = self._context.socket(kind)
        # Keep-alive finds peers that vanished. ZeroMQ's own heartbeats can abort the process.
        defaults = {"linger": 0, "ipv6": address.ipv6, "tcp_keepalive": 1, "tcp_keepalive_idle": 10}
        for name, value in (defaults | {"tcp_keepalive_intvl": 2} | options).items():
            setattr(made, name, value)
        if self.keys:
            made.curve_publickey = self.keys.public.encode()
            made.curve_secretkey = self.keys.secret.encode()
        return made

    def _admit(self, address: Address, admitted: Callable[[], Collection[str]]) -> bytes:
        if self._authenticator is None:
            from zmq.auth.thread import ThreadAuthenticator  # slow to import

            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.start()
        domain = str(len(self._authenticator.credentials_providers))
        self._authenticator.configure_curve_callback(domain, _KeyCheck(address, admitted))
        return domain.encode()


class _KeyCheck:
    def __init__(self, address: Address, admitted: Callable[[], Collection[str]]) -> None:
        self._address, self._admitted = address, admitted

    def callback(self, domain: str, key: bytes) -> bool:
        listed = key.decode() in self._admitted()
        if not listed:
            log("key refused", "warning", socket=str(self._address), key=key.decode())
        return listed


class Connection:
    """A socket that connects, and a monitor that tells what becomes of the connection."""

    def __init__(self, made: Socket, address: Address) -> None:
        self.socket, self.address = made, address
        self.monitor: Socket = made.get_monitor_socket(_DENIED | _LOST | _ADMITTED | _HUNG_UP)
        self._admitted, self._hang_ups = False, 0

    def send(self, message: bytes) -> None:
        """Never waits. A connection too dead to take a message is found by its silence."""
        with suppress(zmq.Again):
            self.socket.send(message, _NO_WAIT)

    def trouble(self) -> StreamError | None:
        """The worst that has happened since the last call."""
        events = [struct.unpack_from("=H", parts[0])[0] for parts in waiting(self.monitor)]
        self._admitted |= _ADMITTED in events
        self._hang_ups += events.count(_HUNG_UP)
        # A server whose keys do not fit ours just hangs up, as one that is dying does once.
        if any(x & _DENIED for x in events) or (self._hang_ups >= 3 and not self._admitted):
            cause = "the key is not on its list, or is for another server, or one side has no keys"
            return StreamError("denied", f"{self.address} refused the connection: {cause}")
        lost = any(event != _ADMITTED for event in events)
        return StreamError("unreachable", f"lost {self.address}") if lost else None

    def watch(self, poller: zmq.Poller, flags: int = zmq.POLLIN) -> None:
        poller.register(self.socket, flags)
        poller.register(self.monitor, flags)

    def close(self, linger: float = 0) -> None:
        if not self.socket.closed:
            self.socket.disable_monitor()  # or ZeroMQ's thread could wait on it for ever
            self.monitor.close(0)
            self.socket.close(round(linger * 1000))


def waiting(source: Socket, most: int = 1000) -> Iterator[list[bytes]]:
    """The messages that have come, but not so many that a flood keeps the caller from its work."""
    for _ in range(most):
        try:
            frame = source.recv(_NO_WAIT, copy=False)
        except zmq.Again:
            return
        parts = [frame.bytes]
        while frame.more:  # asking the frame is several times quicker than `recv_multipart`
            frame = source.recv(copy=False)
            parts.append(frame.bytes)
        yield parts


def wait(poller: zmq.Poller, seconds: float) -> dict[Any, int]:
    return dict(poller.poll(math.ceil(max(seconds, 0) * 1000)))


class Bell:
    """Wakes a poller from another thread or a signal handler."""

    def __init__(self, poller: zmq.Poller) -> None:
        self._heard, self._rung = socket.socketpair()
        self._heard.setblocking(False)
        self._rung.setblocking(False)
        self.descriptor = self._heard.fileno()
        poller.register(self.descriptor, zmq.POLLIN)

    def ring(self) -> None:
        with suppress(OSError):  # it is ringing already, or nobody is left to hear
            self._rung.send(b"!")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            self._heard.recv(4096)

    def close(self) -> None:
        self._rung.close()
        self._heard.close()
