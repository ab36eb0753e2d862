"""The paths of the HTTP port: who may use each, and which protocol it leads to."""

from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from importlib import resources
from typing import NamedTuple
from urllib.parse import parse_qs

from voxloom.stream.errors import StreamError
from voxloom.stream.gateways import deepgram, forms, metrics, openai, requests
from voxloom.stream.gateways.connections import Connections, HandlerFactory
from voxloom.stream.gateways.deepgram_live import DeepgramLive
from voxloom.stream.gateways.deepgram_posts import DeepgramFile, DeepgramGrant
from voxloom.stream.gateways.http import Route
from voxloom.stream.gateways.native import Native
from voxloom.stream.gateways.requests import Request, Response
from voxloom.stream.gateways.sessions import ClientPool, as_stream_error
from voxloom.stream.gateways.settings import GatewaySettings
from voxloom.stream.gateways.twilio import Twilio
from voxloom.stream.gateways.vosk import Vosk
from voxloom.stream.net.logs import log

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


class _Path(NamedTuple):
    protocol: str
    methods: str
    takes_websocket: bool = False


_READ = "GET, HEAD, OPTIONS"
_PATHS = {
    "/stream": _Path("stream", _READ, takes_websocket=True),
    "/twilio": _Path("twilio", _READ, takes_websocket=True),
    "/vosk": _Path("vosk", _READ, takes_websocket=True),
    "/v1/listen": _Path("deepgram", f"POST, {_READ}", takes_websocket=True),
    "/v1/auth/grant": _Path("deepgram", "POST, OPTIONS"),
    "/v1/audio/transcriptions": _Path("openai", "POST, OPTIONS"),
    "/v1/models": _Path("openai", _READ),
}
_PUBLIC = "/healthz", "/readyz", *_FILES
_PLAIN = _Path("http", _READ)
_UNSPOKEN = {  # the vendors' other WebSockets, which must not be taken for Vosk's
    **dict.fromkeys(("/v2/listen", "/v1/speak", "/v2/speak", "/v1/agent/converse"), "deepgram"),
    "/v1/realtime": "openai",
}
_FAILURES: dict[str, Callable[[StreamError], Response]] = {
    "deepgram": deepgram.failure,
    "openai": openai.failure,
}


