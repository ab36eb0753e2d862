"""The benchmarks of servers: that they run and that they check, never how fast."""

from contextlib import closing

import pytest

from benchmarks.calls import plain_trial
from benchmarks.soak_load import Traffic
from support import data, pipelines
from support.benchmarks import bench_process
from support.commands import SPEECH
from support.network import Server
from support.sound import wait_until
from voxloom.stream.net.addresses import Address
from voxloom.tools.bench.load import Scripts


@pytest.fixture(scope="module")
def server():
    with Server("--workers=1", "--slots=4", models=["silero-vad"]) as server:
        yield server


def test_the_plain_server_gives_our_scores():
    data.package("onnxruntime")
    trial = plain_trial(Scripts(pipelines.from_catalogue("silero-vad"), SPEECH, 0.5), 3)
    assert (trial.calls, trial.lost, trial.wrong) == (3, 0, 0)


def test_the_overload_benchmark_sees_calls_refused_and_the_rest_whole():
    pipelines.place_weights("dtln")
    shown = bench_process("overload", "-m", "dtln", "--capacity=400", "--seconds=0.5").stdout
    rows = [line.replace(",", "").split() for line in shown.splitlines()[1:3]]
    assert [row[0] for row in rows] == ["gradually", "all"]
    assert all(0 < int(row[-10]) < 1200 and row[-5] == "0" for row in rows)


def test_a_short_soak():
    pipelines.place_weights("silero-vad")
    soak = bench_process("soak", "--seconds=3", "--streams=6", "--gateway-calls=4")
    assert soak.returncode == 0, soak.stderr
    *_, calls, counts, verdict = soak.stdout.splitlines()
    assert all(name in calls for name in ("audiosocket", "stream", "twilio", "wyoming"))
    assert "streams" in counts
    assert verdict.endswith("stalled or differed.")


def test_the_soak_sees_a_result_that_differs(server):
    traffic = Traffic(Address.parse(server.address), ["silero-vad"], SPEECH, seed=0)
    with closing(traffic):
        for _ in range(2):
            traffic.open(longest=0.5)
        traffic.calls[1].clean = bytes(48_000)
        wait_until(lambda: traffic.advance() or not traffic.calls)
    assert [fault.split(",")[0] for fault in traffic.faults] == ["RemoteStream(1"]


def test_uploads_give_scores_words():
    model = f"sherpa:{data.shared('models/zipformer')}"
    shown = bench_process("uploads", "-m", model, "--minutes=0.2")
    assert [line.split()[-1] for line in shown.stdout.splitlines()] == ["same", "yes", "yes"]
