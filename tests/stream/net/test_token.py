"""A server that has a token and no keys admits its own user, and nobody else."""

import contextlib
import stat
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import zmq

from support.commands import SPEECH, run
from support.network import PATIENCE, Process, Server, model_options
from support.pipelines import assert_same, bursts, tiny
from support.sound import wait_until
from voxloom.stream import StreamError
from voxloom.stream.net import keys
from voxloom.stream.net.addresses import Address, Port
from voxloom.stream.net.client.subscriber import Subscriber
from voxloom.stream.net.sockets import Sockets
from voxloom.stream.results import joined

TOKEN = "open-sesame"
METRICS = Address("127.0.0.1", 0).with_free_ports()


@pytest.fixture(scope="module")
def server():
    options = "--workers=1", "--admit-by=slots", f"--metrics={METRICS.port}", "--insecure"
    with Server(*options, "--token", TOKEN) as server:
        yield server


def new_keys():
    return keys.UserKeys(zmq.curve_keypair()[1].decode())


def test_its_own_user_needs_no_options(server):
    assert "tiny" in run("status", "--server", server.address).stdout
    with Sockets() as sockets:
        subscriber, notices = Subscriber(sockets, Address.parse(server.address)), []
        assert not subscriber.confirm(PATIENCE)
        assert run("send", SPEECH, "--server", server.address).stdout
        wait_until(lambda: notices.extend(subscriber.receive(0.1)) or notices)


@pytest.mark.parametrize("has_a_key", [False, True], ids=["no key", "a key of their own"])
def test_every_socket_refuses_another_user(server, has_a_key, tmp_path, monkeypatch):
    address, (worker,) = Address.parse(server.address), server.workers()
    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path))
    if has_a_key:
        keys.stored(new_keys())
    kinds = zmq.DEALER, zmq.DEALER, zmq.XPUB, zmq.SUB
    with Sockets() as sockets:
        lines = [sockets.dial_server(x, address.above(n)) for x, n in zip(kinds, Port, strict=True)]
        for line in [*lines, sockets.dial_server(zmq.DEALER, Address.parse(worker))]:
            wait_until(lambda line=line: getattr(line.poll_error(), "code", None) == "denied")
    for command in ["status"], ["subscribe"], ["send", SPEECH]:
        assert "set VOXLOOM_HOME" in run(*command, "--server", address, status=1).stderr


def test_knowing_its_public_key_is_not_enough(server):
    stranger = new_keys()
    stranger.server = keys.user_keys().public
    with server.client(keys=stranger) as client, pytest.raises(StreamError) as caught:
        client.open("a")
    assert caught.value.code == "denied"


def test_the_metrics_are_for_bearers_of_the_token(server):
    def get(**headers):
        request = urllib.request.Request(f"http://127.0.0.1:{METRICS.port}/", headers=headers)
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, b"voxloom_workers" in response.read()

    assert get() == get(Authorization="Bearer wrøng") == get(Authorization=TOKEN) == (401, False)
    assert get(Authorization=f"Bearer {TOKEN}") == (200, True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc")
def test_no_secret_is_where_others_can_read(server):
    for pid in [server.process.pid, *server.children()]:
        arguments = Path(f"/proc/{pid}/cmdline").read_text()
        assert "voxloom" in arguments
        assert not any(x in arguments + server.errors() for x in (TOKEN, keys.user_keys().secret))
    assert stat.S_IMODE(keys.user_key_path().stat().st_mode) == 0o600


def test_a_key_is_kept_unless_it_is_damaged_or_was_exposed(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path / "new"))
    path = keys.user_key_path()
    for harm in [
        lambda: path.chmod(0o644),
        lambda: path.write_bytes(b""),
        lambda: path.write_bytes(b"#" * 40),
        lambda: path.write_bytes(b"\xff" * 100),
    ]:
        before = keys.stored(new_keys()).secret
        assert keys.stored(new_keys()).secret == keys.user_keys().secret == before
        harm()
        assert before != keys.stored(new_keys()).secret == keys.user_keys().secret
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_client_and_a_worker_follow_a_server_that_gains_and_loses_its_token():
    audio, address = bursts(3), Address("127.0.0.1", 0).with_free_ports()
    options, results = ("--server", address, "--admit-by=slots", *model_options(["tiny"])), []
    with Process("worker", *options), contextlib.ExitStack() as stack:
        for second, secret in enumerate([[], ["--twilio-secret", TOKEN], []]):
            with Server("--workers=0", *secret, bind=str(address)) as server:
                if not second:
                    stream = stack.enter_context(server.client()).open("call")
                wait_until(server.workers)
                (worker,) = server.workers().values()
                assert bool(worker.key) == bool(secret)
                results.append(stream.run(audio[8000 * second :][:8000]))
                if secret:
                    with Sockets() as sockets:
                        plain = sockets.dial(zmq.DEALER, Address.parse(worker.address))
                        wait_until(lambda x=plain: getattr(x.poll_error(), "code", 0) == "denied")
        assert_same(joined([*results, stream.finish()]), tiny().score(audio, 8000))
