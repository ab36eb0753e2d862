"""Installing as a user would: in a new environment, away from the checkout, with no compiler."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

from support.commands import SPEECH
from support.data import ROOT
from support.sound import program
from voxloom.tools.main import voxloom

LEFTOVERS = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "dist")


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = shutil.copytree(ROOT, tmp_path_factory.mktemp("source") / "voxloom", ignore=LEFTOVERS)
    shutil.rmtree(copy / "build", ignore_errors=True)  # not by pattern: `stream/stages` is source
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    copy = shutil.copytree(source, folder / "copy")
    run(sys.executable, "-m", "build", "--outdir", folder, copy)  # the sdist, and from it the wheel
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    """Someone with only Python and git, and modules of their own that are named like our rooms."""
    home = tmp_path_factory.mktemp("user")
    run(sys.executable, "-m", "venv", home / "env")
    programs, project = home / "env" / "bin", home / "project"
    (programs / "git").symlink_to(program("git"))
    for name in "engine.py", "stream.py", "tools/__init__.py", "tools/main.py":
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text("raise SystemExit('this belongs to the user')\n")
    shutil.copy(SPEECH, project / "call.flac")
    env = os.environ | {"PATH": str(programs), "PYTHONPATH": "", "VOXLOOM_HOME": str(home / "c")}
    return SimpleNamespace(run=functools.partial(run, cwd=project, env=env))


def check_the_main_job(user):
    for command in ["voxloom"], ["python", "-m", "voxloom.tools"]:
        lines = user.run(*command, "score", "call.flac", "--format", "jsonl").stdout.splitlines()
        assert [json.loads(line)["type"] for line in lines] == ["speech"] * 4
    script = "from voxloom.stream.adapters import silero; silero.load_silero_vad(); print(silero)"
    assert "site-packages" in user.run("python", "-c", script).stdout


def test_the_wheel_holds_every_source_file_and_nothing_else(source, wheel):
    rooms = (path for room in ("engine", "stream", "tools") for path in (source / room).rglob("*"))
    expected = {f"voxloom/{path.relative_to(source)}" for path in rooms if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert "voxloom/stream/catalogue/silero-vad.toml" in expected


def test_installing_the_wheel(user, wheel):
    user.run("pip", "install", "--no-compile", wheel)
    check_the_main_job(user)
    assert wheel.name.split("-")[1] in user.run("voxloom", "--version").stdout
    listed = user.run("voxloom", "--help").stdout  # which imports every command, with no extras
    assert all(f"  {name} " in listed for name in voxloom.list_commands(None))
    refusal = user.run("voxloom", "score", "call.flac", "--plot", "call.png", status=2).stderr
    assert refusal.endswith(" -m pip install matplotlib\n")


def test_benchmarks_run_or_say_what_they_need(user, wheel, source):
    user.run("pip", "install", "--no-compile", wheel)
    calls = "voxloom", "bench", "calls", "--calls=2", "--seconds=0.5", "--no-search"
    done = user.run(*calls, "--runs=1", status=None)  # whether it keeps time is up to the machine
    assert done.stdout.splitlines()[1].split()[6:8] == ["0", "0"], done.stderr  # lost and wrong
    for name, extra in ("wake", "peers"), ("gateway", "gateway"), ("soak", "gateway"):
        refusal = user.run("python", "-m", "benchmarks", name, cwd=source, status=None).stderr
        assert f"the `{extra}` extra" in refusal.splitlines()[-1]
        assert "Traceback" not in refusal


def test_installing_from_git(user, source):
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]:
        run("git", *author, *step, cwd=source)
    user.run("pip", "uninstall", "--yes", "voxloom")
    user.run("pip", "install", "--no-compile", f"git+{source.as_uri()}")
    check_the_main_job(user)


@pytest.mark.parametrize(
    "platform",
    [
        "x86_64-pc-windows-msvc",
        "aarch64-apple-darwin",
        "x86_64-apple-darwin",
        "aarch64-manylinux_2_28",
    ],
)
def test_the_readmes_install_needs_only_wheels(platform):
    extras = re.search(r'pip install "\.\[(.*)\]"', (ROOT / "README.md").read_text())[1].split(",")
    resolved = run(
        *(sys.executable, "-m", "uv", "pip", "compile", ROOT / "pyproject.toml"),
        *("--only-binary", ":all:", "--python-version", "3.11", "--python-platform", platform),
        *(f"--extra={extra}" for extra in extras),
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"},
    ).stdout
    assert "faster-whisper==" in resolved
    assert ("uvloop==" in resolved) == ("windows" not in platform)
