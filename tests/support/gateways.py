"""Gateways as real processes, and the other end of each of their protocols."""

import base64
import contextlib
import json
import re
import socket
import struct
import time
import urllib.error
import urllib.request

import numpy as np
import tomli_w
import websockets.sync.client
import wyoming.asr
import wyoming.event
from websockets.exceptions import ConnectionClosed

from support import ctc, stages
from support.network import PATIENCE, Process, Server
from support.pipelines import TINY
from voxloom.stream import Pipeline
from voxloom.stream.net import protocol
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.subscriber import Subscriber
from voxloom.stream.net.sockets import Sockets


def with_ports(arguments):
    """A token allows the protocols that cannot carry it only with --insecure."""
    guarded = any(x.startswith("--token") for x in arguments) and "--insecure" not in arguments
    return "--http=0", *(() if guarded else ("--wyoming=0", "--audiosocket=0")), *arguments


def write_models(folder):
    """Paths by name: "tiny" finds speech, "list" cleans it first, "tones" transcribes, and "wake"
    hears a whistle."""
    labels = [{10: "hum", 20: "<b>whistle"}.get(column, str(column)) for column in range(81)]
    decoder = {"labels": labels, "ignore": [label for label in labels if label.isdigit()]}
    table = stages.TABLES["whistle"]
    (folder / "wake.toml").write_text(
        tomli_w.dumps(table | {"decoder": table["decoder"] | decoder})
    )
    paths = (
        TINY,
        stages.write(folder, "filter", "vad"),
        ctc.write_model(folder),
        folder / "wake.toml",
    )
    return {path.stem: path for path in paths}


class Ports:
    """What a test does with a gateway, once it has said where it is."""

    def learn(self, line):
        self.ports = {name: int(port) for name, port in re.findall(r"(\w+)://[\d.]+:(\d+)", line)}
        self.url = re.search(r"https?://[\d.:]+", line)[0]

    def websocket(self, path, **options):
        url = self.url.replace("http", "ws") + path
        return websockets.sync.client.connect(url, proxy=None, open_timeout=PATIENCE, **options)

    def tcp(self, name):
        return socket.create_connection(("127.0.0.1", self.ports[name]), PATIENCE)

    def get(self, path, context=None, **headers):
        return self.post(path, None, "GET", context, **headers)[::2]

    def post(self, path, body, method="POST", context=None, **headers):
        """The status, the headers and the text."""
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        request = urllib.request.Request(self.url + path, body, headers, method=method)
        try:
            response = urllib.request.build_opener(*handlers).open(request, timeout=PATIENCE)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read().decode()


class Served(Server, Ports):
    """`voxloom serve` with one worker and a gateway."""

    def __init__(self, models, *arguments):
        self.pipelines = {name: Pipeline.load(path) for name, path in models.items()}
        super().__init__("--workers=1", *with_ports(arguments), models=[*map(str, models.values())])

    def __enter__(self):
        super().__enter__()
        self.learn(self.line())
        return self

    def events(self, model, samples, rate):
        return [event.as_dict() for event in self.pipelines[model].score(samples, rate).events]

    @contextlib.contextmanager
    def following(self, *ids):
        """A function that waits for these streams to finish, and gives their published events."""

        def published():
            found, open = {id: [] for id in ids}, set(ids)
            deadline = time.monotonic() + PATIENCE
            while open:
                assert time.monotonic() < deadline, found
                for notice in subscriber.receive(1):
                    assert not notice.missed
                    if isinstance(notice.message, protocol.Found):
                        found[notice.message.id].append(notice.message.event.as_dict())
                    elif notice.message.reason == "finished":
                        open.remove(notice.message.id)
            return found

        with Sockets() as sockets:
            subscriber = Subscriber(sockets, Address.parse(self.address), ids)
            assert not subscriber.confirm(PATIENCE)
            yield published


class Gateway(Process, Ports):
    def __init__(self, server, *arguments):
        super().__init__("gateway", "--server", server, *with_ports(arguments))

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.push(self)
            self.learn(self.line())
            stack.pop_all()
        return self


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def say(connection, type, **fields):
    connection.send(json.dumps({"type": type, **fields}))


def rest(connection):
    """Every message until a WebSocket is closed, with its text parsed."""
    messages = []
    with contextlib.suppress(ConnectionClosed):
        while True:
            message = connection.recv(PATIENCE)
            messages.append(json.loads(message) if isinstance(message, str) else message)
    return messages


def twilio_start(call, tracks=("inbound",), stream=None, **parameters):
    start = {
        "accountSid": "AC0",
        "streamSid": stream or f"MZ-{call}",
        "callSid": call,
        "tracks": tracks,
        "mediaFormat": {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1},
        "customParameters": parameters,
    }
    return [
        json.dumps({"event": "connected", "protocol": "Call", "version": "1.0.0"}),
        json.dumps({"event": "start", "sequenceNumber": "1", "start": start, "streamSid": "MZ"}),
    ]


def twilio_media(codes, track="inbound", jitter=0):
    """A message for each 20 ms."""
    packets = pieces(codes, 160)
    late = np.random.default_rng(0).integers(0, jitter + 1, len(packets))
    medias = [
        {
            "track": track,
            "chunk": str(n + 1),
            "timestamp": str(20 * n + late[n]),
            "payload": base64.b64encode(packet).decode(),
        }
        for n, packet in enumerate(packets)
    ]
    return [json.dumps({"event": "media", "media": media, "streamSid": "MZ"}) for media in medias]


TWILIO_STOP = json.dumps({"event": "stop", "stop": {"accountSid": "AC0"}, "streamSid": "MZ"})


def audiosocket(kind, payload=b""):
    return struct.pack(">BH", kind, len(payload)) + payload


def audiosocket_rest(connection):
    messages = []
    with connection.makefile("rb") as file:
        while head := file.read(3):
            messages.append((head[0], file.read(int.from_bytes(head[1:]))))
    return messages


class WyomingPeer(contextlib.AbstractContextManager):
    """All its messages are written and read by Wyoming's own library."""

    def __init__(self, gateway):
        self.socket = gateway.tcp("wyoming")
        self._file = self.socket.makefile("rwb")

    def send(self, *messages):
        for message in messages:
            wyoming.event.write_event(message.event(), self._file)

    def expect(self, kind):
        event = wyoming.event.read_event(self._file)
        assert event
        assert kind.is_type(event.type), event
        return kind.from_event(event)

    def transcript(self):
        """The `transcript` of a streamed answer, all of which is read."""
        self.expect(wyoming.asr.TranscriptStart)
        while (event := wyoming.event.read_event(self._file)).type == "transcript-chunk":
            pass
        assert event.type == "transcript", event
        self.expect(wyoming.asr.TranscriptStop)
        return wyoming.asr.Transcript.from_event(event)

    def __exit__(self, *error):
        self._file.close()
        self.socket.close()
