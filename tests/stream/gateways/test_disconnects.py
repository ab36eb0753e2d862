"""What becomes of the audio of a peer that has gone, and of uploads that never begin."""

import asyncio
import io
import json
import os
import signal
import socket
import time
from contextlib import closing, suppress
from functools import partial

import numpy as np
import pytest
import soundfile
from websockets.client import ClientProtocol
from websockets.uri import parse_uri

from support.gateways import audiosocket, twilio_media, twilio_start
from support.handlers import HubClient, Recorder
from support.network import PATIENCE
from support.pipelines import bursts, tiny
from voxloom.stream import AsyncClient, StreamError
from voxloom.stream.gateways import connections, uploads
from voxloom.stream.gateways.gateway import Gateway
from voxloom.stream.gateways.handlers import Handler
from voxloom.stream.gateways.native import Native
from voxloom.stream.gateways.sessions import ClientPool, Session
from voxloom.stream.gateways.settings import GatewaySettings
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.protocol import Offer
from voxloom.stream.net.worker.streams import offer_of

SECOND = bytes(16000)


def encoded(samples, format):
    soundfile.write(file := io.BytesIO(), samples, 8000, format=format)
    return file.getvalue()


def wyoming_chunk(audio):
    format = {"rate": 8000, "width": 2, "channels": 1}
    head = {"type": "audio-chunk", "data": format, "payload_length": len(audio)}
    return json.dumps(head).encode() + b"\n" + audio


# The port, a WebSocket's path, and the messages of so many seconds.
PEERS = {
    "raw": ("http", "/stream", lambda n: ['{"type": "start", "rate": 8000}', *[SECOND] * n]),
    "file": ("http", "/stream", lambda n: [encoded(np.zeros(8000 * n), "FLAC")]),
    "twilio": ("http", "/twilio", lambda n: twilio_start("CA") + twilio_media(bytes(8000 * n))),
    "vosk": ("http", "/vosk", lambda n: [SECOND] * n),
    "wyoming": ("wyoming", None, lambda n: [wyoming_chunk(SECOND)] * n),
    "audiosocket": (
        *("audiosocket", None),
        lambda n: [audiosocket(1, bytes(16)), *[audiosocket(0x10, SECOND)] * n],
    ),
}


def send_and_go(address, path, messages):
    """Send as much as is taken, and close the socket with no farewell."""
    with socket.create_connection((address.host, address.port), PATIENCE) as line:
        if path:
            client = ClientProtocol(parse_uri(f"ws://localhost{path}"))
            client.send_request(client.connect())
            line.sendall(*client.data_to_send())
            client.receive_data(line.recv(4096))
            for each in messages:
                if isinstance(each, str):
                    client.send_text(each.encode())
                else:
                    client.send_binary(each)
            messages = client.data_to_send()
        line.settimeout(0.2)
        with suppress(TimeoutError):
            line.sendall(b"".join(messages))


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.parametrize("name", PEERS)
@pytest.mark.parametrize("seconds", [2, 100])
def test_a_dropped_call_waits_for_a_stalled_server_but_a_file_does_not(monkeypatch, name, seconds):
    """The longer audio is more than the gateway reads, so it never reads the peer's close."""
    monkeypatch.setattr(connections, "MAX_LEAD", 1)
    session = dropped(monkeypatch, name, seconds, recovers=seconds == 2)
    if seconds == 2:
        assert (session.error, session.seconds) == (None, 2)
    else:
        assert session.error.code == "gone"


@pytest.mark.parametrize("name", PEERS)
def test_a_short_file_is_finished_however_slow_the_server(monkeypatch, name):
    session = dropped(monkeypatch, name, 8, recovers=True)
    assert (session.error, session.seconds) == (None, 8)


@pytest.mark.parametrize("name", ["twilio", "audiosocket"])
def test_a_phone_call_that_drops_while_it_is_not_read_loses_nothing(monkeypatch, name):
    monkeypatch.setattr(Handler, "max_queued", 1 << 12)
    session = dropped(monkeypatch, name, 14, recovers=True)
    assert (session.error, session.seconds) == (None, 14)


def test_a_call_is_not_taken_for_quiet_if_the_gateway_stalls_before_reading_it_again(monkeypatch):
    throttle = connections.PeerConnection.throttle

    def after_a_stall(self, throttled):
        if resumes := self._throttled and not throttled:
            self.check(time.monotonic())
            time.sleep(connections._PROBE_AFTER)
        throttle(self, throttled)
        if resumes:
            self.check(time.monotonic())

    monkeypatch.setattr(connections.PeerConnection, "throttle", after_a_stall)
    test_a_phone_call_that_drops_while_it_is_not_read_loses_nothing(monkeypatch, "audiosocket")


