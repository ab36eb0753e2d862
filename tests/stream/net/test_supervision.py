"""Workers that freeze, keep dying, or are merely slow."""

import os
import random
import signal
import threading
import time
from contextlib import contextmanager

from support import pipelines
from support.network import PATIENCE, Gathered, Process, alive
from support.pipelines import assert_same, bursts, tiny
from support.sound import wait_until
from voxloom.stream import Client
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.sockets import Sockets
from voxloom.stream.net.worker import heartbeat
from voxloom.stream.net.worker.loop import Worker
from voxloom.stream.net.worker.service import Limits
from voxloom.stream.server import supervisor
from voxloom.stream.server.roles import CoordinatorRole, ProxyRole, WorkerRole
from voxloom.stream.server.supervisor import Supervisor

ANYWHERE = Address("127.0.0.1", 0)


@contextmanager
def supervised(*models):
    server = ANYWHERE.with_free_ports()
    workers = [WorkerRole(server=server, bind=ANYWHERE, models=[str(x)]) for x in models]
    with supervisor.Supervisor() as parent:
        parent.start([CoordinatorRole(server=server), *workers])
        yield parent, server


def supervise_until(parent, condition):
    wait_until(lambda: parent.supervise(0.1) is None or condition())


def test_a_frozen_worker_is_killed_and_replaced_with_no_result_changed(monkeypatch):
    monkeypatch.setattr(supervisor, "FROZEN", 3)
    audio = bursts(6)
    with supervised(pipelines.TINY) as (parent, server), Client(str(server)) as client:
        stream, results, worker = client.open("a"), Gathered(client), parent.children[-1]
        stream.feed(audio[:30_000])
        results.until(lambda: results.frames("a") == 375)
        os.kill(pid := worker.process.pid, signal.SIGSTOP)
        stream.feed(audio[30_000:])
        supervise_until(parent, lambda: worker.ends and worker.ready)
        assert_same(results.finish(stream), tiny().score(audio, 8000))
        assert not alive(pid)
        assert [child.cause for child in parent.children] == [
            "",
            "the worker froze, and was killed",
        ]


def test_a_worker_that_keeps_dying_waits_ever_longer_and_is_reported(tmp_path, caplog):
    path = tmp_path / "tiny.vlm"
    tiny().save(path)
    with supervised(path) as (parent, server):
        path.unlink()
        worker = parent.children[-1]
        worker.process.kill()
        supervise_until(parent, lambda: worker.ends == 3)
        (report,) = [x.fields for x in caplog.records if x.what == "process keeps ending"]
        assert report == {"process": "worker 1", "times": 3, "pause": 0.4}
        with Process("status", "-s", server) as status:
            status.process.wait(PATIENCE)
            said = status.errors()
        assert "worker 1 keeps ending (3 times)" in said
        assert "tiny.vlm" in said


def test_a_coordinator_that_ends_while_workers_start_is_restarted():
    with supervised() as (parent, server):
        parent.children[0].process.kill()
        parent.start([WorkerRole(server=server, bind=ANYWHERE, models=[str(pipelines.TINY)])])
        assert [child.ends for child in parent.children] == [1, 0]


class Slow:
    def __init__(self):
        self.stalling = threading.Event()

    def step(self, scores, start, end):
        if start == 0.1:
            self.stalling.set()
            time.sleep(2.5)

    def save(self):
        return b""


def test_a_slow_step_loses_no_client_and_its_calls_are_told(caplog):
    with supervised() as (_, server), Sockets() as sockets:
        limits, slow = Limits(by_load=False), Slow()
        worker = Worker(sockets, [tiny().with_decoder(lambda: slow)], limits, server, ANYWHERE)
        thread = threading.Thread(target=worker.run, args=[lambda: None])
        thread.start()
        try:
            with Client(str(server), worker_timeout=1, connect_timeout=PATIENCE) as client:
                stream, results = client.open("a", live=True), Gathered(client)
                stream.feed(bursts(0.2))
                assert slow.stalling.wait(PATIENCE)
                stream.feed(bursts(3))
                results.until(lambda: results.frames("a") == 320 and not stream.behind)
                assert results.finish(stream).behind >= 1
        finally:
            worker.stop()
            thread.join()
    assert {record.what for record in caplog.records} == {"calls behind"}


def test_work_that_never_ends_ends_the_process(monkeypatch):
    exits = []
    monkeypatch.setattr(heartbeat, "STUCK", 0.5)
    monkeypatch.setattr(os, "_exit", exits.append)
    with (heart := heartbeat.Heartbeat(lambda: None)):
        wait_until(lambda: exits)
    heart.stop()
    assert exits[0] == 1


def test_a_proxy_and_a_coordinator_that_end_together_are_both_replaced():
    server = Address("127.0.0.1", 0).with_free_ports()
    with Supervisor() as supervisor:
        supervisor.start(
            [x(server=server, log_level="error") for x in (ProxyRole, CoordinatorRole)]
        )
        for child in supervisor.children:
            child.process.kill()
            child.process.wait()
            wait_until(lambda child=child: "" in child.lines)
        assert supervisor.supervise(1) == supervisor.children
        wait_until(
            lambda: not supervisor.supervise(0.1) and all(x.ready for x in supervisor.children)
        )


def test_one_server_is_never_given_a_free_port_twice(monkeypatch):
    monkeypatch.setattr(random, "SystemRandom", lambda: random.Random(0))
    ports = [Address.parse("127.0.0.1:0").with_free_ports().port for _ in range(4)]
    assert len(set(ports)) == 4
