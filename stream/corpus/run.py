"""Running a job: sharing out its inputs, and giving their entries back in order."""

import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from voxloom.engine import ModelError
from voxloom.stream import outputs
from voxloom.stream.corpus import entries, pools, tasks
from voxloom.stream.corpus.entries import End, Entry
from voxloom.stream.corpus.features import FeatureScorer
from voxloom.stream.corpus.job import AnyModel, Cutting, Input, Item, JobSettings, identity, stamp
from voxloom.stream.corpus.journal import Journal, open_journal, stopped_journal
from voxloom.stream.corpus.matrices import Place
from voxloom.stream.corpus.reading import SLOTS
from voxloom.stream.corpus.scorer import RoundEntries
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
_TICK = 0.05  # seconds between polls of the workers

ScoredInput = tuple[Input, Iterable[Entry]]  # Read the entries before the next input's.


@dataclass(frozen=True)
class Job:
    model: AnyModel
    settings: JobSettings
    inputs: Sequence[Input]
    sounds: Mapping[str, Path] = field(default_factory=dict)  # by id: where its audio goes
    clips: Mapping[str, Path] = field(default_factory=dict)  # by id: how their paths begin
    folder: Path | None = None  # for records that can be resumed; None: a temporary one
    resume: bool = False
    jobs: int | None = None  # processes; None: as many as are of use
    scheduler: str | None = None
    cutting: Cutting | None = None
    bits: str | None = None  # of the samples that are written; None keeps each input's
    shortened: Mapping[str, Path] = field(default_factory=dict)  # by id: its audio without silences
    mono: bool = False  # whether the audio that is written is that of the mix
    drawn: bool = False  # whether a picture needs the scores, even if they are not to be saved
    streamed: Iterable[Input] = ()  # features to score in this process as they come, with no folder
    done: Set[str] = frozenset()  # the ids that an earlier run did, and that have not changed

    @property
    def stopped(self) -> bool:
        """Whether an earlier run has left its folder. Ask before this one is opened."""
        return self.folder is not None and self.folder.exists()

    def item(self, each: Input, **more: Any) -> Item:
        places = (own.get(each.id) for own in (self.sounds, self.clips, self.shortened))
        audio, clips, shortened = (str(place.absolute()) if place else None for place in places)
        more |= {"shortened": shortened, "spooled": bool(self.cutting and self.cutting.cleaned)}
        writing = {"bits": self.bits, "mono": self.mono, "done": each.id in self.done}
        return each.item(audio=audio, clips=clips, **writing, **more)

    def scorer(self) -> tasks.AnyScorer:
        return tasks.scorer_for(self.model, self._wanted, self.cutting, self.jobs or cores())

    def spec(self, folder: Path, ledger: Path) -> tasks.JobSpec:
        model, rule = tasks.share_model(self.model, folder), outputs.rule().as_json(ledger)
        return tasks.JobSpec(str(folder), model, self._wanted, self.cutting, rule)

    def made_with(self) -> dict[str, object]:
        """Describe what all its results depend on. The keys are stored, and shown in messages."""
        from importlib.metadata import version

        return {
            "version of Voxloom": version("voxloom"),
            "model or its settings": identity(self.model),
            "options": asdict(self.settings),
            "way of cutting": self.cutting and self.cutting.described(),
        }

    def facts(self, each: Input) -> list[object]:
        """List what else an input's results depend on. Stored keys are digests of this list."""
        item = self.item(each)
        drawn = "drawn" if self.drawn and not self.settings.scores else None
        own = each.span, each.track, each.command, item.clips, drawn, self.bits, self.mono or None
        stamps = [(x, stamp(x.path)) for x in each.matrices if isinstance(x, Place)]
        far_end = each.far_end and (*each.far_end, each.far_end.path and stamp(each.far_end.path))
        parts = [part for part in (*own, item.shortened, far_end) if part is not None]
        return [each.id, item.name, item.path, stamp(item.path), item.audio, *parts, *stamps]

    def stopped_work(self) -> dict[str, End]:
        """Return, by id, the `End` of each unchanged input that a stopped run has done."""
        if not (journal := self.folder and stopped_journal(self.folder, self.made_with())):
            return {}
        keys = ((each.id, journal.key(*self.facts(each))) for each in self.inputs if not each.live)
        return {id: end for id, key in keys for end in journal.peek(key) if isinstance(end, End)}

    @property
    def _wanted(self) -> JobSettings:
        return replace(self.settings, scores=self.settings.scores or self.drawn)


