"""Who does the tasks: this process, or others on this machine."""

import selectors
from collections.abc import Generator
from pathlib import Path
from typing import Protocol

from voxloom.stream.corpus import tasks
from voxloom.stream.corpus.job import Item
from voxloom.stream.corpus.journal import Pack
from voxloom.stream.errors import StreamError
from voxloom.stream.processes import Subprocess

Ended = list[tuple[list[Item], str | None]]  # tasks and their packs; None if the worker died


class Pool(Protocol):
    @property
    def size(self) -> int:
        """How many tasks it can do at once."""

    def start(self, items: list[Item]) -> None: ...

    def wait(self, seconds: float) -> Ended:
        """Let the work go on for about so long, or until a task ends."""

    def close(self) -> None:
        """Stop whatever is unfinished."""


class Inline:
    """This process, which works while it waits."""

    size = 1

    def __init__(self, scorer: tasks.Scoring, folder: Path) -> None:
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
    """Children, started as they are needed."""

    def __init__(self, brief: tasks.Brief, size: int) -> None:
        self._brief, self.size = brief, size
        self._idle: list[Subprocess] = []
        self._children: list[Subprocess] = []
        self._replies = selectors.DefaultSelector()

    def start(self, items: list[Item]) -> None:
        if not self._idle:
            self._children.append(Subprocess("voxloom.stream.corpus.worker"))
        child = self._idle.pop() if self._idle else self._children[-1]
        self._replies.register(child.voice, selectors.EVENT_READ, (child, items))
        child.tell(self._brief.request(items))

    def wait(self, seconds: float) -> Ended:
        ended: Ended = []
        for ready, _ in self._replies.select(seconds):
            child, items = self._replies.unregister(ready.fileobj).data
            if reply := child.voice.readline():
                self._idle.append(child)
                ended.append((items, tasks.pack_of(reply)))
            elif (status := child.process.wait()) >= 0:
                raise StreamError("worker", f"a worker process stopped with status {status}")
            else:
                child.reap()
                ended.append((items, None))
        return ended

    def close(self) -> None:
        self._replies.close()
        for child in self._children:
            child.reap(grace=0)
