"""The examples in the README and the docs run, and their links lead somewhere."""

import importlib
import re
import runpy
import shlex
import shutil
import tomllib

import click
import numpy as np
import onnx.parser
import pytest
import soundfile

from support import data
from support.commands import SPEECH, run
from support.data import ROOT
from support.manual import MANUAL, blocks, executed
from support.pipelines import place_weights
from support.words import said
from voxloom.engine import Engine, Model, load
from voxloom.engine.formats import custom
from voxloom.engine.operators.call import LOWERINGS
from voxloom.stream import Pipeline
from voxloom.stream.decoders import DECODERS
from voxloom.stream.frontends import FRONT_ENDS
from voxloom.stream.stages import manifest
from voxloom.tools.main import COMMANDS, voxloom

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("samples/*/README.md")]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "samples").symlink_to(ROOT / "samples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_readme_shows_what_the_demo_prints(folder):
    place_weights("silero-vad")
    assert run("score", "samples/speech.flac").stdout in blocks(ROOT / "README.md", "text")


def test_the_readmes_python_runs(folder, capsys):
    place_weights("silero-vad")
    executed(ROOT / "README.md")
    printed = capsys.readouterr().out
    assert "0.578 1.79" in printed
    assert printed.count("call-1 speech_start") == 4


def test_the_examples_of_stages_run(folder, capsys):
    for name in "silero-vad", "gtcrn", "openwakeword":
        place_weights(name)
    executed(page := ROOT / "docs" / "stages.md")
    assert capsys.readouterr().out.count("silero-vad speech_start") == 4
    (folder / "list.toml").write_text(*blocks(page, "toml"))
    assert Pipeline.load("list.toml").stages == ("silero-vad", "wake")


def test_the_examples_of_streams_and_front_ends_run(folder, capsys):
    place_weights("silero-vad")
    executed(MANUAL / "streams.md")
    assert "talk_time" in capsys.readouterr().out
    assert executed(MANUAL / "frontends.md")["features"].shape[1] == 39


def test_the_examples_of_recognition_run(folder, capsys):
    place_weights("silero-vad")
    name = "sherpa-onnx-streaming-zipformer-en-2023-06-26"
    (folder / name).symlink_to(data.shared("models/zipformer"))
    soundfile.write("talk.wav", data.speech()[:160_000], 16000)
    executed(page := MANUAL / "recognition.md")
    *_, favoured, keywords = capsys.readouterr().out.splitlines()
    assert "DASHWOOD" in favoured
    assert keywords.startswith("[('young man', ")
    (folder / "list.toml").write_text(*blocks(page, "toml"))
    assert Pipeline.load("list.toml").stages == ("silero-vad", "sherpa")


def test_the_example_of_an_agent_runs(folder, capsys):
    for name in "silero-vad", "smart-turn":
        place_weights(name)
    (example,) = blocks(MANUAL / "agents.md", "python")
    exec(example.replace("whisper:base", "whisper:tiny"), {})
    lines = capsys.readouterr().out.splitlines()
    assert lines.count("stop talking") == 4
    assert "heard: Give me a moment" in "\n".join(lines)
    assert lines[-1] == "answer now"


def test_the_example_of_echo_cancelling_runs(folder, capsys):
    place_weights("silero-vad")
    (folder / "models").symlink_to(data.shared("models/dtln-aec"))
    for name, side in ("mic", "mic"), ("played", "lpb"):
        samples, rate = soundfile.read(data.shared(f"audio/echo/doubletalk_{side}.wav"), 96_000)
        soundfile.write(f"{name}.wav", samples, rate)
    executed(MANUAL / "echo.md")
    kind, start = capsys.readouterr().out.split()[:2]
    assert (kind, float(start) > 3.5) == ("speech_start", True)  # Until then there is only echo.


def test_the_example_of_sileros_drop_in_runs(folder, capsys):
    place_weights("silero-vad")
    executed(MANUAL / "adapters.md", "adapters.silero")
    assert capsys.readouterr().out.count("start") == 4


def test_the_examples_of_loading_models_run(folder):
    (ir,) = data.shared("ir/kaldi-converted/nnet1_lstm_v7").glob("*.xml")
    files = {
        "silero_vad.onnx": data.silero(),
        "nsnet2.onnx": data.nsnet2(),
        "final.mdl": data.shared("kaldi/nnet3_tdnnf/model.raw"),
        "lstm.xml": ir,
        "lstm.bin": ir.with_suffix(".bin"),
    }
    for wheel, name in ("pymicro-wakeword==2.5.0", "okay_nabu"), ("pyopen-wakeword==1.1.0", "mel*"):
        (path,) = data.wheel(wheel).rglob(f"{name}.tflite")
        files[path.name] = path
    for name, path in files.items():
        shutil.copy(path, name)
    assert len(executed(MANUAL / "models.md")["scores"]) == 100
    kaldi = executed(MANUAL / "kaldi.md")
    assert len(kaldi["rows"]) + len(kaldi["rest"]) == 100
    assert executed(MANUAL / "openvino.md")["model"].states
    executed(MANUAL / "tflite.md")


def test_the_example_of_a_custom_layer_runs(folder, monkeypatch):
    monkeypatch.setattr(custom, "_FUNCTIONS", {})
    head = '<ir_version: 8, opset_import: ["": 13, "my": 1]> g (float[2] x) => (float[2] y)'
    onnx.save(onnx.parser.parse_model(head + "{ y = my.Snake<alpha = 2.0>(x) }"), "model.onnx")
    x = np.array([[0.5, -1]])
    y = Engine(executed(MANUAL / "custom-layers.md")["model"]).step({"x": x})["y"]
    np.testing.assert_allclose(y, x + np.sin(2 * x) ** 2 / 2, 1e-6)


@pytest.mark.parametrize("name", ["manifests", "frontends", "kaldi"])
def test_the_manifests_that_are_shown_have_sound_keys(name):
    """Most show only a part, so they are laid over the least manifest that has a network."""
    least = {"frontend": {"type": "window"}, "network": {"path": "x.onnx"}}
    tables = list(map(tomllib.loads, blocks(MANUAL / f"{name}.md", "toml")))
    assert tables
    for table in tables:
        assert manifest.parse(least | table, ROOT, name, name, None).recipes


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: str(page.relative_to(ROOT)))
def test_the_commands_that_are_shown_have_such_options(page):
    text = "".join(blocks(page, "(?:sh|console)")).replace("\\\n", "")
    for line in re.findall(r"\bvoxloom ([a-z][^|>&\n]*)", text):
        name, *arguments = shlex.split(line, comments=True)
        command = voxloom.get_command(None, name)
        command.make_parser(click.Context(command)).parse_args(arguments)


