"""Running the command line, inside this process or as its own."""

import subprocess
import sys

from click.testing import CliRunner

from support.data import ROOT
from voxloom.tools.main import voxloom

SPEECH = ROOT / "samples" / "speech.flac"


def run(*arguments, status=0, input=None):
    result = CliRunner().invoke(voxloom, list(map(str, arguments)), input, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def start(*arguments, **options):
    """A process with a pipe for each standard stream."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-m", "voxloom.tools", *map(str, arguments)]
    return subprocess.Popen(command, **pipes | options)
