"""Running a job: sharing out its inputs, and giving their entries back in order."""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path

from voxloom.engine import ModelError
from voxloom.stream import outputs
from voxloom.stream.corpus import cluster, entries, tasks
from voxloom.stream.corpus.entries import End, Entry
from voxloom.stream.corpus.features import FeatureScorer
from voxloom.stream.corpus.job import AnyModel, Cutting, Input, Item, JobSettings, identity, stamp
from voxloom.stream.corpus.journal import Journal, open_journal, stopped_journal
from voxloom.stream.corpus.matrices import Place
from voxloom.stream.corpus.pools import Inline, Pool, Processes
from voxloom.stream.corpus.reading import SLOTS, checksum
from voxloom.stream.corpus.scratch import scratch_folder
from voxloom.stream.errors import warn
from voxloom.stream.resources import cores

# Work is weighed in bytes of uncompressed audio.
_PER_FILE = 1 << 15
_PER_SECOND = 32_000
_COMPRESSION = {".flac": 2} | dict.fromkeys(
    (".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".wma", ".amr", ".spx"), 8
)
_WORTH_A_PROCESS = 1 << 25  # A process takes most of a second to start.
_MAX_TASK = 1024  # inputs
_TICK = 0.05  # seconds between looks at the workers


@dataclass(frozen=True)
class Job:
    model: AnyModel
    settings: JobSettings
    inputs: Sequence[Input]
    sounds: Mapping[str, Path] = field(default_factory=dict)  # by id: where its audio goes
    folder: Path | None = None  # for records that can be resumed; None: a temporary one
    resume: bool = False
    jobs: int | None = None  # processes; None: as many as are of use
    scheduler: str | None = None
    cutting: Cutting | None = None
    clips: Mapping[str, Path] = field(default_factory=dict)  # by id: how their paths begin
    drawn: bool = False  # whether a picture needs the scores, even if they are not to be saved
    passing: Iterable[Input] = ()  # features to score in this process as they come, with no folder
    bits: str | None = None  # as in `Item`, like the next
    mono: bool = False
    done: Set[str] = frozenset()  # the ids that an earlier run did, and that have not changed

    def scoring(self) -> tasks.Scoring:
        return tasks.scoring(self.model, self._wanted, self.cutting)

    def brief(self, folder: Path, ledger: Path) -> tasks.Brief:
        return tasks.brief(folder, self.model, self._wanted, self.cutting, ledger)

    def checksum(self, each: Input) -> int | None:
        return checksum(replace(_item(self, each), audio=None), self.settings)

    @property
    def _wanted(self) -> JobSettings:
        return replace(self.settings, scores=self.settings.scores or self.drawn)

    @property
    def stopped(self) -> bool:
        """Whether an earlier run has left its folder. Ask before this one is opened."""
        return self.folder is not None and self.folder.exists()


@dataclass(frozen=True)
class Progress:
    inputs: int  # that are done
    seconds: float  # of audio, in this run
    share: float | None  # of the whole job's work


Watcher = Callable[[Progress], None]


@contextmanager
def open_run(
    job: Job, watch: Watcher, files: Sequence[Path] = ()
) -> Iterator[Iterator[tuple[Input, Entry]]]:
    """Every input's entries, input by input. Write `files` from them inside the block."""
    if job.scheduler:
        cluster.require()
    sounds = [job.sounds[each.id] for each in job.inputs if each.id in job.sounds]
    stopped = job.stopped
    with ExitStack() as stack:
        if len(job.inputs) <= 1 and not job.scheduler and not stopped:
            if job.resume:
                outputs.clean_up([*files, *sounds])
            coming = (pair for each in job.inputs for pair in _directly(job, each, watch))
            yield stack.enter_context(closing(_in_passing(job, files) if job.passing else coming))
            return
        if job.folder:
            opened = open_journal(job.folder, made_with(job), job.resume)
        else:
            scratch = stack.enter_context(scratch_folder(shared=bool(job.scheduler)))
            opened = open_journal(scratch / "job", None, False)
        journal = stack.enter_context(opened)
        if stopped:
            outputs.clean_up(files)
        stack.callback(outputs.clean_up, sounds)  # once the workers have been stopped
        yield _Run(job, journal, watch, stack).entries()


def stopped_work(job: Job) -> dict[str, End]:
    """By id, the ends of the inputs that a stopped run did, and that have not changed since."""
    journal = job.folder and stopped_journal(job.folder, made_with(job))
    if not journal:
        return {}
    found = ((x.id, journal.peek(journal.key(*facts(job, x)))) for x in job.inputs if not x.live)
    return {id: end for id, record in found for end in record if isinstance(end, End)}


def facts(job: Job, each: Input) -> list[object]:
    """What an input's results rest on, besides what the job is made with."""
    item = _item(job, each, key="unknown")
    # Only those that are set, so that a whole file has the key that older job folders gave it.
    drawn = "drawn" if job.drawn and not job.settings.scores else None
    own = each.span, each.track, each.command, item.clips, drawn, job.bits, job.mono or None
    stamps = [(x, stamp(x.path)) for x in each.matrices if isinstance(x, Place)]
    parts = [part for part in own if part is not None]
    return [each.id, item.name, item.path, stamp(item.path), item.audio, *parts, *stamps]


def made_with(job: Job) -> dict[str, object]:
    from importlib.metadata import version

    return {
        "version of Voxloom": version("voxloom"),
        "model or its settings": identity(job.model),
        "options": asdict(job.settings),
        "way of cutting": job.cutting and asdict(job.cutting),
    }


def _item(job: Job, each: Input, key: str = "", weight: int = 0) -> Item:
    places = job.sounds.get(each.id), job.clips.get(each.id)
    audio, clips = (str(place.absolute()) if place else None for place in places)
    path = "-" if each.source == "-" else os.path.join(os.getcwd(), each.source)  # noqa: PTH109, PTH118
    live = not key and each.live
    parts = each.span, each.track, each.command
    writing = job.bits, job.mono, each.id in job.done
    return Item(each.name, path, audio, live, key, weight, *parts, clips, each.matrices, *writing)


def _directly(job: Job, each: Input, watch: Watcher) -> Iterator[tuple[Input, Entry]]:
    """One input in this process, with each entry as soon as it is known."""
    scorer = job.scoring()
    with closing(scorer.run([_item(job, each, weight=1)])) as rounds:
        for news in rounds:
            yield from ((each, entry) for _, entry in news)
            share, seconds = scorer.under_way()
            if seconds and len(job.inputs) == 1:
                watch(Progress(0, seconds, share or None))


def _in_passing(job: Job, files: Sequence[Path]) -> Generator[tuple[Input, Entry]]:
    """Scores wait for their turn beside the output: the temporary folder may be held in memory."""
    scorer = job.scoring()
    assert isinstance(scorer, FeatureScorer)
    folders = [str(path.resolve().parent) for path in files if not outputs.is_special(path)]
    rounds = scorer.run(Item(each.id, "", matrices=each.matrices) for each in job.passing)
    with closing(tasks.recorded(rounds, min(folders, default=None))) as records:
        for item, _, record in chain.from_iterable(records):
            each = Input(item.name, item.name)
            yield from ((each, entry) for entry in entries.read(record))


class _Run:
    def __init__(self, job: Job, journal: Journal, watch: Watcher, stack: ExitStack) -> None:
        self._job, self._journal, self._watch = job, journal, watch
        self._keys: list[str] = []  # empty for a live input
        self._waiting = deque[tuple[int, int]]()  # numbers of inputs, and their weights
        self._again = deque[list[Item]]()  # tasks whose worker died
        self._suspects: set[str] = set()
        self._fatal: dict[str, str] = {}  # errors by key
        self._running = self._head = 0
        self._looked = 0.0
        self._whole = 0  # the weight of every file, done before or not
        for number, each in enumerate(job.inputs):
            key, weight = ("", 0) if each.live else self._assess(each)
            self._keys.append(key)
            self._whole += weight
            if key and key not in journal:
                self._waiting.append((number, weight))
        self._left = self._weight = sum(weight for _, weight in self._waiting)
        self._skipped = len(job.inputs) - len(self._waiting)
        self._pool = stack.enter_context(closing(self._choose_pool(stack)))

    def entries(self) -> Iterator[tuple[Input, Entry]]:
        for self._head, (each, key) in enumerate(zip(self._job.inputs, self._keys, strict=True)):  # noqa: B020
            if time.monotonic() > self._looked + _TICK:
                self._tend(0)
            if not key:
                yield from _directly(self._job, each, self._watch)
                continue
            while key not in self._journal and key not in self._fatal:
                self._tend(_TICK)
            if key in self._fatal:
                yield each, End(0.0, self._fatal[key])
            else:
                yield from ((each, entry) for entry in self._journal.take(key))

    def _assess(self, each: Input) -> tuple[str, int]:
        """An input's key, which no record of a changed file has, and its weight."""
        item = _item(self._job, each, key="unknown")
        key, status = self._journal.key(*facts(self._job, each)), stamp(item.path)
        changed = each.command and not item.done  # as only running it could show
        self._journal.forget_unless(key, lambda found: None if changed else tasks.mark(item, found))
        places = [matrix for matrix in each.matrices if isinstance(matrix, Place)]
        if places:  # A list does not give their sizes.
            return key, _PER_FILE + (2 * places[0].size or 5 * _PER_SECOND)
        if each.span and each.span.end is not None:
            return key, _PER_FILE + round((each.span.end - each.span.start) * _PER_SECOND)
        factor = _COMPRESSION.get(Path(each.source).suffix.lower(), 1)
        return key, _PER_FILE + (status[0] * factor if status else 0)

    def _choose_pool(self, stack: ExitStack) -> Pool:
        job, folder = self._job, self._journal.folder
        if job.scheduler and self._waiting:
            ledger = cluster.lend_ledger(folder, [*job.sounds.values(), *job.clips.values()])
            stack.callback(cluster.learn_from, folder)
            return cluster.Cluster(job.brief(folder, ledger), job.scheduler)
        size = min(job.jobs or min(cores(), self._weight // _WORTH_A_PROCESS), len(self._waiting))
        if size > 1:
            try:
                return Processes(job.brief(folder, outputs.rule().ledger.path), size)
            except ModelError as error:
                warn(f"one core is used, since the model cannot be sent to others: {error}")
        return Inline(job.scoring(), folder)

    def _tend(self, seconds: float) -> None:
        """Keep the pool busy, and learn what it has done."""
        size = self._pool.size
        while self._running < size and (items := self._next_task(size)):
            self._pool.start(items)
            self._running += 1
        ended = self._pool.wait(seconds)
        self._journal.refresh()
        for items, pack in ended:
            self._running -= 1
            if pack:
                self._journal.close(pack)
            if undone := [item for item in items if item.key not in self._journal]:
                self._retry(undone)
        weight, heard = self._journal.progress()
        share = 1 - max(self._weight - weight, 0) / self._whole if self._whole else None
        self._watch(Progress(self._skipped + self._journal.count, heard, share))
        self._looked = time.monotonic()

    def _next_task(self, size: int) -> list[Item]:
        """Tasks shrink, so that the workers end together, but not below what fills the slots."""
        if self._again:
            return self._again.popleft()
        # Records wait on disk for their turn, so the workers may not run far ahead.
        if not self._waiting or self._waiting[0][0] > self._head + 4 * size * _MAX_TASK:
            return []
        wanted, most = self._left / (2 * size - 1), self._weight / size
        items, total = list[Item](), 0
        while self._waiting and len(items) < _MAX_TASK and total < most:
            if total >= wanted and len(items) >= SLOTS:
                break
            number, weight = self._waiting.popleft()
            items.append(_item(self._job, self._job.inputs[number], self._keys[number], weight))
            total += weight
        self._left -= total
        return items

    def _retry(self, items: list[Item]) -> None:
        """A file may be what kills a worker, so halve the task until that file is alone."""
        if len(items) > 1:
            self._again.extendleft([items[len(items) // 2 :], items[: len(items) // 2]])
        elif items[0].key in self._suspects:
            self._fatal[items[0].key] = f"{items[0].name}: the process that read it died, twice"
        else:
            self._suspects.add(items[0].key)
            self._again.appendleft(items)
