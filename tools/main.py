"""The `voxloom` command. Each subcommand is the `command` of a module, imported when it is run."""

import gc
import importlib
import os
from typing import Any

import click

from voxloom.tools.common import plain_failures

# The summaries are here so that `voxloom --help` imports none of the commands.
COMMANDS = {
    "score": "Run a model on audio files or standard input.",
    "evaluate": "Compare the speech that a model finds with a reference.",
    "listen": "Run a model on the microphone.",
    "features": "Compute a front end's features.",
    "serve": "Serve live streams.",
    "worker": "Join a server as one more worker.",
    "send": "Stream audio files to a server.",
    "subscribe": "Print what a server's streams publish.",
    "gateway": "Let browsers, phone calls and Home Assistant reach a server.",
    "bridge": "Feed a server from a plain ZeroMQ publisher.",
    "status": "Show a server's workers and their load.",
    "keys": "Make keys for a server and those it admits.",
    "models": "List the models, and fetch their weights.",
    "cache": "Show what the cache holds, and clear it.",
    "inspect": "Show a model's inputs, states and cost.",
    "compile": "Write a model or a pipeline as one file, in float or fixed point.",
    "verify": "Compare a compiled model with its own runtime.",
    "bench": "Measure how many calls a worker holds on this machine.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"voxloom.tools.commands.{cmd_name}")
        command: click.Command = module.command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        from voxloom.engine import system  # late, for `--help`

        system.prepare_console()
        with plain_failures():
            return super().invoke(ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="voxloom", message="voxloom %(version)s")
def voxloom() -> None:
    """Run recurrent speech models frame by frame.

    \b
    Examples:
      voxloom score call.wav
      voxloom score --model dtln noisy.wav --audio clean.wav
      voxloom listen
    """


def main() -> None:
    # NumPy's BLAS starts a thread a core when imported, and no command has work for them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(20_000)  # Starting makes many objects and no garbage,
    try:
        # Click would expand the * of `--allow-origin` and the % of a token on Windows.
        voxloom(prog_name="voxloom", windows_expand_args=False)
    finally:
        gc.freeze()  # and nothing is gained by collecting them as the process ends.
