"""`voxloom bench`: our speed beside the peers', on this machine."""

import importlib

import click

# Each is the `command` of a module here.
BENCHMARKS = [
    "all",
    "live",
    "wake",
    "deepfilternet",
    "recognition",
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
    "overload",
    "frozen",
    "bridge",
    "soak",
]


class _Benchmarks(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return BENCHMARKS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in BENCHMARKS:
            return None
        found: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return found


@click.group(cls=_Benchmarks, invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    """Measure speed on this machine. Keep it otherwise idle.

    Alone, this measures the live path, the drop-ins, Silero's step with 256 streams and with
    one, MFCC, and the time to start. The peers come from the `peers` extra.

    \b
    Examples:
      voxloom bench
      voxloom bench all
      voxloom bench network dtln lstm --streams 1 --streams 256
    """
    if context.invoked_subcommand is None:
        for name in "live", "adapters", "network", "features", "start":
            importlib.import_module(f"{__name__}.{name}").command.main([], standalone_mode=False)
