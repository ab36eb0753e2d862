"""What `score` and `features` share: running a job, and storing and printing what it gives."""

import hashlib
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Self

import click

from voxloom.stream import StreamError, outputs
from voxloom.stream.audio.files import RawFormat
from voxloom.stream.corpus.entries import Begin, End, Entry, Notice, Piece
from voxloom.stream.corpus.job import Channel, FrontEnds, Input, Model, Settings, stamp, stream_ids
from voxloom.stream.corpus.journal import SETTINGS
from voxloom.stream.corpus.run import Job, open_run
from voxloom.stream.resources import keep_freed_memory
from voxloom.tools.common import options, printable, report
from voxloom.tools.inputs.recordings import Inputs, Skip
from voxloom.tools.output import recordings
from voxloom.tools.output.archives import Archive, Matrix, Target, open_archive
from voxloom.tools.output.events import Printer
from voxloom.tools.output.progress import Meter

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


sharing_options = options(
    click.option(
        "-j",
        "--jobs",
        type=click.IntRange(1, MAX_JOBS),
        metavar="N",
        help="Processes to work in.  [default: one a core, for a job that is worth it]",
    ),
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

    def share(self, found: list[Input]) -> list[Input]:
        """Shards are consecutive, so their outputs join up as the whole job's."""
        part, parts = self.shard or (1, 1)
        return found[len(found) * (part - 1) // parts : len(found) * part // parts]


@dataclass
class Outputs:
    """Where the results go."""

    events: Path | None = None  # None is standard output
    scores: Target | None = None
    audio: str | None = None
    sounds: dict[str, Path] = field(default_factory=dict)

    @property
    def files(self) -> list[Path]:
        """Those that the whole job has one of."""
        return [*filter(None, [self.events]), *(self.scores.paths if self.scores else [])]

    @property
    def replaces(self) -> bool:
        """Whether any of them is there already."""
        return any(path.is_file() for path in (*self.files, *self.sounds.values()))

    def check(self, inputs: Inputs, sharing: Sharing) -> None:
        """Refuse a wrong call, before any work is done."""
        self.sounds = {} if self.audio is None else recordings.plan(self.audio, inputs)
        inputs.protect([*self.files, *self.sounds.values()])
        if sharing.resume and not self.audio and not self.job_folder(sharing):
            raise click.UsageError("--resume needs a file to write, such as --output events.jsonl")

    def made_before(self, sharing: Sharing) -> Skip | None:
        """Tells the audio of a stopped run, which an input folder may hold but is no input."""
        folder = self.job_folder(sharing)
        begun = stamp(folder / SETTINGS) if folder and sharing.resume else None
        if not begun or not self.audio:
            return None
        audio = Path(os.path.realpath(self.audio))

        def made(searched: Path, file: Path) -> bool:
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
        if self.audio and recordings.is_folder(self.audio):  # which shards may share
            return Path(self.audio, ".{}-of-{}.voxloom-job".format(*sharing.shard or (1, 1)))
        return None


def score_audio(
    model: Model,
    inputs: Inputs,
    raw: RawFormat | None,
    channel: Channel,
    sharing: Sharing,
    where: Outputs,
    printer: Callable[[BinaryIO | None], Printer],
) -> None:
    """Score the inputs, and report to `inputs` those that fail."""
    chosen, folder = sharing.share(inputs.found), where.job_folder(sharing)
    settings = Settings(raw, channel, scores=where.scores is not None)
    job = Job(
        model,
        settings,
        chosen,
        where.sounds,
        folder,
        sharing.resume,
        sharing.jobs,
        sharing.scheduler,
    )
    if folder and where.audio and folder.parent == Path(where.audio):
        folder.parent.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    meter = Meter(len(chosen))
    stopped = job.stopped
    with suppress(_AllFailedError), ExitStack() as stack:
        stack.enter_context(_explaining(folder))
        stack.callback(meter.clear)
        # The run is opened first so that it ends last: its records outlive a failure to store.
        entries = stack.enter_context(open_run(job, meter.show, where.files))
        if not stopped:  # else its work is kept: the inputs' disk may just not be mounted
            stack.enter_context(suppress(_AllFailedError))
        events = stack.enter_context(outputs.open_output(where.events)) if where.events else None
        archive = None
        if where.scores:  # a shard with no inputs has its file too
            archive = stack.enter_context(open_archive(where.scores, even_empty=True))
        writer = _Writer(job, inputs, printer(events), archive, meter)
        stack.push(writer.matrices)
        for each, entry in entries:
            writer.take(each, entry)
        if inputs.failures and not writer.succeeded:
            raise _AllFailedError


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


class _AllFailedError(Exception):
    """Leaves older outputs as they are."""


class _Writer:
    """Takes one input's entries after another. Only those read to the end reach the archive."""

    def __init__(
        self, job: Job, inputs: Inputs, printer: Printer, archive: Archive | None, meter: Meter
    ) -> None:
        self._job, self._inputs, self._printer = job, inputs, printer
        self._archive, self._meter = archive, meter
        self.matrices, self.succeeded = ExitStack(), False
        self._ids: list[str] = []
        self._open: list[Matrix] = []
        self._rates: list[int] = []

    def take(self, each: Input, entry: Entry) -> None:
        match entry:
            case Begin():
                self._begin(each, entry)
            case Piece(stream, events, scores):
                for event in events:
                    self._make_room()
                    self._printer.event(self._ids[stream], event)
                if scores is not None:
                    self._open[stream].append(scores)
            case Notice(text):
                report("warning", printable(text))
            case End():
                self._end(entry)

    def _begin(self, each: Input, begin: Begin) -> None:
        self._ids = stream_ids(each.id, begin.streams, self._job.settings.channel)
        if self._archive:  # they are stored as the stack unwinds, the last first
            matrices = (self._archive.matrix(id) for id in self._ids[::-1])
            self._open = list(map(self.matrices.enter_context, matrices))[::-1]
        model = self._job.model
        if isinstance(model, FrontEnds) and not model.rate and begin.rate not in self._rates:
            if self._rates:
                warnings.warn(
                    f"{begin.name}: features at {begin.rate} Hz cannot be compared with the "
                    f"earlier ones at {self._rates[0]} Hz; --resample gives all inputs one rate",
                    stacklevel=2,
                )
            self._rates.append(begin.rate)
        self._make_room()
        self._printer.begin(begin.name, self._ids)

    def _end(self, end: End) -> None:
        if self._ids:
            self._make_room()
            self._printer.end(end.seconds, whole=not end.error)
        for matrix in self._open:
            matrix.discarded = bool(end.error)
        self.matrices.close()
        self._ids, self._open = [], []
        self.succeeded |= not end.error
        if end.error:
            self._inputs.fail(end.error)

    def _make_room(self) -> None:
        if self._printer.on_terminal:
            self._meter.clear()
