"""For each parser, its seeds and a function that takes any bytes. Any exception is a finding."""

import hashlib
import io
import struct
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from fuzz import gateways, recognition, sherpa

from support import pipelines
from support.graphs import random_graph, random_inputs, small_lstm
from support.ir import Ir, noise
from support.kaldi import CASES
from support.network import audio_message
from voxloom.engine import Engine, Model, ModelError, load, vlm
from voxloom.engine.formats.kaldi.reader import KaldiError, TokenReader
from voxloom.stream import ManifestError, Pipeline, StreamError
from voxloom.stream.net import protocol
from voxloom.stream.net.worker.service import Limits, Service
from voxloom.stream.stages import bundles

_SCRATCH = tempfile.TemporaryDirectory()
FOLDER = Path(_SCRATCH.name)
AUDIO = pipelines.bursts(0.4).tobytes()
BREAK = b"\n--\n"  # between the parts of one input


def model(data):
    path = FOLDER / "model.xml"  # the format is told by content
    path.write_bytes(data)
    with suppress(ModelError, ManifestError):
        if bundles.is_pipeline(path):
            Pipeline.load(path)
        loaded = load(path)
        if sum(loaded.graph.sizes) < 1 << 16:
            Engine(loaded, backend="reference").step(random_inputs(loaded, 1))


def markup(data):
    text, _, weights = data.partition(BREAK)
    (FOLDER / "model.bin").write_bytes(weights)
    model(text)


def ir_seeds():
    for version in 7, 11:
        ir = Ir(version)
        x = ir.input("x", 1, 4)
        if ir.modern:
            old = ir.add("ReadValue", [ir.const(noise(1, 4))], (1, 4), variable_id="m")
            y = ir.add("MatMul", [ir.add("Add", [x, old], (1, 4)), ir.const(noise(4, 4))], (1, 4))
            ir.add("Assign", [y], (1, 4), variable_id="m")
            y = ir.add("Reshape", [y, ir.const(np.array([2, 2]))], (2, 2), special_zero="false")
            ir.add("Result", [ir.add("Softmax", [y], (2, 2), axis=1)])
        else:
            old = ir.add("Memory", [], (1, 4), id="m", index=1, size=2)
            dense = {"out-size": 4, "blobs": {"weights": noise(4, 8), "biases": noise(4)}}
            y = ir.add("Concat", [x, old], (1, 8), axis=1)
            y = ir.add(
                "Clamp", [ir.add("FullyConnected", [y], (1, 4), **dense)], (1, 4), min=0, max=1
            )
            ir.add("Memory", [y], id="m", index=0, size=2)
            y = ir.add("Eltwise", ir.add("Split", [y], (1, 2), (1, 2), axis=1), (1, 2))
            ir.add("Power", [y], (1, 2), power=2, scale=3, shift=1)
        yield ir.save(FOLDER).read_bytes() + BREAK + ir.weights


def kaldi_seeds():
    return [
        p.read_bytes() for p in CASES.iterdir() if p.suffix in (".nnet", ".raw", ".mdl", ".txt")
    ]


def archive(data):
    reader = TokenReader(io.BytesIO(data))
    with suppress(KaldiError):
        while reader.next_byte():
            reader.key()
            reader.begin()
            assert reader.array().ndim == 2


def archive_seeds():
    yield from (p.read_bytes() for p in [*CASES.glob("*.ark"), CASES / "ivectors.txt"])
    for kind in b"CM", b"CM2", b"CM3":
        size = {b"CM": 30, b"CM2": 12, b"CM3": 6}[kind]
        yield b"a \0B" + kind + b" " + struct.pack("<ffii", -1, 2, 2, 3) + bytes(range(size))


def bundle(data):
    """Its lengths and checksum are made right, so that the fuzzer gets past them."""
    header, _, arrays = data.partition(BREAK)
    body = vlm.MAGIC + struct.pack("<II", vlm.VERSION, len(header)) + header + arrays
    model(body + hashlib.sha256(body).digest())


def bundle_seeds():
    lstm = small_lstm(32, 2, 2)
    fixed = lstm.quantize("int8", [random_inputs(lstm, 9)])
    for source in fixed, Model(random_graph(1, 4)), load(CASES / "gru.raw"), pipelines.tiny():
        source.save(path := FOLDER / "seed.vlm")
        data = path.read_bytes()
        end = 16 + int.from_bytes(data[12:16], "little")
        yield data[16:end] + BREAK + data[end:-32]


def snapshot(data):
    with pipelines.tiny().hub(slots=2) as hub, suppress(StreamError):
        stream = hub.open("a", snapshot=data + zlib.crc32(data).to_bytes(4, "little"))
        stream.feed(AUDIO[:1600])
        stream.finish()


def snapshot_seeds():
    for rate, encoding in (8000, "s16le"), (16000, "mulaw"), (11025, "s16le"):
        with pipelines.tiny().hub(slots=1) as hub:
            stream = hub.open("a", rate, encoding)
            stream.feed(AUDIO[:-1])
            yield stream.snapshot()[:-4]


def messages(data):
    service = Service([pipelines.tiny()], Limits(slots=2))
    others = protocol.FROM_WORKER, protocol.FROM_MEMBER, protocol.PUBLISHED
    for message in data.split(BREAK):
        service.receive(b"t" * 16, [message], 0)
        service.step()
        for decoder in others:
            with suppress(StreamError):
                protocol.decode(message, decoder)
    for _, answer in service.outbox:
        protocol.decode(answer, protocol.FROM_WORKER)


def message_seeds():
    opened = protocol.Opened(1, 0, 8000, "s16le", 0, 0, 1, False, "")
    saved = next(snapshot_seeds())
    for body in b"", saved + zlib.crc32(saved).to_bytes(4, "little"):
        at = len(AUDIO) - 1 if body else 0
        dialogue = [
            protocol.encode(protocol.Hello()),
            protocol.encode(protocol.Open(1, "a", None, 8000, "s16le", True), body),
            audio_message((opened, at, AUDIO[:201], protocol.SNAPSHOT)),
            audio_message((opened, at + 201, AUDIO[:99], protocol.END)),
            *map(protocol.encode, (protocol.Ping(), protocol.Close(1), protocol.Bye())),
        ]
        yield BREAK.join(dialogue)
    opening = protocol.encode(protocol.Open(1, "a", size=len(body)), body[:16])
    rest = (
        protocol.encode(protocol.SnapshotPiece(1, 16), body[16:]),
        protocol.encode(protocol.Fetch(1, 0)),
    )
    yield BREAK.join([protocol.encode(protocol.Hello(["saved"])), opening, *rest])


TARGETS = {
    "ir": (markup, ir_seeds),
    "kaldi": (model, kaldi_seeds),
    "archive": (archive, archive_seeds),
    "vlm": (bundle, bundle_seeds),
    "snapshot": (snapshot, snapshot_seeds),
    "messages": (messages, message_seeds),
    **gateways.TARGETS,
    **recognition.TARGETS,
    **sherpa.TARGETS,
}