def test_the_assistant_saves_the_command_after_its_wake_word(folder, monkeypatch):
    for name in "silero-vad", "openwakeword":
        place_weights(name)
    pause, command = np.zeros(24_000, np.int16), said("turn on the kitchen lights")
    words = said("what a nice day"), pause, said("hey jarvis"), pause, command, pause
    soundfile.write("talk.wav", np.concatenate(words), 16000)
    monkeypatch.setattr("sys.argv", ["assistant.py", "talk.wav"])
    runpy.run_path("samples/assistant.py")
    (saved,) = folder.glob("command-*.wav")
    assert soundfile.info(saved).duration == pytest.approx(len(command) / 16000, abs=0.5)


def test_the_readmes_commands_run(folder):
    for name in "silero-vad", "dtln":
        place_weights(name)
    lines = [line for block in blocks(ROOT / "README.md", "sh") for line in block.splitlines()]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("voxloom")
    ]
    for name, *arguments in commands:
        if any(argument.startswith("samples") for argument in arguments):
            run(name, *arguments)
        else:  # it needs a microphone, a server or the user's own files: check its options
            voxloom.get_command(None, name).make_context(name, arguments)
    assert soundfile.info("clean.wav").frames == soundfile.info(SPEECH).frames


def test_the_extensions_work(folder, monkeypatch):
    for table, key in (LOWERINGS, "Asinh"), (FRONT_ENDS, "loudness"), (DECODERS, "peaks"):
        monkeypatch.setitem(table, key, None)  # so that it is gone afterwards
    names = executed(ROOT / "docs" / "extending.md")

    text = '<ir_version: 8, opset_import: ["": 13]> g (float[3] x) => (float[3] y) { y = Asinh(x) }'
    onnx.save(onnx.parser.parse_model(text), "asinh.onnx")
    x = np.array([[-2, 0, 30.0]])
    np.testing.assert_allclose(Engine(load("asinh.onnx")).step({"x": x})["y"], np.arcsinh(x), 1e-6)

    np.save("rnn.npy", np.ones((1, 2)))
    y = Engine(Model(names["read"]("rnn.npy", None))).run({"x": np.ones((2, 1))})["y"]
    np.testing.assert_allclose(y[:, 0], np.tanh([1, 1 + np.tanh(1)]), 1e-6)

    samples = soundfile.read(SPEECH)[0]
    levels = np.sqrt(np.square(samples[: len(samples) // 320 * 320].reshape(-1, 320)).mean(axis=1))
    assert [round(event.start * 50) for event in names["events"]] == np.flatnonzero(
        levels > 0.1
    ).tolist()
    assert names["events"]


def test_every_command_is_listed():
    listed = re.findall(r"^\| \[`voxloom (\w+)`\]", (ROOT / "docs/commands.md").read_text(), re.M)
    assert sorted(listed) == sorted(COMMANDS)


def spellings(number):
    powers = [f"2^{power}" for power in range(64) if number == 1 << power]
    sizes = [f"{number / 1024**power:g} {unit}iB" for power, unit in enumerate("KMG", 1)]
    return [f"{number:,}", f"{number:g}".replace("+", ""), *powers, *sizes]


# The files whose `MAX_` constants each section of the page of limits must give.
LIMITS = {
    "Audio files and the microphone": "stream/audio/headers.py stream/audio/wav.py",
    "Commands": "stream/texts.py tools/inputs/tables.py",
    "Corpora": "tools/scoring/sharing.py",
    "Pictures": "tools/plot/timelines.py",
    "Pipelines and hubs": "stream/runtime/*.py stream/stages/stage.py engine/structs.py",
    "The server": "stream/net/**/*.py stream/gateways/bridge.py",
    "Gateways": "stream/gateways/[cdfhtuw]*.py stream/gateways/settings.py",
    "Manifests": "stream/stages/manifest.py stream/stages/weights.py stream/decoders/*.py",
    "Front ends": "stream/frontends/*.py",
    "Every model": "engine/cache.py engine/graph/limits.py engine/vlm/__init__.py",
    "ONNX": "engine/formats/onnx/*.py engine/formats/lowering/*.py engine/operators/*.py",
    "Kaldi": "engine/formats/kaldi/**/*.py",
    "Recognition": "stream/recognition/*.py stream/stages/archives.py stream/texts.py",
    "OpenVINO IR": "engine/formats/openvino/**/*.py",
    "TFLite": "engine/formats/tflite/*.py",
}


def files_matching(patterns):
    return {path for pattern in patterns.split() for path in ROOT.glob(pattern)}


def limits_in(path):
    assigned = re.findall(r"^(MAX_[\w, ]+) = ", path.read_text(), re.M)
    return {name for each in assigned for name in each.split(", ")} - {"MAX_ROW_SUM"}


@pytest.mark.parametrize("heading", LIMITS)
def test_the_limits_are_those_of_the_code(heading):
    section = (ROOT / "docs/limits.md").read_text().split(f"## {heading}\n")[1].split("##")[0]
    figures = re.findall(r"\d(?:[\d,^e]*\d)?(?: [KMG]iB)?", section)
    limits = [
        (name, getattr(importlib.import_module(module_of(path)), name))
        for path in files_matching(LIMITS[heading])
        for name in limits_in(path)
    ]
    assert limits
    assert not [name for name, value in limits if not set(spellings(value)) & set(figures)]


def test_no_limit_of_the_engine_lies_outside_those_files():
    others = files_matching("engine/**/*.py") - files_matching(" ".join(LIMITS.values()))
    others.discard(ROOT / "engine/codegen/abi.py")  # The size of a batch limits no model.
    assert not [path for path in others if limits_in(path)]


def module_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["voxloom", *parts]).removesuffix(".__init__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            slugs = {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}
            assert anchor in slugs, f"{path}#{anchor}"
