"""`voxloom send`: stream recordings to a server."""

import sys
from contextlib import ExitStack

import click

from voxloom.stream.net.addresses import Address
from voxloom.stream.net.client.blocking import Client
from voxloom.stream.net.protocol import Offer
from voxloom.tools.common import printable, report
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.options import remote
from voxloom.tools.options.audio import Reading, audio_options
from voxloom.tools.options.overwrite import overwrite_option
from voxloom.tools.output import recordings
from voxloom.tools.output.archives import Target, open_archive
from voxloom.tools.output.events import Printer, format_option, printer_for
from voxloom.tools.scoring.outputs import Outputs
from voxloom.tools.scoring.sending import Sender, Sounds
from voxloom.tools.scoring.sharing import Sharing

_AHEAD = 10  # seconds of a stream that are read before their results have come


@click.command()
@click.argument("arguments", metavar="INPUT...", nargs=-1, required=True)
@click.option("--realtime", is_flag=True, help="Send at the speed of speech, in 20 ms packets.")
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1),
    default=32,
    show_default=True,
    metavar="N",
    help="The inputs that are sent at a time.",
)
@format_option(default="table")
@recordings.saving_options
@recordings.format_options
@overwrite_option
@remote.model_option
@remote.server_options
@remote.timeout_option
@audio_options
def command(
    arguments: tuple[str, ...],
    realtime: bool,
    jobs: int,
    style: str | None,
    scores: Target | None,
    audio: str | None,
    bits: str | None,
    mono: bool,
    model: str | None,
    server: Address,
    keys: str | None,
    insecure: bool,
    timeout: float,
    reading: Reading,
) -> None:
    """Stream audio to a server, and print what it finds.

    Inputs and outputs are those of `voxloom score`, in the order in which results come.

    \b
    Examples:
      voxloom send call.wav
      voxloom send calls/ --realtime --format jsonl
      voxloom send noisy.wav --model dtln --audio clean.wav
    """
    piped_scores = scores is not None and scores.path is None
    if piped_scores and style:
        raise click.UsageError("--format and --scores ark:- cannot share standard output")
    if (bits or mono) and audio is None:
        raise click.UsageError("--bits and --mono need --audio")
    where, alone = Outputs(scores=scores, audio=audio), Sharing(None, False, None, None)
    inputs = reading.inputs(arguments, where.without_own(alone))
    where.check(inputs, alone)
    Inputs().protect([], [*where.sounds.values()])
    with remote.wrong_calls(), ExitStack() as stack:
        client = Client(
            str(server),
            model,
            keys=keys,
            insecure=insecure,
            buffer_seconds=_AHEAD,
            connect_timeout=timeout,
        )
        stack.enter_context(client)
        offer = client.describe()
        _check_uses(offer, scores is not None, audio is not None)
        archive = stack.enter_context(open_archive(scores)) if scores else None
        kind = (
            Printer
            if piped_scores
            else printer_for(style or "table", len(inputs.found), "send one")
        )
        several = len(inputs.found) > 1 or reading.channel == "split"
        printer = kind(offer.subject, several, stages=offer.subjects)
        saved = Sounds(where.sounds, bits, mono)
        sender = Sender(client, offer, inputs, reading, realtime, printer, archive, saved)
        stack.callback(sender.abort)
        sender.run(jobs)
    if inputs.failures:
        sys.exit(1)


def _check_uses(offer: Offer, scores: bool, audio: bool) -> None:
    name = printable(offer.name)
    if audio and not offer.audio:
        raise click.UsageError(f"{name} makes no audio: --audio needs a model like dtln")
    if scores and offer.transcribes and not offer.stages:
        raise click.UsageError(f"{name} gives words, and no scores")
    if not (offer.subject or scores or audio):
        wanted = "--audio" if offer.audio else "--scores"
        report("note", f"{name} gives no events: {wanted} saves what it makes")