@dataclass(frozen=True)
class Progress:
    inputs: int  # that are done
    seconds: float  # of audio, in this run
    share: float | None  # of the whole job's work


Watcher = Callable[[Progress], None]


@contextmanager
def open_run(
    job: Job, watch: Watcher, files: Sequence[Path] = ()
) -> Iterator[Iterator[ScoredInput]]:
    """Give each input with its entries, in order. Write `files` from them inside the block."""
    if job.scheduler:
        pools.require_dask()
    sounds = [own[x.id] for own in (job.sounds, job.shortened) for x in job.inputs if x.id in own]
    stopped = job.stopped
    with ExitStack() as stack:
        if len(job.inputs) <= 1 and not job.scheduler and not stopped:
            if job.resume:
                outputs.clean_up([*files, *sounds])
            scored = _streamed(job, files) if job.streamed else _directly(job, job.inputs, watch)
        else:
            folder = job.folder or stack.enter_context(scratch_folder(bool(job.scheduler))) / "job"
            made_with = job.made_with() if job.folder else None
            journal = stack.enter_context(open_journal(folder, made_with, job.resume))
            if stopped:
                outputs.clean_up(files)
            stack.callback(outputs.clean_up, sounds)  # This runs after the workers have stopped.
            scored = _PooledRun(job, journal, watch, stack).scored()
        yield stack.enter_context(closing(scored))


def _directly(job: Job, inputs: Sequence[Input], watch: Watcher) -> Generator[ScoredInput]:
    """Score inputs one by one in this process, and give each entry as soon as it is known."""

    def found(rounds: Iterable[RoundEntries]) -> Iterator[Entry]:
        for output in rounds:
            yield from (entry for _, entry in output)
            share, seconds = scorer.under_way()
            if seconds and len(job.inputs) == 1:
                watch(Progress(0, seconds, share or None))

    for each in inputs:
        scorer = job.scorer()
        with closing(scorer.run([job.item(each, live=each.live, weight=1)])) as rounds:
            yield each, found(rounds)


def _streamed(job: Job, files: Sequence[Path]) -> Generator[ScoredInput]:
    scorer = job.scorer()
    assert isinstance(scorer, FeatureScorer)
    rounds = scorer.run(Item(each.id, "", matrices=each.matrices) for each in job.streamed)
    with closing(tasks.recorded(rounds, outputs.spool_folder(files))) as records:
        for item, _, record in chain.from_iterable(records):
            yield Input(item.name, item.name), entries.read(record)


def _weight(each: Input) -> int:
    """Estimate the work on an input. An scp does not give the sizes of its matrices."""
    if places := [matrix for matrix in each.matrices if isinstance(matrix, Place)]:
        return _PER_FILE + (2 * places[0].size or 5 * _PER_SECOND)
    if each.span and each.span.end is not None:
        return _PER_FILE + round((each.span.end - each.span.start) * _PER_SECOND)
    status, factor = stamp(each.source), _COMPRESSION.get(Path(each.source).suffix.lower(), 1)
    return _PER_FILE + (status[0] * factor if status else 0)


