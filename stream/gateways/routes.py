"""The HTTP port: the page, the health checks, and the paths that lead to each protocol."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial
from http import HTTPStatus
from importlib import resources
from urllib.parse import parse_qs

import msgspec
from picows import (
    WSUpgradeRequest,
    WSUpgradeResponse,
    WSUpgradeResponseWithListener,
    ws_create_server,
)

from voxloom.stream.gateways.connections import MAX_MESSAGE, Connections, HandlerFactory
from voxloom.stream.gateways.native import Native
from voxloom.stream.gateways.sessions import ClientPool
from voxloom.stream.gateways.settings import GatewaySettings
from voxloom.stream.gateways.twilio import Twilio
from voxloom.stream.gateways.vosk import Vosk
from voxloom.stream.gateways.websocket import WebSocket
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.logs import log

_HANDSHAKE = 5  # seconds for TLS, and as many for a request
_PROTOCOLS = "/stream", "/twilio", "/vosk"
_PAGE = resources.files(__package__) / "page"
_FILES = {"/" + file.name.removesuffix("index.html"): file for file in _PAGE.iterdir()}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; media-src blob:; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

Answer = WSUpgradeResponseWithListener


class Routes:
    def __init__(self, settings: GatewaySettings, pool: ClientPool, peers: Connections) -> None:
        self._settings, self._pool, self._connections = settings, pool, peers

    async def listen(self, address: Address) -> asyncio.Server:
        tls = self._settings.tls()
        return await ws_create_server(
            self._answer,
            address.host,
            address.port,
            websocket_handshake_timeout=_HANDSHAKE,
            logger_name=logging.Logger("picows", logging.CRITICAL),  # It logs peers' mistakes.
            enable_auto_pong=False,  # so that pings count as messages
            max_frame_size=MAX_MESSAGE,
            backlog=self._connections.limit,
            ssl=tls,
            ssl_handshake_timeout=_HANDSHAKE if tls else None,
        )

    def _answer(self, request: WSUpgradeRequest) -> Answer:
        # Firefox says "keep-alive, Upgrade", as it may, but picows takes that word only alone.
        if "upgrade" in request.headers.get("Connection", "").lower().replace(",", " ").split():
            request.headers["Connection"] = "upgrade"
        try:
            return self._route(request.path.decode(), request.headers)
        except ValueError:
            return _text(HTTPStatus.BAD_REQUEST, "an address in the request is malformed")

    def _route(self, target: str, headers: Mapping[str, str]) -> Answer:
        path, _, query = target.partition("?")
        path, host = path.rstrip("/") or "/", headers.get("Host", "")
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else _token_in(query)
        upgrade = headers.get("Upgrade", "").lower() == "websocket"
        access, inventory = self._settings.access, self._pool.inventory
        if path == "/readyz" and (refusal := self._connections.refusal() or inventory.refusal()):
            return _text(HTTPStatus.SERVICE_UNAVAILABLE, refusal)
        if path in ("/healthz", "/readyz"):
            return _text(HTTPStatus.OK, "ok")
        if path in _FILES and not upgrade:
            return _body(_TYPES[_FILES[path].name.rpartition(".")[2]], _FILES[path].read_bytes())
        if not upgrade and path != "/status" and path not in _PROTOCOLS:
            return _text(HTTPStatus.NOT_FOUND, f"the paths are {', '.join(_PROTOCOLS)}")

        # A page names its origin when it opens a WebSocket, but not when it reads from its own.
        origin = headers.get("Origin", None if upgrade else f"http://{host}")
        if origin is not None and not access.allows(origin, host):
            return _denied(HTTPStatus.FORBIDDEN, "this origin needs --allow-origin", origin=origin)
        admitted = access.admits(token)
        if path == "/twilio" and access.twilio_secret:
            if not access.signed(headers.get("X-Twilio-Signature", ""), host, target):
                return _denied(HTTPStatus.FORBIDDEN, "Twilio's signature is wrong", host=host)
            admitted = True
        if not admitted and path != "/twilio":  # Twilio can give the token only in a message.
            return _denied(HTTPStatus.UNAUTHORIZED, "the token is missing or wrong")

        if path == "/status":
            served = {"models": inventory.offers, "workers": inventory.workers}
            status = {"connections": len(self._connections), **served}
            return _body("application/json", msgspec.json.encode(status))
        if not upgrade:
            return _text(HTTPStatus.UPGRADE_REQUIRED, "this path is for a WebSocket")
        if refusal := self._connections.refusal():
            return _denied(HTTPStatus.SERVICE_UNAVAILABLE, f"{refusal.code}: {refusal}")
        socket = WebSocket(self._connections, self._protocol(path, admitted))
        return Answer(WSUpgradeResponse.create_101_response(), socket)

    def _protocol(self, path: str, admitted: bool) -> HandlerFactory:
        """A WebSocket at an unknown path is Vosk's, as on vosk-server."""
        settings, pool = self._settings, self._pool
        if path == "/stream":
            return partial(Native, pool, max_upload=settings.max_upload)
        if path == "/twilio":
            access = None if admitted else settings.access
            return partial(Twilio, pool, return_audio=settings.return_audio, access=access)
        return partial(Vosk, pool, rate=settings.vosk_rate, path="" if path == "/vosk" else path)


def _token_in(query: str) -> str:
    """A token may hold a plus, which nobody means as a space."""
    return parse_qs(query.replace("+", "%2B")).get("token", [""])[0]


def _body(kind: str, body: bytes, status: HTTPStatus = HTTPStatus.OK) -> Answer:
    headers = _HEADERS | {"Content-Type": f"{kind}; charset=utf-8"}
    if status == HTTPStatus.UNAUTHORIZED:
        headers["WWW-Authenticate"] = "Bearer"
    response = WSUpgradeResponse.create_ok_response(body, headers)
    response.status = status
    return Answer(response, None)


def _text(status: HTTPStatus, text: object) -> Answer:
    return _body("text/plain", f"{text}\n".encode(), status)


def _denied(status: HTTPStatus, cause: str, **fields: str) -> Answer:
    log("request refused", "warning", cause=cause, **{k: x[:200] for k, x in fields.items()})
    return _text(status, cause)
