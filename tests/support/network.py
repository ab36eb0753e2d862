"""Servers as real processes, and a client that speaks the protocol by hand."""

import contextlib
import json
import secrets
import signal
import struct
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import zmq

from support import pipelines
from support.sound import wait_until
from voxloom.stream import Client, catalogue
from voxloom.stream.net import coordinator, protocol
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.sockets import Sockets
from voxloom.stream.results import joined

PATIENCE = 60  # seconds: only a test that fails waits so long


class Process:
    """A `voxloom` command in the background."""

    def __init__(self, *arguments, prefix=()):
        self._errors = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        command = [*prefix, sys.executable, "-m", "voxloom.tools", *map(str, arguments)]
        with Path(self._errors.name, "log").open("ab") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, bufsize=0
            )

    def line(self):
        reading = ThreadPoolExecutor(1).submit(self.process.stdout.readline)
        assert wait([reading], PATIENCE).done, self.errors()
        assert reading.result(), self.errors()
        return reading.result().decode()

    def errors(self):
        return Path(self._errors.name, "log").read_text("utf-8")

    def logs(self, event):
        lines = [json.loads(line) for line in self.errors().split("\n")[:-1] if line[:1] == "{"]
        return [line for line in lines if line["event"] == event]

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if hasattr(signal, "SIGCONT"):
            self.process.send_signal(signal.SIGCONT)
        try:
            self.stop()
            assert "Traceback" not in self.errors(), self.errors()
        finally:
            self.process.kill()
            self.process.stdout.close()
            self._errors.cleanup()


class Server(Process):
    def __init__(self, *arguments, models=("tiny",), bind="127.0.0.1:0", keys=None, prefix=()):
        self.keys = keys
        options = ["--bind", bind, *model_options(models), *(["--keys", keys] if keys else [])]
        super().__init__("serve", *options, *arguments, prefix=prefix)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.push(self)
            self.address = self.line().split()[2].removesuffix(":")
            stack.pop_all()
        return self

    def client(self, model=None, **options):
        return Client(self.address, model, **{"connect_timeout": PATIENCE} | options)

    def workers(self):
        with Sockets(self.keys) as sockets:
            listed = coordinator.ask(sockets, Address.parse(self.address), PATIENCE).workers
        return {worker.address: worker for worker in listed}

    def streams(self):
        return sum(worker.slots - worker.free for worker in self.workers().values())

    def children(self, role=None):
        started = self.logs("process started")
        return [line["child"] for line in started if role in (None, line["process"])]


def model_options(models):
    for name in set(models) & set(catalogue.names()):
        pipelines.place_weights(name)
    return [f"--model={pipelines.TINY if name == 'tiny' else name}" for name in models]


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


class Gathered:
    """All that a client's polls have given."""

    def __init__(self, client):
        self._client, self.parts = client, {}

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "waited too long"
            for id, result in self._client.poll(0.05).items():
                self.parts.setdefault(id, []).append(result)

    def frames(self, id):
        return sum(len(result.scores) for result in self.parts.get(id, []))

    def finish(self, stream):
        return joined([*self.parts.pop(stream.id, []), stream.finish()])


def audio_message(*chunks, floats=False):
    """Each chunk is (the stream's `Opened`, offset, bytes, flags)."""
    table = [struct.pack("<IIQII", s.slot, s.epoch, at, len(x), f) for s, at, x, f in chunks]
    return protocol.encode(protocol.Audio(len(chunks), floats), *table, *(c[2] for c in chunks))


def run_dry(service):
    """Let a worker's `Service` do all that it has been asked."""
    while True:
        service.attend()
        service.step()
        if not (service.behind or service.requests.waiting):
            return


class Peer:
    """A client of a worker's `Service`, with no sockets between them."""

    def __init__(self, service, name, knows=()):
        self.service, self.token = service, name.encode().ljust(16, b".")
        self.scores, self.events, self.saved, self.ended = {}, {}, {}, []
        self.offsets = {}
        self.say(protocol.Hello([*knows]))

    def post(self, message, body=b"", now=0):
        data = message if isinstance(message, bytes) else protocol.encode(message, body)
        self.service.receive(self.token, [data], now)

    def say(self, message, body=b""):
        self.post(message, body)
        return self.hear()

    def hear(self):
        """Run the worker dry. Results are recorded, and the other answers returned."""
        run_dry(self.service)
        return self.read()

    def read(self):
        outbox, others = self.service.outbox, []
        self.service.outbox = [each for each in outbox if each[0] != self.token]
        for data in [data for token, data in outbox if token == self.token]:
            message, body = protocol.decode(data, protocol.FROM_WORKER)
            if isinstance(message, protocol.Results):
                self._record(message, body)
            else:
                others.append(message)
        return others

    def _record(self, message, body):
        rows, body = protocol.table(body, protocol.ROW, message.count)
        for epoch, frames, *_ in rows.tolist():
            size = frames * message.width * 4
            self.scores[epoch], body = self.scores.get(epoch, b"") + body[:size], body[size:]
        body = body[int(rows["samples"].sum()) * 4 :]
        for epoch, _, _, saved, offset in rows.tolist():
            self.offsets[epoch] = offset
            if saved:
                self.saved[epoch], body = bytes(body[:saved]), body[saved:]
        assert not len(body)
        for epoch, event in message.events:
            self.events.setdefault(epoch, []).append(event)
        self.ended += message.ended

    def open(self, epoch=1, id="call", snapshot=b"", **fields):
        (answer,) = self.say(protocol.Open(epoch, id, **fields), snapshot)
        return answer


class Raw:
    """A session with a worker, with nothing done for it."""

    def __init__(self, address, keys=None, key=None, **options):
        self._sockets = Sockets(keys)
        token = secrets.token_hex(16).encode()
        self.connection = self._sockets.dial(
            zmq.DEALER, Address.parse(address), key, routing_id=token, reconnect_ivl=-1, **options
        )
        self.send(protocol.Hello())

    def send(self, message):
        self.connection.send(message if isinstance(message, bytes) else protocol.encode(message))

    def expect(self, kind):
        """The next message of this kind. An error may not be skipped."""
        while True:
            assert self.connection.socket.poll(PATIENCE * 1000)
            message, body = protocol.decode(self.connection.socket.recv(), protocol.FROM_WORKER)
            if isinstance(message, kind):
                return message, body
            assert not isinstance(message, protocol.Error), message

    def open(self, epoch=1, **fields):
        self.send(protocol.Open(epoch, f"raw-{epoch}", **fields))
        return self.expect(protocol.Opened)[0]

    def lost(self):
        errors = []
        wait_until(lambda: errors.append(self.connection.poll_error()) or errors[-1])
        return errors[-1].code

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._sockets.close()
