"""Asterisk's calls on a fake clock: those in the wrong codec, and those on hold."""

import asyncio
import itertools
import random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from support.gateways import audiosocket
from support.handlers import HubClient, converse
from support.pipelines import tiny
from voxloom.stream.gateways import audiosocket as module
from voxloom.stream.gateways import connections
from voxloom.stream.gateways.byte_rate import ByteRateCheck
from voxloom.stream.gateways.connections import Connections, TcpConnection
from voxloom.stream.gateways.sessions import ClientPool
from voxloom.stream.net.worker.streams import offer_of

RATES = [2 * rate for rate in (8000, 12000, 16000, 24000, 32000, 44100, 48000, 96000, 192000)]


def arrivals(chance, interval, jitter=0.0, pause=0.0, held=False, loss=0.0, bunch=1):
    """For 12 s. After 1.5 s comes a pause, and then what was missed, unless the call was held."""
    latest = 0
    for number in range(int(12 / interval)):
        time = -(-number // bunch) * bunch * interval
        if time > 1.5:
            time = time + pause if held else max(time, 1.5 + pause)
        if chance.random() >= loss:
            yield (latest := max(latest, time + chance.uniform(0, jitter)))


def verdict(size, times, expected=16000):
    check = ByteRateCheck(expected, RATES)
    return next(((rate, now) for now in times if (rate := check.wrong_rate(size, now))), None)


NETWORKS = [
    *({}, {"jitter": 0.015}, {"jitter": 0.08}, {"bunch": 3, "jitter": 0.005}, {"loss": 0.03}),
    *({"pause": 0.15}, {"pause": 0.4}, {"pause": 3}, {"pause": 3, "held": True}),
]


@pytest.mark.parametrize(
    ("size", "interval", "expected"),
    [
        *((160, 0.02, 16000), (240, 0.03, 16000), (80, 0.01, 16000)),  # G.711 and G.722
        *((33, 0.02, 16000), (20, 0.02, 16000)),  # GSM and G.729
        *((640, 0.02, 16000), (960, 0.03, 16000), (1920, 0.02, 16000)),  # 16 and 48 kHz
        *((320, 0.02, 32000), (320, 0.02, 24000)),  # 8 kHz, said to be more
    ],
)
def test_a_wrong_rate_is_found_on_any_network(size, interval, expected):
    for seed, network in itertools.product(range(5), NETWORKS):
        rate, when = verdict(size, arrivals(random.Random(seed), interval, **network), expected)
        assert rate == pytest.approx(size / interval, rel=0.16)
        assert when < 7 + network.get("pause", 0)


@pytest.mark.parametrize("interval", [0.01, 0.02, 0.03, 0.04, 0.06, 0.1])
def test_a_right_call_is_never_ended(interval):
    lossy = [{"loss": loss, "jitter": 0.005} for loss in (0.3, 0.5) if interval >= 0.02]
    for seed, network, rate in itertools.product(range(3), NETWORKS + lossy, RATES[:3]):
        times = arrivals(random.Random(seed), interval, **network)
        assert verdict(round(rate * interval), times, rate) is None


@pytest.mark.parametrize("size", [320, 1024, 1600, 3200, 4096, 65534])
@pytest.mark.parametrize("speed", [0.7, 1.2, 1.5, 2, 3, 6, 50])
def test_a_file_may_come_at_any_speed(size, speed):
    assert verdict(size, arrivals(random.Random(0), size / 16000 / speed, 0.001)) is None


@pytest.mark.parametrize(("size", "wrong"), [(160, True), (320, False), (640, True)])
def test_a_call_in_the_wrong_codec_is_ended_with_the_cure(monkeypatch, size, wrong):
    monkeypatch.setattr(module, "time", Mock(monotonic=itertools.count(0, 0.02).__next__))

    def talk(call):
        for message in (1, bytes(16)), *[(0x10, bytes(size))] * 200:
            if not call.closing:
                call.receive(message)

    def make(pool, peer):
        return module.AudioSocket(pool, peer, return_audio=False)

    peer = converse(tiny(), make, talk, [offer_of(tiny())], slots=1)
    assert peer.sent == [audiosocket(0xFF)] * wrong + [audiosocket(0)]
    assert (f"sends {50 * size:,} bytes a second" in str(peer.error)) == wrong
    assert ("/c(slin))" in str(peer.error)) == wrong


@pytest.mark.parametrize(("kind", "size"), [(None, 320), (0x10, 320), (0x12, 640)])
def test_a_call_on_hold_gets_a_silent_frame_each_second(monkeypatch, kind, size):
    clock, written = SimpleNamespace(now=0), []
    monkeypatch.setattr(connections, "time", Mock(monotonic=lambda: clock.now))

    async def run():
        async with ClientPool(lambda *_, **__: HubClient(tiny().hub(slots=1))) as pool:
            pool.inventory.offers = [offer_of(tiny())]
            call = TcpConnection(
                Connections(1, 60), lambda peer: module.AudioSocket(pool, peer, False)
            )
            transport = Mock(is_closing=bool, write=lambda x: written.append((clock.now, x)))
            call.connection_made(transport)
            call.take((1, bytes(16)))
            for tick in range(1, 8 * 200):
                clock.now = tick / 8
                if kind and clock.now <= 3:
                    call.take((kind, bytes(size * 6)))
                call.check(clock.now)
                await asyncio.sleep(0)
            assert not call.handler.closing

    asyncio.run(run())
    times = range(4, 200) if kind else [second + 1 / 8 for second in range(1, 200)]
    assert written == [(time, audiosocket(kind or 0x10, bytes(size))) for time in times]
