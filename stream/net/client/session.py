"""A client's session with one worker, which all its streams there share."""

import secrets

import zmq

from voxloom.stream.net import protocol
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.stream_state import StreamState
from voxloom.stream.net.sockets import Sockets


class Session:
    def __init__(self, number: int, sockets: Sockets, worker: protocol.Listing, now: float) -> None:
        self.number, self.worker = number, worker.address
        # A connection that came back might have lost messages, so each has a session of its own.
        # Credit bounds what is queued, in both directions.
        self.connection = sockets.dial(
            *(zmq.DEALER, Address.parse(worker.address), worker.key),
            routing_id=secrets.token_hex(16).encode(),
            reconnect_ivl=-1,
            sndhwm=0,
        )
        self.streams: dict[int, StreamState] = {}  # by epoch
        self.pinged = now
        self.unanswered: float | None = now  # since when the worker has owed us a sign of life
        self.send(protocol.Hello(["saved", "behind"]))

    def send(self, message: protocol.Message) -> None:
        self.connection.send(protocol.encode(message))
