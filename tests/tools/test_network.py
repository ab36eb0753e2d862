"""The network commands and the sample client, against one real server."""

import http.client
import json
import select
import subprocess
import sys
import time

import numpy as np
import pytest
import scipy.signal
import soundfile
import zmq
from prometheus_client.parser import text_string_to_metric_families

from support import pipelines
from support.commands import SPEECH, run, start
from support.data import ROOT
from support.network import PATIENCE, Process, Server, alive
from support.sound import BLOCK, RATE, StereoOnly, pretend_portaudio, wait_until
from voxloom.stream.net.addresses import Address


@pytest.fixture(scope="module")
def server():
    port = Address("127.0.0.1", 0).with_free_ports().port
    options = "--workers=1", "--slots=4", f"--metrics={port}"
    with Server(*options, models=["silero-vad", "dtln"]) as server:
        server.metrics_port = port
        yield server
        children = server.children()
        assert server.stop() == 0
        assert not any(map(alive, children))


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("audio") / "clip.wav"
    soundfile.write(path, *soundfile.read(SPEECH, dtype="int16"))
    return path


def test_send_prints_and_saves_what_score_does(server, tmp_path):
    audio, rate = soundfile.read(SPEECH)
    (folder := tmp_path / "calls").mkdir()
    for n in range(5):  # ten streams for four slots
        soundfile.write(folder / f"{n}.wav", np.stack([audio[n * 999 :]] * 2, 1) * [1, 0.1], rate)
    (folder / "bad.wav").write_text("not audio")
    outputs = []
    for command in ["score"], ["send", "--server", server.address]:
        options = "--channel=split", f"--scores={tmp_path / command[0]}.npz"
        result = run(*command, folder, *options, status=1)
        assert "bad.wav" in result.stderr
        with np.load(tmp_path / f"{command[0]}.npz") as saved:
            scores = {id: saved[id].tobytes() for id in saved}
        outputs.append((sorted(result.stdout.splitlines()), scores))
    assert outputs[0] == outputs[1]
    assert len(scores) == 10


def test_send_saves_a_denoisers_audio(server, tmp_path):
    run("score", SPEECH, "--model=dtln", "--audio", tmp_path / "local.wav")
    run("send", SPEECH, "--model=dtln", "--audio", tmp_path / "sent.wav", "-s", server.address)
    assert (tmp_path / "sent.wav").read_bytes() == (tmp_path / "local.wav").read_bytes()
    assert "dtln" in run("send", SPEECH, "--model=dtlm", "-s", server.address, status=2).stderr


def both(server, *arguments, status=0):
    """What `score` and `send` print, with "{}" in an argument standing for the command."""
    printed = []
    for command in ["score"], ["send", "--server", server.address]:
        result = run(*command, *(str(x).format(command[0]) for x in arguments), status=status)
        printed.append((result.stdout, result.stderr))
    assert printed[0] == printed[1]
    return printed[0]


@pytest.mark.parametrize("options", [[], ["--mono", "--bits=float"], ["--channel=split"]])
def test_send_keeps_channels_and_depth_and_states_the_band_once(server, tmp_path, options):
    audio = soundfile.read(SPEECH, 12_000, 8000)[0]
    soundfile.write(path := tmp_path / "wide.wav", np.c_[audio, -audio / 2], 48_000, "PCM_24")
    _, errors = both(server, path, "--model=dtln", "--audio", tmp_path / "{}.wav", *options)
    assert errors.count(f"warning: {path}: the denoiser runs at 16 kHz") == 1
    assert (tmp_path / "send.wav").read_bytes() == (tmp_path / "score.wav").read_bytes()
    assert soundfile.info(tmp_path / "send.wav").channels == 2 - ("--mono" in options)
    assert "warning" not in both(server, path, "--model=dtln")[1]  # as no audio is written


def test_send_lists_split_channels_in_order_and_fails_as_score_does(server, tmp_path):
    audio, rate = soundfile.read(SPEECH)
    soundfile.write(path := tmp_path / "two.flac", np.c_[audio, np.roll(audio, 30_000)], rate)
    lines = both(server, path, "--channel=split", "--format=rttm")[0].splitlines()
    assert len({line.split()[2] for line in lines}) == 2
    path.write_bytes(path.read_bytes()[:100_000])
    assert "two.flac" in both(server, path, "--format=csv", status=1)[1]


