"""Running a command's job: checking that its files may be written, and feeding its sinks."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path

import click

from voxloom.stream import StreamError, outputs
from voxloom.stream.corpus import pools
from voxloom.stream.corpus.job import Input
from voxloom.stream.corpus.run import Job, open_run
from voxloom.stream.resources import keep_freed_memory
from voxloom.stream.texts import printable
from voxloom.tools.common import describe, report
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.output.progress import Meter
from voxloom.tools.output.sinks import Sink, Storing, deliver
from voxloom.tools.scoring.history import History
from voxloom.tools.scoring.outputs import Outputs


def run_job(job: Job, inputs: Inputs, where: Outputs, sinks: Sequence[Sink]) -> None:
    """Give the results to the sinks and to `--scores`, and report to `inputs` those that fail."""
    keep_freed_memory()
    pools.learn_from(job.folder)
    with closing(History(job, where)) as history:
        try:
            job = history.remaining()
            _check_replacing(job, inputs, where, sinks)
        except outputs.ProtectedError as refusal:
            raise click.UsageError(printable(describe(refusal))) from None
        for folder in where.folders:
            Path(folder).mkdir(parents=True, exist_ok=True)
        sinks = [*sinks, Storing(where.scores)] if where.scores else sinks
        _run(job, history, inputs, where, sinks)


def _run(job: Job, history: History, inputs: Inputs, where: Outputs, sinks: Sequence[Sink]) -> None:
    meter, stopped, succeeded = Meter(len(job.inputs)), job.stopped, False
    paths = [*where.files, *(where.documents[x.id] for x in job.inputs if where.documents)]
    # The run ends after the files, so that its records outlive a failure to store them.
    with ExitStack() as run, ExitStack() as files:
        run.enter_context(_explaining(job.folder))
        run.callback(meter.line.clear)
        scored = run.enter_context(open_run(job, meter.show, paths))
        for sink in sinks:
            sink.open(files)
        for each, entries in history.merged(scored):
            if error := deliver(job, each, entries, sinks, recalled=each.id in history.recalled):
                inputs.fail(error)
            succeeded |= not error
        if succeeded or not inputs.failures:
            files.close()
            history.save()
        else:
            outputs.discard(files)
            if stopped:  # Its work is kept, since the inputs' disk may just not be mounted.
                outputs.discard(run)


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


def _check_replacing(job: Job, inputs: Inputs, where: Outputs, sinks: Sequence[Sink]) -> None:
    """Raise ProtectedError now if a file may not be replaced, so that all stays as it was.

    A file that Voxloom does not know may hold the very bytes that it would write. So the inputs of
    such files are first run on trial.
    """
    rule = outputs.rule()
    clips = where.clips.existing(job.clips, job.settings.channel) if where.clips else {}
    inputs.claim([], [path for paths in clips.values() for path in paths if path.is_symlink()])

    def any_unknown(paths: Sequence[Path], live: bool = False) -> bool:
        unknown = [path for path in paths if not rule.allows(path)]
        for path in unknown:
            if live or rule.wrote(path):
                raise rule.refusal(path)
        return bool(unknown)

    def needs_trial(each: Input) -> bool:
        unknown = any_unknown(where.of(each.id), each.live)
        return unknown or not all(map(rule.allows, clips.get(each.id, ())))

    doubtful = [each for each in job.inputs if each.id not in job.done and needs_trial(each)]
    whole = any_unknown([path for path in where.files if path not in where.edited])
    # The first input most often settles it.
    for some in filter(None, [job.inputs] if whole else [doubtful[:1], doubtful[1:]]):
        _trial(replace(job, inputs=some, folder=None, resume=False), sinks)


def _trial(job: Job, sinks: Sequence[Sink]) -> None:
    """Run a job in silence, only to compare its files with those that are there."""
    if len(job.inputs) > 1:  # This shows no progress, and may take as long as the job.
        why = "some outputs exist, and Voxloom has no record of writing them"
        report("note", f"{why}: it compares them first, which --overwrite skips")
    with (
        outputs.following(replace(outputs.rule(), trial=True)),
        Path(os.devnull).open("w", encoding="utf-8") as nowhere,
        redirect_stdout(nowhere),
        redirect_stderr(nowhere),
        warnings.catch_warnings(action="ignore"),  # or they would count as given
        open_run(job, lambda _: None) as scored,
        ExitStack() as files,
    ):
        for sink in sinks:
            sink.open(files)
        for each, entries in scored:
            deliver(job, each, entries, sinks)
