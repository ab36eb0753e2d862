"""A peer's connection, and the limits that keep it from costing anybody else anything."""

import asyncio
import itertools
import math
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.admission import MAX_PACE, Admission, Clocks
from voxloom.stream.gateways.handlers import Handler, Peer
from voxloom.stream.gateways.polling import POLL_SIZE, read_waiting
from voxloom.stream.gateways.scoreboard import Scoreboard, State
from voxloom.stream.gateways.sessions import as_stream_error
from voxloom.stream.net.logs import log

MAX_MESSAGE = 1 << 20  # bytes
MAX_RATE = 5000  # messages a second, beyond which a peer is read more slowly
MAX_UNREAD = 1 << 20  # bytes that a peer may leave unread before we stop reading from it
TICK = 0.1  # seconds between checks of a connection that needs attention
_GROUPS = 5  # The others are checked in turn, one of so many groups at each tick.
MAX_LEAD = 120.0  # seconds of audio, in all files whose senders have gone, that run to their end
GRACE = 2.0  # seconds for which such files are still run, if they hold more
_PROBE_AFTER = 1.0  # seconds without a write
_SENDING = 1.0  # seconds after its last message for which a peer counts as sending
_LINGER = 2.0  # seconds for a peer to read our last message, which closing at once would discard
READ_SIZE = 1 << 14  # bytes, so that a flood of tiny messages never holds the event loop for long
_POLLED_FROM = 16  # connections. Fewer are read as their packets come, so that none waits.
_REFUSALS = "denied", "full", "unavailable", "unreachable"  # A call that gets these never began.

HandlerFactory = Callable[[Peer], Handler]


class Connections(set["PeerConnection"]):
    """A gateway's connections. Each stays until its socket is closed and its streams have ended."""

    def __init__(
        self, limit: int, timeout: float, board: Scoreboard | None = None, total: int | None = None
    ) -> None:
        """The `limit` is this process's own, and the `total` is for all on the scoreboard."""
        super().__init__()
        self._total, self.timeout = total or math.inf, timeout
        # If the total is reached first, starting another process would not help.
        self._limit = limit if limit < self._total else math.inf
        self.board, self._admission = board or Scoreboard(), Admission()
        self.accepting = asyncio.Lock()  # All ports share one pace.
        self.draining = False
        self.lead = self.gone_lead = 0.0  # summed over all files, and those whose senders have gone
        self.urgent = set[PeerConnection]()  # They are checked at the next tick.
        self._groups = [set[PeerConnection]() for _ in range(_GROUPS)]

    def add(self, connection: "PeerConnection") -> None:
        super().add(connection)
        min(self._groups, key=len).add(connection)
        self.urgent.add(connection)
        self.board.count_connection(connection.handler.name, 1)

    def discard(self, connection: Any) -> None:
        if connection in self:
            self.board.count_connection(connection.handler.name, -1)
        super().discard(connection)
        for group in self.urgent, *self._groups:
            group.discard(connection)

    async def adopt(self, make_handler: HandlerFactory, peer: socket.socket) -> None:
        """Serve a connection over plain TCP."""
        connect = partial(TcpConnection, self, make_handler)
        await asyncio.get_running_loop().connect_accepted_socket(connect, peer)

    def count(self, *labels: str) -> None:
        self.board.count(*labels)

    @property
    def state(self) -> State:
        if self.draining:
            return State.DRAINING
        return State.FULL if len(self) >= self._limit else self._admission.state

    def gives_way(self) -> bool:
        """Whether another process should take the next connection, now or once it has started.

        The first that is lightly loaded takes them all, so that the last can become idle and stop.
        """
        own, number, states = self.state, self.board.number, self.board.states()
        states[number] = own
        if own == State.LIGHT:
            return own in states[:number]
        return min(states) < own or (own == State.FULL and self.board.growing)

    def pace(self) -> float:
        """How many connections a second to accept, whether to serve them or to refuse them."""
        return 0 if self.gives_way() else MAX_PACE if self.refusal() else self._admission.pace

    def refusal(self) -> StreamError | None:
        """Why a new connection would be refused, if it would."""
        if self.draining:
            return StreamError("draining", "the gateway is stopping")
        is_full = self.state == State.FULL and not self.gives_way()
        count = sum(self.board.connections())
        if count >= self._total or (is_full and len(self) >= self._limit):
            return StreamError("full", f"the gateway has {count:,} connections, the most")
        if is_full:
            return StreamError("full", "the gateway has no time for another connection")
        return None

    async def watch(self) -> None:
        calls, files = [0] * _GROUPS, [0] * _GROUPS  # as of each group's last check
        for turn in itertools.cycle(range(_GROUPS)):
            self.board.report(self.state)
            due = time.monotonic() + TICK
            await asyncio.sleep(TICK)
            now, urgent, group = time.monotonic(), self.urgent, self._groups[turn]
            leads = {each: each.handler.lead(each.gone_at or now) for each in urgent if each.ahead}
            self.lead = sum(leads.values())
            self.gone_lead = sum(lead for each, lead in leads.items() if each.gone_at is not None)
            self.urgent = set()
            for connection in urgent | group:
                connection.check(now)
            sending = [x.ahead or x.is_upload for x in group if x.active_at > now - _SENDING]
            calls[turn], files[turn] = sending.count(False), sending.count(True)
            self._admission.sample(Clocks.read(), now - due, sum(calls), sum(files))


