"""A WebSocket's frames, against the `websockets` package, and the fast path against the other."""

import asyncio
import json
import random
import select
from collections import defaultdict
from functools import partial
from unittest import mock

import pytest
from websockets.frames import Close, Opcode

from support.gateways import pieces, twilio_media, twilio_start
from support.handlers import HubClient, Recorder
from support.pipelines import tiny
from support.wires import HANDSHAKE, Wire, framed
from voxloom.stream.gateways.connections import MAX_MESSAGE
from voxloom.stream.gateways.handlers import Handler
from voxloom.stream.gateways.native import Native
from voxloom.stream.gateways.sessions import ClientPool
from voxloom.stream.gateways.twilio import Twilio
from voxloom.stream.net.worker.streams import offer_of

polls = pytest.mark.skipif(not hasattr(select, "epoll"), reason="needs Linux's epoll")


class Echo(Handler):
    name = "stream"

    def receive(self, message):
        is_text = isinstance(message, str)
        self.peer.send(message.encode() if is_text else message, is_text)


def echoing(headers=HANDSHAKE):
    return Wire(partial(Echo, ClientPool(None)), headers)


def written(message, chance):
    """The frames of a message, which are sometimes fragments with a ping among them."""
    if chance.random() > 0.1 or len(message) < 2:
        return framed(message)
    data, cut = message.encode() if isinstance(message, str) else message, len(message) // 2
    first = framed(data[:cut], Opcode.TEXT if isinstance(message, str) else Opcode.BINARY, False)
    return first + framed(b"?", Opcode.PING) + framed(data[cut:], Opcode.CONT)


