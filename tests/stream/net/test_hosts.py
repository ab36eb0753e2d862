"""Three hosts, as network namespaces that reach nothing but one another."""

import contextlib
import subprocess
import sys

import pytest

from support import data, stages
from support.commands import run
from support.namespaces import inside, ip, namespaces
from support.network import PATIENCE, Process, Server, model_options
from support.sound import program

CUT = """table inet cut {
    chain in { type filter hook input priority 0; policy drop; }
    chain out { type filter hook output priority 0; policy drop; }
}"""
CLIENT = f"""if True:
    import sys
    import numpy, soundfile
    from support.commands import SPEECH
    from support.pipelines import assert_same
    from voxloom.stream import Client, Pipeline

    audio = numpy.resize(soundfile.read(SPEECH, dtype="float32")[0], 240_000)
    pipelines = [Pipeline.load(model) for model in sys.argv[2:]]
    options = dict(keys=sys.argv[1], connect_timeout={PATIENCE}, failover_timeout={PATIENCE})
    clients = [Client("tcp://10.77.1.1:5555", x.name, **options) for x in pipelines]
    calls = [client.open("call", 16_000) for client in clients]
    for part in audio.reshape(3, -1):
        for stream in calls:
            stream.feed(part[:70_000])
            stream.snapshot()  # waits until some worker has run it all
            stream.feed(part[70_000:])
        input(" ".join(str(stream.worker) for stream in calls) + "\\n")
    for pipeline, stream in zip(pipelines, calls):
        assert_same(stream.finish(), pipeline.score(audio, 16_000))
"""


@pytest.fixture
def hosts():
    """How to run a command on each. Host n has 10.77.n.2, and sees the first as 10.77.n.1."""

    def connect(*names):
        for n in 1, 2:
            ip(f"-n {names[0]} link add wire{n} type veth peer name wire{n} netns {names[n]}")
            for end, name in enumerate([names[0], names[n]], 1):
                ip(f"-n {name} address add 10.77.{n}.{end}/24 dev wire{n}")
                ip(f"-n {name} link set wire{n} up")
        check = [*inside(names[1]), program("nft"), "--check", CUT]
        subprocess.run(check, check=True, capture_output=True)

    with namespaces(3, connect) as names:
        yield [*map(inside, names)]


def test_streams_cross_a_partition_and_back(hosts, tmp_path):
    run("keys", tmp_path, "--client=pbx", "--worker=node1", "--worker=node2")
    stages.write(tmp_path)
    models = "silero-vad", str(tmp_path / "filter.toml")

    def join(n):
        addresses = f"--server=10.77.{n}.1:5555", f"--bind=10.77.{n}.2:5560"
        options = *addresses, f"--keys={tmp_path}/node{n}", *model_options(models)
        worker = stack.enter_context(
            Process("worker", *options, "--admit-by=slots", prefix=hosts[n])
        )
        assert worker.line().startswith(f"Ready at tcp://10.77.{n}.2:5560")

    def homes():
        return set(client.stdout.readline().split())

    with contextlib.ExitStack() as stack:
        server = Server("--workers=0", bind="*:5555", keys=tmp_path / "server", prefix=hosts[0])
        stack.enter_context(server)
        join(1)
        command = [*hosts[0], sys.executable, "-c", CLIENT, tmp_path / "pbx", *models]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        client = stack.enter_context(subprocess.Popen(command, cwd=data.ROOT / "tests", **pipes))
        stack.callback(client.kill)
        assert homes() == {"tcp://10.77.1.2:5560"}
        join(2)

        subprocess.run([*hosts[1], "nft", CUT], check=True)
        print(file=client.stdin, flush=True)
        assert homes() == {"tcp://10.77.2.2:5560"}

        # The first worker returns, with old state and old messages on their way.
        subprocess.run([*hosts[1], "nft", "delete table inet cut"], check=True)
        subprocess.run([*hosts[2], "nft", CUT], check=True)
        print(file=client.stdin, flush=True)
        assert homes() == {"tcp://10.77.1.2:5560"}

        client.communicate("\n", PATIENCE)
        assert client.returncode == 0
