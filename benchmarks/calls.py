"""`python -m benchmarks calls`: the calls that a worker holds, beside a plain server's."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import cast

import click

from benchmarks.peers import plain_server
from benchmarks.peers.plain_server import MODEL, PlainClient
from voxloom.stream import Client, Pipeline
from voxloom.stream.extras import needing
from voxloom.stream.runtime.slots import MAX_SLOTS
from voxloom.tools.bench import trials
from voxloom.tools.bench.load import Scripts, SingleCallLoad, Trial
from voxloom.tools.output.table import print_table


@click.command()
@trials.trial_seconds_option
@trials.speech_option
def command(trial_seconds: float, speech: Path) -> None:
    """Find the most Silero calls that a worker holds, and that pyzmq with ONNX Runtime does.

    The calls, and what it is to hold them, are as for `voxloom bench calls`.
    """
    trials.require_two_cores()
    with needing("peers"):
        import onnxruntime  # noqa: F401
    pipeline = Pipeline.load(MODEL)
    scripts = Scripts(pipeline, speech, trial_seconds)
    guess = min(trials.network_alone(pipeline) // 2 + 1, MAX_SLOTS)
    ours = trials.most(
        lambda calls: trials.shown("Voxloom", trials.trial_of(MODEL, scripts, calls, False)),
        guess,
        scripts.bound,
    )
    plain = trials.most(
        lambda calls: trials.shown("plain server", plain_trial(scripts, calls)),
        guess // 16 + 1,
        scripts.bound,
    )
    if not (ours and plain):
        raise click.ClickException("one of the servers cannot hold a single call")
    rows = [trials.row_of(ours, "Voxloom"), trials.row_of(plain, "plain server")]
    print_table([trials.HEADINGS, *rows], "<>")
    click.echo(f"A worker holds {ours.calls / plain.calls:.1f}x the plain server's calls.")


class _PlainLoad(SingleCallLoad):
    tolerance = 1e-3

    def finish(self) -> None:
        """The plain server's calls have no end."""


def plain_trial(scripts: Scripts, calls: int) -> Trial:
    with trials.one_core():
        arguments = [sys.executable, "-m", plain_server.__name__, str(calls)]
        checkout = Path(__file__).parents[1]
        server = subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, cwd=checkout)
    with server:
        try:
            if not (address := server.stdout and server.stdout.readline().strip()):
                raise click.ClickException("the plain server did not start")
            with trials.other_core(), closing(PlainClient(address)) as client:
                return _PlainLoad(cast(Client, client), scripts, calls).run(server.pid)
        finally:
            server.kill()
