"""Who is let in, what a bad peer costs, and how a gateway stops."""

import json
import os
import random
import signal
import socket
import ssl
import threading
import time
from contextlib import suppress
from unittest.mock import Mock

import pytest
import trustme
from fuzz.gateways import TARGETS
from twilio.request_validator import RequestValidator
from websockets.exceptions import ConnectionClosed, InvalidStatus
from wyoming.error import Error

from support.commands import run
from support.gateways import (
    TWILIO_STOP,
    Gateway,
    Served,
    WyomingPeer,
    audiosocket,
    audiosocket_rest,
    rest,
    say,
    twilio_media,
    twilio_start,
)
from support.network import PATIENCE
from support.pipelines import TINY, bursts
from support.sound import wait_until
from voxloom.stream.gateways.access import AccessPolicy
from voxloom.stream.gateways.connections import Connections, TcpConnection
from voxloom.stream.gateways.inventory import Inventory
from voxloom.stream.gateways.sessions import ClientPool
from voxloom.stream.gateways.twilio import Twilio
from voxloom.stream.net.protocol import Listing, Offer

AUDIO = bursts(2)


def admission(gateway, path, **options):
    try:
        with gateway.websocket(path, **options):
            return 101
    except InvalidStatus as error:
        return error.response.status_code


def call_works(served, gateway, **options):
    with gateway.websocket("/stream", **options) as connection:
        say(connection, "start", rate=8000)
        connection.send(AUDIO.tobytes())
        say(connection, "end")
        return rest(connection)[1:-1] == served.events("tiny", AUDIO, 8000)


