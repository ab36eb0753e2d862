"""Who does the tasks: this process, others on this machine, or a Dask cluster.

A pool has room for `size` tasks at once, and `start` gives it one. `wait` lets the work go on for
about so many seconds, or until a task ends. `close` stops whatever is unfinished.
"""

import logging
import os
import time
from collections.abc import Generator, Iterable
from concurrent.futures import CancelledError
from contextlib import closing
from pathlib import Path
from typing import Any

from voxloom.engine import system
from voxloom.stream import extras, outputs
from voxloom.stream.corpus import tasks
from voxloom.stream.corpus.job import Item
from voxloom.stream.corpus.journal import Pack
from voxloom.stream.errors import StreamError, warn
from voxloom.stream.ledger import NAME, Ledger
from voxloom.stream.processes import Subprocess, wait_for_any

Ended = list[tuple[list[Item], str | None]]  # tasks and their packs; None if the worker died

_CONNECTING = 10  # seconds
_COUNTING = 2  # seconds between counts of the workers, which may come and go


class Inline:
    """A pool of this process alone, which works while it waits."""

    size = 1

    def __init__(self, scorer: tasks.AnyScorer, folder: Path) -> None:
        self._scorer, self._folder = scorer, folder
        self._task: tuple[list[Item], Pack, Generator[None]] | None = None

    def start(self, items: list[Item]) -> None:
        pack = Pack(self._folder)
        self._task = items, pack, tasks.work(self._scorer, items, pack)

    def wait(self, seconds: float) -> Ended:
        if not self._task or not seconds:
            return []
        items, pack, rounds = self._task
        for _ in rounds:
            return []
        self._task = None
        return [(items, pack.path.name)]

    def close(self) -> None:
        if self._task:
            self._task[2].close()


class Processes:
    """A pool of child processes, which are started as they are needed."""

    def __init__(self, spec: tasks.JobSpec, size: int) -> None:
        self._spec, self.size = spec, size
        self._idle: list[Subprocess] = []
        self._children: list[Subprocess] = []
        self._tasks: dict[Subprocess, list[Item]] = {}

    def start(self, items: list[Item]) -> None:
        if not self._idle:
            self._children.append(Subprocess(tasks.__name__))
        child = self._idle.pop() if self._idle else self._children[-1]
        self._tasks[child] = items
        child.tell(self._spec.request(items))

    def wait(self, seconds: float) -> Ended:
        ended: Ended = []
        for child in wait_for_any(self._tasks, seconds):
            items = self._tasks.pop(child)
            if reply := child.lines.popleft():
                self._idle.append(child)
                ended.append((items, tasks.pack_of(reply)))
            elif not system.was_killed(status := child.process.wait()):
                raise StreamError("worker", f"a worker process stopped with status {status}")
            else:
                child.reap()
                ended.append((items, None))
        return ended

    def close(self) -> None:
        for child in self._children:
            child.reap(grace=0)


class Cluster:
    """A pool of Dask's workers. Dask hands a lost worker's tasks to the others."""

    def __init__(self, spec: tasks.JobSpec, address: str) -> None:
        self._dask, self._spec, self._address = require_dask(), spec, address
        for name in "distributed", "distributed.client":  # They log what they also raise.
            logging.getLogger(name).handlers = [logging.NullHandler()]
        try:
            self._client = self._dask.Client(address, timeout=_CONNECTING, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise StreamError("cluster", f"{address}: no Dask scheduler answers: {error}") from None
        self._running: dict[Any, list[Item]] = {}  # by future
        self._threads, self._counted = -1, float("-inf")

    @property
    def size(self) -> int:
        if time.monotonic() > self._counted + _COUNTING:
            try:
                threads = sum(self._client.nthreads().values())
            except (OSError, RuntimeError, AttributeError, CancelledError):
                raise self._lost() from None
            if self._threads and not threads:
                warn(f"{self._address} has no workers: waiting for some")
            self._threads, self._counted = threads, time.monotonic()
        return self._threads

    def start(self, items: list[Item]) -> None:
        if self._client.status != "running":
            raise self._lost()
        future = self._client.submit(tasks.answer, self._spec.request(items), pure=False)
        self._running[future] = items

    def wait(self, seconds: float) -> Ended:
        if not (done := [future for future in self._running if future.done()]):
            time.sleep(seconds)
        return [(self._running.pop(future), self._pack(future)) for future in done]

    def close(self) -> None:
        self._client.close()

    def _pack(self, future: Any) -> str | None:
        try:
            reply = future.result(timeout=_CONNECTING)
        except (self._dask.KilledWorker, TimeoutError):  # It may die holding the reply.
            return None
        except CancelledError:
            raise self._lost() from None
        except Exception as error:
            cause = f"{self._address}: a task failed with {error!r}"
            advice = "the scheduler and every worker need this version of Voxloom"
            raise StreamError("cluster", f"{cause}; {advice}") from None
        return tasks.pack_of(reply)

    def _lost(self) -> StreamError:
        return StreamError("cluster", f"{self._address}: the scheduler has gone")


def require_dask() -> Any:
    try:
        import distributed
    except ImportError:
        need = "a cluster needs Dask, here and on its workers"
        raise StreamError("extra", f"{need}; {extras.advice('cluster')}") from None
    return distributed


def lend_ledger(folder: Path, written: Iterable[Path]) -> Path:
    """Workers may have caches of their own, so they share a ledger in the job's folder."""
    with closing(Ledger(folder.absolute() / NAME)) as shared:
        shared.learn(outputs.rule().ledger, {os.path.realpath(path.parent) for path in written})
    return shared.path


def learn_from(folder: Path | None) -> None:
    """Take over what the workers of a job have written, though it may have been killed."""
    if folder and os.path.lexists(folder / NAME):
        with closing(Ledger(folder / NAME)) as shared:
            outputs.rule().ledger.learn(shared, [""])
