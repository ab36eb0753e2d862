"""An engine's own threads."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class Threads:
    """A pool that starts on first use, and again after a fork, which leaves its threads behind."""

    def __init__(self, count: int | None) -> None:
        self._count = count
        self._pool, self._process = ThreadPoolExecutor(count), os.getpid()

    def submit(self, function: Callable[..., T], *args: object) -> Future[T]:
        if self._process != os.getpid():
            self._pool, self._process = ThreadPoolExecutor(self._count), os.getpid()
        return self._pool.submit(function, *args)
