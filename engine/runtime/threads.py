"""An engine's threads start on first use, and again after a fork, which loses them."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

SHARE = 32  # A thread's share is a multiple of this many streams, which fills every CPU's lanes.

T = TypeVar("T")
_Reply = bool | BaseException
_Request = tuple[Callable[[], bool], SimpleQueue[_Reply]]


class Background:
    """These threads do work that the caller does not wait for."""

    def __init__(self) -> None:
        self._process = 0

    def submit(self, work: Callable[[], T]) -> Future[T]:
        if self._process != os.getpid():
            self._pool, self._process = ThreadPoolExecutor(os.cpu_count()), os.getpid()
        return self._pool.submit(work)


class Helpers:
    """These threads join in the caller's work.

    An executor is slower to hand over, and Ctrl-C inside one of its locks can hang it for good.
    """

    def __init__(self, count: int) -> None:
        self._count, self._process = count, 0

    def shares(self, streams: int, each: int = 1) -> list[slice]:
        """Cut the streams into shares, with up to `each` shares for a thread."""
        size = math.ceil(streams / ((self._count + 1) * each * SHARE)) * SHARE or 1
        return [slice(first, first + size) for first in range(0, streams, size)]

    def share_out(self, execute: Callable[[T], bool], jobs: Sequence[T]) -> bool:
        """Let each thread take the next job that is left, and say whether any job gave true."""
        left = iter(jobs)

        def work() -> bool:
            try:
                return sum(map(execute, left)) > 0
            except Exception:  # from a host call: the other streams must still take their step
                work()
                raise

        return self._together(work, len(jobs[1 : self._count + 1]))

    def _together(self, work: Callable[[], bool], helpers: int) -> bool:
        if helpers and self._process != os.getpid():
            self._start()
        replies = SimpleQueue[_Reply]()
        for _ in range(helpers):
            self._requests.put((work, replies))
        try:
            mine = work()
        finally:
            theirs = [replies.get() for _ in range(helpers)]
        for reply in theirs:
            if isinstance(reply, BaseException):
                raise reply
        return mine or any(theirs)

    def _start(self) -> None:
        requests = SimpleQueue[_Request | None]()
        for _ in range(self._count):
            weakref.finalize(self, requests.put, None)
            threading.Thread(target=_help, args=[requests], name="voxloom", daemon=True).start()
        self._requests, self._process = requests, os.getpid()


def _help(requests: SimpleQueue[_Request | None]) -> None:
    for work, replies in iter(requests.get, None):
        try:
            replies.put(work())
        except BaseException as error:
            replies.put(error)
        del work, replies  # or the engine could never be collected
