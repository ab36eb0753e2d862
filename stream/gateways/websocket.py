"""A connection over a WebSocket, whose frames picows reads."""

import asyncio
import logging
from collections.abc import Mapping

from picows import (
    WSAutoPingStrategy,
    WSCloseCode,
    WSFrame,
    WSListener,
    WSMsgType,
    WSTransport,
    WSUpgradeResponse,
    WSUpgradeResponseWithListener,
)
from picows.picows import WSProtocol  # type: ignore[attr-defined]

from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.connections import MAX_MESSAGE, READ_SIZE, PeerConnection
from voxloom.stream.gateways.requests import Request

_QUIET = logging.Logger("picows", logging.CRITICAL)  # It would log peers' mistakes.
_HANDSHAKE = "Upgrade", "Sec-WebSocket-Key", "Sec-WebSocket-Version"
_TEXT, _BINARY = WSMsgType.TEXT, WSMsgType.BINARY
_MAX_REASON = 123  # bytes, as a control frame allows
_CODES = {  # Any other error is the peer's own.
    "draining": WSCloseCode.GOING_AWAY,
    "frame": WSCloseCode.PROTOCOL_ERROR,
    "text": WSCloseCode.INVALID_TEXT,
    "size": WSCloseCode.MESSAGE_TOO_BIG,
    **dict.fromkeys(("failed", "internal"), WSCloseCode.INTERNAL_ERROR),
    **dict.fromkeys(("full", "unavailable", "unreachable"), WSCloseCode.TRY_AGAIN_LATER),
}


class WebSocket(PeerConnection, WSListener):
    def accept(
        self,
        transport: asyncio.Transport,
        request: Request,
        headers: Mapping[str, str],
        rest: bytes,
    ) -> None:
        """Take over a connection whose request has been read, with the `rest` that followed it.

        picows has no public way to adopt a socket, so its version is pinned.
        """
        response = WSUpgradeResponse.create_101_response(dict(headers))
        protocol = WSProtocol(
            host_port=None,
            ws_path=None,
            is_client_side=False,
            ws_listener_factory=lambda _: WSUpgradeResponseWithListener(response, self),
            logger=_QUIET,
            disconnect_on_exception=True,
            websocket_handshake_timeout=None,
            enable_auto_ping=False,
            auto_ping_idle_timeout=0,
            auto_ping_reply_timeout=0,
            auto_ping_strategy=WSAutoPingStrategy.PING_WHEN_IDLE,
            enable_auto_pong=False,  # so that pings count as messages
            max_frame_size=MAX_MESSAGE,
            extra_headers=None,
            read_buffer_init_size=READ_SIZE,
        )
        transport.set_protocol(protocol)
        protocol.connection_made(transport)
        # Firefox says "keep-alive, Upgrade", as it may, but picows takes that word only alone.
        upgrades = "upgrade" in map(str.lower, request.listed("connection"))
        lines = [f"{name}: {request.headers.get(name.lower(), '')[:100]}" for name in _HANDSHAKE]
        lines += ["Connection: upgrade"] * upgrades
        data = "\r\n".join(["GET / HTTP/1.1", *lines, "\r\n"]).encode() + rest
        while data and not transport.is_closing():
            size = min(len(room := protocol.get_buffer(-1)), len(data))
            room[:size], data = data[:size], data[size:]
            protocol.buffer_updated(size)

    def on_ws_connected(self, transport: WSTransport) -> None:
        self._socket = transport
        self._kind: WSMsgType | None = None  # of a message that is coming in fragments
        self._fragments = bytearray()
        self._on_connect(transport.underlying_transport)

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        kind = frame.msg_type
        if frame.rsv1 or frame.rsv2 or frame.rsv3:
            self._refuse("frame", "a frame uses an extension that was not agreed")
        elif kind in (_TEXT, _BINARY) and frame.fin and self._kind is None:
            self._take_message(kind, frame.get_payload_as_bytes())
        elif kind == WSMsgType.CLOSE:
            transport.send_close(WSCloseCode.OK)
            transport.disconnect()
            self.handler.close()
        elif kind in (WSMsgType.PING, WSMsgType.PONG):
            self._charge()
            if kind == WSMsgType.PING:
                transport.send_pong(frame.get_payload_as_bytes())
        else:
            self._take_fragment(kind, frame)

    def on_ws_disconnected(self, transport: WSTransport) -> None:
        self._on_disconnect()

    def _take_fragment(self, kind: WSMsgType, frame: WSFrame) -> None:
        if (kind == WSMsgType.CONTINUATION) == (self._kind is None):
            return self._refuse("frame", "a message's fragments are out of order")
        if len(self._fragments) + frame.payload_size > MAX_MESSAGE:
            return self._refuse("size", f"a message may take {MAX_MESSAGE:,} bytes")
        self._kind = kind = kind if self._kind is None else self._kind
        self._fragments += frame.get_payload_as_bytes()
        if frame.fin:
            data, self._kind, self._fragments = bytes(self._fragments), None, bytearray()
            self._take_message(kind, data)
        else:
            self._charge()

    def _take_message(self, kind: WSMsgType, data: bytes) -> None:
        try:
            message = data.decode() if kind == _TEXT else data
        except UnicodeDecodeError:
            return self._refuse("text", "a text message is not UTF-8")
        self.take(message)

    def _refuse(self, code: str, cause: str) -> None:
        self._charge()
        self.handler.close(StreamError(code, cause))

    def _write(self, message: bytes, text: bool) -> None:
        self._socket.send(_TEXT if text else _BINARY, message)

    def _probe(self) -> None:
        self._wrote = True
        self._socket.send_pong()  # A pong that was not asked for needs no answer.

    def _end(self, error: StreamError | None) -> None:
        code = _CODES.get(error.code, WSCloseCode.POLICY_VIOLATION) if error else WSCloseCode.OK
        reason = str(error or "")
        if error and (own := self.handler.close_frames.get(error.code)):
            code, reason = WSCloseCode(own[0]), f"{own[1]}: {reason}"
        reason = reason.encode(errors="replace")[:_MAX_REASON].decode(errors="ignore")
        self._socket.send_close(code, reason.encode())
