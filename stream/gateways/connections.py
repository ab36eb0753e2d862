"""A peer's connection, and the limits that keep it from costing anybody else anything."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Any, cast

from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.messages import blame
from voxloom.stream.gateways.sessions import Handler, Peer
from voxloom.stream.net.logs import log

MAX_MESSAGE = 1 << 20  # bytes
MAX_RATE = 5000  # messages a second, beyond which a peer is read more slowly
MAX_UNREAD = 1 << 20  # bytes that a peer may leave unread before we stop reading from it
TICK = 0.1  # seconds between looks at every connection
SHORT = 120.0  # seconds of audio, in all files whose senders have gone, that are run to their end
GRACE = 2.0  # seconds for which such files are still run, if they hold more
_QUIET = 1.0  # seconds without a write, after which a peer may be probed
_LATE = 0.025  # seconds. If half a second's looks all come so late, reading cannot keep up
_CROWD = 100  # connections. Fewer are not what makes it late
_LINGER = 2.0  # seconds for a peer to read our last words: closing at once would reset them
_READ = 1 << 14  # bytes, so that a flood of tiny messages makes no long turn

Protocol = Callable[[Peer], Handler]


class Connections(set["Connection"]):
    """Those of one gateway. Each is here until its socket is closed and its streams have ended."""

    def __init__(self, most: int, timeout: float) -> None:
        super().__init__()
        self.most, self.timeout = most, timeout
        self.draining = False
        self.lead = self.gone_lead = 0.0  # summed over all files, and those whose senders have gone
        self._delays = deque([0.0], maxlen=5)  # of the latest looks

    def refusal(self) -> StreamError | None:
        if self.draining:
            return StreamError("draining", "the gateway is stopping")
        if len(self) >= self.most:
            return StreamError("full", f"the gateway has {self.most:,} connections, the most")
        # Files take whatever time is left, so they must not keep calls out.
        if min(self._delays) > _LATE and sum(not each.ahead for each in self) >= _CROWD:
            return StreamError("full", "the gateway has no time for another connection")
        return None

    async def watch(self) -> None:
        while True:
            due = time.monotonic() + TICK
            await asyncio.sleep(TICK)
            self._delays.append((now := time.monotonic()) - due)
            files = [each for each in self if each.ahead]
            self.lead = sum(each.lead(now) for each in files)
            self.gone_lead = sum(each.lead(now) for each in files if each.is_gone)
            for connection in list(self):
                connection.check(now)


class Connection:
    """What is the same over a WebSocket and over plain TCP. It is its handler's `Peer`."""

    def __init__(self, connections: Connections, protocol: Protocol) -> None:
        self._connections = connections
        self.handler = protocol(self)
        self._allowance = MAX_RATE * TICK  # messages
        self._held = self._unread = self._paused = False
        self._spoke = self._wrote = False  # since the last check
        self.ahead = False  # whether it has ever sent faster than a call can
        self._active = self._written = time.monotonic()
        self._closed: float | None = None  # when we ended it
        self._gone: float | None = None  # when the socket was lost

    @property
    def is_gone(self) -> bool:
        return self._gone is not None

    def lead(self, now: float) -> float:
        return self.handler.lead(self._gone or now)

    def begin(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        transport.set_write_buffer_limits(MAX_UNREAD)
        refusal = self._connections.refusal()
        self._connections.add(self)
        if refusal:
            self.handler.leave(refusal)
            transport.close()  # with no lingering, or a flood would keep us full

    def take(self, message: Any) -> None:
        self._spoke, handler = True, self.handler
        self._allowance -= 1  # as `charge` does: every packet comes this way
        if self._allowance < 0:
            self._regulate()
        if not handler.leaving:
            try:
                handler.receive(message)
            except Exception as error:
                handler.leave(blame(error))

    def charge(self) -> None:
        self._allowance -= 1
        if self._allowance < 0:
            self._regulate()

    def lose(self) -> None:
        self._gone = time.monotonic()
        cut = StreamError("gone", "the peer went before all that it sent had been read")
        self.handler.leave(cut if self._paused and not self.handler.leaving else None)
        if self._closed is not None:
            self._connections.discard(self)

    def check(self, now: float) -> None:
        timeout = min(self._connections.timeout, self.handler.patience)
        self._allowance = min(self._allowance, 0) + MAX_RATE * TICK
        if self._paused:
            self._regulate()
        if self._closed is not None:
            unsent = self._gone is None and self._transport.get_write_buffer_size()
            if now > self._closed + (timeout if unsent else _LINGER):
                self.abort()
            return
        if (self._spoke or self._held or self.handler.leaving) and not self._unread:
            self._spoke, self._active = False, now
        elif now > self._active + timeout and (self._unread or not self.handler.may_rest):
            cause = "read nothing" if self._unread else "sent nothing"
            self.handler.leave(StreamError("idle", f"the peer has {cause} for {timeout:g} s"))
            if self._unread:
                self.abort()
        self._check_presence(now)

    def _check_presence(self, now: float) -> None:
        """A call that has gone is finished however long that takes, but a long file is not."""
        self.ahead = self.ahead or self.handler.is_ahead(self._gone or now)
        if self._gone is not None:
            if self.ahead and now > self._gone + GRACE and self._connections.gone_lead > SHORT:
                cause = f"the peer has gone, and what had not run {GRACE:g} s later was dropped"
                self.handler.abandon(StreamError("gone", cause))
        elif not self._wrote and now >= self._written + _QUIET:
            costly = self.ahead and self._connections.lead > SHORT
            if now >= self._active + _QUIET:
                self.handler.rest()
            elif costly or (self._paused and not self.handler.telephone):
                # Its close may lie behind what we have not read, so only a write would show it.
                # The reset that answers the write discards all that, so a phone call is spared.
                self._probe()
        if self._wrote:
            self._wrote, self._written = False, now

    def abort(self) -> None:
        self._transport.abort()

    # For its handler.

    def send(self, message: bytes, text: bool = False) -> None:
        if self._closed is None and not self._transport.is_closing():
            self._wrote = True
            self._write(message, text)

    def hold(self, held: bool) -> None:
        if held != self._held:
            self._held = held
            self._regulate()

    def close(self, error: StreamError | None = None) -> None:
        if self._closed is not None:
            return
        self._closed = time.monotonic()
        if error:
            fields = {"protocol": self.handler.name, "code": error.code, "cause": str(error)}
            log("connection ended", "warning", **fields)
        if self._gone is not None:
            self._connections.discard(self)
        elif not self._transport.is_closing():
            self._end(error)

    # For its transport.

    def pause_writing(self) -> None:
        self._unread = True
        self._regulate()

    def resume_writing(self) -> None:
        self._unread, self._active = False, time.monotonic()
        self._regulate()

    def _regulate(self) -> None:
        paused = self._held or self._unread or self._allowance < 0
        if paused != self._paused and not self._transport.is_closing():
            self._paused = paused
            (self._transport.pause_reading if paused else self._transport.resume_reading)()

    def _write(self, message: bytes, text: bool) -> None:
        raise NotImplementedError

    def _probe(self) -> None:
        self.handler.probe()

    def _end(self, error: StreamError | None) -> None:
        """Tell the peer that nothing more will come."""
        raise NotImplementedError


class TcpConnection(Connection, asyncio.BufferedProtocol):
    _scratch = memoryview(bytearray(_READ))  # shared, since it is emptied as soon as it is filled

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._buffer, self._silent = bytearray(), False
        self.begin(cast(asyncio.Transport, transport))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        handler = self.handler
        if handler.leaving:
            return self.charge()
        self._buffer += self._scratch[:nbytes]
        try:
            while not handler.leaving and (message := handler.split(self._buffer)) is not None:
                self.take(message)
        except Exception as error:
            handler.leave(blame(error))

    def eof_received(self) -> bool:
        """A peer that has no more to say may still be waiting for answers."""
        self._silent = True
        cut = StreamError("message", "the connection ended in the middle of a message")
        self.handler.leave(cut if self._buffer and not self.handler.leaving else None)
        return self._closed is None

    def connection_lost(self, exc: Exception | None) -> None:
        self.lose()

    def _write(self, message: bytes, text: bool) -> None:
        self._transport.write(message)

    def _end(self, error: StreamError | None) -> None:
        try:
            self._transport.close() if self._silent else self._transport.write_eof()
        except OSError:  # it has just been reset
            self.abort()
