"""`voxloom features`: run a front end alone."""

import sys
from collections.abc import Mapping
from pathlib import Path

import click

from voxloom.engine.storage import expanded
from voxloom.stream import validation
from voxloom.stream.audio.resample import MAX_RATE, MIN_RATE
from voxloom.stream.corpus.job import FrontEnds, JobSettings
from voxloom.stream.errors import warn
from voxloom.stream.frontends import FRONT_ENDS, cmvn
from voxloom.tools.options.audio import Reading, audio_options
from voxloom.tools.options.headings import JOBS, READING, GroupedCommand
from voxloom.tools.options.overwrite import overwrite_option
from voxloom.tools.options.settings import set_option
from voxloom.tools.output.archives import Target, parse_target
from voxloom.tools.output.sinks import Sink, Started
from voxloom.tools.scoring.corpus import run_job
from voxloom.tools.scoring.outputs import Outputs
from voxloom.tools.scoring.sharing import Sharing, sharing_options


@click.command(cls=GroupedCommand, headings=[READING, JOBS])
@click.argument("arguments", metavar="INPUT...", nargs=-1, required=True)
@click.option(
    "--frontend", type=click.Choice(list(FRONT_ENDS)), required=True, help="What to compute."
)
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    required=True,
    type=parse_target,
    help="FILE.npz, ark:FILE, ark,t:FILE or ark,scp:FILE,INDEX.",
)
@overwrite_option
@set_option
@click.option(
    "--resample",
    type=click.IntRange(MIN_RATE, MAX_RATE),
    metavar="HZ",
    help="Work at this sample rate.  [default: each input's own]",
)
@audio_options
@sharing_options
def command(
    arguments: tuple[str, ...],
    frontend: str,
    output: Target,
    settings: dict[str, object],
    resample: int | None,
    reading: Reading,
    sharing: Sharing,
) -> None:
    """Compute features, and save a matrix for each input.

    Inputs are as for `voxloom score`. --set takes the keys of a manifest's [frontend] table.

    \b
    Examples:
      voxloom features call.wav --frontend mfcc --set deltas=2 -o call.npz
      voxloom features calls/ --frontend kaldi-fbank --set num_mel_bins=80 -o ark:feats.ark
    """
    model = FrontEnds(_table(frontend, settings), resample, str(Path.cwd()))
    where, inputs = Outputs(sharing, output), reading.inputs(arguments)
    inputs.lists += [model.cmvn] if model.cmvn else []
    where.plan(inputs)
    job = where.job(model, JobSettings(reading.raw, reading.channel), inputs.found)
    run_job(job, inputs, where, [] if resample else [_OneRate()])
    if inputs.failures:
        sys.exit(1)


class _OneRate(Sink):
    """Warns of each new sample rate."""

    def __init__(self) -> None:
        self._rates: list[int] = []

    def begin(self, started: Started) -> None:
        if started.rate not in self._rates:
            self._rates.append(started.rate)
            if len(self._rates) > 1:
                warn(
                    f"{started.input.name}: features at {started.rate} Hz cannot be compared with "
                    f"the earlier ones at {self._rates[0]} Hz; --resample gives all inputs one rate"
                )


def _table(kind: str, settings: Mapping[str, object]) -> dict[str, object]:
    """Make the `[frontend]` table, and check it before any input is read."""
    own = {key.removeprefix("frontend."): value for key, value in settings.items()}
    try:
        table: dict[str, object] = validation.overridden({}, own)
        validation.checked(table, FRONT_ENDS[kind])
    except ValueError as error:
        raise click.UsageError(f"--set for {kind}: {error}") from None
    if isinstance(path := table.get("cmvn"), str):
        cmvn.read(expanded(path))  # a bad file is reported once, not for each input
    return {"type": kind, **table}
