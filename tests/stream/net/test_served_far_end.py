"""A far end through a server and its gateway."""

import asyncio
import os
import signal

import numpy as np
import pytest
import soundfile

from support import echo
from support.commands import run
from support.echo import RATE, echoed
from support.gateways import TWILIO_STOP, Served, pieces, rest, say, twilio_media, twilio_start
from support.network import Gathered
from support.pipelines import TINY, assert_same
from voxloom.stream import AsyncClient, StreamError
from voxloom.stream.audio.encodings import ENCODINGS, encode
from voxloom.stream.gateways.far_end import TrackJoiner

MICROPHONE, FAR_END = echoed(6, 1700)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    manifest = echo.write(folder := tmp_path_factory.mktemp("echo"))
    stages = f'[[stage]]\nmodel = "{manifest}"\n[[stage]]\nmodel = "{TINY}"'
    (folder / "list.toml").write_text(f'version = 2\nname = "list"\n{stages}')
    with Served({"list": folder / "list.toml", "tiny": TINY}, "--admit-by=slots") as served:
        yield served


def scored(served, microphone=MICROPHONE, far_end=FAR_END):
    return served.pipelines["list"].score(microphone, RATE, far_end=far_end)


def test_an_asynchronous_client_goes_on_from_a_snapshot(served):
    async def call():
        async with AsyncClient(served.address, "list") as client:
            assert (await client.describe()).far_end
            first = await client.open("first", far_end=True)
            start = await first.run(MICROPHONE[:9000], far_end=FAR_END[:9000] / 32768)
            second = await client.open("second", snapshot=await first.snapshot())
            await client.feed_many(["second"], MICROPHONE[9000:], far_end=FAR_END[9000:])
            return np.concatenate([start.audio, (await second.finish()).audio])

    assert asyncio.run(call()).tobytes() == scored(served).audio.tobytes()


def test_a_model_with_no_use_for_one_refuses_it(served):
    with served.client("tiny") as client, pytest.raises(StreamError, match="no use") as refusal:
        client.open("call", far_end=True)
    assert refusal.value.code == "far_end"


def test_send_takes_a_far_end(served, tmp_path):
    soundfile.write(both := tmp_path / "both.wav", np.column_stack([MICROPHONE, FAR_END]), RATE)
    options = "--server", served.address, "--model", "list", "--audio", tmp_path / "out.wav"
    run("send", both, "--far-end-channel", 1, *options)
    found = soundfile.read(tmp_path / "out.wav")[0]
    np.testing.assert_allclose(found, scored(served).audio, atol=1 / 32768)


def test_a_websocket_sends_both_channels_in_pieces_of_any_size(served):
    with served.websocket("/stream") as socket:
        say(socket, "start", model="list", rate=RATE, far_end=True, want=["audio"])
        for piece in pieces(np.column_stack([MICROPHONE, FAR_END]).tobytes(), 7001):
            socket.send(piece)
        say(socket, "end")
        audio = b"".join(each for each in rest(socket) if isinstance(each, bytes))
    assert audio == encode(scored(served).audio, "s16le")


def test_twilios_outbound_track_is_the_callers_far_end(served):
    codes = [encode(x / 32768, "mulaw") for x in (MICROPHONE, FAR_END)]
    near, far = map(ENCODINGS["mulaw"].decode, codes)
    inbound, outbound = twilio_media(codes[0]), twilio_media(codes[1], "outbound")
    far[100 * 160 : 200 * 160] = far[280 * 160 :] = 0
    sent = [(n, x) for n, x in enumerate(inbound)]
    sent += [(n + 2.5, x) for n, x in enumerate(outbound[:280]) if not 100 <= n < 200]
    with served.following("CA", "CA/outbound") as published, served.websocket("/twilio") as call:
        start = twilio_start("CA", ["inbound", "outbound"], model="list")
        for message in *start, *(x for _, x in sorted(sent)), TWILIO_STOP:
            call.send(message)
        assert (rest(call), call.close_code) == ([], 1000)
        expected = scored(served, near, far), scored(served, far[: 280 * 160], far[:0])
        assert expected[0].events != scored(served, near, far[:0]).events
        assert [*published().values()] == [[x.as_dict() for x in y.events] for y in expected]


class _Session:
    rate = RATE

    def __init__(self):
        self.fed = bytearray()
        self.feed = self.fed.extend

    @property
    def offset(self):
        return len(self.fed)

    def pad(self, size):
        self.fed += b"\xff" * size


@pytest.mark.parametrize("seed", range(8))
def test_tracks_are_joined_by_time_whatever_their_gaps_and_order(seed):
    random, joiner = np.random.default_rng(seed), TrackJoiner(session := _Session())
    tracks, packets = np.full((2, 60_000), 0xFF, np.uint8), []
    for side, take in enumerate([joiner.hear, joiner.play]):
        end = 0
        while (at := end + (gap := random.choice([0] * 30 + [333, 7000]))) < 59_000:
            audio, end = random.integers(255, size=160, dtype=np.uint8), at + 160
            tracks[side, at:end] = audio
            packets.append((at + side * [-9000, 400][seed % 2], side, take, gap, audio.tobytes()))
    for *_, take, gap, audio in sorted(packets, key=lambda x: x[:2]):
        take(gap, audio)
    joiner.release()
    found = np.frombuffer(session.fed, np.uint8).reshape(-1, 2).T
    assert tracks[0, found.shape[1] :].min() == 0xFF
    np.testing.assert_array_equal(found, tracks[:, : found.shape[1]])


def test_a_call_keeps_its_delay_when_its_worker_is_killed(served):
    near, far = MICROPHONE.tobytes(), FAR_END.tobytes()
    with served.client("list") as client:
        call, gathered = client.open("call", far_end=True), Gathered(client)
        call.feed(near[:50_001], far_end=far[:50_001])
        call.snapshot()
        call.feed(near[50_001:70_000], far_end=far[50_001:70_000])
        os.kill(served.workers()[call.worker].load.pid, signal.SIGKILL)
        call.feed(MICROPHONE[35_000:] / 32768, far_end=FAR_END[35_000:] / 32768)
        assert_same(gathered.finish(call), scored(served))
