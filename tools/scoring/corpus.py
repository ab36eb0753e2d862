"""What the commands that score many inputs share: planning a job, and running it."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import click

from voxloom.stream import StreamError, outputs
from voxloom.stream.corpus.entries import Begin, End, Entry, Notice
from voxloom.stream.corpus.job import AnyModel, Channel, Input, Settings, stamp, stream_ids
from voxloom.stream.corpus.journal import SETTINGS
from voxloom.stream.corpus.run import Job, open_run
from voxloom.stream.resources import keep_freed_memory
from voxloom.tools.common import options, printable, report
from voxloom.tools.inputs.recordings import Inputs, Skip
from voxloom.tools.output import recordings
from voxloom.tools.output.archives import Target
from voxloom.tools.output.clips import ClipFolder
from voxloom.tools.output.progress import Meter
from voxloom.tools.output.sinks import Sink, Started, Storing

MAX_JOBS = 1024


def _parse_shard(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter("give I/N, where I counts from 1 to N, as in 3/20")
    return int(match[1]), int(match[2])


jobs_option = click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, MAX_JOBS),
    metavar="N",
    help="Processes to work in.  [default: one a core, for a job that is worth it]",
)
sharing_options = options(
    jobs_option,
    click.option("--resume", is_flag=True, help="Keep what a stopped run of this command did."),
    click.option(
        "--shard",
        metavar="I/N",
        callback=_parse_shard,
        help="Do only part I of N of the inputs, counted from 1.",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Work on this Dask cluster."),
)


@dataclass(frozen=True)
class Sharing:
    """The values of `sharing_options`."""

    jobs: int | None
    resume: bool
    shard: tuple[int, int] | None
    scheduler: str | None

    @classmethod
    def take(cls, values: dict[str, Any]) -> Self:
        sharing = cls(*(values.pop(name) for name in ("jobs", "resume", "shard", "scheduler")))
        if sharing.jobs and sharing.scheduler:
            raise click.UsageError("--jobs is for this machine: a cluster has its own workers")
        return sharing

    def share(self, found: Sequence[Input]) -> Sequence[Input]:
        """Shards are consecutive, so their outputs join up as the whole job's."""
        part, parts = self.shard or (1, 1)
        return found[len(found) * (part - 1) // parts : len(found) * part // parts]


@dataclass
class Outputs:
    """Where the results go."""

    events: Path | None = None  # None is standard output, unless there is a `folder`
    scores: Target | None = None
    audio: str | None = None
    folder: str | None = None  # for a file of events for each input
    clips: ClipFolder | None = None
    sounds: dict[str, Path] = field(default_factory=dict)  # by id, as is the next
    documents: dict[str, Path] = field(default_factory=dict)

    @property
    def files(self) -> list[Path]:
        """Those that the whole job has one of."""
        scores = self.scores.paths if self.scores else []
        index = [self.clips.index] if self.clips else []
        return [*filter(None, [self.events]), *scores, *index]

    @property
    def paths(self) -> list[Path]:
        return [*self.files, *self.sounds.values(), *self.documents.values()]

    def check(self, inputs: Inputs, sharing: Sharing, suffix: str = "") -> None:
        """Refuse a wrong call, before any work is done."""
        self.sounds = {} if self.audio is None else recordings.plan(self.audio, inputs)
        self.documents = recordings.in_folder(self.folder, inputs, suffix) if self.folder else {}
        inputs.protect(self.paths)
        if taken := [folder for folder in self._folders if Path(folder).is_file()]:
            raise click.UsageError(f"{printable(str(taken[0]))} is a file, but a folder is needed")
        if sharing.resume and not self.audio and not self.job_folder(sharing):
            raise click.UsageError("--resume needs a file to write, such as --output events.jsonl")

    def made_before(self, sharing: Sharing) -> Skip:
        """Tells clips, and the audio of a stopped run, which an input folder may hold."""
        folder = self.job_folder(sharing)
        begun = stamp(folder / SETTINGS) if folder and sharing.resume else None

        def made(searched: Path, file: Path) -> bool:
            if self.clips and self.clips.holds(file):
                return searched.resolve() in self.clips.path.resolve().parents
            if not begun or not self.audio:
                return False
            audio = Path(os.path.realpath(self.audio))
            new = (status := stamp(file)) is not None and status[1] >= begun[1]
            return new and audio in file.resolve().parents and searched.resolve() in audio.parents

        return made

    def job_folder(self, sharing: Sharing) -> Path | None:
        """Beside the first output, and named after it, so that the same command finds it again."""
        if files := [path for path in self.files if not outputs.is_special(path)]:
            real = Path(os.path.realpath(files[0]))
            name = os.fsencode(real.name)
            short = real.name if len(name) < 200 else hashlib.sha256(name).hexdigest()
            return real.with_name(f".{short}.voxloom-job")
        if self._folders:  # which shards may share
            return Path(self._folders[0], ".{}-of-{}.voxloom-job".format(*sharing.shard or (1, 1)))
        return None

    def make_folders(self) -> None:
        for folder in self._folders:
            Path(folder).mkdir(parents=True, exist_ok=True)

    @property
    def _folders(self) -> list[str | Path]:
        audio = self.audio if self.audio and recordings.is_folder(self.audio) else None
        return [*filter(None, [audio, self.folder, self.clips.path if self.clips else None])]


def plan_job(
    model: AnyModel, settings: Settings, inputs: Sequence[Input], sharing: Sharing, where: Outputs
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
    where.make_folders()
    keep_freed_memory()
    meter = Meter(len(job.inputs))
    stopped = job.stopped
    with suppress(_FailedError), ExitStack() as stack:
        stack.enter_context(_explaining(job.folder))
        stack.callback(meter.clear)
        # The run is opened first so that it ends last: its records outlive a failure to store.
        files = [*where.files, *(where.documents[x.id] for x in job.inputs if where.documents)]
        entries = stack.enter_context(open_run(job, meter.show, files))
        if not stopped:  # else its work is kept: the inputs' disk may just not be mounted
            stack.enter_context(suppress(_FailedError))
        sinks = [*sinks, *([Storing(where.scores)] if where.scores else [])]
        for sink in sinks:
            sink.open(stack, meter.clear)
        succeeded = False
        for each, first in entries:
            rest = (entry for _, entry in entries)
            if error := _deliver(each, chain([first], rest), sinks, job.settings.channel):
                inputs.fail(error)
            succeeded |= not error
        if inputs.failures and not succeeded:
            raise _FailedError


def _deliver(
    each: Input, entries: Iterator[Entry], sinks: Sequence[Sink], channel: Channel
) -> str | None:
    """One input's entries, up to its end. Returns its error, if it failed."""
    begun: Sequence[Sink] = []
    with suppress(_FailedError), ExitStack() as files:
        while not isinstance(entry := next(entries), End):
            if isinstance(entry, Begin):
                begun, ids = sinks, stream_ids(each.id, entry.streams, channel)
                for sink in sinks:
                    sink.begin(Started(each, entry.rate, ids, files))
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
