"""`python -m benchmarks [NAME]`: our speed beside the peers', on this machine."""

import importlib
import os
from typing import Any

import click

from benchmarks.processor import hold_to_avx2
from voxloom.tools.common import plain_failures

# Each is the `command` of a module here.
BENCHMARKS = [
    "all",
    "live",
    "wake",
    "deepfilternet",
    "echo",
    "recognition",
    "transducers",
    "whisper",
    "conversation",
    "gates",
    "adapters",
    "network",
    "large",
    "shrunk",
    "file",
    "reading",
    "features",
    "scaling",
    "start",
    "calls",
    "gateway",
    "uploads",
    "overload",
    "frozen",
    "bridge",
    "soak",
]


def _load(name: str) -> click.Command:
    command: click.Command = importlib.import_module(f"benchmarks.{name}").command
    return command


class _Benchmarks(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return BENCHMARKS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in BENCHMARKS else None

    def invoke(self, ctx: click.Context) -> Any:
        with plain_failures():
            return super().invoke(ctx)


@click.group(cls=_Benchmarks, invoke_without_command=True)
@click.option(
    "--avx2",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=lambda _, __, asked: hold_to_avx2() if asked else None,
    help="Hide AVX-512 and VNNI from us and the peers. Only for benchmarks of one process.",
)
@click.pass_context
def benchmarks(context: click.Context) -> None:
    """Measure speed on this machine. Keep it otherwise idle.

    Alone, this measures the live path, the drop-ins, Silero's step with 256 streams and with
    one, MFCC, and the time to start. The peers come from the `peers` extra.

    \b
    Examples:
      python -m benchmarks
      python -m benchmarks all
      python -m benchmarks network dtln lstm --streams 1 --streams 256
    """
    if context.invoked_subcommand is None:
        for name in "live", "adapters", "network", "features", "start":
            _load(name).main([], standalone_mode=False)


if __name__ == "__main__":
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the `voxloom` command does
    benchmarks()
