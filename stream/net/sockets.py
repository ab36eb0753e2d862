"""Where every socket is made, so that none escapes the rule: loopback, keys or `insecure`."""

import math
import os
import socket
import struct
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any, Self

import zmq

from voxloom.engine.storage import home
from voxloom.stream.errors import StreamError
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.authenticator import Authenticator
from voxloom.stream.net.keys import Keys, UserKeys, secure, user_keys
from voxloom.stream.net.listener import Listener
from voxloom.stream.net.protocol import HEARTBEAT, MAX_MESSAGE

Socket = zmq.Socket[bytes]
Credentials = str | os.PathLike[str] | Keys  # a folder from `voxloom keys`, or keys already read
_Choices = Callable[[], list[Keys | None]]  # gives the keys to connect with, in the order to try

_DENIED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_LOST = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
_ACCEPTED, _HUNG_UP = zmq.EVENT_HANDSHAKE_SUCCEEDED, zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_NO_WAIT = int(zmq.DONTWAIT)


def guard(address: Address, secured: bool, insecure: bool) -> None:
    """Refuse plain traffic beyond this host, unless the user has allowed it."""
    if not (address.loopback or secured or insecure):
        raise StreamError(
            "insecure",
            f"{address} is not a loopback address: give keys (see `voxloom keys`), "
            "or allow plain traffic with --insecure (insecure=True in Python)",
        )


class Sockets:
    """A ZeroMQ context and one party's keys."""

    def __init__(self, keys: Credentials | None = None, insecure: bool = False) -> None:
        self.keys = keys if keys is None or isinstance(keys, Keys) else Keys(keys)
        self._insecure = insecure
        self._context = zmq.Context()
        self._listeners: list[Listener] = []
        self._connections: list[Connection] = []
        self._authenticator = Authenticator(self._context)

    def listen(
        self, kind: int, address: Address, allowed: Callable[[], Collection[str]], **options: Any
    ) -> Listener:
        """Bind. With keys, only a peer whose key is `allowed` at the time can connect."""
        made = self._make(kind, address, {"maxmsgsize": MAX_MESSAGE} | options)
        listener = Listener(made, address, allowed, self._authenticator)
        self._listeners.append(listener)
        listener.bind(self.keys)
        return listener

    def listen_for(self, roles: list[str], kind: int, address: Address, **options: Any) -> Socket:
        """Bind for those on the allow-lists of our own folder."""
        return self.listen(kind, address, lambda: self.allowed(*roles), **options).socket

    def outdated(self) -> list[Listener]:
        """The listeners that have let in a key which has since been removed. Any thread may ask."""
        return [listener for listener in self._listeners if listener.outdated]

    def disconnect_removed(self) -> None:
        for listener in self.outdated():
            listener.rebind(self.keys)

    def allowed(self, *roles: str) -> set[str]:
        return {key for role in roles for key in self.keys.allowed(role)} if self.keys else set()

    def dial(
        self, kind: int, address: Address, key: str | None = None, **options: Any
    ) -> "Connection":
        """Connect to the holder of `key`, or else to the server that our keys name."""
        keys = self.keys or (user_keys() if key else None)
        return self._dial(self._make(kind, address, options), address, lambda: [keys], key)

    def dial_server(self, kind: int, address: Address, **options: Any) -> "Connection":
        """Connect to a server's port. With no keys, we have our user's to try if it refuses us."""

        def choices() -> list[Keys | None]:
            return [self.keys] if self.keys else [None, user_keys()]

        return self._dial(self._make(kind, address, options), address, choices, None)

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
        # Listeners close first, since without the authenticator they would let any key in.
        for listener in self._listeners:
            listener.socket.close()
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
        return made

    def _dial(
        self, made: Socket, address: Address, choices: _Choices, key: str | None
    ) -> "Connection":
        connection = Connection(made, address, choices, key)
        self._connections = [x for x in self._connections if not x.socket.closed] + [connection]
        return connection


