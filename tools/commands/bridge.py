"""`voxloom bridge`: feed a server from a plain ZeroMQ publisher."""

import math
import os
import signal
import sys
import time

import click
import zmq

from voxloom.stream.audio.resample import MAX_RATE, MIN_RATE
from voxloom.stream.gateways.bridge import Bridge
from voxloom.stream.net import logs
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.blocking import Client
from voxloom.stream.net.sockets import Connection, Socket, Sockets, wait, waiting
from voxloom.tools.options import remote
from voxloom.tools.options.audio import encoding_option
from voxloom.tools.output.events import Jsonl

_QUEUE = 100_000  # messages that may wait for the bridge
_PACE = 0.005  # seconds between looks for results


@click.command()
@click.argument("source", callback=remote.parse_address)
@click.option("--listen", is_flag=True, help="Bind SOURCE, for publishers that connect.")
@click.option("--source-keys", metavar="FOLDER", help="CURVE keys for the connection to SOURCE.")
@click.option(
    "--rate",
    type=click.IntRange(MIN_RATE, MAX_RATE),
    required=True,
    metavar="HZ",
    help="The audio's sample rate.",
)
@encoding_option(default="s16le", show_default=True)
@click.option("--topic", "topics", multiple=True, help="Take this very topic. May be repeated.")
@click.option("--prefix", "prefixes", multiple=True, help="Take the topics that start so.")
@click.option(
    "--idle-timeout",
    type=click.FloatRange(0, min_open=True),
    default=10,
    show_default=True,
    metavar="S",
    help="End a stream whose topic is silent for so long.",
)
@remote.model_option
@remote.server_options
@remote.log_option
def command(
    source: Address,
    listen: bool,
    source_keys: str | None,
    rate: int,
    encoding: str,
    topics: tuple[str, ...],
    prefixes: tuple[str, ...],
    idle_timeout: float,
    model: str | None,
    server: Address,
    keys: str | None,
    insecure: bool,
    log_level: str,
) -> None:
    """Run the audio that is published at SOURCE, one topic a stream, and print events as JSONL.

    A message is [topic, audio] or [topic, audio, byte offset], and empty audio ends a stream.
    With offsets, gaps are logged and filled with silence. Ctrl-C or SIGTERM finishes the streams;
    the exit status is 1 if any audio was lost.

    \b
    Example:
      voxloom bridge tcp://127.0.0.1:6000 --rate 8000 --encoding mulaw --prefix call-
    """
    logs.to_standard_error("bridge", log_level)
    names = {os.fsencode(topic) for topic in topics}
    starts = tuple(map(os.fsencode, prefixes if topics or prefixes else [""]))
    with (
        remote.wrong_calls(),
        Sockets(source_keys, insecure) as sockets,
        Client(str(server), model, keys=keys, insecure=insecure, buffer_seconds=30) as client,
    ):
        line = None if listen else sockets.dial(zmq.SUB, source, rcvhwm=_QUEUE)
        socket = (
            line.socket if line else sockets.listen_for(["clients"], zmq.SUB, source, rcvhwm=_QUEUE)
        )
        name = client.describe().name
        for start in (*names, *starts):
            socket.subscribe(start)
        logs.log("bridging", source=str(source), server=str(server), model=name)
        bridge = Bridge(client, rate, encoding, idle_timeout, names, starts)
        _relay(bridge, socket, line)
    if bridge.losses:
        sys.exit(1)


def _relay(bridge: Bridge, socket: Socket, line: Connection | None) -> None:
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    printer, poller = Jsonl(None, several=True), zmq.Poller()
    poller.register(socket, zmq.POLLIN)
    while not signals or not bridge.idle:
        if signals:
            bridge.expire(math.inf)
        elif wait(poller, 0.25 if bridge.idle else _PACE):
            for parts in waiting(socket):
                bridge.receive(parts, time.monotonic())
        elif line and (trouble := line.trouble()) and trouble.code == "denied":
            raise trouble
        if not socket.poll(0):  # a topic is not idle while its messages wait their turn
            bridge.expire(time.monotonic())
        for id, event in bridge.events(_PACE if signals else 0):
            printer.event(str(id), event)
