"""A connection to the HTTP port. h11 reads its requests, and a WebSocket may take it over."""

import asyncio
import re
import socket
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import formatdate
from http import HTTPStatus
from typing import NamedTuple, cast

import aiofastnet
import h11

from voxloom.stream.errors import StreamError
from voxloom.stream.gateways import requests, websocket
from voxloom.stream.gateways.connections import (
    MAX_UNREAD,
    READ_SIZE,
    Connections,
    HandlerFactory,
    PeerConnection,
)
from voxloom.stream.gateways.fast_path import FastPath
from voxloom.stream.gateways.requests import Request, Response

MAX_HEAD = 1 << 16  # bytes of a request before its body
MAX_IDLE = 200  # connections that are kept alive for another request
HEAD_TIMEOUT = 5.0  # seconds for TLS, and as many for a request's head
IDLE_TIMEOUT = 75.0  # seconds. A proxy usually gives up after 60, and must be the first to close.
_LINGER = 5.0  # seconds for which a refused body is discarded, since a reset could hide the answer
_PIPELINE_PAUSE = 0.001  # seconds between requests that came together, so that calls go first


class Route(NamedTuple):
    """What becomes of a request."""

    outcome: Response | HandlerFactory  # A handler takes its WebSocket, or else its body.
    headers: Mapping[str, str]  # for any answer


class HttpServer:
    def __init__(self, connections: Connections, route: Callable[[Request], Route]) -> None:
        self.connections, self.route = connections, route
        self.idle: set[HttpConnection] = set()
        self.fast_path = FastPath()

    async def adopt(self, tls: ssl.SSLContext | None, peer: socket.socket) -> None:
        await aiofastnet.connect_accepted_socket(
            asyncio.get_running_loop(),
            lambda: HttpConnection(self),
            peer,
            ssl=tls,
            ssl_handshake_timeout=HEAD_TIMEOUT if tls else None,
        )


