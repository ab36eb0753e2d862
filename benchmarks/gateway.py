"""`python -m benchmarks gateway`: how many Twilio calls one gateway process holds."""

import base64
import gc
import math
import secrets
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import click
import msgspec
import numpy as np

from benchmarks.peers.plain_server import MODEL
from voxloom.stream import Event, Pipeline
from voxloom.stream.extras import needing
from voxloom.stream.gateways.settings import GatewaySettings
from voxloom.stream.net import protocol
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.subscriber import Subscriber
from voxloom.stream.net.sockets import Sockets
from voxloom.stream.resources import open_files
from voxloom.stream.server.roles import GatewayRole
from voxloom.stream.server.supervisor import Supervisor
from voxloom.tools.bench import trials
from voxloom.tools.bench.load import BOUND, PERIOD, RATE, Scripts, cpu_seconds
from voxloom.tools.bench.trials import one_core
from voxloom.tools.output.table import print_table

_RAMP = 50  # packets: calls start over so many, so that their events do not come together
_TICK = 0.002  # seconds between rounds of sending, which count as latency
_PATIENCE = 30  # seconds
_HEADINGS = "calls", "events", "p50 ms", "p99 ms", "max ms", "wrong", "gateway's CPU", "load's CPU"


def require_gateway() -> None:
    """A child that lacked the extra would end in a traceback."""
    with needing("gateway"):
        import picows  # noqa: F401
        import uvloop  # noqa: F401


@click.command()
@click.option("--calls", type=click.IntRange(1, 10_000), default=500, show_default=True)
@click.option("--seconds", type=trials.SECONDS, default=30, show_default=True, help="Of each run.")
@click.option("--runs", type=click.IntRange(1), default=3, show_default=True)
@trials.speech_option
def command(calls: int, seconds: float, runs: int, speech: Path) -> None:
    """Make real-time calls as Twilio does, to a gateway that has a core to itself.

    Each is a WebSocket with a JSON message every 20 ms. The callers, a Silero worker and a
    subscriber share another core. Latency runs from when the packet that completes an event is due
    until the subscriber has that event. The exit status is 1 unless, in every run, all events are
    right and the 99th percentile is under 50 ms.

    \b
    Example:
      python -m benchmarks gateway --calls 500 --seconds 10 --runs 1
    """
    trials.require_two_cores()
    require_gateway()
    open_files(calls + 256)
    pipeline = Pipeline.load(MODEL)
    scripts = Scripts(pipeline, speech, seconds)
    http = Address("127.0.0.1", 0).with_free_ports()
    rows, held = list[tuple[object, ...]](), 0
    with trials.served(MODEL, calls) as (server, _), Supervisor() as supervisor:
        settings = GatewaySettings(http=http, max_connections=2 * calls, drain_timeout=0)
        with trials.other_core():
            supervisor.start([GatewayRole(server=server, log_level="error", settings=settings)])
        pid = supervisor.children[0].process.pid
        for _ in range(runs):
            with one_core(), Sockets() as sockets, ExitStack() as lines:
                subscriber = Subscriber(sockets, server)
                subscriber.confirm(_PATIENCE)
                load = _Load(
                    pipeline, scripts, [lines.enter_context(_dial(http)) for _ in range(calls)]
                )
                before = np.array([time.perf_counter(), cpu_seconds(pid), time.process_time()])
                load.talk(subscriber)
                elapsed, *busy = [
                    time.perf_counter(),
                    cpu_seconds(pid),
                    time.process_time(),
                ] - before
                wrong = load.hang_up(subscriber)
            delays = 1000 * np.percentile(load.latencies or [math.nan], [50, 99, 100])
            held += bool(delays[1] < BOUND and not wrong)
            times, shares = (f"{x:.1f}" for x in delays), (f"{x / elapsed:.0%}" for x in busy)
            rows.append((f"{calls:,}", f"{len(load.latencies):,}", *times, wrong, *shares))
    print_table([_HEADINGS, *rows], ">")
    click.echo(f"{calls:,} calls held in {held} of {runs} runs of {seconds:g} s.")
    if held < runs:
        sys.exit(1)


class _Load:
    """Messages are made beforehand, since making them would cost more than serving them."""

    def __init__(self, pipeline: Pipeline, scripts: Scripts, lines: list[socket.socket]) -> None:
        self._scripts, self._lines = scripts, lines
        self._messages = [[*map(_media, range(len(x)), map(bytes, x))] for x in scripts.packets]
        self._turns = []  # for each script, the packet that completes each event
        with pipeline.hub(slots=len(scripts.packets)) as hub:
            for number, packets in enumerate(scripts.packets):
                stream = hub.open(number, RATE, "mulaw")
                self._turns.append([n for n, x in enumerate(packets) for _ in stream.run(x).events])
        self._events: list[list[Event]] = [[] for _ in lines]
        self._open = len(lines)
        self.latencies: list[float] = []  # seconds
        for call, line in enumerate(lines):
            line.sendall(_text(event="start", start={"streamSid": "MZ", "callSid": str(call)}))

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
            line.sendall(_text(event="stop"))
            self._listen(subscriber, 0)
        deadline = time.monotonic() + _PATIENCE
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
                turn = turns[message.sequence] + call % _RAMP + call / len(self._lines)
                self.latencies.append(time.perf_counter() - self._started - turn * PERIOD)


def _dial(address: Address) -> socket.socket:
    line = socket.create_connection((address.host, address.port), _PATIENCE)
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    request = (
        f"GET /twilio HTTP/1.1\r\nHost: {address.host}\r\nConnection: Upgrade\r\n"
        f"Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
        f"Sec-WebSocket-Key: {base64.b64encode(secrets.token_bytes(16)).decode()}\r\n\r\n"
    )
    line.sendall(request.encode())
    if b" 101 " not in line.recv(4096):
        line.close()
        raise click.ClickException("the gateway refused a call")
    line.settimeout(None)  # with one, each send would be two system calls
    return line


def _media(number: int, packet: bytes) -> bytes:
    place = {"chunk": str(number + 1), "timestamp": str(round(1000 * PERIOD * number))}
    media = {"track": "inbound", **place, "payload": packet}
    return _text(event="media", sequenceNumber=str(number + 2), media=media, streamSid="MZ" * 17)


def _text(**fields: object) -> bytes:
    """A client's WebSocket frame."""
    data, mask = np.frombuffer(msgspec.json.encode(fields), np.uint8), secrets.token_bytes(4)
    size = bytes([0x80 | len(data)]) if len(data) < 126 else b"\xfe" + len(data).to_bytes(2)
    return b"\x81" + size + mask + bytes(data ^ np.resize(np.frombuffer(mask, np.uint8), len(data)))
