"""A socket that binds, and that can shut out a peer whose key is no longer listed."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace

import zmq

from voxloom.stream.errors import StreamError
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.authenticator import Authenticator
from voxloom.stream.net.keys import Keys, secure
from voxloom.stream.net.logs import log

_CURVE_OVERHEAD = 33  # bytes that encryption adds to a message before its size is checked
_FREEING = 5.0  # seconds that ZeroMQ's thread may take to let go of a port


class Listener:
    def __init__(
        self,
        socket: zmq.Socket[bytes],
        address: Address,
        allowed: Callable[[], Collection[str]],
        authenticator: Authenticator,
    ) -> None:
        self.socket, self.address = socket, address
        self.keys: Keys | None = None
        self._allowed, self._authenticator = allowed, authenticator
        self._limit, self._endpoint = int(socket.maxmsgsize), ""
        self._let_in: set[str] = set()  # the keys that it has let in

    @property
    def outdated(self) -> bool:
        """Whether a key that it has let in has since been taken off its list."""
        return not self._let_in.copy() <= set(self._allowed())

    def bind(self, keys: Keys | None, patience: float = 0) -> None:
        self.keys, self._let_in, deadline = keys, set(), time.monotonic() + patience
        secure(self.socket, keys)
        if keys:
            self._authenticator.guard(self.socket, self._admits)
        if self._limit > 0:
            self.socket.maxmsgsize = self._limit + _CURVE_OVERHEAD * bool(keys)
        while True:
            try:
                self.socket.bind(str(self.address))
                break
            except zmq.ZMQError as error:
                if time.monotonic() >= deadline:
                    cause = f"cannot listen on {self.address}: {zmq.strerror(error.errno or 0)}"
                    raise StreamError("address", cause) from None
                time.sleep(0.001)
        self._endpoint = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.address = replace(self.address, port=Address.parse(self._endpoint).port)

    def rebind(self, keys: Keys | None) -> None:
        """Make every peer show its key again, since ZeroMQ cannot close just one connection."""
        log("keys changed", socket=str(self.address))
        self.socket.unbind(self._endpoint)
        self.bind(keys, _FREEING)

    def _admits(self, key: str) -> bool:
        """The authenticator's thread asks this about each new connection."""
        if listed := key in self._allowed():
            self._let_in.add(key)
        else:
            log("key refused", "warning", socket=str(self.address), key=key)
        return listed
