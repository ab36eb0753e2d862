"""`voxloom bench calls`: how many live telephone calls one worker holds."""

import math
import sys
from functools import partial
from pathlib import Path

import click

from voxloom.stream import Pipeline
from voxloom.stream.runtime.slots import MAX_SLOTS
from voxloom.tools.bench import trials
from voxloom.tools.bench.load import Scripts, Trial
from voxloom.tools.output.table import print_table


@click.group()
def command() -> None:
    """Measure what this machine can serve. Keep it otherwise idle.

    \b
    Example:
      voxloom bench calls --model dtln
    """


@command.command("calls")
@click.option("-m", "--model", default="silero-vad", show_default=True, metavar="NAME|FILE")
@click.option(
    "--calls",
    type=click.IntRange(1, MAX_SLOTS),
    help="[default: --share of what the network alone allows]",
)
@click.option("--share", type=click.FloatRange(0, 1, min_open=True), default=0.5, show_default=True)
@click.option("--singly", is_flag=True, help="Use `feed` and `poll`, not the array calls.")
@click.option(
    "--bound",
    type=click.FloatRange(0, min_open=True),
    metavar="MS",
    help="The 99th percentile to stay under.  [default: see above]",
)
@click.option("--seconds", type=trials.SECONDS, default=60, show_default=True, help="Of each run.")
@click.option("--runs", type=click.IntRange(0), default=3, show_default=True)
@click.option(
    "--search/--no-search", default=True, show_default=True, help="Then find the most it holds."
)
@trials.trial_seconds_option
@trials.speech_option
def calls_command(
    model: str,
    calls: int | None,
    share: float,
    singly: bool,
    bound: float | None,
    seconds: float,
    runs: int,
    search: bool,
    trial_seconds: float,
    speech: Path,
) -> None:
    """Load one worker, on one core, with real-time calls from a `Client` on another.

    Calls are 8 kHz mu-law in 20 ms packets, and start at random times. Latency runs from when the
    packet that completes a frame is due to its result, and every result is checked. A server holds
    its calls if none loses anything and the 99th percentile is under 50 ms, or under 250 ms for a
    model that takes chunks of over 80 ms. With an utterance stage, the latency is that of its
    transcripts or turns, and must be under 2 s; give --calls, since only the detector is timed
    alone. The exit status is 1 unless every run holds its calls.

    \b
    Examples:
      voxloom bench calls
      voxloom bench calls --calls 2000 --seconds 10 --runs 1 --no-search
      voxloom bench calls --model sherpa:FOLDER --speech talk.wav --share 0.6
    """
    trials.require_two_cores()
    pipeline = Pipeline.load(model)
    allowed = trials.network_alone(pipeline)
    calls = calls or min(math.ceil(allowed * share), MAX_SLOTS)

    def attempt(name: str, scripts: Scripts, calls: int) -> Trial:
        return trials.shown(name, trials.trial_of(model, scripts, calls, singly))

    def told(calls: int) -> str:
        return f"{calls:,} calls, {calls / allowed:.0%} of that"

    scripts = Scripts(pipeline, speech, seconds if runs else trial_seconds)
    bound = bound or scripts.bound
    done = [attempt("run", scripts, calls) for _ in range(runs)]
    rows = [trials.row_of(trial, f"run {number}") for number, trial in enumerate(done, 1)]
    lines = [f"The network's step alone would allow {allowed:,} calls on the worker's core."]
    if search:
        short = Scripts(pipeline, speech, trial_seconds) if runs else scripts
        if best := trials.most(partial(attempt, "search", short), calls, bound):
            rows.append(trials.row_of(best, "most"))
            lines.append(f"{told(best.calls)}, were the most under {bound:g} ms.")
    held = sum(trial.within(bound) for trial in done)
    if done:
        lines.append(f"{told(calls)}, held in {held} of {runs} runs of {seconds:g} s.")
    print_table([trials.HEADINGS, *rows], "<>")
    click.echo("\n".join(lines))
    if held < runs:
        sys.exit(1)
