"""The options of a gateway, which `voxloom gateway` and `voxloom serve` share."""

import re
from typing import Any

import click

from voxloom.stream.audio.resample import MAX_RATE, MIN_RATE
from voxloom.stream.extras import needing
from voxloom.stream.gateways.access import Access
from voxloom.stream.gateways.settings import GatewaySettings
from voxloom.tools.common import options
from voxloom.tools.options.remote import parse_port

_USUAL = GatewaySettings()
_FILE = click.Path(exists=True, dir_okay=False)
_PORTS = {
    "http": "Serve the page, health checks and WebSockets: ours, Twilio's and Vosk's.",
    "wyoming": "Serve Wyoming, for Home Assistant.",
    "audiosocket": "Serve AudioSocket, for Asterisk.",
}


def _secret(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    if text is not None and not text.strip():
        raise click.BadParameter("it is empty")
    return text and text.strip()


def _urls(_: click.Context, parameter: click.Parameter, given: Any) -> Any:
    for text in given if parameter.multiple else filter(None, [given]):
        whole = re.fullmatch(r"[a-z][\w+.-]*://(\[[0-9a-f:.]+\]|[\w.-]+)(:\d+)?(/\S*)?", text, re.I)
        if not (whole or (parameter.multiple and text in ("*", "null"))):
            raise click.BadParameter(f"{text!r} is not an address like https://example.com")
    return given


gateway_options = options(
    *(
        click.option(f"--{name}", metavar="[HOST:]PORT", callback=parse_port, help=text)
        for name, text in _PORTS.items()
    ),
    click.option("--tls-cert", type=_FILE, help="Serve --http over TLS, with this PEM chain."),
    click.option("--tls-key", type=_FILE, help="Its key, unless that is in the same file."),
    click.option(
        "--token",
        envvar="VOXLOOM_TOKEN",
        show_envvar=True,
        callback=_secret,
        help="What a WebSocket must give to be admitted.",
    ),
    click.option(
        "--allow-origin",
        "origins",
        metavar="URL",
        multiple=True,
        callback=_urls,
        help="Admit the pages of this site, or of any with '*'. May be repeated.",
    ),
    click.option(
        "--twilio-secret",
        envvar="VOXLOOM_TWILIO_SECRET",
        show_envvar=True,
        callback=_secret,
        help="The account's auth token: admit only the calls that Twilio has signed.",
    ),
    click.option(
        "--public-url", metavar="URL", callback=_urls, help="Where a proxy makes --http appear."
    ),
    click.option("--return-audio", is_flag=True, help="Send cleaned audio back to phone calls."),
    click.option(
        "--language",
        "languages",
        metavar="CODE",
        multiple=True,
        default=_USUAL.languages,
        show_default=True,
        help="For Wyoming, the language of models that state none. May be repeated.",
    ),
    click.option(
        "--vosk-rate",
        type=click.IntRange(MIN_RATE, MAX_RATE),
        default=_USUAL.vosk_rate,
        show_default=True,
        metavar="HZ",
        help="The sample rate of Vosk clients that name none.",
    ),
    click.option(
        "--max-connections",
        type=click.IntRange(1, 1 << 20),
        default=_USUAL.max_connections,
        show_default=True,
        metavar="N",
        help="Of the gateway, in all its protocols.",
    ),
    click.option(
        "--peer-timeout",
        type=click.FloatRange(0.5, 86_400),
        default=_USUAL.peer_timeout,
        show_default=True,
        metavar="S",
        help="End a connection that sends or reads nothing for so long.",
    ),
    click.option(
        "--drain-timeout",
        type=click.FloatRange(0, 86_400),
        default=_USUAL.drain_timeout,
        show_default=True,
        metavar="S",
        help="How long calls may go on after SIGTERM.",
    ),
)


def gateway_settings(values: dict[str, Any]) -> GatewaySettings:
    """Takes the values of `gateway_options` out of a command's, and checks them."""
    access = Access(**{name: values.pop(name) for name in Access.__struct_fields__})
    own = {name: values.pop(name) for name in GatewaySettings.__struct_fields__ if name in values}
    for name in _PORTS:  # chosen here, so that a gateway that is restarted has the same
        if own[name] and not own[name].port:
            own[name] = own[name].with_free_ports()
    settings = GatewaySettings(access=access, **own)
    if settings.tls_key and not settings.tls_cert:
        raise click.UsageError("--tls-key needs --tls-cert")
    if settings.tls_cert and not settings.http:
        raise click.UsageError("--tls-cert is for --http: the other protocols have no TLS")
    settings.guard(values["insecure"])
    settings.tls()
    if settings.http:
        with needing("gateway"):
            import picows  # noqa: F401
    return settings
