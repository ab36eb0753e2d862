"""Processes that are killed, stopped and restarted under running streams."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from support import data, stages
from support.network import PATIENCE, Gathered, Process, Raw, Server, alive, model_options
from support.pipelines import assert_same, bursts, tiny
from support.sound import wait_until
from voxloom.stream import StreamError
from voxloom.stream.net import protocol
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.subscriber import Subscriber
from voxloom.stream.net.sockets import Sockets

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps the band up to 8 kHz")


@pytest.fixture
def server(tmp_path):
    stages.write(tmp_path)
    options = "--workers=2", "--idle-timeout=3", "--admit-by=slots"  # so they start sooner
    with Server(*options, models=["tiny", str(tmp_path / "filter.toml")]) as server:
        yield server


def healthy(server):
    """The workers by address, once there are two alive."""
    workers = {}

    def both():
        workers.clear()
        workers.update({at: w for at, w in server.workers().items() if alive(w.load.pid)})
        return len(workers) == 2

    wait_until(both)
    return workers


class Calls:
    """Speech detection and filtering at three rates, fed in parts with blows in between."""

    def __init__(self, server):
        self.audio = bursts(12.5, 16_000)
        self.pipelines = {"tiny": tiny(), "filter": stages.alone("filter")}
        self.clients = {model: server.client(model) for model in self.pipelines}
        self.gathered = {model: Gathered(client) for model, client in self.clients.items()}
        self.streams = [
            (model, client.open(f"{model}-{rate}", rate))
            for model, client in self.clients.items()
            for rate in (16_000, 8000, 22_050)
        ]

    def feed(self, upto):
        for _, stream in self.streams:
            stream.feed(self.audio.tobytes()[stream.offset : upto])

    def progress(self, upto):
        """Feed, and wait until every stream has new results."""
        before = [self.gathered[model].frames(stream.id) for model, stream in self.streams]
        self.feed(upto)
        for (model, stream), frames in zip(self.streams, before, strict=True):
            gathered = self.gathered[model]
            gathered.until(
                lambda gathered=gathered, id=stream.id, n=frames: gathered.frames(id) > n
            )

    def check(self):
        self.feed(None)
        for model, stream in self.streams:
            expected = self.pipelines[model].score(self.audio, stream.rate)
            assert_same(self.gathered[model].finish(stream), expected)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for client in self.clients.values():
            client.close()


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_streams_outlive_their_workers(server, name):
    healthy(server)
    with Calls(server) as calls, Sockets() as sockets:
        assert len({stream.worker for _, stream in calls.streams}) == 2
        subscriber = Subscriber(sockets, Address.parse(server.address), ["tiny-16000"])
        assert not subscriber.confirm(PATIENCE)
        # Before the first snapshot and after several; with audio on its way, and half a sample.
        for upto, victim in (3001, 0), (230_001, 3):
            workers = healthy(server)
            calls.progress(upto)
            calls.feed(upto + 50_000)
            stream = calls.streams[victim][1]
            wait_until(lambda stream=stream: stream.worker)
            pid = workers[stream.worker].load.pid
            os.kill(pid, signal.Signals[name])
            wait_until(lambda pid=pid: not alive(pid))
        calls.check()

        notices = []
        wait_until(
            lambda: (
                notices.extend(subscriber.receive(0.1))
                or (notices and isinstance(notices[-1].message, protocol.End))
            )
        )
    events = tiny().score(calls.audio, 16_000).events
    assert events
    assert len(notices) - 1 + sum(notice.missed for notice in notices) == len(events)
    assert all(each.message.event == events[each.message.sequence] for each in notices[:-1])
    if name == "SIGTERM":
        assert sum(line["streams"] for line in server.logs("draining")) >= 2


def test_streams_do_not_notice_a_coordinator_restart(server):
    healthy(server)
    with Calls(server) as calls:
        calls.progress(100_000)
        homes = [stream.worker for _, stream in calls.streams]
        for role in "coordinator", "proxy":
            os.kill(server.children(role)[-1], signal.SIGKILL)
        calls.progress(200_000)
        with server.client("filter") as newcomer:
            assert newcomer.open("new").finish().final
        wait_until(lambda: server.streams() == 6)
        assert [stream.worker for _, stream in calls.streams] == homes
        calls.check()


def test_streams_leave_a_worker_that_hangs(server):
    workers = healthy(server)
    with Calls(server) as calls:
        calls.progress(100_000)
        pid = workers[calls.streams[0][1].worker].load.pid
        os.kill(pid, signal.SIGSTOP)
        try:
            calls.check()
        finally:
            with suppress(ProcessLookupError):  # its supervisor has killed it
                os.kill(pid, signal.SIGCONT)


def test_silent_clients_expire_and_idle_ones_do_not(server, caplog):
    code = f"""if True:
        from support.pipelines import *
        from voxloom.stream import Client
        with Client({server.address!r}, connect_timeout={PATIENCE}) as client:
            stream = client.open("call", 8000)
            stream.feed(bursts(4)[:20_000])
            input("fed")
            stream.feed(bursts(4)[20_000:])
            assert_same(stream.finish(), tiny().score(bursts(4), 8000))"""
    worker, _ = healthy(server)
    options = {"cwd": data.ROOT / "tests", "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", code], **options) as killed,
        subprocess.Popen([sys.executable, "-c", code], **options) as paused,
        server.client() as idle,
    ):
        try:
            stream = idle.open("never polled")
            assert killed.stdout.read(3) == paused.stdout.read(3) == b"fed"
            wait_until(lambda: server.streams() == 3)
            killed.kill()
            paused.send_signal(signal.SIGSTOP)
            with Raw(worker) as silent:
                silent.open()
                assert silent.expect(protocol.Error)[0].code == "expired"
            wait_until(lambda: server.streams() == 1)
        finally:
            paused.send_signal(signal.SIGCONT)
        paused.communicate(b"\n", PATIENCE)
        assert paused.returncode == 0  # it went on from its own snapshot
        assert "worker lost" not in caplog.text
        assert stream.finish().error is None


def test_a_stream_that_no_worker_will_take_says_why():
    with Server("--workers=1", "--slots=1") as server, server.client(failover_timeout=3) as client:
        other = "--slots=2", "--set=decoder.threshold=0.9", *model_options(["tiny"])
        with Process("worker", "--server", server.address, *other) as worker:
            address = worker.line().split()[2].removesuffix(",")
            wait_until(lambda: client.slots == 3)
            stream = client.open("a")
            assert stream.worker == address  # it has most room
        assert "other weights" in stream.finish().error


def test_a_whole_server_restarts_or_the_stream_fails_clearly():
    audio = bursts(6)
    with Server("--workers=1", "--slots=2") as first, first.client(failover_timeout=120) as patient:
        with first.client(failover_timeout=0.5) as hasty:
            resumed, lost, gathered = patient.open("a"), hasty.open("a"), Gathered(patient)
            with pytest.raises(StreamError) as caught:
                hasty.open("b")
            assert caught.value.code == "full"
            resumed.feed(audio[:30_000])
            gathered.until(lambda: gathered.frames("a") == 375)
            children = first.children()
            first.process.kill()
            wait_until(lambda: not any(map(alive, children)))  # they die with their supervisor
            result = lost.finish()
            assert result.final
            assert "no worker took it over" in result.error

        resumed.feed(audio[30_000:])
        # A worker with other settings must not take it up, least of all afresh.
        other = "--workers=1", "--set=decoder.threshold=0.9"
        with Server(*other, bind=first.address) as second:
            wait_until(
                lambda: any(w.load.errors.get("snapshot") for w in second.workers().values())
            )
            with Process("worker", "--server", second.address, *model_options(["tiny"])) as worker:
                assert_same(gathered.finish(resumed), tiny().score(audio, 8000))
                assert worker.line().startswith("Ready at tcp://127.0.0.1:")
                assert worker.stop() == 0
            assert second.stop() == 0
