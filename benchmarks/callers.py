"""Calls to a gateway in real time, each over a WebSocket, with every event timed and checked."""

import base64
import gc
import secrets
import socket
import time
from collections.abc import Callable

import click
import msgspec
import numpy as np

from voxloom.stream import Event, Pipeline
from voxloom.stream.net import protocol
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.subscriber import Subscriber
from voxloom.tools.bench.load import PERIOD, RATE, Scripts

PATIENCE = 30  # seconds
_RAMP = 50  # packets: calls start over so many, so that their events do not come together
_TICK = 0.002  # seconds between rounds of sending, which count as latency
_TEXT, _BINARY = b"\x81", b"\x82"


class Callers:
    """Messages are made beforehand, since making them would cost more than serving them."""

    def __init__(
        self, pipeline: Pipeline, scripts: Scripts, lines: list[socket.socket], path: str
    ) -> None:
        self._scripts, self._lines = scripts, lines
        start, media, self._stop = PROTOCOLS[path]
        self._messages = [[*map(media, range(len(x)), map(bytes, x))] for x in scripts.packets]
        self._turns = []  # for each script, the packet that completes each event
        with pipeline.hub(slots=len(scripts.packets)) as hub:
            for number, packets in enumerate(scripts.packets):
                stream = hub.open(number, RATE, "mulaw")
                self._turns.append([n for n, x in enumerate(packets) for _ in stream.run(x).events])
        self._events: list[list[Event]] = [[] for _ in lines]
        self._open = len(lines)
        self.latencies: list[float] = []  # seconds
        for call, line in enumerate(lines):
            line.sendall(start(str(call)))

    def talk(self, subscriber: Subscriber) -> None:
        calls, length, sent = len(self._lines), self._scripts.length, 0
        total = (length + _RAMP) * calls
        gc.collect()
        gc.disable()
        self._started = time.perf_counter()
        try:
            while sent < total:
                due = min(int((time.perf_counter() - self._started) / PERIOD * calls) + 1, total)
                for number in range(sent, due := min(due, sent + calls)):
                    turn, call = divmod(number, calls)
                    if 0 <= (turn := turn - call % _RAMP) < length:
                        self._lines[call].sendall(self._messages[call % len(self._turns)][turn])
                sent = due
                self._listen(subscriber, _TICK)
        finally:
            gc.enable()

    def hang_up(self, subscriber: Subscriber) -> int:
        """Returns how many calls had other events than their audio gives as a file."""
        for line in self._lines:
            line.sendall(self._stop)
            self._listen(subscriber, 0)
        deadline = time.monotonic() + PATIENCE
        while self._open and time.monotonic() < deadline:
            self._listen(subscriber, 0.1)
        expected = [result.events for result in self._scripts.expected]
        return sum(own != expected[call % len(expected)] for call, own in enumerate(self._events))

    def _listen(self, subscriber: Subscriber, timeout: float) -> None:
        for notice in subscriber.receive(timeout):
            call, message = int(notice.message.id), notice.message
            if not isinstance(message, protocol.Found):
                self._open -= 1
                continue
            self._events[call].append(message.event)
            turns = self._turns[call % len(self._turns)]
            if message.sequence < len(turns):  # the others come from hanging up
                turn = turns[message.sequence] + self._first_due(call)
                self.latencies.append(time.perf_counter() - self._started - turn * PERIOD)

    def _first_due(self, call: int) -> float:
        """When a call's first packet is due, counted in packets from the start."""
        return call % _RAMP + call / len(self._lines)


def dial(address: Address, path: str) -> socket.socket:
    line = socket.create_connection((address.host, address.port), PATIENCE)
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    line.sendall(request(address, path))
    if b" 101 " not in line.recv(4096):
        line.close()
        raise click.ClickException("the gateway refused a call")
    line.settimeout(None)  # with one, each send would be two system calls
    return line


def request(address: Address, path: str) -> bytes:
    return (
        f"GET /{path} HTTP/1.1\r\nHost: {address.host}\r\nConnection: Upgrade\r\n"
        f"Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
        f"Sec-WebSocket-Key: {base64.b64encode(secrets.token_bytes(16)).decode()}\r\n\r\n"
    ).encode()


def _media(number: int, packet: bytes) -> bytes:
    place = {"chunk": str(number + 1), "timestamp": str(round(1000 * PERIOD * number))}
    media = {"track": "inbound", **place, "payload": packet}
    return _text(event="media", sequenceNumber=str(number + 2), media=media, streamSid="MZ" * 17)


def _text(**fields: object) -> bytes:
    return _frame(_TEXT, msgspec.json.encode(fields))


def _frame(kind: bytes, payload: bytes) -> bytes:
    """A client's WebSocket frame."""
    data, mask = np.frombuffer(payload, np.uint8), secrets.token_bytes(4)
    size = bytes([0x80 | len(data)]) if len(data) < 126 else b"\xfe" + len(data).to_bytes(2)
    return kind + size + mask + bytes(data ^ np.resize(np.frombuffer(mask, np.uint8), len(data)))


# By path, these give the frames that begin a call, carry a packet, and end it.
PROTOCOLS: dict[str, tuple[Callable[[str], bytes], Callable[[int, bytes], bytes], bytes]] = {
    "twilio": (
        lambda id: _text(event="start", start={"streamSid": "MZ", "callSid": id}),
        _media,
        _text(event="stop"),
    ),
    "stream": (
        lambda id: _text(type="start", id=id, rate=RATE, encoding="mulaw"),
        lambda _, packet: _frame(_BINARY, packet),
        _text(type="end"),
    ),
}
