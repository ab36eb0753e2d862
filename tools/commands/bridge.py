"""`voxloom bridge`: feed a server from a plain ZeroMQ publisher."""

import asyncio
import os
import sys
import time
from functools import partial

import click
import zmq

from voxloom.stream.audio.resample import MAX_RATE, MIN_RATE
from voxloom.stream.gateways.bridge import Bridge
from voxloom.stream.gateways.handlers import Peer
from voxloom.stream.gateways.sessions import ClientPool
from voxloom.stream.net import logs
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.asynchronous import AsyncClient
from voxloom.stream.net.sockets import Connection, Socket, Sockets, waiting
from voxloom.stream.processes import handling_stops
from voxloom.tools.options import remote
from voxloom.tools.options.audio import encoding_option
from voxloom.tools.output.events import Jsonl

_QUEUE = 100_000  # messages that may wait for the bridge
_INTERVAL = 0.005  # seconds between looks at a quiet publisher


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
    connect = partial(AsyncClient, str(server), keys=keys, insecure=insecure)
    with remote.wrong_calls(), Sockets(source_keys, insecure) as sockets:
        connection = None if listen else sockets.dial(zmq.SUB, source, rcvhwm=_QUEUE)
        if connection:
            socket = connection.socket
        else:
            socket = sockets.listen_for(["clients"], zmq.SUB, source, rcvhwm=_QUEUE)
        bridge = Bridge(ClientPool(connect), Peer(), model, rate, encoding, names, starts)

        async def run() -> None:
            async with bridge.pool as pool:
                name = (await pool.model(model).client.describe()).name
                for start in (*names, *starts):
                    socket.subscribe(start)
                logs.log("bridging", source=str(source), server=str(server), model=name)
                loop = asyncio.get_running_loop()
                with handling_stops(lambda _: loop.call_soon_threadsafe(bridge.close)):
                    await _relay(bridge, socket, connection, idle_timeout)

        asyncio.run(run())
    if bridge.losses:
        sys.exit(1)


async def _relay(bridge: Bridge, socket: Socket, source: Connection | None, idle: float) -> None:
    """Pass messages in and print events, until a signal has come and every stream has ended."""

    def is_reading() -> bool:
        return not bridge.closing and bridge.queued <= bridge.max_queued

    printer = Jsonl(None, several=True)
    while bridge.sessions or not bridge.closing:
        if is_reading() and not bridge.sessions:
            await asyncio.to_thread(socket.poll, 250)
        else:
            await asyncio.sleep(0 if is_reading() and socket.poll(0) else _INTERVAL)
        if is_reading():
            bridge.now = time.monotonic()
            for parts in waiting(socket):
                bridge.receive(parts)
            if not socket.poll(0):  # A topic is not idle while its messages wait their turn.
                bridge.expire(bridge.now - idle)
        if source and (failure := source.poll_error()) and failure.code == "denied":
            raise failure
        for id, event in bridge.events:  # Only here can a closed pipe end the command.
            printer.event(id, event)
        bridge.events.clear()