def test_send_lists_the_channels_of_a_live_input_in_order_before_it_ends(server):
    audio = soundfile.read(SPEECH, dtype="int16")[0]
    raw = np.c_[audio, np.roll(audio, 30_000)].tobytes() + bytes(64_000)
    options = "-", "--rate=16000", "--raw-channels=2", "--channel=split", "--format=rttm"
    expected = run("score", *options, input=raw).stdout_bytes
    with start("send", "-s", server.address, *options, bufsize=0) as sender:

        def has_output():
            return select.select([sender.stdout], [], [], 0)[0]

        sender.stdin.write(raw)
        wait_until(lambda: sender.stdin.write(bytes(400)) and has_output())
        assert sender.communicate(timeout=PATIENCE)[0] == expected != b""


def test_send_replaces_only_what_score_would(server, tmp_path):
    soundfile.write(clip := tmp_path / "clip.flac", *soundfile.read(SPEECH, 4000, 12_000))
    soundfile.write(master := tmp_path / "clip.wav", np.zeros((100, 2)), 48_000, "PCM_24")
    before = master.read_bytes()
    options = "send", clip, "--model=dtln", "-s", server.address, "--audio"
    for output in master, f"{tmp_path}/":
        assert "--overwrite" in run(*options, output, status=2).stderr
    assert master.read_bytes() == before
    run(*options, master, "--overwrite")
    run(*options, f"{tmp_path}/")  # which is our own by now
    assert master.read_bytes() != before


def test_send_fails_on_floats_at_int16_scale(server, tmp_path):
    audio, rate = soundfile.read(SPEECH, 16_000)
    soundfile.write(loud := tmp_path / "loud.wav", audio * 32768, rate, "FLOAT")
    assert run("send", loud, "-s", server.address, status=1).stderr.count("32768") == 1