def test_tls_a_token_and_twilios_signature(served, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(tls)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    options = f"--tls-cert={tmp_path / 'pem'}", "--token=a+b/c", "--twilio-secret=hush"
    with Gateway(served.address, *options) as gateway:
        bearer = {"Authorization": "Bearer a+b/c"}
        assert call_works(served, gateway, ssl=tls, additional_headers=bearer)
        for path in "/", "/vosk", "/stream", "/asr/en/", "/twilio/x", "/page.js":
            assert admission(gateway, path, ssl=tls) == 401
            assert admission(gateway, path + "?token=%C3%A9", ssl=tls) == 401
            assert admission(gateway, path + "?token=a+b/c", ssl=tls) == 101
        assert [gateway.get(x, tls)[0] for x in ("/", "/healthz", "/status")] == [200, 200, 401]
        assert len(json.loads(gateway.get("/status", tls, **bearer)[1])["workers"]) == 1

        url = gateway.url.replace("https", "wss") + "/twilio"
        for secret, signed, status in [
            *(("hush", url, 101), ("hush", url + "/", 101)),
            *(("rush", url, 403), ("hush", "wss://example.com/twilio", 403)),
        ]:
            headers = {"X-Twilio-Signature": RequestValidator(secret).compute_signature(signed, {})}
            assert admission(gateway, "/twilio", ssl=tls, additional_headers=headers) == status
        assert admission(gateway, "/twilio", ssl=tls, additional_headers=bearer) == 403
        with socket.create_connection(("127.0.0.1", gateway.ports["https"])) as plain:
            plain.sendall(b"GET / HTTP/1.1\r\n\r\n")
            with suppress(ConnectionResetError):
                assert b"HTTP" not in plain.recv(100)
        with tls.wrap_socket(gateway.tcp("https"), server_hostname="127.0.0.1") as secure:
            secure.sendall(b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n")
            assert secure.recv(12) == b"HTTP/1.1 200"
            assert not secure.session.has_ticket  # One would race with a threaded client's request.
        assert "a+b/c" not in gateway.errors()


def test_a_signature_behind_a_proxy():
    access = AccessPolicy(twilio_secret="hush", public_url="https://example.com/calls/")
    sign = RequestValidator("hush").compute_signature
    for url in "wss://example.com/calls/twilio", "wss://example.com:443/calls/twilio":
        assert access.signed(sign(url, {}), "localhost:8080", "/twilio")
    assert not access.signed(sign("wss://localhost:8080/twilio", {}), "localhost:8080", "/twilio")


@pytest.mark.parametrize("host", ["a.example", "a.example:443", "a.example:8443"])
@pytest.mark.parametrize("port", ["", ":80", ":443", ":8443", ":9000"])
def test_a_signatures_port_is_judged_as_twilios_validator_does(host, port):
    validator = RequestValidator("hush")
    signature = validator.compute_signature(f"wss://a.example{port}/twilio", {})
    # A request leaves the usual port out, even if the address had it.
    written = [host] if ":" in host else [host, f"{host}:443"]
    valid = any(validator.validate(f"wss://{each}/twilio", {}, signature) for each in written)
    assert AccessPolicy(twilio_secret="hush").signed(signature, host, "/twilio") == valid


@pytest.mark.parametrize(
    ("access", "origin", "host", "allowed"),
    [
        (AccessPolicy(), "http://localhost:80", "localhost:80", True),
        (AccessPolicy(), "http://[::1]:8080", "[::1]:8080", True),
        (AccessPolicy(), "http://127.0.0.1:3000", "127.0.0.1:8080", False),
        (AccessPolicy(), "null", "127.0.0.1:8080", False),
        (AccessPolicy(), "http://rebound.example:8080", "rebound.example:8080", False),
        (AccessPolicy("token"), "https://calls.example", "calls.example", True),
        (AccessPolicy("token"), "https://other.example", "calls.example", False),
        (AccessPolicy(origins=("https://App.example:443/",)), "https://app.example", "h", True),
        (AccessPolicy(origins=("https://app.example",)), "http://app.example", "h", False),
        (AccessPolicy(origins=("https://app.example",)), "https://app.example.com", "h", False),
        (AccessPolicy(origins=("*",)), "null", "h", True),
        (AccessPolicy(public_url="wss://calls.example"), "https://calls.example", "h", True),
    ],
)
def test_origins(access, origin, host, allowed):
    assert access.allows(origin, host) == allowed


def test_paths_and_origins(served):
    assert admission(served, "/stream", origin=served.url) == 101
    assert admission(served, "/stream", origin="https://example.com") == 403
    assert admission(served, "/stream", origin="http://[") == 400
    assert admission(served, "/asr/en/") == 101
    assert admission(served, "/asr/en/", origin="https://example.com") == 403
    assert served.get("/status", Host="example.com")[0] == 403
    assert [served.get(path)[0] for path in ("/stream", "/../page.js")] == [426, 404]
    assert served.get("/readyz") == (200, "ok\n")


@pytest.mark.parametrize(("words", "status"), [("keep-alive, Upgrade", 101), ("keep-alive", 426)])
def test_a_handshake_as_firefox_writes_it(served, words, status):
    with served.tcp("http") as connection:
        connection.sendall(
            f"GET /stream HTTP/1.1\r\nHost: localhost\r\nConnection: {words}\r\n"
            f"Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
            f"Sec-WebSocket-Key: {'A' * 22}==\r\n\r\n".encode()
        )
        assert int(connection.recv(100).split()[1]) == status


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give --http, --wyoming or --audiosocket"),
        (["--http=0.0.0.0:8080", "--token=x"], "give --tls-cert and --token, or --insecure"),
        (["--wyoming=0.0.0.0:8080"], "no authentication"),
        (["--wyoming=0", "--token=x"], "--wyoming would admit peers that lack the token"),
        (["--audiosocket=0", "--token=x"], "no authentication, so it needs --insecure"),
        (["--http=0", f"--tls-cert={TINY}"], "tiny.toml: TLS needs a certificate"),
        (["--http=0", "--token= "], "it is empty"),
        (["--http=0", "--allow-origin=example.com"], "not an address like https://example.com"),
    ],
)
def test_wrong_calls(arguments, cause):
    assert cause in run("gateway", *arguments, status=2).stderr


