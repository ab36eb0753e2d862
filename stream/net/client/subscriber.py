"""Reading what workers publish: repeats are dropped, and gaps are reported."""

import secrets
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import zmq

from voxloom.engine.graph.cells import Array
from voxloom.stream.net import coordinator, protocol
from voxloom.stream.net.addresses import Address, Port
from voxloom.stream.net.protocol import End, Found, Publication, Scores, Subscribed
from voxloom.stream.net.sockets import Sockets, wait, waiting

_REMEMBERED = 200_000  # streams; the one heard from longest ago is forgotten first


@dataclass(frozen=True)
class Notice:
    kind: str  # "events" or "scores"
    message: Publication  # its `sequence` is that of its first new item
    missed: int  # events or frames that were lost just before it
    scores: Array | None = None


class Sequencer:
    """Follows each stream's sequence numbers."""

    def __init__(self) -> None:
        self._next = OrderedDict[tuple[str, str, str], tuple[int, bool, dict[str, int]]]()

    def admit(self, kind: str, message: Publication, body: memoryview) -> Notice | None:
        """Return what is new in a publication, or None if it is all a repeat."""
        key = kind, message.id, message.opening
        expected, finished, ordinals = self._next.get(key, (0, False, {}))
        if isinstance(message, Found) and message.ordinal is not None:
            # A replay may put one stage's events elsewhere among the others'.
            following = ordinals.get(stage := message.event.stage or "", 0)
            message.sequence = expected + message.ordinal - following
            ordinals[stage] = max(following, message.ordinal + 1)
        scores, count = None, int(isinstance(message, Found))
        if isinstance(message, Scores):
            values, _ = protocol.table(body, np.dtype("<f4"), message.frames * message.width)
            scores, count = values.reshape(message.frames, message.width), message.frames
        end = message.sequence + count
        if finished or (end < expected if isinstance(message, End) else end <= expected):
            return None
        # After any other end, its client may yet resume it.
        finished = isinstance(message, End) and message.reason == "finished"
        self._next[key] = end, finished, ordinals
        self._next.move_to_end(key)
        if len(self._next) > _REMEMBERED:
            self._next.popitem(last=False)
        if scores is not None and message.sequence < expected:
            scores, message.sequence = scores[expected - message.sequence :], expected
        return Notice(kind, message, message.sequence - expected, scores)


class Subscriber:
    def __init__(
        self, sockets: Sockets, server: Address, ids: Sequence[str] = (), scores: bool = False
    ) -> None:
        """Follow the streams with these ids, or all."""
        self._sockets, self._server = sockets, server
        self._connection = sockets.dial_server(
            zmq.SUB, server.above(Port.SUBSCRIBERS), rcvhwm=10_000
        )
        self._poller = zmq.Poller()
        self._connection.watch(self._poller)
        for kind in ("events", "scores")[: 1 + scores]:
            topics = [protocol.topic(kind, protocol.checked_id(id)) for id in ids]
            for topic in topics or [protocol.topic(kind)]:
                self._connection.socket.subscribe(topic)
        self._sequencer = Sequencer()
        self._confirmed: set[str] = set()
        self._early: list[Notice] = []

    def confirm(self, timeout: float) -> set[str]:
        """Wait until every worker publishes for us. Returns those that have not said so."""
        deadline = time.monotonic() + timeout
        while True:
            workers = coordinator.ask(self._sockets, self._server, timeout).workers
            addresses = {worker.address for worker in workers}
            # Once connected, subscriptions keep their order, so an answer vouches for the rest.
            probe = protocol.topic("ready", secrets.token_hex(8))
            self._connection.socket.subscribe(probe)
            again = min(time.monotonic() + protocol.HEARTBEAT, deadline)
            while addresses - self._confirmed and (left := again - time.monotonic()) > 0:
                self._early += self._read(left)
            self._connection.socket.unsubscribe(probe)
            if addresses <= self._confirmed or again == deadline:
                return addresses - self._confirmed

    def receive(self, timeout: float) -> list[Notice]:
        early, self._early = self._early, []
        return early or list(self._read(timeout))

    def _read(self, timeout: float) -> Iterator[Notice]:
        wait(self._poller, timeout)
        if (failure := self._connection.poll_error()) and failure.code == "denied":
            raise failure
        for parts in waiting(self._connection.socket):
            topic, _, data = protocol.only(parts).partition(b"\0")
            message, body = protocol.decode(data, protocol.PUBLISHED)
            if isinstance(message, Subscribed):
                self._confirmed.add(message.worker)
            elif notice := self._sequencer.admit(topic.partition(b"/")[0].decode(), message, body):
                yield notice