def test_send_in_real_time(server):
    raw = soundfile.read(SPEECH, dtype="int16", frames=20_000)[0].tobytes()
    options, started = ("-", "--rate=16000", "--format=jsonl"), time.monotonic()
    with subprocess.Popen(
        [
            sys.executable,
            "-m",
            "voxloom.tools",
            "send",
            "--realtime",
            "-s",
            server.address,
            *options,
        ],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as sender:
        (line,) = sender.communicate(raw, PATIENCE)[0].splitlines()
    assert time.monotonic() - started > 1.25
    assert json.loads(line)["end"] == 1.25


def test_listen_through_a_server(server, monkeypatch):
    sound = scipy.signal.resample_poly(soundfile.read(SPEECH)[0], 3, 1)

    def record(stream):
        stream.active = True
        stream.capture(3 * RATE // BLOCK, sound=sound)

    pretend_portaudio(monkeypatch)
    monkeypatch.setattr(StereoOnly, "start", record)
    options = "listen", "--duration=2.9", "--format=table"
    heard = run(*options, "--server", server.address).stdout
    assert heard == run(*options).stdout
    assert "1 segment, 1.21 s of speech" in heard
    padded = *options, "--set=speech_pad_ms=200"
    assert run(*padded, "--server", server.address).stdout == run(*padded).stdout != heard


def test_subscribe(server):
    expected = pipelines.from_catalogue("silero-vad").score(SPEECH)
    with Process("subscribe", "speech", "--scores", "--streams=1", "-s", server.address) as reader:
        wait_until(lambda: "Subscribed" in reader.errors())
        run("send", SPEECH, "-s", server.address)
        lines = [json.loads(line) for line in reader.process.stdout.read().splitlines()]
        assert reader.process.wait(PATIENCE) == 0
    assert [row for line in lines for row in line.get("scores", [])] == expected.scores.tolist()
    *events, end = [line for line in lines if line["type"] != "scores"]
    common = {"id": "speech", "opening": end["opening"]}
    assert events == [common | e.as_dict() | {"sequence": n} for n, e in enumerate(expected.events)]
    assert end == common | {"type": "end", "reason": "finished", "sequence": len(events)}


def test_subscribe_shows_warnings(server):
    with Process("subscribe", "wide", "--streams=1", "-s", server.address) as reader:
        wait_until(lambda: "Subscribed" in reader.errors())
        with server.client("dtln") as client:
            stream = client.open("wide", 48_000)
            stream.feed(bytes(9601))
            texts = [event.text for event in stream.finish().events]
        *lines, _ = map(json.loads, reader.process.stdout.read().splitlines())
    assert [(line["type"], line["text"]) for line in lines] == [("warning", x) for x in texts]
    assert len(texts) == 2


def test_bridge(server):
    samples, rate = soundfile.read(SPEECH, dtype="int16")
    expected = pipelines.from_catalogue("silero-vad").score(samples, rate).events
    with zmq.Context() as context, context.socket(zmq.XPUB) as publisher:
        publisher.linger = publisher.sndhwm = 0
        source = f"127.0.0.1:{publisher.bind_to_random_port('tcp://127.0.0.1')}"
        with Process(
            "bridge", source, f"--rate={rate}", "--topic=call-1", "-s", server.address
        ) as b:
            assert publisher.poll(PATIENCE * 1000)
            for at in range(0, len(samples) + 320, 320):
                for topic in b"call-10", b"call-1":
                    offset = b"%d" % (2 * min(at, len(samples)))
                    publisher.send_multipart([topic, samples[at : at + 320].tobytes(), offset])
            lines = [json.loads(b.line()) for _ in expected]
            assert b.stop() == 0
            assert not b.process.stdout.read()
    assert lines == [{"id": "call-1"} | event.as_dict() for event in expected]


def test_the_sample_that_needs_only_pyzmq(server, clip):
    sample = ROOT / "samples" / "plain_client.py"
    assert "import voxloom" not in sample.read_text()
    output = subprocess.check_output(
        [sys.executable, sample, clip, server.address], timeout=PATIENCE
    )
    *events, last = map(json.loads, output.splitlines())
    expected = pipelines.from_catalogue("silero-vad").score(clip)
    assert last["scores"] == expected.scores.ravel().tolist()
    assert [(e["type"], e["start"], e["end"]) for e in events] == [
        (e.type, e.start, e.end) for e in expected.events
    ]


def test_status_and_metrics(server):
    with server.client() as client:
        client.open("a").feed(bytes(32_000))
        with pytest.raises(RuntimeError):
            client.open("b", encoding="mulaw", snapshot=pipelines.tiny().hub(1).open(0).snapshot())

        def counted():
            (worker,) = server.workers().values()
            return worker.free == 3 and worker.load.frames and "snapshot" in worker.load.errors

        wait_until(counted)
        heading, row = run("status", "-s", server.address).stdout.splitlines()
        (worker,) = json.loads(run("status", "--json", "-s", server.address).stdout)["workers"]
        connection = http.client.HTTPConnection("127.0.0.1", server.metrics_port, timeout=PATIENCE)
        connection.request("GET", "/metrics")
        page = connection.getresponse().read().decode()
        connection.close()
    assert heading.split()[:6] == ["worker", "models", "pid", "clients", "streams", "slots"]
    assert row.split()[5:7] == ["1", "4"]
    assert heading.split()[6:9] == ["load", "files", "behind"]
    families = text_string_to_metric_families(page)
    values = {each.name: each.value for family in families for each in family.samples}
    assert (values["voxloom_workers"], values["voxloom_streams"]) == (1, 1)
    assert values["voxloom_batch_frames_sum"] == values["voxloom_frames_total"] > 0
    assert min(values["voxloom_lag_seconds_count"], values["voxloom_errors_total"]) > 0
    assert values["voxloom_calls"] + values["voxloom_files"] == 1
    assert values["voxloom_calls_behind"] == 0
    assert worker["load"]["pid"] == server.children("worker")[0]


def test_the_ready_line_has_the_names_that_clients_ask_for():
    with Process("serve", "--bind=127.0.0.1:0", "--workers=1", "-m", pipelines.TINY) as serve:
        assert serve.line().endswith(": 1 worker, running tiny\n")


def test_a_server_that_cannot_start_says_why(server):
    with Process("serve", "--bind", server.address) as second:
        assert second.process.wait(PATIENCE) == 1
        assert f"cannot listen on {server.address}: Address already in use" in second.errors()
    with Process("serve", "--bind=127.0.0.1:0", "--model=silero") as third:
        assert third.process.wait(PATIENCE) == 2
        assert "silero-vad" in third.errors()
        assert not any(alive(line["child"]) for line in third.logs("process started"))
