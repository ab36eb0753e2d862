"""Every socket of a server with keys, tried with keys that are not on its list."""

import shutil
import stat

import pytest
import zmq

from support.commands import run
from support.network import PATIENCE, Process, Raw, Server, model_options
from support.pipelines import assert_same, bursts, tiny
from support.sound import wait_until
from voxloom.stream import Client, StreamError
from voxloom.stream.net import protocol
from voxloom.stream.net.addresses import Address, Port
from voxloom.stream.net.client.subscriber import Subscriber
from voxloom.stream.net.keys import Keys
from voxloom.stream.net.sockets import Sockets
from voxloom.stream.results import joined


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    top = tmp_path_factory.mktemp("keys")
    run("keys", top, "--client=pbx", "--client=stranger", "--worker=node", "--subscriber=board")
    run("keys", top, "--client=leaver", "--subscriber=reader")
    (top / "server" / "clients" / "stranger.key").unlink()
    (top / "server" / "clients" / "broken.key").write_text("public-key = what")
    return top


@pytest.fixture(scope="module")
def server(keys):
    with Server("--workers=1", keys=keys / "server") as server:
        yield server


def test_each_listed_party_does_its_job(server, keys):
    expected = tiny().score(bursts(2), 8000)
    with Sockets(keys / "board") as sockets, server.client(keys=keys / "pbx") as client:
        subscriber, notices = Subscriber(sockets, Address.parse(server.address)), []
        assert not subscriber.confirm(PATIENCE)
        stream = client.open("call")
        stream.feed(bursts(2))
        assert_same(stream.finish(), expected)
        wait_until(lambda: notices.extend(subscriber.receive(0.1)) or len(notices) > 4)
    assert [notice.message.event for notice in notices[:-1]] == expected.events


@pytest.mark.parametrize(
    ("port", "kind", "outsiders"),
    [
        (Port.CLIENTS, zmq.DEALER, ["node"]),
        (Port.WORKERS, zmq.DEALER, ["pbx", "board"]),
        (Port.PUBLISHERS, zmq.XPUB, ["pbx", "board"]),
        (Port.SUBSCRIBERS, zmq.SUB, ["pbx", "node"]),
        (None, zmq.DEALER, ["node", "board"]),  # a worker's own socket
    ],
)
def test_a_socket_refuses_all_who_are_not_on_its_list(server, keys, port, kind, outsiders):
    (worker,) = server.workers()
    address = Address.parse(worker) if port is None else Address.parse(server.address).above(port)
    for name in ["stranger", *outsiders, None]:
        with Sockets(name and keys / name) as sockets:
            line = sockets.dial(kind, address)
            wait_until(lambda line=line: getattr(line.poll_error(), "code", None) == "denied")
    stranger = Keys(keys / "stranger").public
    assert any(line["key"] == stranger for line in server.logs("key refused"))


def test_refused_parties_are_told(server, keys):
    for folder in keys / "stranger", None:
        with server.client(keys=folder) as client, pytest.raises(StreamError) as caught:
            client.open("a")
        assert caught.value.code == "denied"
    options = "--server", server.address, "--keys", keys / "pbx"
    assert "not on its list" in run("subscribe", *options, status=1).stderr
    with Process("worker", *options, *model_options(["tiny"])) as worker:
        assert worker.process.wait(PATIENCE) == 1
        assert "not on its list" in worker.errors()


def test_a_client_added_later_gets_in_without_a_restart(server, keys):
    run("keys", keys, "--client=late")
    (worker,) = server.workers().values()

    def admitted():
        with Raw(worker.address, keys / "late", worker.key) as raw:
            if raw.connection.socket.poll(500):
                raw.expect(protocol.Pong)
                raw.send(protocol.encode(protocol.Ping()).ljust(protocol.MAX_MESSAGE))
                return raw.expect(protocol.Pong)  # encryption does not eat into the limit

    wait_until(admitted)


def test_a_party_that_is_removed_is_shut_out_and_the_others_go_on(server, keys):
    (worker,), address, audio = server.workers().values(), Address.parse(server.address), bursts(2)
    with Sockets(keys / "reader") as sockets, server.client(keys=keys / "pbx") as client:
        stream = client.open("call")
        first = stream.run(audio[:8000])
        subscriber = Subscriber(sockets, address)
        assert not subscriber.confirm(PATIENCE)
        with Raw(worker.address, keys / "leaver", worker.key) as raw:
            raw.expect(protocol.Pong)
            (keys / "server" / "clients" / "leaver.key").unlink()
            (keys / "server" / "subscribers" / "reader.key").unlink()
            assert raw.lost() == "unreachable"
        with pytest.raises(StreamError, match="not on its list"):
            wait_until(lambda: subscriber.receive(0.1) and False)
        stream.feed(audio[8000:])
        assert_same(joined([first, stream.finish()]), tiny().score(audio, 8000))


@pytest.mark.parametrize(
    "arguments",
    [
        ["serve", "--bind=tcp://0.0.0.0:0"],
        ["serve", "--bind=tcp://*:0"],
        ["serve", "--bind=127.0.0.1:0", "--metrics=0.0.0.0:0"],
        ["status", "--server=tcp://0.0.0.0:{}"],
        ["subscribe", "--server=tcp://0.0.0.0:{}"],
        ["bridge", "tcp://0.0.0.0:0", "--listen", "--rate=8000", "--server=127.0.0.1:{}"],
    ],
)
def test_beyond_loopback_needs_keys_or_the_flag(server, arguments):
    port = Address.parse(server.address).port
    with Process(*(each.format(port) for each in arguments)) as process:
        assert process.process.wait(PATIENCE) == 2
        assert "--insecure" in process.errors()


def test_a_client_needs_them_too(server):
    address = f"tcp://0.0.0.0:{Address.parse(server.address).port}"
    with pytest.raises(StreamError, match="insecure=True"):
        Client(address)
    with Client(address, insecure=True) as client, pytest.raises(StreamError, match="no keys"):
        client.open("a")


def test_a_wildcard_needs_an_address_to_advertise(keys):
    result = run("serve", "--bind=tcp://*:0", "--keys", keys / "server", status=2)
    assert "--advertise" in result.stderr


@pytest.mark.parametrize(
    ("text", "loopback"),
    [
        ("localhost:1", True),
        ("tcp://[::1]:1", True),
        ("127.0.0.1.example:1", False),
        ("*:*", False),
    ],
)
def test_what_is_loopback(text, loopback):
    assert Address.parse(text).loopback == loopback


def test_keys_are_private_and_never_overwritten(keys):
    assert stat.S_IMODE((keys / "pbx" / "own.key_secret").stat().st_mode) == 0o600
    for arguments in [], ["--worker=pbx"], ["--client=../up"], ["--client=server"]:
        run("keys", keys, *arguments, status=2)
    assert "not the server's" in run("serve", "--keys", keys / "pbx", status=2).stderr


def test_key_files_as_people_save_them(keys, tmp_path):
    copy = shutil.copytree(keys / "pbx", tmp_path / "pbx")
    secret = copy / "own.key_secret"
    text = secret.read_text()
    secret.write_text(text, "utf-8-sig", newline="\r\n")
    assert Keys(copy).secret == Keys(keys / "pbx").secret
    for damaged in text.encode("utf-16"), text[:-20].encode(), (copy / "own.key").read_bytes():
        secret.write_bytes(damaged)
        with pytest.raises(StreamError, match=r"own\.key_secret: "):
            Keys(copy)
