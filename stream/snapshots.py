"""Snapshots: everything that a stream needs to go on elsewhere.

One is the magic, a version byte, a MessagePack map, and the CRC-32 of all that, little-endian.
Version 1 has no `more`.
"""

import zlib
from collections.abc import Iterable, Mapping
from typing import Annotated, TypeVar

import msgspec
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.errors import StreamError

T = TypeVar("T")

_MAGIC, _VERSION = b"VXLS", 2
_ENCODER = msgspec.msgpack.Encoder()


class Snapshot(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    pipeline: bytes  # the stage's fingerprint
    precision: str
    rate: int
    encoding: str
    offset: int  # bytes of input that it covers
    partial: bytes  # the last of those, if they end inside a sample
    arrays: dict[str, bytes]  # the stream's row of each, little-endian
    decoder: bytes
    more: bytes | None = None  # the stream's own settings, later stages and utterances
    dry: bytes = b""  # float32 input that waits to be mixed into a denoiser's audio
    far_end: bool = False  # whether the stream has that second channel
    saturations: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)] = 0
    origin: Annotated[int, msgspec.Meta(ge=0)] = 0  # the sample of a recogniser's last flush


def encode(snapshot: Snapshot) -> bytes:
    head, body = _MAGIC + bytes([_VERSION]), _ENCODER.encode(snapshot)
    return b"".join((head, body, zlib.crc32(body, zlib.crc32(head)).to_bytes(4, "little")))


def extended(data: bytes, more: bytes) -> bytes:
    return encode(msgspec.structs.replace(decode(data), more=more))


def decode(data: bytes) -> Snapshot:
    header, view = len(_MAGIC) + 1, memoryview(data)  # which slices with no copy
    if len(data) < header or data[: len(_MAGIC)] != _MAGIC:
        raise refusal("it is not a snapshot")
    if zlib.crc32(view[:-4]) != int.from_bytes(data[-4:], "little"):
        raise refusal("it is damaged")
    if data[header - 1] not in (1, _VERSION):
        raise refusal(f"it has version {data[header - 1]}, and this Voxloom reads 1 and 2")
    return unpack(view[header:-4], Snapshot)


def unpack(data: bytes | memoryview, kind: type[T]) -> T:
    """Decode any part of a snapshot that is MessagePack."""
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise refusal("it is damaged") from None


def arrays_like(models: Mapping[str, Array], saved: Mapping[str, bytes]) -> dict[str, Array]:
    """Read saved bytes as arrays that have the names, types and shapes of `models`."""
    if {k: len(x) for k, x in saved.items()} != {k: x.nbytes for k, x in models.items()}:
        raise refusal("its state is laid out by another version of Voxloom")
    return {k: np.frombuffer(saved[k], x.dtype).reshape(x.shape) for k, x in models.items()}


def check_finite(memories: Iterable[Array]) -> None:
    if not all(np.isfinite(x).all() for x in memories):
        raise refusal("its state holds NaN or infinity")


def refusal(cause: str) -> StreamError:
    return StreamError("snapshot", f"cannot resume from this snapshot: {cause}")
