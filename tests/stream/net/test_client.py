"""What only a client does, at a server that nothing disturbs. See also ../test_interface.py."""

import asyncio
import contextlib
import functools
import itertools
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zmq

from support import pipelines
from support.interrupts import interrupted
from support.network import PATIENCE, Gathered, Raw, Server, audio_message
from support.pipelines import assert_same, bursts, tiny, write_large
from support.sound import wait_until
from voxloom.stream import AsyncClient, Client, StreamError
from voxloom.stream.net import protocol
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.subscriber import Subscriber
from voxloom.stream.net.protocol import END, MAX_MESSAGE, End
from voxloom.stream.net.sockets import Sockets
from voxloom.stream.results import joined


@pytest.fixture(scope="module")
def server():
    with Server("--workers=1", "--admit-by=slots") as server:
        yield server


@pytest.fixture
def own_server():
    """For a test that counts a server's streams, needs all its slots, or leaves streams behind."""
    with Server("--workers=1", "--admit-by=slots") as server:
        yield server


def refusal(call, *arguments, **options):
    with pytest.raises(StreamError) as caught:
        call(*arguments, **options)
    return caught.value.code


def test_importing_pipelines_does_not_import_zmq():
    code = (
        "import sys, voxloom.stream, voxloom.tools.commands.score; sys.exit('zmq' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_snapshots_pass_between_a_hub_and_a_server(server):
    audio, parts, snapshot = bursts(3).tobytes(), [], None
    with tiny().hub(4) as hub, server.client() as client:
        for n, (first, last) in enumerate(itertools.pairwise([0, 9001, 20_000, 33_333])):
            where = hub if n % 2 else client
            stream = where.open(n, snapshot=snapshot)
            assert stream.offset == first
            stream.feed(audio[first:last])
            snapshot = stream.snapshot()
            parts.append(where.poll()[n])
        stream = client.open("last", snapshot=snapshot)
        stream.feed(audio[last:])
        assert_same(joined([*parts, stream.finish()]), tiny().score(bursts(3), 8000))


def test_a_client_describes_its_model_and_refuses_what_cannot_travel(server):
    with server.client() as client:
        assert client.describe().rates == [8000]
        assert refusal(client.open, "b" * 257) == "id"
    with server.client("tinx") as client, pytest.raises(StreamError, match="did you mean 'tiny'"):
        client.open("a")


def test_a_file_fed_as_samples_fails_its_stream(server):
    with server.client() as client:
        assert "an Ogg file" in client.open("a").run(b"OggS\0\x02" + bytes(99)).error


def test_a_wrong_argument_does_not_end_the_other_streams(server):
    with server.client() as client:
        stream = client.open("a")
        for encoding in np.int16, 16, "x" * 300:
            assert refusal(client.open, "b", encoding=encoding) == "encoding"
        assert client.open("b", encoding=np.str_("alaw")).encoding == "alaw"
        assert stream.finish().error is None
    with server.client(pipelines.TINY) as client:  # a path, where a name belongs
        assert refusal(client.open, "a") == "model"


def test_ids_that_travel_alike_are_refused_before_they_can_meet_in_a_failover():
    with Server("--workers=2", "--slots=1") as server, server.client() as client:
        stream = client.open(1)
        assert refusal(client.open, "1") == "duplicate"
        stream.finish()
        assert client.open("1").id == "1"


def test_no_server():
    with Sockets() as sockets:  # a socket of ours that never answers
        address = Address("127.0.0.1", 0).with_free_ports()
        sockets.listen_for([], zmq.ROUTER, address)
        with Client(str(address), connect_timeout=0.2) as client:
            assert refusal(client.open, "a") == "unreachable"


def test_closing_never_makes_a_poll_in_another_thread_raise(server):
    def poll(client, polling, closed):
        while not closed.is_set():
            assert client.poll() == {}
            polling.set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # Threads then switch at any point of a call.
    try:
        for _ in range(50):
            polling, closed = threading.Event(), threading.Event()
            with ThreadPoolExecutor(1) as pool:
                with server.client() as client:
                    polls = pool.submit(poll, client, polling, closed)
                    polling.wait(PATIENCE)
                closed.set()
                polls.result()
    finally:
        sys.setswitchinterval(interval)


def test_asyncio(server):
    async def call(client, seed):
        stream = await client.open(seed)
        for packet in np.split(bursts(2, seed=seed), 10):
            await stream.feed(packet)
        return await stream.finish()

    async def main():
        async with AsyncClient(server.address, connect_timeout=PATIENCE) as client:
            results = await asyncio.gather(*(call(client, seed) for seed in range(20)))
            stream, parts = await client.open("cancelled"), []
            await stream.feed(bursts(60))
            for request in stream.finish(), client.open("never"):
                task = asyncio.create_task(request)
                await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task])
            await client.open("never")
            while not (parts and parts[-1].final):
                parts += [
                    x for batch in await client.poll_batches(PATIENCE) for _, x in batch.results()
                ]
            return results, joined(parts)

    results, cancelled = asyncio.run(main())
    for seed, result in enumerate(results):
        assert_same(result, tiny().score(bursts(2, seed=seed), 8000))
    assert_same(cancelled, tiny().score(bursts(60), 8000))


