"""Running `python -m benchmarks`, inside this process or as its own."""

import platform
import subprocess
import sys

import pytest
from click.testing import CliRunner

from benchmarks.__main__ import benchmarks
from support.data import ROOT, deepfilternet


def bench(*arguments, status=0):
    result = CliRunner().invoke(benchmarks, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def bench_process(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=180)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def libdf():
    build = f"libdf_{platform.machine()}_{platform.system().lower()}.*"
    if not (found := next((deepfilternet() / "lib").glob(build), None)):
        pytest.skip(f"needs a build of libDF named {build}")
    return found
