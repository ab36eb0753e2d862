"""What Home Assistant needs: streaming transcripts, and a service that it can discover.

Whatever is bound beyond loopback or multicast stays in network namespaces that reach nothing else.
"""

import asyncio
import contextlib
import io
import json
import re
import select
import socket
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
from wyoming.asr import Transcribe, TranscriptChunk, TranscriptStart
from wyoming.audio import AudioChunk, AudioStop
from wyoming.event import read_event
from wyoming.info import Describe, Info

from support import ctc
from support.gateways import WyomingPeer, pieces
from support.handlers import converse
from support.namespaces import inside, ip, namespaces
from support.network import PATIENCE, Process, Server
from support.sound import wait_until
from voxloom.stream.audio.encodings import as_int16
from voxloom.stream.gateways import discovery
from voxloom.stream.gateways.wyoming import Wyoming
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.worker.streams import offer_of

WORDS = as_int16(ctc.spoken("..hello there" + "." * 30 + "bye now..")).tobytes()
# Like Home Assistant, it describes what it discovers, and reads past all but the transcript.
BROWSER = """if True:
    import asyncio, json, sys
    from wyoming.asr import Transcribe
    from wyoming.audio import AudioChunk, AudioStop
    from wyoming.client import AsyncTcpClient
    from wyoming.info import Describe, Info
    from zeroconf import IPVersion
    from zeroconf.asyncio import AsyncServiceBrowser, AsyncZeroconf

    TYPE, AUDIO = "_wyoming._tcp.local.", open(sys.argv[1], "rb").read()

    async def use(hosts, port):
        async with AsyncTcpClient(hosts[0], port) as client:
            await client.write_event(Describe().event())
            (program,) = Info.from_event(await client.read_event()).asr
            for message in Transcribe(), AudioChunk(8000, 2, 1, AUDIO), AudioStop():
                await client.write_event(message.event())
            while (event := await client.read_event()).type != "transcript":
                pass
        return [hosts, port, program.models[0].name, event.data["text"]]

    async def browse():
        changes, zeroconf = asyncio.Queue(), AsyncZeroconf(ip_version=IPVersion.All)
        AsyncServiceBrowser(zeroconf.zeroconf, TYPE, [lambda **x: changes.put_nowait(x)])
        while change := await changes.get():
            name, kind = change["name"], change["state_change"].name
            if kind == "Added":
                info = await zeroconf.async_get_service_info(TYPE, name)
                print(json.dumps([name, await use(info.parsed_addresses(), info.port)]), flush=True)
            elif kind == "Removed":
                print(json.dumps([name, None]), flush=True)

    asyncio.run(browse())
"""


def answers(pipeline, request, audio):
    messages = request, *(AudioChunk(8000, 2, 1, x) for x in pieces(audio, 2048)), AudioStop()
    events = [(x.type, x.data, x.payload) for x in (each.event() for each in messages)]
    peer = converse(
        pipeline,
        partial(Wyoming, languages=["en"]),
        lambda handler: [handler.receive(event) for event in events],
        [offer_of(pipeline)],
    )
    return [read_event(io.BytesIO(each)) for each in peer.sent]


def test_each_chunk_is_the_transcript_so_far(served):
    fields = {"language": "en", "context": {"turn": 1}}
    start, *chunks, whole, stop = answers(served.pipelines["tones"], Transcribe(**fields), WORDS)
    assert (start.type, start.data, stop.type) == ("transcript-start", fields, "transcript-stop")
    assert (whole.type, whole.data) == ("transcript", {"text": "hello there bye now", **fields})
    assert {each.type for each in chunks} == {"transcript-chunk"}
    texts = [each.data["text"] for each in chunks]
    assert texts == sorted(set(texts))
    assert {"hello", "hello there", "hello there bye", whole.data["text"]} <= set(texts)


def test_chunks_come_before_the_audio_stops(served):
    with WyomingPeer(served) as peer:
        peer.send(Describe(), Transcribe(), AudioChunk(8000, 2, 1, WORDS))
        assert peer.expect(Info).asr[0].supports_transcript_streaming
        peer.expect(TranscriptStart)
        assert "hello".startswith(peer.expect(TranscriptChunk).text[:5])


def test_a_long_recording_gets_fewer_chunks(served):
    audio = as_int16(ctc.spoken("hello there" + "." * 30)).tobytes() * 70
    *_, last, whole, _ = sent = answers(served.pipelines["tones"], Transcribe(), audio)
    assert last.data["text"] == whole.data["text"] == " ".join(["hello there"] * 70)
    assert 4 <= sum(len(each.data["text"]) > 500 for each in sent[1:-2]) <= 7