class Routes:
    def __init__(self, settings: GatewaySettings, pool: ClientPool, peers: Connections) -> None:
        self._settings, self._pool, self._connections = settings, pool, peers

    def route(self, request: Request) -> Route:
        path, headers = _path_of(request), dict(_HEADERS)
        try:
            return Route(self._answer(request, path, headers), headers)
        except ValueError:
            error = StreamError("message", "an address in the request is malformed")
        except Exception as cause:
            error = as_stream_error(cause)
        self._connections.count("refusals", path.protocol, error.code)
        if error.code != "path":
            sender = {name: request.headers.get(name, "")[:200] for name in ("origin", "host")}
            fields = {"protocol": path.protocol, "code": error.code, "cause": str(error)}
            log("request refused", "warning", **fields, **sender)
        headers |= {"WWW-Authenticate": "Bearer"} if error.code == "denied" else {}
        headers |= {"Allow": path.methods} if error.code == "method" else {}
        return Route(_FAILURES.get(path.protocol, _failure)(error), headers)

    def _answer(
        self, request: Request, path: _Path, headers: dict[str, str]
    ) -> Response | HandlerFactory:
        """Give an answer or a handler, or raise why there is none. It adds to the `headers`."""
        if not path.methods:
            raise StreamError("path", f"the paths are {', '.join(_PATHS)}")
        if request.method not in path.methods.split(", "):
            raise StreamError("method", f"this path takes {path.methods}")
        if request.path in _PUBLIC and not request.is_websocket:
            return self._public(request.path)
        headers |= self._check_origin(request)
        if request.method == "OPTIONS":
            asked = requests.header(request.headers.get("access-control-request-headers", ""))
            headers |= {"Allow": path.methods, "Access-Control-Allow-Headers": asked}
            return requests.text("ok")
        admitted = self._check_token(request, headers)
        if request.method != "POST" and not path.takes_websocket:
            return self._report(request.path)
        if request.method != "POST" and not request.is_websocket:
            raise StreamError("upgrade", "this path is for a WebSocket")
        if request.headers.get("content-encoding", "").lower() not in ("", "identity"):
            raise StreamError("message", "a body cannot be compressed with Content-Encoding")
        if refusal := self._connections.refusal():
            raise refusal
        return self._handler(request, path.protocol, admitted, headers)

    def _public(self, path: str) -> Response:
        if file := _FILES.get(path):
            return Response(file.read_bytes(), _TYPES[file.name.rpartition(".")[2]])
        refusal = self._connections.refusal() or self._pool.inventory.refusal()
        if refusal and path == "/readyz":
            return requests.text(refusal, HTTPStatus.SERVICE_UNAVAILABLE)
        return requests.text("ok")

    def _report(self, path: str) -> Response:
        inventory = self._pool.inventory
        if path == "/metrics":
            return metrics.page(self._connections.board)
        if path == "/status":
            served = {"models": inventory.offers, "workers": inventory.workers}
            count = sum(self._connections.board.connections())
            return requests.json({"connections": count, **served})
        return openai.models(inventory, path.removeprefix("/v1/models").removeprefix("/"))

    def _check_origin(self, request: Request) -> dict[str, str]:
        """Give the headers that let an allowed page on another site read the answer."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        # A page names its origin in a WebSocket or a POST, but not when it reads from its own.
        page = f"http://{host}" if origin is None and request.path == "/status" else origin
        if page is not None and not self._settings.access.allows(page, host):
            raise StreamError("forbidden", "this origin needs --allow-origin")
        if origin is None:
            return {}
        allowed = {"Access-Control-Allow-Origin": requests.header(origin), "Vary": "Origin"}
        return allowed | {"Access-Control-Expose-Headers": "*"}

    def _check_token(self, request: Request, headers: dict[str, str]) -> bool:
        """Say whether the peer has been admitted. Twilio can give the token only in a message."""
        access = self._settings.access
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        subprotocol, *rest = request.listed("sec-websocket-protocol")
        if subprotocol.lower() in ("token", "bearer") and rest:  # A browser can send no header.
            headers["Sec-WebSocket-Protocol"], token = requests.header(subprotocol), rest[0]
        elif scheme.lower() not in ("token", "bearer"):
            # A token may hold a plus, which nobody means as a space.
            token = parse_qs(request.query.replace("+", "%2B")).get("token", [""])[0]
        token = token.strip()
        if request.path != "/twilio":
            if access.admits(token) or (request.path == "/v1/listen" and access.granted(token)):
                return True
            raise StreamError("denied", "the token is missing or wrong")
        if not access.twilio_secret:
            return access.admits(token)
        signature, host = (request.headers.get(x, "") for x in ("x-twilio-signature", "host"))
        if not access.signed(signature, host, request.target):
            raise StreamError("forbidden", "Twilio's signature is wrong")
        return True

    def _handler(
        self, request: Request, protocol: str, admitted: bool, headers: dict[str, str]
    ) -> HandlerFactory:
        settings, pool = self._settings, self._pool
        match protocol:
            case "stream":
                return partial(Native, pool, max_upload=settings.max_upload)
            case "twilio":
                access = None if admitted else settings.access
                return partial(Twilio, pool, return_audio=settings.return_audio, access=access)
            case "vosk":
                path = "" if request.path == "/vosk" else request.path
                return partial(Vosk, pool, rate=settings.vosk_rate, path=path)
            case "openai":
                boundary = forms.boundary_of(request, settings.max_upload)
                return partial(openai.OpenAI, pool, boundary=boundary, settings=settings)
            case "deepgram" if request.path == "/v1/auth/grant":
                return partial(DeepgramGrant, pool, access=settings.access)
        job = deepgram.Job(request, pool.inventory, settings)
        headers["dg-request-id"] = job.id
        return partial(DeepgramLive if request.is_websocket else DeepgramFile, pool, job=job)


def _path_of(request: Request) -> _Path:
    """A path that does not exist has no methods, but its protocol gives the error's shape."""
    name = "/v1/models" if request.path.startswith("/v1/models/") else request.path
    if name in _PATHS:
        return _PATHS[name]
    if name in _UNSPOKEN:
        return _Path(_UNSPOKEN[name], "")
    if request.is_websocket and name != "/status":  # vosk-server takes any path.
        return _PATHS["/vosk"]
    if name in (*_PUBLIC, "/status", "/metrics"):
        return _PLAIN
    return _Path("openai" if name.startswith("/v1/") else "http", "")


def _failure(error: StreamError) -> Response:
    return requests.text(error, requests.status_of(error))
