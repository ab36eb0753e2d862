"""`voxloom features`: run a front end alone."""

import sys
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import click

from voxloom.stream import Pipeline, tables
from voxloom.stream.audio.files import AudioFile
from voxloom.stream.audio.resample import MAX_RATE, MIN_RATE
from voxloom.stream.errors import AudioError, ManifestError
from voxloom.stream.frontends import FRONT_ENDS, cmvn
from voxloom.tools.archives import Target, open_archive, target_callback
from voxloom.tools.common import set_option
from voxloom.tools.events import Printer
from voxloom.tools.inputs import Channel, audio_options, expand, raw_format
from voxloom.tools.score import Scorer


@click.command()
@click.argument("arguments", metavar="INPUT...", nargs=-1, required=True)
@click.option(
    "--frontend", type=click.Choice(list(FRONT_ENDS)), required=True, help="What to compute."
)
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    required=True,
    callback=target_callback,
    help="FILE.npz, ark:FILE, ark,t:FILE or ark,scp:FILE,INDEX.",
)
@set_option
@click.option(
    "--resample",
    type=click.IntRange(MIN_RATE, MAX_RATE),
    metavar="HZ",
    help="Work at this sample rate.  [default: each input's own]",
)
@audio_options
def command(
    arguments: tuple[str, ...],
    frontend: str,
    output: Target,
    settings: dict[str, object],
    resample: int | None,
    channel: Channel,
    rate: int | None,
    encoding: str | None,
    raw_channels: int | None,
) -> None:
    """Compute features, and save a matrix for each input.

    Inputs are as for `voxloom score`. --set takes the keys of a manifest's [frontend] table.

    \b
    Examples:
      voxloom features call.wav --frontend mfcc --set deltas=2 -o call.npz
      voxloom features calls/ --frontend kaldi-fbank --set num_mel_bins=80 -o ark:feats.ark
    """
    raw = raw_format(rate, encoding, raw_channels)
    pipelines = _Pipelines(_table(frontend, settings), resample)
    inputs = expand(arguments)
    inputs.protect(output.paths)
    with ExitStack() as stack:
        archive = stack.enter_context(open_archive(output))
        scorer = Scorer(pipelines.choose, raw, channel, Printer(None, False), archive, {}, stack)
        scorer.score_all(inputs)
    if inputs.failures:
        sys.exit(1)


def _table(kind: str, settings: Mapping[str, object]) -> dict[str, object]:
    """The `[frontend]` table, checked before any input is read."""
    own = {key.removeprefix("frontend."): value for key, value in settings.items()}
    try:
        table: dict[str, object] = tables.overridden({}, own)
        tables.checked(table, FRONT_ENDS[kind])
    except ValueError as error:
        raise click.UsageError(f"--set for {kind}: {error}") from None
    if isinstance(path := table.get("cmvn"), str):
        cmvn.read(Path(path).expanduser())  # a bad file is reported once, not for each input
    return {"type": kind, **table}


class _Pipelines:
    """The front end at each sample rate that the inputs call for."""

    def __init__(self, table: dict[str, object], rate: int | None) -> None:
        self._table, self._rate = table, rate
        self._built: dict[int, Pipeline] = {}

    def choose(self, audio: AudioFile) -> Pipeline:
        rate = self._rate or audio.rate
        if rate not in self._built:
            if not MIN_RATE <= rate <= MAX_RATE:
                raise AudioError(
                    f"{audio.name}: its rate is {rate} Hz, outside {MIN_RATE} to {MAX_RATE}"
                )
            try:
                pipeline = Pipeline.from_settings({"rates": rate, "frontend": self._table})
            except ManifestError as error:  # such as a band that this rate does not reach
                cause = str(error).removeprefix("settings: ")
                raise AudioError(f"{audio.name}: {cause}") from None
            if self._built:
                warnings.warn(
                    f"{audio.name}: features at {rate} Hz cannot be compared with the earlier "
                    f"ones at {next(iter(self._built))} Hz; --resample gives all inputs one rate",
                    stacklevel=2,
                )
            self._built[rate] = pipeline
        return self._built[rate]
