"""The reference pages agree with the code: its limits, its benchmarks and its files."""

import importlib
import re
import shlex

import click
import pytest

from benchmarks.__main__ import benchmarks
from support.data import ROOT
from support.manual import MANUAL
from voxloom.tools.main import voxloom


def spellings(number):
    powers = [f"2^{power}" for power in range(64) if number == 1 << power]
    sizes = [f"{number / 1024**power:g} {unit}iB" for power, unit in enumerate("KMG", 1)]
    return [f"{number:,}", f"{number:g}".replace("+", ""), *powers, *sizes]


# The files whose `MAX_` constants each section of the page of limits must give.
LIMITS = {
    "Audio files and the microphone": "stream/audio/headers.py stream/audio/wav.py",
    "Commands": "stream/texts.py tools/inputs/tables.py tools/scoring/sharing.py "
    "tools/plot/timelines.py",
    "Pipelines and hubs": "stream/runtime/*.py stream/stages/stage.py engine/structs.py",
    "The server": "stream/net/**/*.py stream/gateways/bridge.py tools/options/configuration.py",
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
    section = (MANUAL / "limits.md").read_text().split(f"## {heading}\n")[1].split("##")[0]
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


def test_the_commands_that_measure_have_such_names_and_options():
    text = (MANUAL / "performance.md").read_text()
    lines = re.findall(r"`((?:benchmarks|voxloom)\s[^`]*)`", text)
    assert len(lines) > 20
    for line in set(lines) - {"benchmarks NAME"}:
        program, *arguments = shlex.split(line)
        command = benchmarks if program == "benchmarks" else voxloom
        while isinstance(command, click.Group):
            name = next(word for word in arguments if not word.startswith("-"))
            arguments = arguments[arguments.index(name) + 1 :]
            command = command.get_command(None, name)
        assert command, line
        options = {option for each in command.params for option in each.opts}
        assert {word for word in arguments if word.startswith("-")} <= options, line


def test_the_files_that_the_architecture_names_exist():
    names = re.findall(r"`([\w/]+(?:/|\.py|\.txt))`", (MANUAL / "architecture.md").read_text())
    assert len(names) > 30
    paths = files_matching("engine/**/* stream/**/* tools/**/* tests/* benchmarks")
    assert not [name for name in names if not any(path.match(name) for path in paths)]
