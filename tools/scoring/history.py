"""What earlier runs of a job did, which `--resume` does not do again.

A job that was stopped has its folder. One that ended has a record of each input in the ledger.
That holds no scores, which the job's archive has, and no events that have a file of their own.
"""

import io
import json
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import starmap
from pathlib import Path

from voxloom.engine.graph.limits import MAX_WEIGHTS
from voxloom.stream import outputs
from voxloom.stream.corpus import entries
from voxloom.stream.corpus.entries import Begin, Clip, End, Entry, Update
from voxloom.stream.corpus.job import Input, stamp, stream_ids
from voxloom.stream.corpus.journal import key_of
from voxloom.stream.corpus.matrices import MatrixError
from voxloom.stream.corpus.reading import checksum
from voxloom.stream.corpus.run import Job, ScoredInput
from voxloom.stream.ledger import Finished
from voxloom.stream.resources import cores
from voxloom.tools.inputs.matrices import MatrixSource, MatrixTable
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.output.recordings import is_folder
from voxloom.tools.scoring.outputs import Outputs

_IN_MEMORY = 1 << 22  # bytes of this run's records; the rest waits on disk


class History:
    def __init__(self, job: Job, where: Outputs) -> None:
        self._job, self._where, self._rule = job, where, outputs.rule()
        self._archive = where.scores.path if where.scores else None
        self._keys: dict[str, str] = {}  # by id
        self.recalled: set[str] = set()  # the ids that need no scoring
        self._table: MatrixTable | None = None
        self._spool = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._spooled: list[tuple[str, str, int]] = []  # ids, keys and sizes
        self._name = os.path.realpath(job.folder) if job.folder else ""
        # One input and its one file are not worth the time that this takes.
        if job.folder and (job.resume or where.folders or len(job.inputs) > 1):
            self._keys = self._make_keys()

    def remaining(self) -> Job:
        """Return the job without what is done. Raises ProtectedError if an edit cannot be kept."""
        job = self._job
        if not job.resume:
            return job
        stopped, finished = job.stopped_work(), dict[str, End]()
        for id, key in self._keys.items():
            if record := self._rule.ledger.record(key):
                times, found = _unpack(record)
                finished[id] = next(entry for entry in found if isinstance(entry, End))
                if times is not None and all(starmap(self._is_current, times.items())):
                    self.recalled.add(id)

        # Only running a command shows whether its audio is what it was.
        commands = [x for x in job.inputs if x.command and (x.id in stopped or x.id in finished)]
        with ThreadPoolExecutor(cores()) as threads:
            sums = threads.map(lambda each: checksum(each.item(), job.settings), commands)
            for each, now in zip(commands, sums, strict=True):
                for ends in stopped, finished:
                    if each.id in ends and (now is None or ends[each.id].checksum != now):
                        del ends[each.id]
        self.recalled &= finished.keys()
        self._find_edits(finished)
        inputs = [each for each in job.inputs if each.id not in self.recalled]
        return replace(job, inputs=inputs, done=stopped.keys() | finished.keys())

    def merged(self, scored: Iterator[ScoredInput]) -> Iterator[ScoredInput]:
        """Give the whole job's inputs in order, from the ledger or from this run."""
        for each in self._job.inputs:
            found = self._recall(each) if each.id in self.recalled else next(scored)[1]
            yield each, self._recording(each, found) if each.id in self._keys else found
        yield from scored  # features that are scored as they come
        if self._table:
            self._table.close()  # Windows could not replace the archive while it is open.

    def _recall(self, each: Input) -> Iterator[Entry]:
        """Give an input's entries as the run that finished it had them."""
        record = self._rule.ledger.record(self._keys[each.id])
        if not record:
            yield End(0.0, f"{each.name}: its record has gone from the cache: resume again")
            return
        try:
            for entry in _unpack(record)[1]:
                yield entry
                if isinstance(entry, Begin) and self._where.scores:
                    yield from self._scores(each, entry.streams)
        except MatrixError as error:
            yield End(0.0, str(error))

    def _recording(self, each: Input, coming: Iterable[Entry]) -> Iterator[Entry]:
        """Pass on an input's entries, and make its record."""
        record, values, listed = io.BytesIO(), 0, False
        for entry in coming:
            kept = entry
            if isinstance(entry, Update):
                listed |= bool(entry.events and self._where.events)
                events = [] if self._where.documents else entry.events
                # The first has no rows, but keeps the width, which an empty matrix may lose.
                first = None if entry.scores is None or values else entry.scores[:0]
                values += 0 if entry.scores is None else entry.scores.size
                kept = Update(entry.stream, events, first)
            if not isinstance(kept, Update) or kept.events or kept.scores is not None:
                entries.write(record, kept)
            if isinstance(entry, End):
                # A failure has no key, so that the events that it left in a file never stand.
                whole = not entry.error and values <= MAX_WEIGHTS
                if whole or listed:
                    size = self._spool.write(zlib.compress(record.getvalue(), 1))
                    self._spooled.append((each.id, self._keys[each.id] if whole else "", size))
            yield entry

    def save(self) -> None:
        """The job has ended, and all its files are in place."""
        if self._name:
            where = self._where
            output = os.path.realpath(next(iter([*where.files, *where.folders])))
            self._rule.ledger.finish(self._name, output, self._records(output), not where.edited)

    def close(self) -> None:
        with suppress(OSError):  # closing writes, and a full disk has been reported
            self._spool.close()

    def _make_keys(self) -> dict[str, str]:
        where = self._where
        job = replace(self._job, sounds=where.sounds, drawn=False)
        files = [path for path in (where.events, self._archive) if path]
        common = json.dumps([job.made_with(), where.style, *map(os.path.abspath, files)])
        return {
            each.id: key_of(common, *job.facts(each), *map(os.path.abspath, where.of(each.id)))
            for each in job.inputs
            if not each.live
        }

    def _is_current(self, name: str, time: int) -> bool:
        """Whether a file is as its job left it, or has the user's changes and no other job's."""
        if not (status := stamp(path := Path(name))):
            return False
        is_archive = self._archive and path == self._archive.absolute()
        return status[1] == time or not (is_archive or self._rule.owns(path))

    def _find_edits(self, finished: dict[str, End]) -> None:
        """The lines of new inputs can be added to an edited file, but none can be replaced."""
        where, rule = self._where, self._rule
        for path in where.files:
            if outputs.is_vacant(path) or not rule.wrote(path) or rule.owns(path):
                continue
            listed = rule.ledger.listed(self._name)
            stale = [
                each.name
                for each in self._job.inputs
                if each.live
                or (
                    each.id in listed
                    and (each.id not in finished or listed[each.id] != self._keys[each.id])
                )
            ]
            if listed and not stale and path not in (where.scores.paths if where.scores else ()):
                where.edited[path] = set(listed)
            elif not rule.overwrite:
                need = f"the results of {stale[0]} in it" if stale else "all of it"
                raise outputs.ProtectedError.of(path, f"it has been edited, and {need} would go")

    def _scores(self, each: Input, streams: int) -> Iterator[Update]:
        target = self._where.scores
        assert target
        source = MatrixSource("npz" if target.kind == "npz" else "ark", target.path)
        self._table = self._table or MatrixTable(source, Inputs())
        for stream, id in enumerate(stream_ids(each.id, streams, self._job.settings.channel)):
            if len(rows := self._table.take(target.key(id)).read()):
                yield Update(stream, [], rows)

    def _records(self, output: str) -> Iterator[Finished]:
        where = self._where
        shared = where.picture and not is_folder(where.picture)
        # Scores that went to a pipe or into a shared picture cannot be had again.
        lost = shared or (where.scores and not (self._archive and self._archive.is_file()))
        self._spool.seek(0)
        for id, key, size in self._spooled:
            data = self._spool.read(size)
            found = entries.read(io.BytesIO(zlib.decompress(data))) if where.clips else ()
            paths = [*where.of(id), *(Path(x.path) for x in found if isinstance(x, Clip))]
            holder = os.path.abspath(paths[0]) if paths else output  # noqa: PTH100
            paths += [self._archive] if self._archive else []
            times = {str(x.absolute()): (stamp(x) or (0, 0))[1] for x in paths}
            record = json.dumps(None if lost else times).encode() + b"\n" + data
            yield Finished(id, key, holder, record)


def _unpack(record: bytes) -> tuple[dict[str, int] | None, Iterator[Entry]]:
    """Split a record into its files' times (None if they lack some results) and its entries."""
    times, _, data = record.partition(b"\n")
    return json.loads(times), entries.read(io.BytesIO(zlib.decompress(data)))
