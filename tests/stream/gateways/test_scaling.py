"""Several gateway processes behind the ports of one server."""

import json
import os
import signal
import socket
import ssl
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import trustme
from websockets.exceptions import InvalidStatus
from wyoming.info import Describe, Info

from support.gateways import Served, WyomingPeer, rest, say
from support.network import PATIENCE, Process
from support.pipelines import TINY, bursts
from support.sound import wait_until
from voxloom.stream.gateways.scoreboard import Scoreboard, State
from voxloom.stream.gateways.settings import GatewaySettings
from voxloom.stream.net.addresses import Address
from voxloom.stream.server import gateways
from voxloom.stream.server.roles import GatewayRole
from voxloom.stream.server.supervisor import Supervisor

AUDIO = bursts(2)


@contextmanager
def frozen(pid):
    """The others then take its share, as they would if it were busy."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_two_processes_are_one_gateway_to_their_peers(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(tls)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    options = f"--tls-cert={tmp_path / 'pem'}", "--gateways=2", "--max-connections=3"

    def begin(call, id):
        say(call, "start", rate=8000, id=id)
        call.send(AUDIO.tobytes())
        return json.loads(call.recv(PATIENCE))

    def dial():
        return served.websocket("/stream", ssl=tls)

    def holds(count):
        return json.loads(served.get("/status", tls)[1])["connections"] == count

    with Served({"tiny": TINY}, *options, "--drain-timeout=600") as served, dial() as first:
        assert begin(first, "a")["type"] == "ready"
        (pid,) = served.children("gateway")
        with frozen(pid):
            with dial() as twin:
                assert begin(twin, "a")["code"] == "duplicate"
            wait_until(lambda: holds(1))
            with dial() as lost, WyomingPeer(served) as assistant:
                assert begin(lost, "b")["type"] == "ready"
                assistant.send(Describe())
                assistant.expect(Info)
                metrics = served.get("/metrics", tls)[1]
                assert 'connections{protocol="stream"} 2' in metrics
                assert served.get("/readyz", tls) == (
                    503,
                    "the gateway has 3 connections, the most\n",
                )
                with pytest.raises(InvalidStatus, match="503"):
                    dial()
                os.kill(served.children("gateway")[1], signal.SIGKILL)
            second = dial()  # It waits for the process that is started instead.
        with second:
            assert begin(second, "b")["type"] == "ready"
            assert holds(2)
            assert 'accepted_total{protocol="stream"} 4' in served.get("/metrics", tls)[1]
            served.process.send_signal(signal.SIGTERM)
            wait_until(lambda: len(served.logs("draining")) == 2)
            assert served.get("/readyz", tls) == (503, "the gateway is stopping\n")
            for call in first, second:
                say(call, "end")
                assert rest(call) == [*served.events("tiny", AUDIO, 8000), {"type": "end"}]
        assert served.process.wait(PATIENCE) == 0


def test_gateways_start_while_all_are_busy_and_stop_once_they_are_idle(monkeypatch):
    supervisor, clock = Supervisor(), Mock(now=0.0)
    children = supervisor.children
    supervisor.add = lambda role: children.append(Mock(role=role, ready=1.0, streak=0))
    supervisor.start = lambda roles: supervisor.add(*roles)
    supervisor.supervise = lambda timeout: []
    monkeypatch.setattr(gateways, "time", Mock(monotonic=lambda: clock.now))
    settings = GatewaySettings(http=Address("127.0.0.1", 0))

    def count_after(seconds, *states):
        for _ in range(seconds):
            clock.now += 1
            for board, state in zip(boards, states, strict=False):
                board.report(state)
            group.supervise()
        return len(children)

    with supervisor.shared:
        group = gateways.Gateways(supervisor, GatewayRole(server=None, settings=settings), most=2)
        boards = [Scoreboard(children[0].role.scoreboard, number) for number in range(2)]
        assert count_after(100, State.LIGHT) == 1
        assert boards[0].growing
        assert count_after(100, State.BUSY, State.BUSY) == 2
        assert not boards[0].growing
        boards[1].count_connection("stream", 1)
        assert count_after(100, State.LIGHT, State.LIGHT) == 2
        boards[1].count_connection("stream", -1)
        assert count_after(30, State.LIGHT, State.LIGHT) == 2
        assert count_after(100, State.LIGHT) == 1


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Process("serve", "--bind=127.0.0.1:0", "--workers=0", f"--http={port}") as serve:
            assert serve.process.wait(PATIENCE) == 1
            assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in serve.errors()
