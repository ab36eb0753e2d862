"""The HTTP port as proxies, health checks and browsers use it, and the gateway's metrics."""

import asyncio
import http.client
import json
import re
import signal
import socket
import struct
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.apis import TALK, file_of
from support.gateways import Gateway, WyomingPeer, rest, say
from support.network import PATIENCE
from support.sound import wait_until
from voxloom.stream.gateways import http as port
from voxloom.stream.gateways import listeners, requests
from voxloom.stream.gateways.connections import Connections
from voxloom.stream.net.addresses import Address

WAV = file_of(TALK)


def answer_to(gateway, data):
    """All that comes until the gateway closes."""
    with gateway.tcp("http") as line, line.makefile("rb") as file:
        line.sendall(data)
        return file.read()


def post_head(size, *more):
    lines = "POST /v1/listen HTTP/1.1", "Host: a", f"Content-Length: {size}", *more, "", ""
    return "\r\n".join(lines).encode()


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        *((f"{x} /readyz HTTP/1.0\r\n", 200) for x in ("GET", "HEAD")),
        ("OPTIONS / HTTP/1.0\r\n", 200),  # as HAProxy checks
        ("GET http://a/healthz HTTP/1.1\r\nHost: a\r\nConnection: close\r\n", 200),
        ("GET /v1/models HTTP/1.0\r\nHost: a.example\r\n", 200),
        ("POST /healthz HTTP/1.0\r\nContent-Length: 9\r\n", 405),
        ("GET /v1/audio/transcriptions HTTP/1.0\r\n", 405),
        ("HEAD /nothing HTTP/1.0\r\n", 404),
        ("\x16\x03\x01 what\r\n", 400),
        ("POST /v1/listen HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nxyz\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: " + "a" * 100_000, 431),
    ],
    ids=lambda value: str(value)[:30],
)
def test_requests(recognisers, request_, status):
    head, _, body = answer_to(recognisers, f"{request_}\r\n".encode()).partition(b"\r\n\r\n")
    assert int(head.split()[1]) == status
    length = int(re.search(rb"Content-Length: (\d+)", head)[1])
    assert len(body) == (0 if request_.startswith("HEAD") else length)


def test_one_connection_serves_pages_files_and_then_a_websocket(recognisers):
    peer = http.client.HTTPConnection("127.0.0.1", recognisers.ports["http"], timeout=PATIENCE)
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
    upgrade["Sec-WebSocket-Key"] = "dGhlIHNhbXBsZSBub25jZQ=="
    with closing(peer):
        peer.connect()
        line = peer.sock
        for method, path, body, headers, status in [
            *(("HEAD", "/", None, {}, 200), ("GET", "/nothing", None, {}, 404)),
            ("POST", "/v1/listen", WAV, {"Connection": "Upgrade", "Upgrade": "h2c"}, 200),
            ("POST", "/v1/listen", b"no audio", {}, 400),
            ("POST", "/v1/listen", iter([WAV[:99], WAV[99:]]), {}, 200),
            ("GET", "/stream", None, upgrade, 101),
        ]:
            peer.request(method, path, body, headers)
            (response := peer.getresponse()).read()
            assert (response.status, peer.sock) == (status, line)
        line.sendall(b"\x89\x80mask")
        assert line.recv(2) == b"\x8a\0"


def test_requests_that_come_together_are_answered_in_order(recognisers):
    health, last = b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n", b"GET /nothing HTTP/1.0\r\n\r\n"
    answers = answer_to(recognisers, health + post_head(len(WAV)) + WAV + health * 3 + last)
    assert re.findall(rb"HTTP/1.1 (\d+)", answers) == [b"200"] * 5 + [b"404"]
    assert answers.index(b"how are you") < answers.rindex(b"ok\n")


def test_a_body_is_asked_for_only_if_it_is_wanted(recognisers):
    expect = "Expect: 100-continue"
    assert answer_to(recognisers, post_head(1 << 40, expect)).startswith(b"HTTP/1.1 413")
    with recognisers.tcp("http") as line, line.makefile("rb") as file:
        line.sendall(post_head(len(WAV), expect, "Connection: close"))
        assert file.readline().startswith(b"HTTP/1.1 100")
        line.sendall(WAV)
        assert b"how are you" in file.read()


def test_nothing_is_run_for_a_client_that_has_gone(recognisers):
    hour = file_of(np.zeros(8000 * 3600, np.int16), "FLAC")
    wait_until(lambda: not recognisers.streams())
    before = metrics(recognisers).get("errors deepgram gone", 0)
    with recognisers.tcp("http") as whole, recognisers.tcp("http") as half:
        whole.sendall(post_head(len(hour)) + hour + bytes(1 << 20))
        half.sendall(post_head(len(WAV)) + WAV[:5000])
        wait_until(recognisers.streams)
    wait_until(lambda: metrics(recognisers).get("errors deepgram gone") == before + 2)
    wait_until(lambda: not recognisers.streams())
    assert not metrics(recognisers)["connections deepgram"]


