"""The server that people write: pyzmq, and one ONNX Runtime call a frame.

It gets the best of that design: constants folded into the model, buffers bound in advance, no copy
of any state, and messages of one part. It finds no events and takes no snapshots.
"""

import struct
import sys
from collections.abc import Hashable
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import zmq

from benchmarks.peers import runtimes
from voxloom.stream import Pipeline, Result
from voxloom.stream.audio.encodings import ENCODINGS
from voxloom.tools.bench.load import RATE
from voxloom.tools.options.networks import networks_of
from voxloom.tools.peers.runtimes import specialised

MODEL = "silero-vad"
_HOP, _WINDOW = 256, 288
_CALL = struct.Struct("<I")
_NO_WAIT, _MORE = int(zmq.DONTWAIT), int(zmq.SNDMORE)


def serve(calls: int) -> None:
    """Print an address, and answer `call, audio` there with `call, score` until it falls silent."""
    (network,) = (x for x in networks_of(MODEL, Pipeline.load(MODEL), {}) if x.rate == RATE)
    shapes = network.model.inputs | network.model.states
    runtime = runtimes.OnnxRuntime(
        specialised(network.path, network.options, shapes, ["output", "stateN"])
    )
    window, score = np.zeros((1, _WINDOW), np.float32), np.zeros((1, 1), np.float32)
    levels = ENCODINGS["mulaw"].decode(bytes(range(256)))
    steps, buffers = [], [bytearray(b"\xff" * (_WINDOW - _HOP)) for _ in range(calls)]
    states = np.zeros((calls, 2, *shapes["state"]), np.float32)
    for pair in states:
        steps.append(
            [
                runtime.bind({"input": window, "state": old}, {"output": score, "stateN": new})
                for old, new in (pair, pair[::-1])
            ]
        )
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket, suppress(zmq.Again):
        socket.sndhwm = socket.rcvhwm = socket.linger = 0
        socket.rcvtimeo = 30_000
        print(f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}", flush=True)
        while True:
            peer, message = socket.recv(), socket.recv()
            (call,) = _CALL.unpack_from(message)
            buffer = buffers[call]
            buffer += message[_CALL.size :]
            if len(buffer) >= _WINDOW:
                levels.take(np.frombuffer(buffer[:_WINDOW], np.uint8), out=window[0], mode="wrap")
                del buffer[:_HOP]
                steps[call][0]()
                steps[call].reverse()
                socket.send(peer, _MORE)
                socket.send(message[: _CALL.size] + score.tobytes())


class PlainClient:
    def __init__(self, address: str) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.sndhwm = self._socket.rcvhwm = self._socket.linger = 0
        self._socket.connect(address)

    def open(self, id: int, rate: int, encoding: str, **_: object) -> SimpleNamespace:
        prefix = _CALL.pack(id)
        return SimpleNamespace(feed=lambda packet, far_end: self._socket.send(prefix + packet))

    def poll(self, timeout: float) -> dict[Hashable, Result]:
        scores: dict[int, bytes] = {}
        self._socket.poll(round(timeout * 1000))
        with suppress(zmq.Again):
            while True:
                message = self._socket.recv(_NO_WAIT)
                (call,) = _CALL.unpack_from(message)
                scores[call] = scores.get(call, b"") + message[_CALL.size :]
        return {call: Result(np.frombuffer(x, np.float32)[:, None]) for call, x in scores.items()}

    def close(self) -> None:
        self._context.destroy()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