@pytest.mark.parametrize(
    ("path", "messages", "code", "cause"),
    [
        ("/stream", ["{"], 1008, "bad message"),
        ("/stream", ['{"type": "start", "sample_rate": 8000}'], 1008, "sample_rate"),
        ("/stream", ['{"type": "start", "model": "tinny"}'], 1008, "tiny"),
        ("/stream", ['{"type": "start", "rate": 8000, "settings": {"x": 1}}'], 1008, "x"),
        ("/stream", ['{"type": "start", "rate": 8000}', b"OggS\0\2" * 9], 1011, "an Ogg file"),
        ("/stream", ['{"type": "start", "rate": 767999}'], 1008, "192000"),
        ("/stream", ['{"type": "start", "stages": ["tinny"]}'], 1008, "did you mean 'tiny'"),
        ("/stream", [bytes(100), '{"type": "end"}'], 1008, "need a rate"),
        ("/stream", [[bytes(1 << 19)] * 3], 1009, "1,048,576 bytes"),
        ("/stream", [bytes((1 << 20) + 1)], 1009, ""),
        ("/vosk", ['{"config": {"sample_rate": 5}}', b".."], 1008, "rate"),
        ("/twilio", twilio_media(bytes(1)), 1008, "before the start"),
        (
            "/twilio",
            [*twilio_start("CA"), twilio_media(bytes(1))[0].replace('"0"', '"99999999"')],
            *(1008, "far beyond"),
        ),
    ],
)
def test_a_peer_is_told_its_mistake(served, path, messages, code, cause):
    with served.websocket(path) as connection:
        with suppress(ConnectionClosed):
            for message in messages:
                connection.send(message)
        answers = rest(connection)
    assert connection.close_code in ([code] if cause else [code, 1006])
    assert cause in (answers[-1]["message"] if answers else connection.close_reason)
    wait_until(lambda: not served.streams())


def test_an_id_is_taken_once_and_fragments_are_joined(served):
    with served.websocket("/stream") as first, served.websocket("/stream") as second:
        first.send(['{"type": "start", "rate": 8000, "id', '": "é"}'])
        assert json.loads(first.recv())["id"] == "é"
        say(second, "start", rate=8000, id="é")
        assert rest(second)[-1]["code"] == "duplicate"
        assert first.ping().wait(PATIENCE)


def test_bad_peers_cost_only_their_own_connections(served):
    options = "--peer-timeout=1", "--max-connections=4", "--token=t", "--insecure"
    bearer = {"additional_headers": {"Authorization": "Bearer t"}}
    with Gateway(served.address, *options) as gateway:
        for token, code in ("t", 1000), ("u", 1008):
            with gateway.websocket("/twilio") as call:
                for message in *twilio_start("CA", token=token), TWILIO_STOP:
                    with suppress(ConnectionClosed):
                        call.send(message)
                assert (rest(call), call.close_code) == ([], code)
        for garbage, cause in (b"GET / HTTP/1.1\r\n", "bad message"), (b"x" * 70_000, "first line"):
            with WyomingPeer(gateway) as peer:
                peer.socket.sendall(garbage)
                assert cause in peer.expect(Error).text
        with gateway.tcp("audiosocket") as call:
            call.sendall(audiosocket(1, bytes(16)) + audiosocket(0x10, b"..") + audiosocket(0x11))
            assert audiosocket_rest(call) == [(0, b"")]
        wait_until(lambda: '"connections":0' in gateway.get("/status?token=t")[1])

        with (
            gateway.websocket("/stream", **bearer) as silent,
            gateway.websocket("/stream", max_queue=1, close_timeout=0, **bearer) as deaf,
            WyomingPeer(gateway) as slow,
        ):
            say(deaf, "start", model="list", rate=16000, encoding="f32le")

            def flood():
                with suppress(ConnectionClosed):
                    while True:
                        deaf.send(bytes(1 << 16))

            (flooding := threading.Thread(target=flood)).start()
            slow.socket.sendall(b'{"type": "describe"')
            assert call_works(served, gateway, **bearer)
            assert rest(silent)[-1]["code"] == slow.expect(Error).code == "idle"
            wait_until(lambda: "read nothing" in gateway.errors())
            flooding.join()
        wait_until(lambda: not served.streams())
        wait_until(lambda: '"connections":0' in gateway.get("/status?token=t")[1])

        crowd = [WyomingPeer(gateway) for _ in range(5)]
        assert sorted(peer.expect(Error).code for peer in crowd) == ["full", *["idle"] * 4]
        for peer in crowd:
            peer.__exit__()


