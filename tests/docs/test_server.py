"""The examples of serving run as they are written, but on loopback, free ports and small models.

Those that need Whisper or a browser are run by the gateways' own tests.
"""

import contextlib
import re
import shlex
import socket
import uuid
from pathlib import Path

import msgspec
import pytest
import soundfile
import wyoming.info

from support import ctc, data
from support.commands import SPEECH, run
from support.gateways import Ports, WyomingPeer, audiosocket, audiosocket_rest
from support.manual import MANUAL, blocks, executed
from support.network import Process
from support.pipelines import place_weights
from support.sound import wait_until
from voxloom.stream import Pipeline
from voxloom.stream.net import protocol

SERVING, GATEWAYS = MANUAL / "serving.md", MANUAL / "gateways.md"

pytestmark = pytest.mark.usefixtures("folder")


def commands(page, having):
    """The arguments of each `voxloom` command in the one shell block that has this text."""
    (block,) = (x for x in blocks(page, "sh") if having in x)
    block = re.sub(r"(10\.0\.0\.\d|0\.0\.0\.0):\d+", "127.0.0.1:0", block)
    block = re.sub(r"--(http|audiosocket) \d+", r"--\1 0", block)
    block = re.sub(r"--worker-port \d+| &", "", block)
    return [shlex.split(line, comments=True) for line in re.findall(r"^voxloom (.*)", block, re.M)]


@contextlib.contextmanager
def serving(name, *arguments):
    with Process(name, "--workers=1", "--bind=127.0.0.1:0", *arguments) as server:
        server.ready = server.line()
        server.address = server.ready.split()[2].removesuffix(":")
        yield server


def ports_of(server):
    ports, line = Ports(), server.line()
    ports.ports = {name: int(port) for name, port in re.findall(r"(\w+)://[\d.]+:(\d+)", line)}
    return ports


def test_the_first_commands_and_the_client_find_the_samples_speech(capsys):
    serve, send, status = commands(SERVING, "--workers")
    with serving(*serve) as server:
        assert "2 workers" in server.ready
        assert run(*send, "--server", server.address).stdout == run("score", send[1]).stdout
        wait_until(lambda: run(*status, "--server", server.address).stdout.count("tcp://") == 2)
        page = Path("serving.md")
        page.write_text(SERVING.read_text().replace("tcp://127.0.0.1:5555", server.address))
        executed(page)
    assert capsys.readouterr().out.count("speech_start") == 4


def test_a_worker_and_a_client_join_with_their_keys():
    run(*commands(SERVING, "voxloom keys")[0])
    serve, worker, send = commands(SERVING, "voxloom worker")
    with (
        serving(*serve, "--workers=0") as server,
        Process(*worker, "--server", server.address) as joined,
    ):
        joined.line()
        assert "4 segments" in run(*send, "--server", server.address).stdout


def test_asterisk_gets_cleaned_audio_back():
    place_weights("gtcrn")
    call = uuid.UUID(re.search(r"AudioSocket\((.*?),", GATEWAYS.read_text())[1])
    packet = soundfile.read(SPEECH, 160, 12_000, dtype="int16")[0].tobytes()
    with (
        serving(*commands(GATEWAYS, "--audiosocket")[0]) as server,
        ports_of(server).tcp("audiosocket") as connection,
    ):
        connection.sendall(audiosocket(0x01, call.bytes) + audiosocket(0x10, packet) * 10)
        assert connection.recv(1, socket.MSG_PEEK)
        connection.sendall(audiosocket(0x00))
        assert any(any(audio) for kind, audio in audiosocket_rest(connection) if kind == 0x10)


def test_home_assistant_is_offered_a_wake_word_and_a_recogniser(folder):
    place_weights("openwakeword")
    (serve,) = commands(GATEWAYS, "--wyoming")
    serve[serve.index("whisper:base")] = ctc.write_model(folder)
    with serving(*serve) as server, WyomingPeer(ports_of(server)) as peer:
        peer.send(wyoming.info.Describe())
        info = peer.expect(wyoming.info.Info)
    assert [model.name for model in info.wake[0].models] == ["hey_jarvis"]
    assert info.asr[0].models


def test_the_manifest_of_a_wake_word_loads(folder):
    (folder / "FOLDER").symlink_to(data.shared("models/zipformer"))
    (folder / "wake.toml").write_text(*blocks(GATEWAYS, "toml"))
    assert not Pipeline.load("wake.toml").score(SPEECH).events  # It gives no transcripts.


def subclasses(kind):
    return [each for child in kind.__subclasses__() for each in (child, *subclasses(child))]


def test_the_protocol_names_every_message_and_field():
    text = (MANUAL / "protocol.md").read_text()
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]*)`", text))))
    messages = [x for x in subclasses(protocol.Message) if x is not protocol.Publication]
    assert len(messages) > 20
    for message in messages:
        fields = {field.encode_name for field in msgspec.structs.fields(message)}
        assert {message.__struct_config__.tag, *fields} <= named, message
