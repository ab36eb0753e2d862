"""Cutting a client's WebSocket frames out of its bytes, as RFC 6455 lays them out.

The parser of the `websockets` package takes longer than all the rest of a packet's way.
"""

from websockets.frames import Opcode, apply_mask  # type: ignore[attr-defined]

from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.connections import MAX_MESSAGE

FINAL, RESERVED, OPCODE = 0x80, 0x70, 0x0F  # bits of a frame's first byte
WHOLE_TEXT, WHOLE_BINARY = FINAL | Opcode.TEXT, FINAL | Opcode.BINARY
SHORT_SIZE = 125  # bytes of a payload whose size fits the second byte, as a control frame's must
_MASKED = 0x80


def frame_at(data: bytes | bytearray, at: int) -> tuple[bytes, int] | None:
    """The payload of the frame that begins here, and its end. It is None until it is whole."""
    if at + 2 > len(data):
        return None
    size, start = data[at + 1] - _MASKED, at + 6
    if size > SHORT_SIZE:
        start += 2 if size == SHORT_SIZE + 1 else 8
        if (size := int.from_bytes(data[at + 2 : start - 4])) > MAX_MESSAGE:
            raise too_long()
    elif size < 0:
        raise StreamError("frame", "a client's frame is not masked")
    if (end := start + size) > len(data):
        return None
    return apply_mask(data[start:end], data[start - 4 : start]), end


def too_long() -> StreamError:
    return StreamError("size", f"a message may take {MAX_MESSAGE:,} bytes")