class _PooledRun:
    """Gives a pool the inputs that have no record, and reads the records in order."""

    def __init__(self, job: Job, journal: Journal, watch: Watcher, stack: ExitStack) -> None:
        self._job, self._journal, self._watch = job, journal, watch
        self._keys = ["" if each.live else self._key(each) for each in job.inputs]
        self._waiting = deque[tuple[int, int]]()  # numbers of inputs, and their weights
        self._retries = deque[list[Item]]()  # tasks whose worker died
        self._deaths = Counter[str]()  # by key: the workers that died with that input alone
        self._running = 0  # tasks
        self._head = 0  # the number of the input that is being waited for
        self._polled = 0.0
        self._whole = 0  # the weight of every file, done before or not
        for number, key in enumerate(self._keys):
            self._whole += (weight := _weight(job.inputs[number]) if key else 0)
            if key and key not in journal:
                self._waiting.append((number, weight))
        self._left = self._weight = sum(weight for _, weight in self._waiting)
        self._skipped = len(job.inputs) - len(self._waiting)
        self._pool = self._choose_pool(stack)
        stack.callback(self._pool.close)

    def scored(self) -> Generator[ScoredInput]:
        for each, key in zip(self._job.inputs, self._keys, strict=True):
            if time.monotonic() > self._polled + _TICK:
                self._poll(0)
            while key and key not in self._journal and self._deaths[key] < 2:
                self._poll(_TICK)
            if not key:
                yield from _directly(self._job, [each], self._watch)
            elif self._deaths[key] < 2:
                yield each, self._journal.take(key)
            else:
                yield each, [End(0.0, f"{each.name}: the process that read it died, twice")]
            self._head += 1

    def _key(self, each: Input) -> str:
        """Name an input's record, and forget an earlier one whose files are not as it left them."""
        key = self._journal.key(*self._job.facts(each))
        if key in self._journal:
            item = self._job.item(each)
            changed = each.command and not item.done  # Only running a command could tell.
            mark = None if changed else tasks.mark(item, self._journal.peek(key))
            self._journal.forget_unless(key, mark)
        return key

    def _choose_pool(self, stack: ExitStack) -> pools.Inline | pools.Processes | pools.Cluster:
        job, folder = self._job, self._journal.folder.absolute()
        if job.scheduler and self._waiting:
            written = (own.values() for own in (job.sounds, job.clips, job.shortened))
            ledger = pools.lend_ledger(folder, [*chain.from_iterable(written)])
            stack.callback(pools.learn_from, folder)
            return pools.Cluster(job.spec(folder, ledger), job.scheduler)
        size = min(job.jobs or min(cores(), self._weight // _WORTH_A_PROCESS), len(self._waiting))
        if size > 1:
            try:
                return pools.Processes(job.spec(folder, outputs.rule().ledger.path), size)
            except ModelError as error:
                warn(f"one core is used, since the model cannot be sent to others: {error}")
        return pools.Inline(job.scorer(), self._journal.folder)

    def _poll(self, seconds: float) -> None:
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
        weight, audio = self._journal.progress()
        share = 1 - max(self._weight - weight, 0) / self._whole if self._whole else None
        self._watch(Progress(self._skipped + self._journal.count, audio, share))
        self._polled = time.monotonic()

    def _next_task(self, size: int) -> list[Item]:
        """Tasks shrink, so that the workers end together, but not below what fills the slots."""
        if self._retries:
            return self._retries.popleft()
        # Records wait on disk until they are read, so the workers may not run far ahead.
        if not self._waiting or self._waiting[0][0] > self._head + 4 * size * _MAX_TASK:
            return []
        wanted, most = self._left / (2 * size - 1), self._weight / size
        job, items, total = self._job, list[Item](), 0
        while self._waiting and len(items) < _MAX_TASK and total < most:
            if total >= wanted and len(items) >= SLOTS:
                break
            number, weight = self._waiting.popleft()
            items.append(job.item(job.inputs[number], key=self._keys[number], weight=weight))
            total += weight
        self._left -= total
        return items

    def _retry(self, items: list[Item]) -> None:
        """A file may be what kills a worker, so halve the task until that file is alone."""
        if len(items) > 1:
            self._retries.extendleft([items[len(items) // 2 :], items[: len(items) // 2]])
            return
        self._deaths[items[0].key] += 1
        if self._deaths[items[0].key] < 2:
            self._retries.appendleft(items)
