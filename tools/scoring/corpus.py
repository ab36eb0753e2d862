"""What the commands that score many inputs share: planning a job, and running it."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import (
    ExitStack,
    closing,
    contextmanager,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from dataclasses import replace
from itertools import chain
from pathlib import Path

import click

from voxloom.stream import StreamError, outputs
from voxloom.stream.corpus import cluster
from voxloom.stream.corpus.entries import Begin, End, Entry, Notice
from voxloom.stream.corpus.job import AnyModel, Input, JobSettings, stream_ids
from voxloom.stream.corpus.run import Job, open_run
from voxloom.stream.resources import keep_freed_memory
from voxloom.tools.common import describe, printable, report
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.output.progress import Meter
from voxloom.tools.output.sinks import Sink, Started, Storing
from voxloom.tools.scoring import replacing
from voxloom.tools.scoring.history import History
from voxloom.tools.scoring.outputs import Outputs
from voxloom.tools.scoring.sharing import Sharing


def plan_job(
    model: AnyModel,
    settings: JobSettings,
    inputs: Sequence[Input],
    sharing: Sharing,
    where: Outputs,
) -> Job:
    """This shard's job. Scores are kept if the settings or the outputs want them."""
    return Job(
        model,
        replace(settings, scores=settings.scores or where.scores is not None),
        sharing.share(inputs),
        where.sounds,
        where.job_folder(sharing),
        sharing.resume,
        sharing.jobs,
        sharing.scheduler,
    )


def run_job(job: Job, inputs: Inputs, where: Outputs, sinks: Sequence[Sink]) -> None:
    """Give the results to the sinks and to `--scores`, and report to `inputs` those that fail."""
    keep_freed_memory()
    cluster.learn_from(job.folder)
    with closing(History(job, where)) as history:
        try:
            remaining = history.remaining()
            replacing.check(remaining, inputs, where, lambda some: _try(some, sinks))
        except outputs.ProtectedError as refusal:
            raise click.UsageError(printable(describe(refusal))) from None
        for folder in where.folders:
            Path(folder).mkdir(parents=True, exist_ok=True)
        sinks = [*sinks, *([Storing(where.scores)] if where.scores else [])]
        with suppress(_FailedError):
            _run(job, remaining, history, inputs, where, sinks)


def _run(
    whole: Job, job: Job, history: History, inputs: Inputs, where: Outputs, sinks: Sequence[Sink]
) -> None:
    meter, stopped = Meter(len(job.inputs)), job.stopped
    with ExitStack() as stack:
        stack.enter_context(_explaining(job.folder))
        stack.callback(meter.clear)
        # The run is opened first so that it ends last: its records outlive a failure to store.
        files = [*where.files, *(where.documents[x.id] for x in job.inputs if where.documents)]
        scored = stack.enter_context(open_run(job, meter.show, files))
        if not stopped:  # else its work is kept: the inputs' disk may just not be mounted
            stack.enter_context(suppress(_FailedError))
        stack.push(lambda failure, *_: None if failure else history.save())
        for sink in sinks:
            sink.open(stack, meter.clear)
        succeeded = False
        for each, entries in _in_order(whole, scored, history):
            state = each.id in job.done, each.id in history.recalled
            if error := _deliver(each, history.noting(each, entries), sinks, job, *state):
                inputs.fail(error)
            succeeded |= not error
        if inputs.failures and not succeeded:
            raise _FailedError


def _in_order(
    job: Job, scored: Iterator[tuple[Input, Entry]], history: History
) -> Iterator[tuple[Input, Iterator[Entry]]]:
    """Each input, and entries that are its own up to their first end."""
    rest = (entry for _, entry in scored)
    for each in job.inputs:
        yield each, history.recall(each) if each.id in history.recalled else rest
    for each, first in scored:  # of features that are scored as they come
        yield each, chain([first], rest)


def _try(job: Job, sinks: Sequence[Sink]) -> None:
    """Run a job for its files alone, in silence."""
    with (
        Path(os.devnull).open("w") as nowhere,
        redirect_stdout(nowhere),
        redirect_stderr(nowhere),
        warnings.catch_warnings(action="ignore"),  # or they would count as given
        ExitStack() as stack,
    ):
        scored = stack.enter_context(open_run(job, lambda _: None))
        for sink in sinks:
            sink.open(stack, lambda: None)
        for each in job.inputs:
            _deliver(each, (entry for _, entry in scored), sinks, job, each.id in job.done)


def _deliver(
    each: Input,
    entries: Iterator[Entry],
    sinks: Sequence[Sink],
    job: Job,
    done: bool,
    recalled: bool = False,
) -> str | None:
    """One input's entries, up to its end. Returns its error, if it failed."""
    begun: Sequence[Sink] = []
    with suppress(_FailedError), ExitStack() as files:
        while not isinstance(entry := next(entries), End):
            if isinstance(entry, Begin):
                begun, ids = sinks, stream_ids(each.id, entry.streams, job.settings.channel)
                for sink in sinks:
                    sink.begin(Started(each, entry.rate, ids, files, done, recalled))
            elif isinstance(entry, Notice):
                report("warning", printable(entry.text))
            else:
                for sink in sinks:
                    sink.take(entry)
        for sink in begun:
            sink.end(entry)
        if entry.error:
            raise _FailedError
    return entry.error if isinstance(entry, End) else None


@contextmanager
def _explaining(folder: Path | None) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        code = error.code if isinstance(error, StreamError) else None
        if code in ("resume", "extra"):
            raise click.UsageError(str(error)) from None
        if folder and code != "busy" and folder.exists():
            report("note", "what is done so far is kept: add --resume to go on from there")
        raise


class _FailedError(Exception):
    """Leaves older outputs as they are."""