def test_a_reset_that_comes_with_the_last_bytes_is_noticed(recognisers):
    hour = file_of(np.zeros(8000 * 3600, np.int16), "FLAC")
    with Gateway(recognisers.address) as gateway:
        with gateway.tcp("http") as line:
            line.sendall(post_head(len(hour)) + hour[:-1])
            wait_until(lambda: metrics(gateway)["connections deepgram"])
            time.sleep(0.2)  # It is still right if the rest has not been read by then.
            gateway.process.send_signal(signal.SIGSTOP)
            line.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            line.sendall(hour[-1:])
        gateway.process.send_signal(signal.SIGCONT)
        wait_until(lambda: not metrics(gateway)["connections deepgram"])
        assert metrics(gateway).get("errors deepgram gone") == 1


def metrics(gateway, **headers):
    families = text_string_to_metric_families(gateway.get("/metrics", **headers)[1])
    return {
        " ".join([family.name.split("_")[-1], *reversed(sample.labels.values())]): sample.value
        for family in families
        for sample in family.samples
    }


def test_limits_origins_and_their_metrics(recognisers):
    options = "--token=t", "--insecure", "--max-connections=2", "--peer-timeout=2"
    bearer, site = {"Authorization": "Bearer t"}, {"Origin": "https://app.example"}
    with Gateway(recognisers.address, *options, f"--allow-origin={site['Origin']}") as gateway:
        assert gateway.get("/metrics")[0] == gateway.post("/v1/listen", WAV)[0] == 401
        assert gateway.post("/v1/listen", WAV, Origin="https://other.example", **bearer)[0] == 403
        asked = site | {"Access-Control-Request-Headers": "authorization"}
        status, headers, _ = gateway.post("/v1/listen", None, "OPTIONS", **asked)
        assert (status, headers["Access-Control-Allow-Headers"]) == (200, "authorization")
        status, headers, _ = gateway.post("/v1/listen", WAV, **site, **bearer)
        assert (status, headers["Access-Control-Allow-Origin"]) == (200, site["Origin"])

        with gateway.websocket("/stream?token=t") as call, gateway.tcp("http") as stalled:
            stalled.sendall(post_head(len(WAV), "Authorization: Token t") + WAV[:99])
            wait_until(lambda: metrics(gateway, **bearer)["connections deepgram"])
            status, _, body = gateway.post("/v1/audio/transcriptions", b"", **bearer)
            assert (status, json.loads(body)["error"]["code"]) == (503, "full")
            with WyomingPeer(gateway) as late:
                assert b"full" in late.socket.recv(1000)
            say(call, "nonsense")
            rest(call)
            assert stalled.recv(12) == b"HTTP/1.1 408"
        wait_until(lambda: not metrics(gateway, **bearer)["connections stream"])
        assert {name: count for name, count in metrics(gateway, **bearer).items() if count} == {
            **{"processes": 1, "accepted deepgram": 2, "accepted stream": 1},
            **{"errors deepgram idle": 1, "errors stream message": 1},
            **{"refusals deepgram denied": 1, "refusals deepgram forbidden": 1},
            **{"refusals http denied": 1, "refusals openai full": 1, "refusals wyoming full": 1},
        }


def test_connections_that_ask_nothing_are_few_and_are_closed(monkeypatch):
    for name, value in ("MAX_IDLE", 1), ("HEAD_TIMEOUT", 0.2), ("IDLE_TIMEOUT", 0.4):
        monkeypatch.setattr(port, name, value)
    address, ask = Address.parse("127.0.0.1:0").with_free_ports(), b"GET / HTTP/1.1\r\nHost: a\r\n"

    async def heard(data):
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(data)
        with closing(writer):
            return await asyncio.wait_for(reader.read(), PATIENCE)

    async def run():
        server = port.HttpServer(Connections(8, 60), lambda _: port.Route(requests.text("ok"), {}))
        (listener,), adopt = listeners.bind(address), partial(server.adopt, None)
        accepting = asyncio.create_task(listeners.accept(listener, server.connections, adopt))
        answers = await asyncio.gather(*map(heard, [b"", ask, ask + b"\r\n", ask + b"\r\n"]))
        accepting.cancel()
        return answers

    silent, slow, *served = asyncio.run(run())
    assert silent == slow == b""
    assert sorted(b"Connection: close" in each for each in served) == [False, True]