def dropped(monkeypatch, name, seconds, recovers):
    """The session of a peer that goes while the server is stalled, once it has ended."""
    for constant in "GRACE", "_PROBE_AFTER", "TICK":
        monkeypatch.setattr(connections, constant, 0.03)
    (port, path, messages), ends, remove = PEERS[name], [], Handler.remove
    monkeypatch.setattr(Handler, "remove", lambda self, x: (ends.append(x), remove(self, x)))
    server = HubClient(tiny().hub(slots=1, buffer_seconds=10))
    server.stalled = True

    async def run():
        address = Address.parse("127.0.0.1:0").with_free_ports()
        gateway = Gateway(
            GatewaySettings(**{port: address}, max_connections=8), lambda *_, **__: server
        )
        async with gateway.pool as pool:
            pool.inventory.offers, peers = [Offer("m", [8000], False, "words")], gateway.connections
            pool.spawn(peers.watch())
            gateway.listen()
            await asyncio.to_thread(send_and_go, address, path, messages(seconds))
            if recovers:
                await asyncio.sleep(0.15)
                server.stalled = False
            await until(lambda: ends and not peers)

    asyncio.run(run())
    (session,) = ends
    return session


def test_a_file_that_outlasts_a_drain_is_told_so(monkeypatch):
    monkeypatch.setattr("voxloom.stream.gateways.gateway._FINISH_TIMEOUT", 0)
    server, audio = HubClient(tiny().hub(slots=1, buffer_seconds=10)), encoded(np.zeros(800), "WAV")
    server.stalled = True

    async def run():
        address = Address.parse("127.0.0.1:0").with_free_ports()
        gateway = Gateway(GatewaySettings(http=address, drain_timeout=0), lambda *_, **__: server)
        async with gateway.pool as pool:
            pool.inventory.offers = [Offer("m", [8000], False, "words")]
            gateway.listen()
            reader, writer = await asyncio.open_connection(address.host, address.port)
            writer.write(b"POST /v1/listen HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(audio))
            writer.write(audio)
            await until(gateway._stream_ids)
            with closing(writer):
                assert not await gateway._drain()
                return await asyncio.wait_for(reader.read(), PATIENCE)

    assert asyncio.run(run()).startswith(b"HTTP/1.1 503")


def test_an_abandoned_stream_frees_its_slot_on_a_server(served):
    """The worker is stopped, so one stream waits for room, one for its end, and one for its id."""
    (worker,) = served.workers().values()

    async def run():
        async with ClientPool(partial(AsyncClient, served.address)) as pool:
            handler = Handler(pool, peer := Recorder())
            full, ending = (Session(handler, id, "tiny", 8000, "s16le") for id in "ab")
            await until(lambda: full.stream and ending.stream)
            os.kill(worker.load.pid, signal.SIGSTOP)
            try:
                full.feed(SECOND * 30)
                ending.finish()
                Session(handler, "b", "tiny", 8000, "s16le").feed(SECOND)
                await until(lambda: full.stream.offset > 9 * len(SECOND))
                handler.abort(StreamError("gone", ""))
                await until(peer.closed.is_set)
            finally:
                os.kill(worker.load.pid, signal.SIGCONT)
            await until(lambda: not served.streams())
            assert handler.queued == 0

    asyncio.run(run())


def test_files_that_give_no_sound_make_way_for_newer_ones(monkeypatch):
    monkeypatch.setattr(uploads, "MAX_STARTING", 2)
    data, peers = encoded(bursts(2), "WAV"), [Recorder() for _ in range(7)]

    async def run():
        async with ClientPool(lambda *_, **__: HubClient(tiny().hub(slots=8))) as pool:
            pool.inventory.offers = [offer_of(tiny())]
            handlers = [Native(pool, peer) for peer in peers]
            for idle in handlers[:3]:
                idle.receive(data[:3])
            for handler, peer in zip(handlers[3:], peers[3:], strict=True):
                handler.receive(data)
                await until(lambda peer=peer: peer.sent)
            for handler, peer in zip(handlers, peers, strict=True):
                handler.close()
                await until(peer.closed.is_set)

    asyncio.run(run())
    codes = [peer.error and peer.error.code for peer in peers]
    assert codes == ["full", "full", "audio", *[None] * 4]
