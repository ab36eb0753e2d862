"""`.vlm`: Voxloom's own format. It holds graphs and weights, and no code of any kind.

    "VOXLOOM\\0" | version: uint32 | header's length: uint32 | JSON header | arrays | SHA-256

Integers are little-endian, and the checksum covers all that comes before it.
"""

import hashlib
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.options import Options, check_names
from voxloom.engine.graph.nodes import DynamicAffine, Gather, IntegerAffine, Node, Product
from voxloom.engine.runtime.runnable import Runnable
from voxloom.engine.storage import atomic_write
from voxloom.engine.vlm import records
from voxloom.engine.vlm.arrays import ArrayReader, ArrayWriter, Stored

MAGIC = b"VOXLOOM\0"
VERSION = 4
MAX_HEADER = 1 << 27  # bytes

_START = struct.Struct("<8sII")
_WITH_PIPELINE = b'{"pipeline":{'
_CHECKSUM = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Bundle:
    """One model; or the networks, settings and small files of a pipeline."""

    models: Sequence[Runnable]
    pipeline: dict[str, Any] | None = None  # JSON, which only `voxloom.stream` understands
    files: dict[str, bytes] = field(default_factory=dict)
    main: int | None = 0  # the model that stands for the whole in `load`, if one does


class _Header(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    pipeline: dict[str, Any] | None
    models: list[records.ModelRecord]
    files: dict[str, Stored]
    main: int | None
    deflated: Stored | None = None  # since version 3: the JSON of `models`, in their place


def encode(bundle: Bundle) -> bytes:
    arrays = ArrayWriter()
    models = [records.to_record(model, arrays) for model in bundle.models]
    files = {name: arrays.put(np.frombuffer(data, np.uint8)) for name, data in bundle.files.items()}
    header = msgspec.json.encode(_Header(bundle.pipeline, models, files, bundle.main))
    # Tables and conversions lengthen a header, which must not cost more than the weights save.
    saved = sum(map(_saving, bundle.models))
    if any(x.quantization for x in bundle.models) and len(header) > saved:
        deflated = arrays.put(np.frombuffer(zlib.compress(msgspec.json.encode(models)), np.uint8))
        header = msgspec.json.encode(_Header(bundle.pipeline, [], files, bundle.main, deflated))
    return b"".join(_sealed(_START.pack(MAGIC, VERSION, len(header)), header, *arrays.chunks))


def canonical(bundle: Bundle) -> bytes:
    """Give the bytes by whose hash job folders and snapshots know a bundle, in every release.

    They are its file, marked with the lowest version that has all that the file uses.
    """
    return b"".join(_in_lowest_version(bundle, encode(bundle)))


def checksum(bundle: Bundle, data: bytes | None = None) -> bytes:
    """Give the checksum of `canonical`, with no copy of the bundle's file if that is in `data`."""
    return bytes(_in_lowest_version(bundle, data or encode(bundle))[-1])


def _in_lowest_version(bundle: Bundle, data: bytes) -> list[bytes | memoryview]:
    version = max((_first_version(n) for x in bundle.models for n in x.graph.nodes), default=1)
    length, rest = _START.unpack_from(data)[2], memoryview(data)[_START.size : -_CHECKSUM]
    if "deflated" in msgspec.json.decode(rest[:length], type=dict[str, msgspec.Raw]):
        version = max(version, 3)
    return _sealed(_START.pack(MAGIC, version, length), rest)


def _sealed(*chunks: bytes | memoryview) -> list[bytes | memoryview]:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return [*chunks, digest.digest()]


def _saving(model: Runnable) -> int:
    """The bytes by which its integer weights and their scales are smaller than floats."""
    integer = (x for x in model.graph.nodes if isinstance(x, IntegerAffine | DynamicAffine))
    distinct = {x.weights_id: x for x in integer}.values()
    return sum(4 * x.weights.size - x.weights.nbytes - 2 * x.scales.nbytes for x in distinct)


def _first_version(node: Node) -> int:
    if isinstance(node, DynamicAffine):
        return 4
    packs_bytes = isinstance(node, IntegerAffine) and node.per_cell == 4
    return 2 if packs_bytes or isinstance(node, Product | Gather) else 1


def decode(data: bytes) -> Bundle:
    if not data.startswith(MAGIC):
        raise ModelError("it is not a .vlm file")
    body = memoryview(data)[:-_CHECKSUM]
    if len(body) < _START.size:
        raise ModelError("it is cut short")
    _, version, length = _START.unpack_from(body)
    if not 1 <= version <= VERSION:
        raise ModelError(f"its format is version {version}, and this Voxloom reads 1 to {VERSION}")
    if hashlib.sha256(body).digest() != data[-_CHECKSUM:]:
        raise ModelError("it is damaged or cut short: its checksum does not match")
    if length > MAX_HEADER:
        raise ModelError(f"its header is too large: the limit is {MAX_HEADER:,} bytes")
    arrays = ArrayReader(body[_START.size + length :])
    try:
        header = msgspec.json.decode(body[_START.size :][:length], type=_Header)
        if header.deflated:
            packed = arrays.get(header.deflated, "uint8").tobytes()
            text = zlib.decompressobj().decompress(packed, MAX_HEADER)
            header.models = msgspec.json.decode(text, type=list[records.ModelRecord])
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError, zlib.error) as error:
        raise ModelError(f"its header is malformed: {error}") from None
    if header.main is not None and header.main not in range(len(header.models)):
        raise ModelError("its header names a model that it does not have")
    models = [records.from_record(record, arrays) for record in header.models]
    files = {name: arrays.get(stored, "uint8").tobytes() for name, stored in header.files.items()}
    return Bundle(models, header.pipeline, files, header.main)


def is_vlm(path: Path) -> bool:
    """Whether this is a `.vlm`, or the little that is left of one."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MAGIC.startswith(file.read(len(MAGIC)))


def has_pipeline(path: Path) -> bool:
    """Whether this is a `.vlm` that says it has one. Only its first bytes are read."""
    with path.open("rb") as file:
        start = file.read(_START.size + len(_WITH_PIPELINE))
    return start.startswith(MAGIC) and start.endswith(_WITH_PIPELINE)


def write(path: Path, bundle: Bundle) -> None:
    data = encode(bundle)
    with atomic_write(path) as file:
        file.write(data)


def read(path: Path, options: Options) -> Runnable:
    if options.shapes or options.constants or options.states or options.time:
        raise ModelError("compiling fixed its shapes, constants, states and time: leave them out")
    bundle = decode(path.read_bytes())
    if bundle.main is None:
        raise ModelError("it holds a pipeline that is no single network: use Pipeline.load")
    model = bundle.models[bundle.main]
    check_names("outputs", options.outputs or (), "output", model.outputs)
    outputs = {name: model.graph.outputs[name] for name in options.outputs or model.outputs}
    return Runnable(replace(model.graph, outputs=outputs), model.ranges, model.quantization)
