"""The coordinator: a list of workers. It holds nothing that they cannot tell it again."""

import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import zmq

from voxloom.stream.errors import StreamError
from voxloom.stream.net import protocol
from voxloom.stream.net.addresses import Address, Port
from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import HEARTBEAT, Admit, Directory, List, Listing, Restarts
from voxloom.stream.net.sockets import Socket, Sockets, wait, waiting

MAX_WORKERS = 4096
_SILENCE = 5 * HEARTBEAT  # seconds after which a worker leaves the list
_SETTLING = 2.5 * HEARTBEAT  # seconds in which every worker finds a new coordinator
_QUEUE = 16  # messages to or from one peer
_SWEEP = HEARTBEAT / 2


class _ListedWorker(NamedTuple):
    peer: bytes  # its routing id
    heard: float
    listing: Listing


class Coordinator:
    def __init__(self, sockets: Sockets, address: Address, restarts: list[Restarts]) -> None:
        """The caller keeps `restarts` up to date."""
        self._sockets, self._restarts = sockets, restarts
        limits = {"sndhwm": _QUEUE, "rcvhwm": _QUEUE, "router_mandatory": True}
        self._front = sockets.listen_for(["clients", "subscribers"], zmq.ROUTER, address, **limits)
        self._back = sockets.listen_for(
            ["workers"], zmq.ROUTER, address.above(Port.WORKERS), **limits
        )
        self._workers: dict[str, _ListedWorker] = {}
        self._started = self._swept = time.monotonic()

    def directory(self, request: int = 0) -> Directory:
        """The workers that are serving. Any thread may ask."""
        workers = [member.listing for member in list(self._workers.values())]
        settled = time.monotonic() - self._started > _SETTLING
        return Directory(request, settled, workers, list(self._restarts))

    def run(self) -> None:
        poller = zmq.Poller()
        poller.register(self._front, zmq.POLLIN)
        poller.register(self._back, zmq.POLLIN)
        while True:
            wait(poller, _SWEEP)
            _answer(self._back, self._announced)
            if time.monotonic() > self._swept + _SWEEP:
                self._sweep()
            _answer(self._front, self._listed)

    def _sweep(self) -> None:
        """Remove the workers that have fallen silent, or whose connections have closed."""
        self._sockets.disconnect_removed()
        self._swept = time.monotonic()
        for address, member in list(self._workers.items()):
            if self._swept - member.heard > _SILENCE or not self._is_connected(member):
                del self._workers[address]
                log("worker lost", "warning", worker=address)

    def _is_connected(self, member: _ListedWorker) -> bool:
        """ZeroMQ tells of a closed connection only by refusing a message for it."""
        return _send(self._back, member.peer, protocol.encode(self._admission()))

    def _admission(self) -> Admit:
        return Admit(sorted(self._sockets.allowed("clients")))

    def _announced(self, peer: bytes, data: bytes) -> Admit:
        message, _ = protocol.decode(data, protocol.FROM_MEMBER)
        address = message.worker.address
        Address.parse(address)
        if message.serving:
            if address not in self._workers:
                if len(self._workers) >= MAX_WORKERS:
                    raise StreamError("full", f"there are {MAX_WORKERS} workers, the most")
                log("worker joined", worker=address, slots=message.worker.slots)
            self._workers[address] = _ListedWorker(peer, time.monotonic(), message.worker)
        elif self._workers.pop(address, None):
            log("worker left", worker=address)
        return self._admission()

    def _listed(self, peer: bytes, data: bytes) -> Directory:
        message, _ = protocol.decode(data, protocol.FROM_CLIENT)
        answer = self.directory(message.request)
        if not message.loads:
            answer.workers = [msgspec.structs.replace(x, load=None) for x in answer.workers]
            answer.restarts = []
        return answer


def _answer(socket: Socket, reply: Callable[[bytes, bytes], protocol.Message]) -> None:
    for peer, *parts in waiting(socket):
        try:
            answer = protocol.encode(reply(peer, protocol.only(parts)))
        except StreamError as error:
            answer = protocol.refusal(error)
        _send(socket, peer, answer)


def _send(socket: Socket, peer: bytes, message: bytes) -> bool:
    """Returns whether the peer is still there. The message is dropped if it does not read."""
    try:
        socket.send_multipart([peer, message], zmq.DONTWAIT)
    except zmq.ZMQError as error:
        return isinstance(error, zmq.Again)
    return True


def ask(sockets: Sockets, address: Address, timeout: float) -> Directory:
    """Ask a coordinator for its list, with each worker's load."""
    connection, poller = sockets.dial_server(zmq.DEALER, address), zmq.Poller()
    connection.watch(poller)
    deadline = time.monotonic() + timeout
    try:
        while (left := deadline - time.monotonic()) > 0:
            connection.send(protocol.encode(List(loads=True)))
            wait(poller, left)
            for parts in waiting(connection.socket):
                return directory(parts)
            if (failure := connection.poll_error()) and failure.code == "denied":
                raise failure
    finally:
        connection.close()
    raise silence(address, timeout)


def directory(parts: list[bytes]) -> Directory:
    """Read the answer to a `List`."""
    message, _ = protocol.decode(protocol.only(parts), protocol.FROM_COORDINATOR)
    if isinstance(message, protocol.Error):
        raise StreamError(message.code, message.message)
    if not isinstance(message, Directory):
        raise protocol.malformed("it is not a list of workers")
    return message


def silence(address: Address, seconds: float) -> StreamError:
    """The error for a coordinator that does not answer."""
    hint = "is `voxloom serve` running there, and with the same keys?"
    return StreamError("unreachable", f"no answer from {address} in {seconds:g} s: {hint}")