def test_a_message_at_the_size_limit_and_one_byte_over(server, caplog):
    (worker,) = server.workers()
    ping = protocol.encode(protocol.Ping())
    with server.client() as client, Raw(worker) as raw:
        streams = [client.open(n, encoding="f32le") for n in range(12)]
        raw.expect(protocol.Pong)
        raw.send(ping.ljust(MAX_MESSAGE))
        raw.expect(protocol.Pong)
        raw.send(ping.ljust(MAX_MESSAGE + 1))
        assert raw.lost() == "unreachable"
        # The client splits: one packet, and all the streams' first credit, are over the limit.
        audio = (bursts(33) / np.float32(32768)).tobytes()
        for stream, size in zip(streams, itertools.cycle([MAX_MESSAGE, MAX_MESSAGE + 1])):
            stream.feed(audio[:size])
        expected = tiny().score(bursts(33)[: MAX_MESSAGE // 4], 8000)
        for number, stream in enumerate(streams):
            result = stream.finish()
            if number % 2:
                assert "middle of a sample" in result.events.pop().text
            assert_same(result, expected)
        assert {stream.worker for stream in streams} == {None}
    assert "worker lost" not in caplog.text


def test_a_client_made_before_fork(server):
    with server.client() as client:
        stream = client.open("a")
        stream.feed(bursts(2)[:999])
        with warnings.catch_warnings(action="ignore"):
            child = os.fork()
        if not child:
            try:
                codes = refusal(stream.feed, b".."), refusal(client.poll), refusal(client.open, "b")
                client.close()
                with server.client() as own:
                    os._exit(0 if own.open("a").finish().final and set(codes) == {"forked"} else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        stream.feed(bursts(2)[999:])
        assert_same(stream.finish(), tiny().score(bursts(2), 8000))


def test_a_client_that_is_forgotten_frees_its_slots(own_server):
    stream = own_server.client().open("a")
    wait_until(lambda: own_server.streams() == 1)
    del stream
    wait_until(lambda: own_server.streams() == 0)


def test_2000_streams_with_256_descriptors(own_server):
    code = f"""if True:
        import resource
        from voxloom.stream import Client
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with Client({own_server.address!r}, connect_timeout={PATIENCE}) as client:
            streams, frames, ended = [client.open(n) for n in range(2000)], 0, 0
            for stream in streams:
                stream.feed(bytes(1600))
                stream.finish(wait=False)
            while ended < 2000:
                for result in client.poll(None).values():
                    frames, ended = frames + len(result.scores), ended + result.final
        print(frames)"""
    assert subprocess.check_output([sys.executable, "-c", code], timeout=120) == b"20000\n"


def test_a_client_that_never_reads_is_cut_off(own_server):
    (worker,) = own_server.workers()
    with own_server.client() as client, Raw(worker, rcvhwm=1, rcvbuf=4096, sndhwm=0) as deaf:
        stream = client.open("a")
        deaf.open()
        wait_until(lambda: own_server.streams() == 2)
        unknown = protocol.encode(protocol.Open(2, "a", model="?" * 256))  # has a long answer

        def cut_off():
            for _ in range(2000):
                deaf.send(unknown)
            return own_server.streams() == 1

        wait_until(cut_off)
        assert "does not read" in own_server.logs("session expired")[-1]["cause"]
        stream.feed(bursts(2))
        assert_same(stream.finish(), tiny().score(bursts(2), 8000))


def test_large_results_that_are_never_read_are_bounded_too(tmp_path):
    model = str(write_large(tmp_path, 4096))
    with Server("--workers=1", "--admit-by=slots", models=[model]) as server:
        (worker,) = server.workers()
        with Raw(worker, rcvhwm=1, rcvbuf=4096, sndhwm=0) as deaf:
            streams = [deaf.open(n) for n in range(200)]
            snapshots = audio_message(*((each, 0, b"", protocol.SNAPSHOT) for each in streams))
            wait_until(lambda: deaf.send(snapshots) or server.logs("session expired"))
        assert "does not read" in server.logs("session expired")[-1]["cause"]


def follow(subscriber, until):
    notices = []
    wait_until(lambda: notices.extend(subscriber.receive(0.1)) or until(notices))
    return notices


def test_subscribe_and_send_at_once(server):
    expected = tiny().score(bursts(3), 8000).events
    with Sockets() as sockets, server.client() as client:
        subscriber = Subscriber(sockets, Address.parse(server.address), ["call-1"])
        streams = [client.open(id) for id in ("call-10", "call-1")]
        for stream in streams:
            stream.feed(bursts(3))
        assert not subscriber.confirm(PATIENCE)  # only so that the end is sure to come
        for stream in streams:
            stream.finish()
        notices = follow(subscriber, lambda seen: seen and isinstance(seen[-1].message, End))
    assert {notice.message.id for notice in notices} == {"call-1"}
    assert [each.message.event for each in notices[:-1]] == expected[notices[0].missed :]


def test_a_stalled_subscriber_sees_a_gap_and_holds_up_nobody(own_server):
    address, (worker,) = Address.parse(own_server.address), own_server.workers()
    with Sockets() as sockets, Raw(worker) as raw:
        stalled = Subscriber(sockets, address, scores=True)
        brisk = Subscriber(sockets, address, ["0" * 256], scores=True)
        assert not stalled.confirm(PATIENCE) | brisk.confirm(PATIENCE)
        for n in range(500):
            raw.send(protocol.Open(n, f"{n:0256}", encoding="mulaw", opening="x" * 256))
        streams, heard = [raw.expect(protocol.Opened)[0] for _ in range(500)], []
        for turn in range(100):  # 50,000 messages, 30 MB: more than every queue on the way
            raw.send(audio_message(*((each, turn * 80, bytes(80), 0) for each in streams)))
            raw.expect(protocol.Results)
            heard += follow(brisk, lambda seen: any(each.kind == "scores" for each in seen))
        assert [(each.missed, len(each.scores)) for each in heard if each.kind == "scores"] == [
            (0, 1)
        ] * 100
        ends = (audio_message((each, 8000, b"", END)) for each in streams)
        follow(stalled, lambda seen: any(x.missed for x in seen) or raw.send(next(ends, b"")))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_of_feeding_and_finishing_strands_nothing(server):
    audio, streams = bursts(0.5), []

    def end(stream):
        stream.feed(audio[:2000].tobytes())
        stream.feed(audio[2000:] / np.float32(32768))
        stream.finish(wait=False)

    with server.client() as client:
        for moment in itertools.count():
            streams.append(stream := client.open(moment))
            if not interrupted(functools.partial(end, stream), moment):
                break
        for stream in streams:
            with contextlib.suppress(StreamError):  # it had got as far as finishing
                stream.feed(audio[stream.offset // 2 :])
                stream.finish(wait=False)
        gathered = Gathered(client)
        gathered.until(
            lambda: sum(parts[-1].final for parts in gathered.parts.values()) == len(streams)
        )
    for parts in gathered.parts.values():
        assert_same(joined(parts), tiny().score(audio, 8000))


def test_streams_open_without_waiting_and_refusals_come_as_results(server):
    audio = bursts(2)
    with server.client() as client:
        stream = client.open("a", 8000, wait=False)
        stream.feed(audio)
        assert_same(stream.finish(), tiny().score(audio, 8000))
        assert stream.error is None
        refused = client.open("b", 8000, settings={"thresold": 1}, wait=False)
        refused.feed(audio)
        assert "threshold" in client.poll(PATIENCE)["b"].error
        assert refused.error.code == "settings"
        assert refused.finish().final
        client.open("b", 8000, wait=False).abort()
        with pytest.raises(ValueError, match="give a rate"):
            client.open("b", wait=False)
        wait_until(lambda: any(worker.load.frames for worker in client.status()))
