"""What the HTTP port is asked, and what it answers. No socket appears here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec

from voxloom.stream.errors import StreamError
from voxloom.stream.texts import printable

T = TypeVar("T", bound=msgspec.Struct)

_STATUSES = {  # Any other error is a bad request.
    "denied": HTTPStatus.UNAUTHORIZED,
    "forbidden": HTTPStatus.FORBIDDEN,
    "path": HTTPStatus.NOT_FOUND,
    "method": HTTPStatus.METHOD_NOT_ALLOWED,
    "idle": HTTPStatus.REQUEST_TIMEOUT,
    "size": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "upgrade": HTTPStatus.UPGRADE_REQUIRED,
    **dict.fromkeys(("failed", "internal"), HTTPStatus.INTERNAL_SERVER_ERROR),
    **dict.fromkeys(
        ("draining", "full", "unavailable", "unreachable"), HTTPStatus.SERVICE_UNAVAILABLE
    ),
}
_MAX_HEADER = 1000  # characters of a text in a header


@dataclass(frozen=True)
class Request:
    method: str
    target: str
    headers: Mapping[str, str]  # by their names in lower case

    @property
    def path(self) -> str:
        return self.target.partition("?")[0].rstrip("/") or "/"

    @property
    def query(self) -> str:
        return self.target.partition("?")[2]

    @property
    def size(self) -> int:
        """The length of its body, if it states one."""
        return int(self.headers.get("content-length", 0))

    @property
    def is_websocket(self) -> bool:
        return self.method == "GET" and self.headers.get("upgrade", "").lower() == "websocket"

    def listed(self, name: str) -> list[str]:
        """Split a header that is a list."""
        return [each.strip() for each in self.headers.get(name, "").split(",")]


@dataclass
class Response:
    body: bytes | None  # None if it follows in pieces
    type: str
    status: HTTPStatus = HTTPStatus.OK
    headers: dict[str, str] = field(default_factory=dict)


def text(body: object, status: HTTPStatus = HTTPStatus.OK) -> Response:
    return Response(f"{body}\n".encode(errors="backslashreplace"), "text/plain", status)


def json(body: object, status: HTTPStatus = HTTPStatus.OK) -> Response:
    return Response(msgspec.json.encode(body), "application/json", status)


def status_of(error: StreamError) -> HTTPStatus:
    return _STATUSES.get(error.code, HTTPStatus.BAD_REQUEST)


def header(value: object) -> str:
    """Make any text safe to send as a header."""
    return printable(str(value)).encode("ascii", "backslashreplace").decode()[:_MAX_HEADER].strip()


def converted(pairs: Iterable[tuple[str, str]], kind: type[T]) -> tuple[T, dict[str, str]]:
    """Read a query or a form as a struct, whose tuples take every value that a name is given.

    Also gives the other parameters, apart from those that are empty or "false".
    """
    defaults = {each.name: each.default for each in msgspec.structs.fields(kind)}
    own, others = dict[str, Any](), dict[str, str]()
    for key, value in pairs:
        name = key.removesuffix("[]")
        if name not in defaults:
            others |= {name: value} if value.lower() not in ("", "false") else {}
        elif value and defaults[name] == ():
            own.setdefault(name, []).append(value)
        elif value:
            own[name] = value
    try:
        return msgspec.convert(own, kind, strict=False), others
    except msgspec.ValidationError as error:
        cause, _, name = str(error).partition(" - at `$.")
        raise StreamError("option", f"{name.rstrip('`')}: {cause[:200]}") from None