class PeerConnection(Peer):
    """What is the same over a WebSocket, a POST and plain TCP."""

    is_upload = False

    def __init__(self, connections: Connections, make_handler: HandlerFactory) -> None:
        self._connections, self.handler = connections, make_handler(self)
        self._allowance = MAX_RATE * TICK  # messages that it may send before the next check
        self._throttled = self._unread = self._paused = self._refused = False
        self._received = self._wrote = False  # since the last check
        self.ahead = False  # whether it has ever sent faster than a call can
        self.active_at = self._written_at = time.monotonic()
        self._closed_at: float | None = None  # when we ended it
        self.gone_at: float | None = None  # when the socket was lost

    def take(self, message: Any) -> None:
        self._received, handler = True, self.handler
        self._allowance -= 1  # This is `_charge` inlined, since every packet comes this way.
        if self._allowance < 0:
            self._update_reading()
        if not handler.closing:
            try:
                handler.receive(message)
            except Exception as error:
                handler.close(as_stream_error(error))

    def check(self, now: float) -> None:
        """Renew the allowance and apply the timeouts, and ask for the next tick if that matters."""
        is_chatty = self._allowance < MAX_RATE * TICK * (1 - 0.9 / _GROUPS)
        self._apply_limits(now)
        # A keep-alive may soon be due, and Asterisk hangs up if its own is late.
        is_quiet = self.active_at < now and (
            self.handler.may_be_silent or now < self.active_at + _PROBE_AFTER
        )
        is_unusual = is_quiet or is_chatty or self.ahead or self._paused or self.handler.closing
        if is_unusual and self in self._connections:
            self._connections.urgent.add(self)

    def _apply_limits(self, now: float) -> None:
        handler, timeout = self.handler, min(self._connections.timeout, self.handler.idle_timeout)
        self._allowance = min(self._allowance, 0) + MAX_RATE * TICK
        if self._paused:
            self._update_reading()
        if self._closed_at is not None:
            unsent = self.gone_at is None and self._transport.get_write_buffer_size()
            if now > self._closed_at + (timeout if unsent else _LINGER):
                self._transport.abort()
            return
        if (self._received or self._throttled or handler.closing) and not self._unread:
            self._received, self.active_at = False, now
        elif now > self.active_at + timeout and (self._unread or not handler.may_be_silent):
            cause = "read nothing" if self._unread else "sent nothing"
            handler.close(StreamError("idle", f"the peer has {cause} for {timeout:g} s"))
            if self._unread:
                self._transport.abort()
        self._check_presence(now)

    def _check_presence(self, now: float) -> None:
        """A call that has gone is finished however long that takes, but a long file is not."""
        self.ahead = self.ahead or self.handler.is_ahead(self.gone_at or now)
        if self.gone_at is not None:
            if self.ahead and now > self.gone_at + GRACE and self._connections.gone_lead > MAX_LEAD:
                cause = f"the peer has gone, and what had not run {GRACE:g} s later was dropped"
                self.handler.abort(StreamError("gone", cause))
        elif not self._wrote and now >= self._written_at + _PROBE_AFTER:
            costly = self.ahead and self._connections.lead > MAX_LEAD
            if now >= self.active_at + _PROBE_AFTER:
                self.handler.keep_alive()
            elif costly or (self._paused and not self.handler.is_telephony):
                # Its close may lie behind what we have not read, so only a write would show it.
                # The reset that answers the write discards all that, so a phone call is spared.
                self._probe()
        if self._wrote:
            self._wrote, self._written_at = False, now

    # Its handler calls these.

    def send(self, message: bytes, text: bool = False) -> None:
        if self._closed_at is None and not self._transport.is_closing():
            self._wrote = True
            self._write(message, text)

    def throttle(self, throttled: bool) -> None:
        if throttled != self._throttled:
            # A peer that was not read has not been quiet. A keep-alive to one that has closed
            # would bring a reset, which discards the audio that it has yet to deliver.
            self._throttled, self._received = throttled, True
            self._update_reading()

    def close(self, error: StreamError | None = None) -> None:
        if self._closed_at is not None:
            return
        self._closed_at = time.monotonic()
        if error:
            fields = {"protocol": self.handler.name, "code": error.code, "cause": str(error)}
            log("connection ended", "warning", **fields)
            kind = "refusals" if self._refused or error.code in _REFUSALS else "errors"
            self._connections.count(kind, self.handler.name, error.code)
        if self.gone_at is not None:
            self._connections.discard(self)
        elif not self._transport.is_closing():
            self._end(error)

    # Its transport calls these.

    def pause_writing(self) -> None:
        self._unread = True
        self._update_reading()

    def resume_writing(self) -> None:
        self._unread, self.active_at = False, time.monotonic()
        self._update_reading()

    # Each kind of connection uses or supplies these.

    def _on_connect(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        transport.set_write_buffer_limits(MAX_UNREAD)
        refusal = self._connections.refusal()
        self._connections.add(self)
        if refusal:
            self._refused = True
            self.handler.close(refusal)
            transport.close()  # If it lingered, a flood would keep the gateway full.
        else:
            self._connections.count("accepted", self.handler.name)

    def _on_disconnect(self) -> None:
        self.gone_at = time.monotonic()
        cut = StreamError("gone", "the peer went before all that it sent had been read")
        self.handler.close(cut if self._paused and not self.handler.closing else None)
        if self._closed_at is not None:
            self._connections.discard(self)

    def _charge(self) -> None:
        """Count a message against the allowance."""
        self._allowance -= 1
        if self._allowance < 0:
            self._update_reading()

    def _update_reading(self) -> None:
        paused = self._throttled or self._unread or self._allowance < 0
        if paused != self._paused and not self._transport.is_closing():
            self._paused = paused
            self._connections.urgent.add(self)
            (self._transport.pause_reading if paused else self._transport.resume_reading)()

    def _write(self, message: bytes, text: bool) -> None:
        raise NotImplementedError

    def _probe(self) -> None:
        self.handler.probe()

    def _end(self, error: StreamError | None) -> None:
        """Tell the peer that nothing more will come."""
        raise NotImplementedError


class SocketConnection(PeerConnection, asyncio.BufferedProtocol):
    """A connection that has its socket to itself. While it is one of many calls, it is polled."""

    _scratch = memoryview(bytearray(READ_SIZE))  # All share it, since it is emptied at once.
    _polled: int | None = None  # its descriptor, while it is

    def data_received(self, data: bytes) -> None:
        raise NotImplementedError

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(self._scratch[:nbytes].tobytes())

    def connection_lost(self, exc: Exception | None) -> None:
        descriptor = self._polled
        self.set_polled(False)
        # A write may have found the peer gone while its last packets waited to be polled.
        if descriptor is not None:
            self.on_polled(descriptor, read_waiting(descriptor, READ_SIZE))
        self._on_disconnect()

    def check(self, now: float) -> None:
        super().check(now)
        is_call = not (self.ahead or self._paused or self.handler.closing)
        self.set_polled(is_call and len(self._connections) >= _POLLED_FROM)

    def set_polled(self, polled: bool) -> None:
        if self._polled is None:
            if polled and not self._transport.is_closing():
                self._polled = self.handler.pool.poller.add(self._transport, self.on_polled)
        elif not polled:
            self.handler.pool.poller.remove(self._transport, self._polled)
            self._polled = None

    def on_polled(self, descriptor: int, data: bytes) -> None:
        if not 0 < len(data) < POLL_SIZE:
            self.set_polled(False)
        try:
            if data:
                self.data_received(data)
        except Exception as error:  # As under the event loop, a bug ends only this connection.
            as_stream_error(error)
            self._transport.abort()

    def _update_reading(self) -> None:
        self.set_polled(False)
        super()._update_reading()


class TcpConnection(SocketConnection):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._buffer, self._at_eof = bytearray(), False
        self._on_connect(cast(asyncio.Transport, transport))

    def data_received(self, data: bytes) -> None:
        handler, buffer = self.handler, self._buffer
        if handler.closing:
            return self._charge()
        buffer += data
        try:
            while not handler.closing and (message := handler.next_message(buffer)) is not None:
                self.take(message)
        except Exception as error:
            handler.close(as_stream_error(error))

    def eof_received(self) -> bool:
        """A peer that has no more to say may still be waiting for answers."""
        self._at_eof = True
        cut = StreamError("message", "the connection ended in the middle of a message")
        self.handler.close(cut if self._buffer and not self.handler.closing else None)
        return self._closed_at is None

    def _write(self, message: bytes, text: bool) -> None:
        self._transport.write(message)

    def _end(self, error: StreamError | None) -> None:
        try:
            self._transport.close() if self._at_eof else self._transport.write_eof()
        except OSError:  # It has just been reset.
            self._transport.abort()