@pytest.mark.parametrize("messages", [0, 1, 2])
def test_a_call_has_little_time_to_give_its_token(messages):
    pool = ClientPool(None)
    pool.inventory.offers = [Offer("m", [8000], False)]
    call = TcpConnection(Connections(1, 60), lambda x: Twilio(pool, x, False, AccessPolicy("t")))
    call.connection_made(Mock(is_closing=lambda: False))
    for message in twilio_start("CA", token="t")[:messages]:
        call.take(message)
    for seconds in 0, 6:
        call.check(time.monotonic() + seconds)
    assert call.handler.closing == (messages < 2)


@pytest.mark.parametrize(
    ("model", "ready"), [(None, False), ("costly", False), ("cheap", True), ("absent", False)]
)
def test_readiness_is_for_the_default_model(model, ready):
    offers = [Offer("costly", [8000], False, cost=0.3), Offer("cheap", [8000], False, cost=0.01)]
    inventory = Inventory(model)
    inventory.offers, inventory.workers = offers, [Listing("a", None, offers, 8, 5, used=0.9)]
    assert (inventory.refusal() is None) == ready


def test_serve_drains_its_gateway_before_its_workers():
    with Served({"tiny": TINY}, "--drain-timeout=600") as served:
        with served.websocket("/stream") as short, served.websocket("/stream") as long:
            for call in short, long:
                say(call, "start", rate=8000)
                call.send(AUDIO[:4000].tobytes())
                assert json.loads(call.recv())["type"] == "ready"
            served.process.send_signal(signal.SIGTERM)
            wait_until(lambda: served.get("/readyz") == (503, "the gateway is stopping\n"))
            assert (served.get("/healthz")[0], admission(served, "/stream")) == (200, 503)
            (worker,) = served.workers().values()
            os.kill(worker.load.pid, signal.SIGKILL)
            short.send(AUDIO[4000:].tobytes())
            say(short, "end")
            assert rest(short) == [*served.events("tiny", AUDIO, 8000), {"type": "end"}]
            served.process.send_signal(signal.SIGTERM)
            *events, last = rest(long)
            assert events == served.events("tiny", AUDIO[:4000], 8000) != []
            assert (last["code"], long.close_code) == ("draining", 1001)
        assert served.process.wait(PATIENCE) == 0


def test_a_stream_that_has_sent_its_end_is_not_cut_short_by_a_drain(served):
    (worker,) = served.workers().values()
    with Gateway(served.address, "--drain-timeout=0") as gateway:
        with gateway.websocket("/stream") as whole, gateway.websocket("/stream") as silent:
            say(whole, "start", rate=8000)
            whole.recv(PATIENCE)
            os.kill(worker.load.pid, signal.SIGSTOP)
            try:
                say(whole, "end")
                assert whole.ping().wait(PATIENCE)
                gateway.process.terminate()
                assert rest(silent)[-1]["code"] == "draining"
            finally:
                os.kill(worker.load.pid, signal.SIGCONT)
            assert rest(whole) == [{"type": "end"}]
        assert gateway.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_conversations_meet_no_bug(name):
    target, seeds = TARGETS[name]
    chance = random.Random(name)
    for seed in seeds():
        assert target(seed).error is None
        for _ in range(40):
            data, at = bytearray(seed), chance.randrange(len(seed))
            data[at : at + chance.choice([1, 1, 9])] = chance.choice(
                [b"", b"9", b"-", b"\xff", b"[]"]
            )
            target(bytes(data))