@pytest.mark.parametrize("seed", range(5))
def test_messages_of_every_length_come_whole_however_they_are_cut(seed):
    chance = random.Random(seed)
    sizes = [0, 1, 125, 126, 127, 65_535, 65_536, *(chance.randrange(400) for _ in range(40))]
    messages = [chance.choice([chance.randbytes(n), "é" * (n // 2)]) for n in sizes]
    data = b"".join(written(each, chance) for each in messages)
    with echoing() as wire:
        while data:
            size = chance.choice([1, 2, 3, 7, 200, 20_000])
            wire.send(data[:size])
            data = data[size:]
        echoed = [x for x in wire.frames() if x.opcode is not Opcode.PONG]
    assert [x.data.decode() if x.opcode is Opcode.TEXT else x.data for x in echoed] == messages


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"\x82\x01a", 1002),  # not masked
        (b"\xc2\x80" + bytes(4), 1002),  # compressed
        (b"\x83\x80" + bytes(4), 1002),  # a reserved opcode
        (b"\x09\x80" + bytes(4), 1002),  # a ping in fragments
        (b"\x89\xfe\x00\x7e" + bytes(130), 1002),  # a long ping
        (framed(b"a", Opcode.CONT), 1002),
        (framed(b"a", final=False) + framed(b"b"), 1002),
        (framed(b"\xff", Opcode.TEXT), 1007),
        (b"\x82\xff" + (MAX_MESSAGE + 1).to_bytes(8), 1009),
        (framed(Close(1000, "").serialize(), Opcode.CLOSE), 1000),
    ],
    ids=lambda value: value[:2].hex() if isinstance(value, bytes) else None,
)
def test_a_bad_frame_or_a_close_ends_the_connection(data, code):
    with echoing() as wire:
        wire.send(data + framed(b"after"))
        (close,) = wire.frames()
    assert Close.parse(close.data).code == code


@pytest.mark.parametrize(
    "wrong",
    [{"sec-websocket-key": "é\ufffd"}, {"sec-websocket-key": ""}, {"sec-websocket-version": "8"}],
)
def test_a_bad_handshake_is_refused(wrong):
    with echoing(HANDSHAKE | wrong) as wire:
        assert wire.written[0].startswith(b"HTTP/1.1 400")
        assert wire.closed


class Listening(HubClient):
    """It keeps each stream's audio."""

    def __init__(self):
        super().__init__(tiny().hub(slots=4))
        self.heard = defaultdict(bytes)

    async def open(self, id, *arguments, **options):
        stream = await super().open(id, *arguments, **options)
        stream.feed = partial(self._hear, id)
        return stream

    async def feed_many(self, ids, audio, sizes, timeout):
        for id, size in zip(ids, sizes, strict=True):
            await self._hear(id, audio[:size])
            audio = audio[size:]

    async def _hear(self, id, audio, timeout=None):
        self.heard[id] += audio


def twilio_call(chance):
    """Packets are lost, repeated and late, and other messages come among them."""
    messages = twilio_start("CA")
    for media in twilio_media(chance.randbytes(160 * 150), jitter=12):
        messages += [media] * chance.choices([1, 0, 2], [30, 1, 1])[0]
        messages += [json.dumps({"event": "mark"})] * (chance.random() < 0.02)
    return messages + twilio_media(chance.randbytes(480), "outbound")


def raw_call(chance):
    messages = [json.dumps({"type": "start", "id": "CA", "rate": 8000})]
    for _ in range(150):
        messages.append(chance.randbytes(chance.choices([320, 0, 33, 9000], [60, 2, 2, 1])[0]))
        messages += [json.dumps({"type": "flush"})] * (chance.random() < 0.02)
    return messages


async def heard_of(protocol, talk):
    client = Listening()
    async with ClientPool(lambda *_, **__: client) as pool:
        pool.inventory.offers = [offer_of(tiny())]
        handler, sessions = await talk(partial(protocol, pool))
        while handler.sessions:
            await asyncio.sleep(0)
        assert handler.error is None
        assert {each.id: each.offset for each in sessions} == {
            id: len(audio) for id, audio in client.heard.items()
        }
    return client.heard


@polls
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("protocol", "call"), [(partial(Twilio, return_audio=False), twilio_call), (Native, raw_call)]
)
def test_the_fast_path_gives_the_same_audio(protocol, call, seed):
    chance = random.Random(seed)
    messages = call(chance)

    async def directly(make):
        handler = make(Recorder())
        for message in messages:
            handler.receive(message)
        sessions = list(handler.sessions)
        handler.close()
        return handler, sessions

    async def polled(make):
        with Wire(make) as wire:
            handler, held = wire.connection.handler, b""
            with mock.patch.object(handler, "receive", wraps=handler.receive) as receive:
                for message in messages:
                    held += written(message, chance) if chance.random() < 0.3 else framed(message)
                    cut = chance.choices([len(held), 0, len(held) - 5], [20, 4, 1])[0]
                    wire.send(held[:cut])
                    held = held[cut:]
                    if chance.random() < 0.4:
                        await asyncio.sleep(0)
                        wire.check()
                wire.send(held)
            assert 0 < receive.call_count < 0.7 * len(messages)
            return handler, list(handler.sessions)

    expected = asyncio.run(heard_of(protocol, directly))
    assert len(expected["CA"]) > 20_000
    assert asyncio.run(heard_of(protocol, polled)) == expected


@polls
def test_the_fast_path_is_no_way_round_the_limit_of_messages():
    async def flood(make):
        with Wire(make) as wire:
            wire.send(framed(json.dumps({"type": "start", "id": "CA", "rate": 8000})))
            while wire.reading:
                await asyncio.sleep(0)
                wire.check()
            for piece in pieces(framed(b"..") * 10_000, 4000):
                wire.send(piece)
            assert not wire.reading
            assert not wire.connection.handler.pool.poller.readers
            sessions = list((handler := wire.connection.handler).sessions)
            handler.close()
            return handler, sessions

    assert 0 < len(asyncio.run(heard_of(Native, flood))["CA"]) <= 2 * 2000


@polls
def test_the_packets_that_wait_to_be_polled_are_heard_when_a_peer_vanishes():
    audio = random.Random(0).randbytes(960)

    async def vanish(make):
        with Wire(make) as wire:
            handler = wire.connection.handler
            wire.send(framed(json.dumps({"type": "start", "id": "CA", "rate": 8000})))
            while handler.queued:
                await asyncio.sleep(0)
            wire.check()
            wire.send_and_vanish(b"".join(map(framed, pieces(audio, 320))))
            return handler, list(handler.sessions)

    assert asyncio.run(heard_of(Native, vanish))["CA"] == audio
