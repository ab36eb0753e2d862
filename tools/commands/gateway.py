"""`voxloom gateway`: let browsers, phone calls and Home Assistant reach a server."""

from typing import Any

import click

from voxloom.stream.server.roles import GatewayRole
from voxloom.tools.options import remote
from voxloom.tools.options.configuration import ConfiguredCommand
from voxloom.tools.options.gateway import gateway_options, gateway_settings
from voxloom.tools.options.headings import GATEWAYS, SECURITY


@click.command(cls=ConfiguredCommand, headings=[SECURITY, GATEWAYS])
@gateway_options
@remote.model_option
@remote.server_options
@remote.log_option
def command(**values: Any) -> None:
    """Take audio over other protocols, and run it on a server.

    A port alone is on loopback. SIGTERM refuses new calls, and finishes the others after
    --drain-timeout; Ctrl-C finishes them at once. `voxloom serve` takes the same options.

    \b
    Examples:
      voxloom gateway --http 8080
      voxloom gateway --server tcp://127.0.0.1:5555 --wyoming 10400 --audiosocket 9092
    """
    with remote.wrong_calls():
        settings = gateway_settings(values)
        if not (addresses := ", ".join(settings.addresses())):
            raise click.UsageError("give --http, --wyoming or --audiosocket")
        role = GatewayRole(settings=settings, **values)
        role.run(lambda server, _: click.echo(f"Ready at {addresses}, for {server}"))
