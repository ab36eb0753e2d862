"""A gateway's WebSocket on a pair of sockets, read and checked only when the test says so."""

import socket
import time
from contextlib import suppress
from unittest import mock

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.protocol import OPEN
from websockets.uri import parse_uri

from voxloom.stream.gateways import connections
from voxloom.stream.gateways.fast_path import FastPath
from voxloom.stream.gateways.requests import Request
from voxloom.stream.gateways.websocket import WebSocket

HANDSHAKE = {
    "connection": "Upgrade",
    "upgrade": "websocket",
    "sec-websocket-key": "A" * 22 + "==",
    "sec-websocket-version": "13",
}


def framed(message, opcode=None, final=True):
    """A client's frame, as the `websockets` package writes it."""
    if opcode is None:
        opcode = Opcode.TEXT if isinstance(message, str) else Opcode.BINARY
    payload = message.encode() if isinstance(message, str) else message
    return Frame(opcode, payload, final).serialize(mask=True)


class Wire:
    """It is the connection's transport, and its peer."""

    def __init__(self, make_handler, headers=HANDSHAKE):
        self._ours, self._theirs = socket.socketpair()
        self._ours.setblocking(False)
        self.written, self.reading, self.closed = [], True, False
        peers = connections.Connections(100, 60)
        self.connection = WebSocket(peers, make_handler, FastPath())
        self.connection.accept(self, Request("GET", "/", headers), {}, b"")

    def send(self, data):
        self._theirs.sendall(data)
        self.connection.handler.pool.poller.read()
        with suppress(BlockingIOError):
            while self.reading and not self.closed:
                self.connection.buffer_updated(self._ours.recv_into(self.connection.get_buffer(-1)))

    def send_and_vanish(self, data):
        """A write finds the peer gone before these bytes have been read."""
        self._theirs.sendall(data)
        self._theirs.close()
        self.closed = True

    def check(self):
        """Treat it as one of many."""
        with mock.patch.object(connections, "_POLLED_FROM", 1):
            self.connection.check(time.monotonic())

    def frames(self):
        """What has been sent back after the handshake, as the `websockets` package reads it."""
        client = ClientProtocol(parse_uri("ws://localhost"), state=OPEN)
        client.receive_data(b"".join(self.written[1:]))
        assert client.parser_exc is None
        return client.events_received()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.closed = True
        self.connection.connection_lost(None)
        self._ours.close()
        self._theirs.close()

    def get_extra_info(self, name):
        return self._ours if name == "socket" else None

    def set_protocol(self, protocol):
        pass

    set_write_buffer_limits = set_protocol

    def get_write_buffer_size(self):
        return 0

    def write(self, data):
        self.written.append(data)

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True

    def close(self):
        self.closed = True

    abort = close

    def is_closing(self):
        return self.closed
