"""The base of every protocol: one connection's side of it, with no I/O."""

import math
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec

from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.requests import Response
from voxloom.stream.gateways.sessions import CALL_LEAD, ClientPool, Session, as_stream_error
from voxloom.stream.net.protocol import malformed
from voxloom.stream.results import Result

T = TypeVar("T")

_CALL_STREAMS = 16  # A peer with more streams than this is no call.


class SteadyCall(NamedTuple):
    """How a call's packets can reach its only session without its handler."""

    session: Session
    # Without this, each binary message is audio. With it, text messages are numbered packets: given
    # one, the offset and the last number, it gives the audio and its number, or None if in doubt.
    unpack: Callable[[bytes, int, int], tuple[bytes, int] | None] | None = None
    number: int = 0
    skipped: Callable[[int, int], None] | None = None  # is then told the bytes and the last number


class Peer:
    """The other end of a handler's connection. This base class is one that cannot be answered."""

    def send(self, message: bytes, text: bool = False) -> None:
        pass

    def respond(self, response: Response) -> None:
        """Answer a POST. If the response has no body, what is sent after it is the body."""

    def throttle(self, throttled: bool) -> None:
        """Stop reading from the peer, or go on."""

    def close(self, error: StreamError | None = None) -> None:
        """End the connection, once all that was sent has left."""


class Handler:
    """Takes a peer's messages, feeds its sessions, and sends their results back."""

    name = ""
    max_queued = 1 << 18  # bytes in its sessions' queues, beyond which the peer is throttled
    idle_timeout = math.inf  # seconds; it holds where it is shorter than the gateway's
    may_be_silent = False  # whether the peer is exempt from any timeout for sending
    is_telephony = False  # whether the protocol carries only calls, and never files
    close_frames: Mapping[str, tuple[int, str]] = {}  # a WebSocket's own, by the error's code

    def __init__(self, pool: ClientPool, peer: Peer) -> None:
        self.pool, self.inventory, self.peer = pool, pool.inventory, peer
        self.sessions: set[Session] = set()
        self.queued = 0
        self.closing = False  # whether it takes no more messages
        self.error: StreamError | None = None  # why, if that was not the peer's wish

    # The connection calls these. A `StreamError` ends it.

    def next_message(self, buffer: bytearray) -> Any:
        """Over plain TCP, remove the first message and return it, or None until it is whole."""
        raise NotImplementedError

    def receive(self, message: Any) -> None:
        """Act on a message. Over a WebSocket, it is a `str` or `bytes`."""
        raise NotImplementedError

    def close(self, error: StreamError | None = None) -> None:
        """Finish every stream, so that its last events are given, and then close."""
        self.error = self.error or error
        if not self.closing:
            self.closing = True
            self._finish_sessions()
            self._close_if_done()

    def abort(self, error: StreamError) -> None:
        """End every stream at once, with whatever audio it has left, and then close."""
        for session in self.sessions:
            session.abort(error)
        self.close(error)

    def is_ahead(self, now: float) -> bool:
        """Whether the peer has asked for more work than a call could have by this time."""
        too_many = len(self.sessions) > _CALL_STREAMS
        return too_many or any(each.lead(now) > CALL_LEAD for each in self.sessions)

    def lead(self, now: float) -> float:
        """The seconds of audio by which it is ahead. Each stream counts, however little it has."""
        return sum(max(each.lead(now), CALL_LEAD) for each in self.sessions)

    def steady(self) -> SteadyCall | None:
        """Offer to be passed by, until a message comes that is no ordinary packet."""
        return None

    def probe(self) -> None:
        """Over plain TCP, send something that means nothing, which fails if the peer has gone."""

    def keep_alive(self) -> None:
        """Called when nothing has passed either way for a second."""

    # Its sessions call these.

    def on_open(self, session: Session) -> None:
        pass

    def on_result(self, session: Session, result: Result) -> None:
        pass

    def on_error(self, session: Session, error: StreamError) -> None:
        """The stream was refused, or has been lost. It drops its audio until it is finished."""
        self.close(error)

    def on_end(self, session: Session) -> None:
        """The stream has been finished, and has given its last result."""

    def remove(self, session: Session) -> None:
        self.sessions.remove(session)
        try:
            self.on_end(session)
        except Exception as error:
            self.close(as_stream_error(error))
        self._close_if_done()

    def add_queued(self, size: int) -> None:
        """Count the bytes that join its sessions' queues or, if negative, that leave them."""
        self.queued += size
        self.peer.throttle(self.queued > self.max_queued)

    # Protocols use or extend these.

    def _new_id(self) -> str:
        return f"{self.name}-{secrets.token_hex(6)}"

    def _finish_sessions(self) -> None:
        for session in list(self.sessions):
            session.finish()

    def _close_if_done(self) -> None:
        if self.closing and not self.sessions:
            self._send_last()
            self.peer.close(self.error)

    def _send_last(self) -> None:
        """Send the message that ends a connection, if the protocol has one."""


def parsed(text: str | bytes | bytearray, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        return decoder.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise malformed(str(error)[:200]) from None
