"""A Dask cluster as a pool. Dask hands a lost worker's tasks to the others."""

import logging
import os
import time
from collections.abc import Iterable
from concurrent.futures import CancelledError
from contextlib import closing
from pathlib import Path
from typing import Any

from voxloom.stream import extras, outputs
from voxloom.stream.corpus import tasks
from voxloom.stream.corpus.job import Item
from voxloom.stream.corpus.pools import Ended
from voxloom.stream.errors import StreamError, warn
from voxloom.stream.ledger import NAME, Ledger

_CONNECTING = 10  # seconds
_COUNTING = 2  # seconds between counts of the workers, which may come and go


def require() -> Any:
    try:
        import distributed
    except ImportError:
        fix = extras.advice("cluster")
        raise StreamError(
            "extra", f"a cluster needs Dask, here and on its workers; {fix}"
        ) from None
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
            outputs.rule().ledger.learn(shared, [os.sep])


class Cluster:
    def __init__(self, brief: tasks.Brief, address: str) -> None:
        self._dask, self._brief, self._address = require(), brief, address
        for name in "distributed", "distributed.client":  # they log a traceback, and raise too
            logging.getLogger(name).handlers = [logging.NullHandler()]
        try:
            self._client = self._dask.Client(address, timeout=_CONNECTING, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise StreamError("cluster", f"{address}: no Dask scheduler answers: {error}") from None
        self._running: list[tuple[Any, list[Item]]] = []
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
        future = self._client.submit(tasks.answer, self._brief.request(items), pure=False)
        self._running.append((future, items))

    def wait(self, seconds: float) -> Ended:
        if not any(future.done() for future, _ in self._running):
            time.sleep(seconds)
        done = [task for task in self._running if task[0].done()]
        for task in done:
            self._running.remove(task)
        return [(items, self._pack(future)) for future, items in done]

    def close(self) -> None:
        self._client.close()

    def _pack(self, future: Any) -> str | None:
        try:
            reply = future.result(timeout=_CONNECTING)
        except (self._dask.KilledWorker, TimeoutError):  # the latter: it died holding the reply
            return None
        except CancelledError:
            raise self._lost() from None
        except Exception as error:
            raise StreamError(
                "cluster",
                f"{self._address}: a task failed with {error!r}; "
                "the scheduler and every worker need this version of Voxloom",
            ) from None
        return tasks.pack_of(reply)

    def _lost(self) -> StreamError:
        return StreamError("cluster", f"{self._address}: the scheduler has gone")
