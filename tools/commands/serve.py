"""`voxloom serve`: a coordinator, a publishing proxy and workers, supervised."""

import signal
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import click

from voxloom.stream.net import addresses, logs
from voxloom.stream.net.addresses import Address, Port
from voxloom.stream.net.keys import Keys
from voxloom.stream.net.server.roles import CoordinatorRole, GatewayRole, ProxyRole
from voxloom.stream.net.server.supervisor import Supervisor
from voxloom.stream.net.sockets import guard
from voxloom.stream.net.worker.loop import advertised
from voxloom.stream.resources import cores
from voxloom.tools.commands.worker import worker_options, worker_role
from voxloom.tools.options.gateway import gateway_options, gateway_settings
from voxloom.tools.options.remote import parse_address, parse_port, security_options, wrong_calls


@click.command()
@click.option(
    "--bind",
    metavar="ADDRESS",
    default=addresses.DEFAULT,
    show_default=True,
    callback=parse_address,
    help="Where clients connect. The next three ports are used too. Port 0 is any that is free.",
)
@click.option(
    "--workers",
    type=click.IntRange(0, 1024),
    metavar="N",
    help="The worker processes on this host.  [default: one a core]",
)
@click.option(
    "--worker-port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="The first worker's port, which the others' follow.  [default: any that are free]",
)
@click.option(
    "--metrics", metavar="[HOST:]PORT", callback=parse_port, help="Serve Prometheus metrics."
)
@security_options
@worker_options
@gateway_options
def command(
    bind: Address,
    workers: int | None,
    worker_port: int | None,
    metrics: Address | None,
    **values: Any,
) -> None:
    """Serve live streams over ZeroMQ, until Ctrl-C or SIGTERM.

    With --http, --wyoming or --audiosocket, it runs a gateway too.

    \b
    Examples:
      voxloom serve
      voxloom serve --http 127.0.0.1:8080
      voxloom serve --model silero-vad --model dtln --workers 4 --metrics 9100
      voxloom serve --bind tcp://10.0.0.1:5555 --keys keys/server
    """
    count = cores() if workers is None else workers
    shared = {name: values[name] for name in ("keys", "insecure", "log_level")}
    with wrong_calls():
        gateway = gateway_settings(values)
        guard(bind, values["keys"] is not None, values["insecure"])
        if values["keys"] is not None:
            Keys(values["keys"]).require_server()
        bind = bind if bind.port else bind.with_free_ports()
        bind.above(max(Port))
        if count:
            advertised(bind, values["advertise"], bind)
        first = replace(bind, port=worker_port or 0)
        binds = [first.above(number if worker_port else 0) for number in range(count)]
    if metrics and not (metrics.loopback or values["insecure"]):
        raise click.UsageError("metrics are plain HTTP: beyond loopback, they need --insecure")
    roles = [worker_role(server=bind.local(), bind=each, **values) for each in binds]

    logs.to_standard_error("supervisor", values["log_level"])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with suppress(KeyboardInterrupt), Supervisor() as supervisor:
        supervisor.start(
            [
                CoordinatorRole(server=bind, metrics=metrics, **shared),
                ProxyRole(server=bind, **shared),
            ]
        )
        supervisor.start(roles[:1])  # it fetches and compiles, and the rest find that cached
        supervisor.start(roles[1:])
        names = ", ".join(supervisor.children[-1].pipelines)
        if gateway.addresses():
            supervisor.start([GatewayRole(server=bind.local(), settings=gateway, **shared)])
        running = f" of {values['slots']:,} slots, running {names}"
        click.echo(f"Ready at {bind}: {count} worker{'s' * (count != 1)}{running * bool(count)}")
        if gateway.addresses():
            click.echo(f"Gateway at {', '.join(gateway.addresses())}")
        supervisor.run()
