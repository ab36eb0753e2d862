"""The options of a gateway, which `voxloom gateway` and `voxloom serve` share."""

import re
from functools import partial
from typing import Any

import click

from voxloom.stream.audio.resample import MAX_RATE, MIN_RATE
from voxloom.stream.extras import needing
from voxloom.stream.gateways.access import AccessPolicy
from voxloom.stream.gateways.settings import PROCESS_CONNECTIONS, GatewaySettings
from voxloom.tools.common import options
from voxloom.tools.options.remote import parse_port

_DEFAULTS = GatewaySettings()
_FILE = click.Path(exists=True, dir_okay=False)
_PORTS = {
    "http": "Serve the page, and the protocols of Deepgram, OpenAI, Twilio, Vosk and Voxloom.",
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


_option = partial(click.option, show_default=True)
_secret_option = partial(click.option, show_envvar=True, callback=_secret)

gateway_options = options(
    *(
        click.option(f"--{name}", metavar="[HOST:]PORT", callback=parse_port, help=text)
        for name, text in _PORTS.items()
    ),
    click.option("--tls-cert", type=_FILE, help="Serve --http over TLS, with this PEM chain."),
    click.option("--tls-key", type=_FILE, help="Its key, unless that is in the same file."),
    _secret_option(
        "--token", envvar="VOXLOOM_TOKEN", help="What a client must give to be admitted."
    ),
    click.option(
        "--allow-origin",
        "origins",
        metavar="URL",
        multiple=True,
        callback=_urls,
        help="Admit the pages of this site, or of any with '*'. May be repeated.",
    ),
    _secret_option(
        "--twilio-secret",
        envvar="VOXLOOM_TWILIO_SECRET",
        help="The account's auth token: admit only the calls that Twilio has signed.",
    ),
    click.option(
        "--public-url", metavar="URL", callback=_urls, help="Where a proxy makes --http appear."
    ),
    click.option("--return-audio", is_flag=True, help="Send cleaned audio back to phone calls."),
    _option(
        "--language",
        "languages",
        metavar="CODE",
        multiple=True,
        default=_DEFAULTS.languages,
        help="The language of models that state none. May be repeated.",
    ),
    _option(
        "--vosk-rate",
        type=click.IntRange(MIN_RATE, MAX_RATE),
        default=_DEFAULTS.vosk_rate,
        metavar="HZ",
        help="The sample rate of Vosk clients that name none.",
    ),
    _option(
        "--max-connections",
        type=click.IntRange(1, 1 << 20),
        metavar="N",
        help=f"In all protocols together.  [default: {PROCESS_CONNECTIONS:,} a gateway process]",
    ),
    _option(
        "--max-upload",
        type=click.IntRange(1, 1 << 20),
        default=_DEFAULTS.max_upload >> 20,
        callback=lambda _, __, mebibytes: mebibytes << 20,
        metavar="MIB",
        help="The largest file that a client may send.",
    ),
    _option(
        "--peer-timeout",
        type=click.FloatRange(0.5, 86_400),
        default=_DEFAULTS.peer_timeout,
        metavar="S",
        help="End a connection that sends or reads nothing for so long.",
    ),
    _option(
        "--drain-timeout",
        type=click.FloatRange(0, 86_400),
        default=_DEFAULTS.drain_timeout,
        metavar="S",
        help="How long calls may go on after SIGTERM.",
    ),
)


def gateway_settings(values: dict[str, Any]) -> GatewaySettings:
    """Takes the values of `gateway_options` out of a command's, and checks them."""
    access = AccessPolicy(**{name: values.pop(name) for name in AccessPolicy.__struct_fields__})
    own = {name: values.pop(name) for name in GatewaySettings.__struct_fields__ if name in values}
    for name in _PORTS:  # Free ports are chosen here, so that a restarted gateway keeps them.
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
            import h11  # noqa: F401
            import multipart  # noqa: F401
            import websockets  # noqa: F401
    return settings
