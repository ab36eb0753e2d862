"""The samples in samples/deploy, and the guide to them."""

import configparser
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import soundfile
import trustme

from support.commands import SPEECH, run
from support.data import ROOT
from support.gateways import Gateway, Served
from support.manual import MANUAL, blocks
from support.network import PATIENCE, Server
from support.pipelines import place_weights
from support.sound import wait_until
from voxloom.tools.main import voxloom
from voxloom.tools.options.gateway import gateway_settings

SAMPLES, PAGE = ROOT / "samples" / "deploy", MANUAL / "deploying.md"
DOCKERFILE, COMPOSE = ((SAMPLES / name).read_text() for name in ("Dockerfile", "compose.yaml"))
UNITS = sorted(path.name for path in SAMPLES.glob("*.service"))


def parsed(name, *arguments):
    return voxloom.get_command(None, name).make_context(name, list(arguments)).params


def service(name):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(SAMPLES / name)
    return unit["Service"]


def instruction(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.M)


@pytest.fixture
def folder(folder):
    """The folder, with what the samples expect in /etc/voxloom."""
    shutil.copytree(SAMPLES, folder, dirs_exist_ok=True)
    certificate = trustme.CA().issue_cert("localhost")
    certificate.cert_chain_pems[0].write_to_path(folder / "chain.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    return folder


@pytest.fixture
def image(monkeypatch):
    """The Dockerfile's environment, but for the place of the cache."""
    models = re.search(r"^ARG MODELS=(.*)", DOCKERFILE, re.M)[1]
    monkeypatch.setenv("MODELS", models)
    for name, value in (pair.split("=") for pair in " ".join(instruction("ENV")).split()):
        if not name.endswith("_HOME"):
            monkeypatch.setenv(name, value.replace("$MODELS", models))
    place_weights(models)


@pytest.mark.parametrize("name", UNITS)
def test_a_unit_is_guarded_and_outlasts_its_drain(folder, name):
    unit = service(name)
    line = unit["ExecStart"].replace("/etc/voxloom", folder.as_posix()).replace("%i", "5560")
    values = parsed(*shlex.split(line)[1:])
    assert (unit["User"], values["insecure"]) == ("voxloom", False)
    assert "MemoryDenyWriteExecute" not in unit
    if "http" in values:
        assert values["http"].loopback
        assert f"server 127.0.0.1:{values['http'].port} " in (SAMPLES / "nginx.conf").read_text()
        assert unit["EnvironmentFile"] in PAGE.read_text()
        assert int(unit["TimeoutStopSec"]) >= values["drain_timeout"] + 30
    else:
        assert values["keys"]
        assert values["models"] == parsed("serve", "--config", "voxloom.toml")["models"]
    assert ("workers" in values) == (unit.get("KillMode") == "mixed")


def test_the_lines_that_the_sample_leaves_out_are_sound(folder):
    text = (folder / "voxloom.toml").read_text().replace("\nhttp = 8080", "\n#")
    (folder / "voxloom.toml").write_text(re.sub(r"^# (?=[a-z-]+ = )", "", text, flags=re.M))
    values = parsed("serve", "--config", "voxloom.toml", "--token", "secret")
    assert str(values["bind"]) == tomllib.loads((folder / "worker.toml").read_text())["server"]
    assert gateway_settings(values).addresses() == ["https://0.0.0.0:8443"]


def test_the_guides_commands_and_file_are_taken(folder, monkeypatch):
    monkeypatch.setenv("VOXLOOM_TOKEN", "secret")
    lines = re.findall(r"(?:^|bin/)voxloom (.*)", "".join(blocks(PAGE, "sh")), re.M)
    commands = {name: arguments for name, *arguments in map(shlex.split, lines)}
    assert gateway_settings(parsed("serve", *commands["serve"])).tls()
    assert "node2: for a worker" in run("keys", *commands["keys"]).stdout
    assert (
        parsed("models", *commands["models"])["names"]
        == (parsed("serve", "--config", "voxloom.toml")["models"])
    )
    bench = voxloom.get_command(None, "bench").commands[commands["bench"][0]]
    assert bench.make_context("calls", commands["bench"][1:]).params["speech"]
    (folder / "shown.toml").write_text(*blocks(PAGE, "toml"))
    assert parsed("serve", "--config", "shown.toml")["settings"] == {"threshold": 0.6}


def test_the_image_has_the_package_and_its_weights(image):
    copied = {name for line in instruction("COPY") for name in line.split()[:-1]}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert copied >= {*project["tool"]["setuptools"]["package-dir"].values(), "README.md"}
    extras = re.search(r"^ARG EXTRAS=(.*)", DOCKERFILE, re.M)[1].split(",")
    assert set(extras) <= project["project"]["optional-dependencies"].keys()
    assert instruction("USER") == ["10001"]
    program = f'voxloom() {{ {shlex.quote(sys.executable)} -m voxloom.tools "$@"; }}'
    script = f"{program}; {instruction('RUN')[-1]}"
    env = os.environ | {"MODELS": "silero-vad;silero-vad+silero-vad"}
    assert b"vad+silero-vad is ready" in subprocess.check_output(["sh", "-c", script], env=env)


def test_the_image_alone_opens_no_port(image):
    command = json.loads(*instruction("CMD"))
    assert "give --tls-cert and --token" in run(*command[1:], status=2).stderr


@pytest.mark.parametrize("workers", [0, 1])
def test_the_container_is_healthy_only_with_a_worker(image, monkeypatch, workers):
    for name, value in re.findall(r'^ +(VOXLOOM_\w+): "?(.*?)"?$', COMPOSE, re.M):
        monkeypatch.setenv(name, value)
    check = json.loads(instruction("HEALTHCHECK")[0].partition(" CMD ")[2])
    with Server("--workers", workers, "--http=0", "--metrics=0", models=()) as server:
        said = run(*check[1:], "--server", server.address, status=1 - workers).output
        assert ("silero-vad" if workers else "has no workers") in said


def test_compose_publishes_on_loopback_and_outlasts_the_drain():
    assert set(re.findall(r"^ +- ([^:]*):", COMPOSE, re.M)) == {"127.0.0.1"}
    assert "${VOXLOOM_TOKEN:?" in COMPOSE
    drain, grace = map(int, re.findall(r'(?:DRAIN_TIMEOUT|grace_period): "?(\d+)', COMPOSE))
    assert grace >= drain + 30


def test_the_upgrade_changes_no_result():
    """One call ends as the server drains. The standby's and a client's outlive that server."""
    audio = soundfile.read(SPEECH, dtype="int16")[0]
    first, second = np.split(audio, [60_000])  # in the middle of a sentence

    def begin(call):
        call.send(json.dumps({"type": "start", "rate": 16000, "want": ["events"]}))
        call.send(first.tobytes())
        assert json.loads(call.recv(PATIENCE))["type"] == "ready"

    def end(call):
        call.send(second.tobytes())
        call.send(json.dumps({"type": "end"}))
        return [x for x in map(json.loads, call) if x["type"] != "behind"]

    place_weights("silero-vad")
    with (
        Served({"silero-vad": "silero-vad"}, "--drain-timeout=600") as old,
        Gateway(old.address) as standby,
        old.client() as client,
        old.websocket("/stream") as draining,
        standby.websocket("/stream") as lasting,
    ):
        expected = old.events("silero-vad", audio, 16000)
        assert len(expected) == 8
        (stream := client.open("call", rate=16000)).feed(first)
        begin(draining)
        old.process.terminate()
        wait_until(lambda: old.get("/readyz")[0] == 503)
        begin(lasting)
        assert end(draining) == [*expected, {"type": "end"}]
        assert old.process.wait(PATIENCE) == 0
        with Server("--workers=1", models=["silero-vad"], bind=old.address):
            assert end(lasting) == [*expected, {"type": "end"}]
            stream.feed(second)
            assert [event.as_dict() for event in stream.finish().events] == expected
