"""What the network commands share: their options, and which errors mean a wrong call."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import product

import click
from msgspec.structs import replace

from voxloom.stream.errors import StreamError
from voxloom.stream.net import addresses
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.protocol import Offer
from voxloom.tools.common import options


def parse_address(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> Address | None:
    try:
        return None if text is None else Address.parse(text)
    except StreamError as error:
        raise click.BadParameter(str(error)) from None


def parse_port(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> Address | None:
    """An address, or only a port of loopback."""
    if text is not None and re.fullmatch(r":?[0-9]+", text):
        text = f"localhost:{text.removeprefix(':')}"
    return parse_address(context, parameter, text and text.removeprefix("http://").rstrip("/"))


security_options = options(
    click.option(
        "--keys",
        metavar="FOLDER",
        envvar="VOXLOOM_KEYS",
        show_envvar=True,
        help="This party's folder from `voxloom keys`: encrypt, and admit only listed keys.",
    ),
    click.option("--insecure", is_flag=True, help="Allow plain traffic beyond this host."),
)

server_options = options(
    click.option(
        "-s",
        "--server",
        metavar="ADDRESS",
        default=addresses.DEFAULT,
        show_default=True,
        callback=parse_address,
        help="Where `voxloom serve` listens.",
    ),
    security_options,
)

model_option = click.option(
    "-m", "--model", metavar="NAME", help="One of the server's models.  [default: its first]"
)

timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=10,
    show_default=True,
    metavar="S",
    help="How long to wait for the server to answer.",
)

log_option = click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"]),
    default="info",
    show_default=True,
    help="What is logged, as lines of JSON on standard error.",
)


def as_set(offer: Offer, settings: Mapping[str, object]) -> Offer:
    """Say what a model finds in a stream with these settings: keywords take the place of words."""
    subjects = dict(offer.subjects)
    for stage, (key, phrases) in product(offer.spellers, settings.items()):
        if key.removeprefix(f"{stage}.").removeprefix("decoder.") == "keywords":
            subjects[stage] = "events" if phrases else "words"
    if subjects == offer.subjects:
        return offer
    subject = "words" if "words" in subjects.values() else "events"
    return replace(offer, subject=subject, subjects=subjects)


@contextmanager
def wrong_calls() -> Iterator[None]:
    try:
        yield
    except StreamError as error:
        if error.code in ("address", "id", "insecure", "keys", "model", "settings"):
            raise click.UsageError(str(error)) from None
        raise