class HttpConnection(asyncio.BufferedProtocol):
    _scratch = memoryview(bytearray(READ_SIZE))  # All share it, since it is emptied at once.

    def __init__(self, server: HttpServer) -> None:
        self._server, self._parser = server, h11.Connection(h11.SERVER, MAX_HEAD)
        self._exchange: Exchange | None = None
        self._headers: Mapping[str, str] = {}
        self._wants_body = True  # A HEAD does not.
        self._early = 0  # bytes that came before the last request was answered
        self._is_last = False  # whether no further request will be read
        self._timer: asyncio.TimerHandle | None = None

    # Its transport calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._abort_after(HEAD_TIMEOUT)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        if self in self._server.idle:
            self._server.idle.remove(self)
            self._abort_after(HEAD_TIMEOUT)
        if not self._is_reading:  # The socket is still read, or the peer's close would be hidden.
            self._early += nbytes
            self._is_last |= self._early > MAX_HEAD
        if self._is_reading or not self._is_last:
            self._parser.receive_data(bytes(self._scratch[:nbytes]))
            self._read()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.idle.discard(self)
        self._abort_after(None)
        if self._exchange:
            self._exchange.lose()

    def pause_writing(self) -> None:
        if self._exchange:
            self._exchange.pause_writing()

    def resume_writing(self) -> None:
        if self._exchange:
            self._exchange.resume_writing()

    # Its exchange calls these too.

    def respond(self, response: Response) -> None:
        server, unread = self._server, self._parser.their_state in (h11.SEND_BODY, h11.ERROR)
        self._is_last |= unread or server.connections.draining or len(server.idle) >= MAX_IDLE
        self._is_last |= server.connections.gives_way()  # A proxy's next call belongs elsewhere.
        headers = {"Date": formatdate(usegmt=True), **self._headers, **response.headers}
        headers["Content-Type"] = f"{response.type}; charset=utf-8"
        headers |= {} if response.body is None else {"Content-Length": str(len(response.body))}
        headers |= {"Connection": "close"} if self._is_last else {}
        status, listed = response.status, [*headers.items()]
        head = h11.Response(status_code=status, reason=status.phrase, headers=listed)
        self._send(head, *([h11.Data(response.body)] if response.body and self._wants_body else []))

    def write(self, piece: bytes) -> None:
        self._send(h11.Data(piece))

    def finish(self) -> None:
        """End the response, and go on to the next request if there can be one."""
        parser, transport = self._parser, self._transport
        self._send(h11.EndOfMessage())
        self._exchange, self._early = None, 0
        if transport.is_closing():
            return
        transport.resume_reading()
        self._abort_after(IDLE_TIMEOUT)
        if parser.their_state in (h11.SEND_BODY, h11.ERROR):
            self._abort_after(_LINGER)
            if transport.can_write_eof():
                with suppress(OSError):  # It may just have been reset.
                    transport.write_eof()
        elif parser.our_state is not h11.DONE or self._is_last:
            transport.close()
        else:
            parser.start_next_cycle()
            self._server.idle.add(self)
            if parser.trailing_data[0]:
                transport.pause_reading()
                asyncio.get_running_loop().call_later(_PIPELINE_PAUSE, self._resume)

    # These read requests.

    @property
    def _is_reading(self) -> bool:
        """Whether a request is still to come, in whole or in part, and is still of use."""
        wanted = self._parser.our_state in (h11.IDLE, h11.SEND_RESPONSE)
        return wanted and self._parser.their_state in (h11.IDLE, h11.SEND_BODY)

    def _resume(self) -> None:
        if self._transport.get_write_buffer_size() > MAX_UNREAD:
            self._transport.abort()
        elif not self._transport.is_closing():
            self._transport.resume_reading()
            self._read()

    def _read(self) -> None:
        try:
            while self._is_reading and (event := self._parser.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.Request):
                    self._begin(event)
                    if not self._exchange:
                        break
                elif self._exchange:  # An empty message ends the body.
                    self._exchange.take(bytes(event.data) if isinstance(event, h11.Data) else b"")
        except h11.RemoteProtocolError as cause:
            error = StreamError("message", "the request is not valid HTTP, or its head is too long")
            if self._exchange:
                return self._exchange.handler.close(error)
            self._server.connections.count("refusals", "http", error.code)
            self._wants_body, self._headers = True, {}
            self.respond(requests.text(error, HTTPStatus(cause.error_status_hint)))
            self.finish()

    def _begin(self, head: h11.Request) -> None:
        headers = dict[str, str]()
        for name, value in ((x.decode(), y.decode(errors="replace")) for x, y in head.headers):
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        target = re.sub(r"(?i)\Ahttps?://[^/?]*", "", head.target.decode())
        request = Request(head.method.decode(), target, headers)
        self._server.idle.discard(self)
        self._abort_after(None)
        outcome, self._headers = self._server.route(request)
        self._wants_body = request.method != "HEAD"
        if isinstance(outcome, Response):
            if not (request.size or "transfer-encoding" in headers):
                self._parser.next_event()  # This is its end.
            self.respond(outcome)
            self.finish()
        elif request.is_websocket:
            peer = websocket.WebSocket(self._server.connections, outcome, self._server.fast_path)
            peer.accept(self._transport, request, self._headers, self._parser.trailing_data[0])
        else:
            if self._parser.they_are_waiting_for_100_continue:
                self._send(h11.InformationalResponse(status_code=100, headers=[]))
            self._exchange = Exchange(self._server.connections, outcome, self)
            self._exchange.begin(self._transport)

    def _send(self, *events: h11.Event) -> None:
        data = b"".join(self._parser.send(event) or b"" for event in events)
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def _abort_after(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        if seconds:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._transport.abort)


class Exchange(PeerConnection):
    """A request with a body, which counts as one of the gateway's connections until its answer."""

    is_upload = True

    def __init__(self, peers: Connections, make: HandlerFactory, http: HttpConnection) -> None:
        super().__init__(peers, make)
        self._http = http

    def begin(self, transport: asyncio.Transport) -> None:
        self._on_connect(transport)

    def lose(self) -> None:
        self.handler.abort(StreamError("gone", "the peer went before its answer"))
        self._on_disconnect()

    def respond(self, response: Response) -> None:
        if self._closed_at is None and not self._transport.is_closing():
            self._http.respond(response)

    def _update_reading(self) -> None:
        if self._closed_at is None:  # After that, the socket belongs to the next request.
            super()._update_reading()

    def _probe(self) -> None:
        """The event loop can miss a reset that comes together with the last bytes."""
        try:
            self._transport.get_extra_info("socket").getpeername()
        except OSError:
            self._transport.abort()

    def _write(self, message: bytes, text: bool) -> None:
        self._http.write(message)

    def _end(self, error: StreamError | None) -> None:
        self._connections.discard(self)
        self._http.finish()
