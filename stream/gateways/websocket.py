"""A connection over a WebSocket. The `websockets` package checks its handshake, and writes."""

import asyncio
import logging
from collections.abc import Mapping
from string import punctuation
from urllib.parse import quote

from websockets import http11
from websockets.datastructures import Headers
from websockets.frames import Close, CloseCode, Frame, Opcode
from websockets.server import ServerProtocol

from voxloom.stream.errors import StreamError
from voxloom.stream.gateways import frames
from voxloom.stream.gateways.connections import (
    MAX_MESSAGE,
    Connections,
    HandlerFactory,
    SocketConnection,
)
from voxloom.stream.gateways.fast_path import FastPath
from voxloom.stream.gateways.requests import Request

_QUIET = logging.Logger("websockets", logging.CRITICAL)  # It would log peers' mistakes.
_HANDSHAKE = "connection", "upgrade", "sec-websocket-key", "sec-websocket-version"
_CODES = {  # Any other error is the peer's own.
    "draining": CloseCode.GOING_AWAY,
    "frame": CloseCode.PROTOCOL_ERROR,
    "text": CloseCode.INVALID_DATA,
    "size": CloseCode.MESSAGE_TOO_BIG,
    **dict.fromkeys(("failed", "internal"), CloseCode.INTERNAL_ERROR),
    **dict.fromkeys(("full", "unavailable", "unreachable"), CloseCode.TRY_AGAIN_LATER),
}


class WebSocket(SocketConnection):
    def __init__(self, peers: Connections, make: HandlerFactory, fast_path: FastPath) -> None:
        super().__init__(peers, make)
        self._fast_path = fast_path
        self._rest = bytearray()  # of a frame that is not whole yet
        self._kind = 0  # the opcode of a message that is coming in fragments
        self._fragments = bytearray()
        self._is_unreadable = self._said_close = False

    def accept(
        self,
        transport: asyncio.Transport,
        request: Request,
        headers: Mapping[str, str],
        rest: bytes,
    ) -> None:
        """Take over a connection whose request has been read, with the `rest` that followed it."""
        given = {
            x: quote(text, punctuation + " ")
            for x, text in request.headers.items()
            if x in _HANDSHAKE
        }
        response = ServerProtocol(logger=_QUIET).accept(http11.Request("/", Headers(given)))
        response.headers.update(headers)
        transport.write(response.serialize())
        if response.status_code != 101:
            return transport.close()
        transport.set_protocol(self)
        self._on_connect(transport)
        if rest:
            self.data_received(rest)

    def data_received(self, data: bytes | bytearray) -> None:
        if self._is_unreadable:
            return self._charge()
        if self._rest:
            self._rest += data
            data = self._rest
        at = 0
        try:
            while frame := frames.frame_at(data, at):
                first, (payload, at) = data[at], frame
                if first == frames.WHOLE_BINARY and not self._kind:
                    self.take(payload)
                elif first == frames.WHOLE_TEXT and not self._kind:
                    self._take_text(payload)
                else:
                    self._take_frame(first, payload)
        except StreamError as error:  # Such a frame is not read, so no later one can be found.
            self._is_unreadable = True
            self._refuse(error)
        if data is self._rest:
            del self._rest[:at]
        elif at < len(data):
            self._rest += data[at:]

    def check(self, now: float) -> None:
        was_fast = self._fast_path.settle(self._polled)
        super().check(now)
        if was_fast or self._polled is None or self._rest or self._kind or self._is_unreadable:
            return
        if steady := self.handler.steady():
            self._fast_path.enter(self._polled, self, steady)

    def set_polled(self, polled: bool) -> None:
        if not polled:
            self._fast_path.leave(self._polled)
        super().set_polled(polled)

    def count_messages(self, count: int) -> None:
        self._allowance -= count
        self._received |= count > 0

    def _take_text(self, payload: bytes) -> None:
        try:
            message = payload.decode()
        except UnicodeDecodeError:
            return self._refuse(StreamError("text", "a text message is not UTF-8"))
        self.take(message)

    def _take_frame(self, first: int, payload: bytes) -> None:
        """Take any frame but a whole message."""
        opcode, final = first & frames.OPCODE, bool(first & frames.FINAL)
        self._charge()
        if first & frames.RESERVED:
            self._refuse(StreamError("frame", "a frame uses an extension that was not agreed"))
        elif opcode in (Opcode.CONT, Opcode.TEXT, Opcode.BINARY):
            self._take_fragment(opcode, final, payload)
        elif opcode not in [*Opcode] or not final or len(payload) > frames.SHORT_SIZE:
            self._refuse(
                StreamError("frame", "a control frame is unknown, too long or in fragments")
            )
        elif opcode == Opcode.PING:
            self._send_frame(Opcode.PONG, payload)
        elif opcode == Opcode.CLOSE:
            self._send_close(CloseCode.NORMAL_CLOSURE, "")
            self._transport.close()
            self.handler.close()

    def _take_fragment(self, opcode: int, final: bool, payload: bytes) -> None:
        if (opcode == Opcode.CONT) != bool(self._kind):
            return self._refuse(StreamError("frame", "a message's fragments are out of order"))
        if len(self._fragments) + len(payload) > MAX_MESSAGE:
            return self._refuse(frames.too_long())
        self._kind = kind = self._kind or opcode
        self._fragments += payload
        if final:
            message, self._kind, self._fragments = bytes(self._fragments), 0, bytearray()
            self._take_text(message) if kind == Opcode.TEXT else self.take(message)

    def _refuse(self, error: StreamError) -> None:
        self._charge()
        self.handler.close(error)

    def _write(self, message: bytes, text: bool) -> None:
        self._send_frame(Opcode.TEXT if text else Opcode.BINARY, message)

    def _probe(self) -> None:
        self._wrote = True
        self._send_frame(Opcode.PONG, b"")  # A pong that was not asked for needs no answer.

    def _end(self, error: StreamError | None) -> None:
        code: int = CloseCode.NORMAL_CLOSURE
        reason = str(error or "")
        if error and (own := self.handler.close_frames.get(error.code)):
            code, reason = own[0], f"{own[1]}: {reason}"
        elif error:
            code = _CODES.get(error.code, CloseCode.POLICY_VIOLATION)
        room = frames.SHORT_SIZE - 2  # The code takes two bytes.
        fitting = reason.encode(errors="replace")[:room]
        self._send_close(code, fitting.decode(errors="ignore"))

    def _send_close(self, code: int, reason: str) -> None:
        self._send_frame(Opcode.CLOSE, Close(code, reason).serialize())
        self._said_close = True

    def _send_frame(self, opcode: Opcode, payload: bytes) -> None:
        if not (self._said_close or self._transport.is_closing()):
            self._transport.write(Frame(opcode, payload).serialize(mask=False))
