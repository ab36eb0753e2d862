"""`voxloom status`: a server's workers and their load."""

import sys

import click
import msgspec

from voxloom.stream.net import coordinator
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.protocol import Histogram, Listing
from voxloom.stream.net.sockets import Sockets
from voxloom.stream.texts import printable
from voxloom.tools.common import report
from voxloom.tools.options.remote import server_options, timeout_option, wrong_calls
from voxloom.tools.output.table import print_table

_HEADINGS = ["worker", "models", "pid", "clients", "streams", "slots", "load", "files", "behind"]
_HEADINGS += ["batch", "lag ms", "errors"]


@click.command()
@server_options
@timeout_option
@click.option("--json", "as_json", is_flag=True, help="Print every figure, as JSON.")
def command(
    server: Address, keys: str | None, insecure: bool, timeout: float, as_json: bool
) -> None:
    """Show a server's workers. The exit status is 1 if it has none.

    The load is the share that calls take of what a worker admits. Files are the streams that come
    faster than real time, and behind are the calls that are late now. The batch (in frames) and
    the lag are means since each worker started.

    \b
    Examples:
      voxloom status
      voxloom status --server tcp://10.0.0.1:5555 --keys keys/dashboard --json
    """
    with wrong_calls(), Sockets(keys, insecure) as sockets:
        directory = coordinator.ask(sockets, server, timeout)
    workers = directory.workers
    if as_json:
        click.echo(msgspec.json.encode({"workers": workers, "restarts": directory.restarts}))
    elif workers:
        print_table([_HEADINGS, *map(_row, workers)], "<<>")
    for each in directory.restarts:
        if each.failing:
            report("warning", f"{each.process} keeps ending ({each.count} times): {each.cause}")
    if not workers:
        report("error", f"{server} has no workers")
        sys.exit(1)


def _row(worker: Listing) -> list[str]:
    models = (f"{x.name} ({x.language})" if x.language else x.name for x in worker.models)
    names = [printable(worker.address), printable(", ".join(models))]
    if (load := worker.load) is None:
        return names + ["-"] * (len(_HEADINGS) - len(names))
    counts = load.clients, worker.slots - worker.free, worker.slots
    means = _mean(load.batches, 1), _mean(load.lags, 1000)
    errors = sum(load.errors.values())
    strain = f"{worker.used:.0%}", f"{worker.files:,}", f"{load.behind:,}"
    return [*names, str(load.pid), *(f"{n:,}" for n in counts), *strain, *means, f"{errors:,}"]


def _mean(histogram: Histogram, scale: float) -> str:
    count = sum(histogram.counts)
    return f"{histogram.total / count * scale:.1f}" if count else "-"
