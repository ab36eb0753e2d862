"""`voxloom subscribe`: print what a server's streams publish."""

import sys

import click
import msgspec

from voxloom.stream.errors import StreamError
from voxloom.stream.net.addresses import Address, Port
from voxloom.stream.net.client.subscriber import Notice, Subscriber
from voxloom.stream.net.protocol import End, Found
from voxloom.stream.net.sockets import Sockets
from voxloom.tools.options.remote import server_options, timeout_option, wrong_calls


@click.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@server_options
@timeout_option
@click.option("--scores", is_flag=True, help="Print every frame's scores too.")
@click.option("--streams", type=click.IntRange(1), metavar="N", help="Exit once N have ended.")
def command(
    ids: tuple[str, ...],
    server: Address,
    keys: str | None,
    insecure: bool,
    timeout: float,
    scores: bool,
    streams: int | None,
) -> None:
    """Print the events of all streams, or of those named, as lines of JSON.

    Publishing is best effort: a line of type "gap" says what was missed.

    \b
    Examples:
      voxloom subscribe
      voxloom subscribe call-1 --scores --streams 1
    """
    with wrong_calls(), Sockets(keys, insecure) as sockets:
        subscriber = Subscriber(sockets, server, ids, scores)
        if silent := ", ".join(sorted(subscriber.confirm(timeout))):
            cure = f"can it reach {server.above(Port.PUBLISHERS)}?"
            raise StreamError("unreachable", f"nothing is published by {silent}: {cure}")
        click.echo(f"Subscribed to {server}. Ctrl-C stops.", err=True)
        ended = 0
        while True:
            for notice in subscriber.receive(timeout=1):
                for line in _lines(notice):
                    sys.stdout.buffer.write(msgspec.json.encode(line) + b"\n")
                # A stream's scores end after its events do.
                if isinstance(notice.message, End) and (notice.kind == "scores") == scores:
                    ended += 1
                    if ended == streams:
                        return
            sys.stdout.buffer.flush()


def _lines(notice: Notice) -> list[dict[str, object]]:
    message, lines = notice.message, []

    def add(sequence: int, fields: dict[str, object]) -> None:
        lines.append({"id": message.id, **fields, "opening": message.opening, "sequence": sequence})

    if notice.missed:
        gap = {"type": "gap", "of": notice.kind, "missed": notice.missed}
        add(message.sequence - notice.missed, gap)
    if isinstance(message, Found):
        add(message.sequence, {**message.event.as_dict()})
    elif notice.scores is not None:
        add(message.sequence, {"type": "scores", "scores": notice.scores.tolist()})
    elif isinstance(message, End) and notice.kind == "events":
        add(message.sequence, {"type": "end", "reason": message.reason})
    return lines
