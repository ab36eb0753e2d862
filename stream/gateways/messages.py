"""What all protocols share: how a peer's JSON is read, and what a peer is told of a fault."""

import traceback
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from voxloom.stream.errors import StreamError
from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import malformed
from voxloom.stream.recognition import missing
from voxloom.stream.results import Event

T = TypeVar("T")


def parsed(text: str | bytes | bytearray, decoder: msgspec.json.Decoder[T]) -> T:
    try:
        return decoder.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise malformed(str(error)[:200]) from None


def blame(error: Exception) -> StreamError:
    """What a peer is told. A bug of ours is logged, and costs only the connection that met it."""
    if isinstance(error, StreamError):
        return error
    log("internal error", "error", trace="".join(traceback.format_exception(error)))
    return StreamError("internal", "an internal error, which the gateway has logged")


def warnings_in(events: Sequence[Event]) -> list[str]:
    """The sentences that the command line would print on standard error for these events."""
    words = [event.label or "" for event in events if event.type == "unknown_word"]
    texts = [event.text or "" for event in events if event.type == "warning"]
    return [missing.warning(words), *texts] if words else texts
