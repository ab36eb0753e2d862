"""`voxloom worker`: lend this host's core to a server."""

from typing import Any

import click

from voxloom.stream.net.addresses import Address
from voxloom.stream.net.worker.service import FEW_SLOTS, MANY_SLOTS, Limits
from voxloom.stream.runtime.slots import MAX_SLOTS
from voxloom.stream.server.roles import WorkerRole
from voxloom.tools.common import options
from voxloom.tools.options.configuration import ConfiguredCommand
from voxloom.tools.options.headings import SECURITY, WORKERS
from voxloom.tools.options.remote import log_option, parse_address, server_options, wrong_calls
from voxloom.tools.options.settings import set_option

worker_options = options(
    click.option(
        "-m",
        "--model",
        "models",
        metavar="NAME|FILE",
        multiple=True,
        default=["silero-vad"],
        show_default=True,
        help="A name from `voxloom models`, or a manifest's path. May be repeated.",
    ),
    set_option,
    click.option(
        "--advertise", metavar="HOST", help="The host that clients are told to find workers at."
    ),
    click.option(
        "--slots",
        type=click.IntRange(1, MAX_SLOTS),
        metavar="N",
        help="The streams that a worker holds.  "
        f"[default: {MANY_SLOTS:,}, or down to {FEW_SLOTS:,} for a large model]",
    ),
    click.option(
        "--client-slots",
        type=click.IntRange(1),
        metavar="N",
        help="The streams that one client may have on a worker.  [default: all]",
    ),
    click.option(
        "--admit-by",
        type=click.Choice(["load", "slots"]),
        default="load",
        show_default=True,
        help="Refuse a call when a worker has no time for it, or only when it has no slot.",
    ),
    click.option(
        "--max-wait-ms",
        type=click.FloatRange(0, 1000),
        default=Limits.max_wait * 1000,
        show_default=True,
        metavar="MS",
        help="How long audio may wait for a batch to fill.",
    ),
    click.option(
        "--idle-timeout",
        type=click.FloatRange(2, 86_400),
        default=Limits.idle_timeout,
        show_default=True,
        metavar="S",
        help="Free the slots of a client that is silent for so long.",
    ),
    log_option,
)


def worker_role(
    models: tuple[str, ...],
    slots: int | None,
    client_slots: int | None,
    max_wait_ms: float,
    idle_timeout: float,
    admit_by: str,
    **rest: Any,
) -> WorkerRole:
    """The worker that the values of `worker_options` describe."""
    limits = Limits(slots, client_slots, idle_timeout, max_wait_ms / 1000, admit_by == "load")
    return WorkerRole(models=list(models), limits=limits, **rest)


@click.command(cls=ConfiguredCommand, headings=[SECURITY, WORKERS])
@server_options
@click.option(
    "--bind",
    metavar="ADDRESS",
    default="tcp://127.0.0.1:0",
    show_default=True,
    callback=parse_address,
    help="Where this worker listens for clients. Port 0 is any that is free.",
)
@worker_options
def command(**values: Any) -> None:
    """Join a server as one more worker, which uses one core.

    SIGTERM or Ctrl-C hands its streams over to the other workers.

    \b
    Examples:
      voxloom worker
      voxloom worker --server tcp://10.0.0.1:5555 --bind tcp://10.0.0.2:5560 --keys keys/node2
    """

    def ready(address: Address, _: list[str]) -> None:
        click.echo(f"Ready at {address}, for {values['server']}")

    with wrong_calls():
        worker_role(**values).run(ready)