def test_names_are_labels_that_tell_gateways_apart(monkeypatch):
    names = []
    for host in "pi", "pi.lan", "Küche_2", "_", "x" * 64, "x" * 63 + "y":
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        for text in "0.0.0.0:10400", "0.0.0.0:10401", "10.0.0.1:10400", "[::]:10400":
            names.append(discovery.instance_name(Address.parse(text)))
    assert len(set(names)) == len(names)
    assert all(re.fullmatch("voxloom(-[a-z0-9]+)+", name) and len(name) < 64 for name in names)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "10.77.0.1"])
def test_the_extra_is_needed_only_beyond_loopback_and_with_models(host, monkeypatch, caplog):
    """Nothing is bound, and without zeroconf nothing can be sent."""
    monkeypatch.setitem(sys.modules, "zeroconf.asyncio", None)
    listeners = [SimpleNamespace(getsockname=lambda: (host, 10400))]
    inventory = SimpleNamespace(offers=[SimpleNamespace(transcribes=False, keywords=[])])

    async def announce():
        task = asyncio.create_task(discovery.announce(listeners, inventory))
        await asyncio.wait([task], timeout=0.2)
        assert not caplog.records
        inventory.offers.append(SimpleNamespace(transcribes=False, keywords=["alexa"]))
        await asyncio.wait_for(task, PATIENCE)

    asyncio.run(announce())
    warnings = ["pip install" in record.fields["cause"] for record in caplog.records]
    assert warnings == ([True] if host == "10.77.0.1" else [])


@pytest.fixture
def hosts():
    """Two hosts on one wire. The first also has a bridge, like Docker's, and no default route."""

    def connect(ours, theirs):
        ip(f"-n {ours} link add docker0 up type veth peer name container")
        ip(f"-n {ours} link set container up")
        ip(f"-n {ours} address add 172.17.0.1/16 dev docker0")
        ip(f"-n {ours} link add wire type veth peer name wire netns {theirs}")
        for n, name in enumerate([ours, theirs], 1):
            ip(f"-n {name} address add 10.77.0.{n}/24 dev wire")
            ip(f"-n {name} address add fd77::{n}/64 dev wire nodad")
            ip(f"-n {name} link set wire up")

    with namespaces(2, connect) as names:
        yield names


@contextlib.contextmanager
def browsing(host, folder):
    """A function that waits for a service to come or go, and gives its name and its answers."""

    def change():
        assert select.select([browser.stdout], [], [], PATIENCE)[0]
        return json.loads(browser.stdout.readline())

    (folder / "audio").write_bytes(WORDS)
    command = [*inside(host), sys.executable, "-c", BROWSER, folder / "audio"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as browser:
        try:
            yield change
        finally:
            browser.kill()


def test_another_host_discovers_and_uses_each_gateway_that_it_can_reach(hosts, tmp_path):
    ours, theirs = hosts
    ip(f"-n {ours} route add default via fd77::2")
    binds = "0.0.0.0:10400", "[::]:10401", "10.77.0.1:10402", "172.17.0.1:10403"
    with contextlib.ExitStack() as stack:
        change = stack.enter_context(browsing(theirs, tmp_path))
        options = f"--wyoming={binds[0]}", "--http=0", "--insecure", "--workers=1"
        models = [str(ctc.write_model(tmp_path))]
        server = stack.enter_context(Server(*options, models=models, prefix=inside(ours)))
        wait_until(lambda: server.logs("not announced"))  # It began before IPv4 had a route.
        ip(f"-n {ours} route add default via 10.77.0.2")
        command = "gateway", f"--server={server.address}", "--insecure"
        *others, bridged = (
            stack.enter_context(Process(*command, f"--wyoming={bind}", prefix=inside(ours)))
            for bind in binds[1:]
        )
        names = [
            f"{discovery.instance_name(Address.parse(bind))}._wyoming._tcp.local." for bind in binds
        ]
        assert dict(change() for _ in range(3)) == {
            names[0]: [["10.77.0.1"], 10400, "tones", "hello there bye now"],
            names[1]: [["fd77::1"], 10401, "tones", "hello there bye now"],
            names[2]: [["10.77.0.1"], 10402, "tones", "hello there bye now"],
        }
        (warning,) = server.logs("not announced")
        assert "no default route" in warning["cause"]
        wait_until(lambda: bridged.logs("announced"))
        for process, name in zip([*others, server], [names[1], names[2], names[0]], strict=True):
            assert process.stop() == 0
            assert change() == [name, None]
