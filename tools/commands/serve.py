"""`voxloom serve`: a coordinator, a publishing proxy and workers, supervised."""

import signal
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import click
import zmq

from voxloom.stream.net import addresses, logs
from voxloom.stream.net.addresses import Address, Port, advertised
from voxloom.stream.net.arguments import hide_arguments
from voxloom.stream.net.keys import Keys, UserKeys, stored
from voxloom.stream.net.protocol import HEARTBEAT
from voxloom.stream.net.sockets import guard
from voxloom.stream.resources import cores
from voxloom.stream.server.gateways import Gateways
from voxloom.stream.server.roles import CoordinatorRole, GatewayRole, ProxyRole
from voxloom.stream.server.supervisor import Supervisor
from voxloom.tools.commands.worker import worker_options, worker_role
from voxloom.tools.options.configuration import ConfiguredCommand
from voxloom.tools.options.gateway import gateway_options, gateway_settings
from voxloom.tools.options.headings import GATEWAYS, SECURITY, WORKERS
from voxloom.tools.options.remote import parse_address, parse_port, security_options, wrong_calls


@click.command(cls=ConfiguredCommand, headings=[SECURITY, WORKERS, GATEWAYS])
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
    "--gateways",
    "most_gateways",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="The most gateway processes, which start as load needs.  [default: two for three cores]",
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
    most_gateways: int | None,
    worker_port: int | None,
    metrics: Address | None,
    **values: Any,
) -> None:
    """Serve live streams over ZeroMQ, until Ctrl-C or SIGTERM.

    With --http, --wyoming or --audiosocket, it runs a gateway too. With --token or
    --twilio-secret, only this user's programs can connect over ZeroMQ, unless --keys says who may.

    \b
    Examples:
      voxloom serve
      voxloom serve --http 127.0.0.1:8080
      voxloom serve --model silero-vad --model dtln --workers 4 --metrics 9100
      voxloom serve --bind tcp://10.0.0.1:5555 --keys keys/server
      voxloom serve --config voxloom.toml
    """
    count = cores() if workers is None else workers
    shared = {name: values[name] for name in ("keys", "insecure", "log_level")}
    with wrong_calls():
        gateway = gateway_settings(values)
        hide_arguments(gateway.access.token, gateway.access.twilio_secret)
        guard(bind, values["keys"] is not None, values["insecure"])
        if values["keys"] is not None:
            Keys(values["keys"]).require_server()
        bind = bind if bind.port else bind.with_free_ports()
        bind.above(max(Port))  # This raises if the server's ports do not all exist.
        if count:
            advertised(bind, values["advertise"], bind)
        first = replace(bind, port=worker_port or 0)
        binds = [first.above(number if worker_port else 0) for number in range(count)]
    if metrics and not (metrics.loopback or values["insecure"]):
        raise click.UsageError("metrics are plain HTTP: beyond loopback, they need --insecure")
    logs.to_standard_error("supervisor", values["log_level"])
    token, own = gateway.access.token or gateway.access.twilio_secret, None
    if token and values["keys"] is None:
        own = _user_keys()
        shared["secret"] = values["secret"] = own.secret
    roles = [worker_role(server=bind.local(), bind=each, **values) for each in binds]

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with suppress(KeyboardInterrupt), Supervisor() as supervisor:
        supervisor.start(
            [
                CoordinatorRole(server=bind, metrics=metrics, token=token, **shared),
                ProxyRole(server=bind, **shared),
            ]
        )
        supervisor.start(roles[:1])  # It fetches and compiles, and the rest find that cached.
        supervisor.start(roles[1:])
        names = ", ".join(supervisor.children[-1].report.pipelines)
        role = GatewayRole(server=bind.local(), settings=gateway, **shared)
        gateways = Gateways(supervisor, role, most_gateways) if gateway.ports() else None
        slots = f" of {values['slots']:,} slots" if values["slots"] else ""
        running = f"{slots}, running {names}"
        click.echo(f"Ready at {bind}: {count} worker{'s' * (count != 1)}{running * bool(count)}")
        if gateways:
            click.echo(f"Gateway at {', '.join(gateway.addresses())}")
        while True:
            gateways.supervise() if gateways else supervisor.supervise(HEARTBEAT)
            if own:
                with suppress(OSError):
                    stored(own)  # The cache that holds them may be cleared at any time.


def _user_keys() -> UserKeys:
    """The user's keys: an earlier server's if there are any, so that its clients can go on."""
    new = UserKeys(zmq.curve_keypair()[1].decode())
    try:
        return stored(new)
    except OSError as error:
        effect = "only the gateway can connect: set VOXLOOM_HOME to a folder that can be written"
        logs.log("key not stored", "warning", cause=str(error), effect=effect)
        return new