class Connection:
    """A socket that connects, and a monitor that tells what becomes of the connection."""

    def __init__(self, made: Socket, address: Address, choices: _Choices, key: str | None) -> None:
        """`key` is the public key of the other end, unless that is the server's."""
        self.socket, self.address, self._choices, self._key = made, address, choices, key
        self.monitor: Socket = made.get_monitor_socket(_DENIED | _LOST | _ACCEPTED | _HUNG_UP)
        self._ever_accepted = False  # whereas `accepted` is about the present `keys`
        self._retry = math.inf  # when to start again, after all the choices were refused
        self._refused: list[Keys | None] = []  # since it was last accepted
        try:
            self._connect(choices()[0])
        except zmq.ZMQError as error:
            self.close()
            raise StreamError("address", f"cannot connect to {address}: {error}") from None

    def send(self, message: bytes) -> None:
        """Send without waiting. A connection too dead to take a message is found by its silence."""
        if time.monotonic() > self._retry:  # ZeroMQ itself gives up after a refusal.
            self._reconnect(self._choices()[0])
        with suppress(zmq.Again):
            self.socket.send(message, _NO_WAIT)

    def poll_error(self) -> StreamError | None:
        """The worst that has happened to the connection since the last call, if anything has."""
        events = [struct.unpack_from("=H", parts[0])[0] for parts in waiting(self.monitor)]
        denied = False
        for event in events:
            if event == _ACCEPTED:
                self.accepted = self._ever_accepted = True
                self._hang_ups, self._retry = 0, math.inf
                self._refused.clear()
            self._hang_ups += event == _HUNG_UP
            denied |= bool(event & _DENIED)
        # A server whose keys do not fit ours just hangs up, as one that is dying does once.
        if (denied or self._hang_ups >= 3) and not self._try_other_keys():
            self._retry = min(self._retry, time.monotonic() + HEARTBEAT)
            self._refused.clear()
            if denied or not self._ever_accepted:
                return self._denial()
        lost = any(event != _ACCEPTED for event in events)
        return StreamError("unreachable", f"lost {self.address}") if lost else None

    def _try_other_keys(self) -> bool:
        self._refused.append(self.keys)
        others = [x for x in self._choices() if x not in self._refused]
        if others:
            self._reconnect(others[0])
        return bool(others)

    def _denial(self) -> StreamError:
        cause = "the key is not on its list, or is for another server, or the server has no keys"
        if self.keys is None or isinstance(self.keys, UserKeys):
            cause = (
                "we have no keys for it. If it has a token, which opens only its gateway, run as "
                f"its user and set VOXLOOM_HOME to its own (ours is {home()}). "
                "If it has --keys, give --keys a folder that `voxloom keys` made"
            )
        return StreamError("denied", f"{self.address} refused the connection: {cause}")

    def _reconnect(self, keys: Keys | None) -> None:
        with suppress(zmq.ZMQError):  # A refusal may have ended it already.
            self.socket.disconnect(str(self.address))
        self._retry = math.inf
        self._connect(keys)

    def _connect(self, keys: Keys | None) -> None:
        self.keys, self.accepted, self._hang_ups = keys, False, 0
        secure(self.socket, keys)
        if keys:
            self.socket.curve_serverkey = (self._key or keys.server).encode()
        self.socket.connect(str(self.address))

    def watch(self, poller: zmq.Poller, flags: int = zmq.POLLIN) -> None:
        poller.register(self.socket, flags)
        poller.register(self.monitor, flags)

    def close(self, linger: float = 0) -> None:
        if not self.socket.closed:
            self.socket.disable_monitor()  # Otherwise ZeroMQ's thread could wait on it for ever.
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
        while frame.more:  # Asking the frame is several times quicker than `recv_multipart`.
            frame = source.recv(copy=False)
            parts.append(frame.bytes)
        yield parts


def wait(poller: zmq.Poller, seconds: float) -> dict[Any, int]:
    return dict(poller.poll(math.ceil(max(seconds, 0) * 1000)))


class Waker:
    """Wakes a poller from another thread or a signal handler."""

    def __init__(self, poller: zmq.Poller) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self.descriptor = self._reader.fileno()
        poller.register(self.descriptor, zmq.POLLIN)

    def wake(self) -> None:
        with suppress(OSError):  # It has been woken already, or has been closed.
            self._writer.send(b"!")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            self._reader.recv(4096)

    def close(self) -> None:
        self._writer.close()
        self._reader.close()
