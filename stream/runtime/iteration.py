"""`async for` over the events of one stream, of a hub or of a client."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Self

from voxloom.stream.errors import StreamError
from voxloom.stream.results import Event, Result


class EventIterator:
    """It takes its stream's results as `poll` would, and keeps only their events."""

    _unread: deque[Event] | None = None  # None until it is first iterated
    _failure: str | None = None

    def __aiter__(self) -> Self:
        if self._unread is None:
            self._unread = deque()
        return self

    async def __anext__(self) -> Event:
        """Give the next event, until the stream has ended. A failure is a `StreamError`."""
        unread = self.__aiter__()._unread
        while not unread:
            if self._failure is not None:
                raise StreamError("failed", self._failure)
            if not await self._take_result() and not unread and self._failure is None:
                raise StopAsyncIteration
        return unread.popleft()

    async def _take_result(self) -> bool:
        """Wait for a result and `_keep` it. Says False if there will be none."""
        raise NotImplementedError

    def _keep(self, result: Result) -> Result:
        """Give the result back with all the unread events, so that `finish` loses none of them."""
        if self._unread is None:
            return result
        events, self._failure = [*self._unread.copy(), *result.events], result.error
        self._unread += result.events
        return replace(result, events=events)


class Waiter:
    """An event of asyncio that any thread can set."""

    def __init__(self) -> None:
        import asyncio  # slow to import, and already there for whoever comes here

        self._event, self._loop = asyncio.Event(), asyncio.get_running_loop()
        self._timeout = asyncio.timeout

    def wake(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._event.set)

    async def wait(self, seconds: float | None = None) -> None:
        with suppress(TimeoutError):
            async with self._timeout(seconds):
                await self._event.wait()


class Condition(threading.Condition):
    """A condition for which tasks of asyncio can wait too."""

    def __init__(self, lock: "threading.Lock | threading.RLock") -> None:
        super().__init__(lock)
        self.listeners: set[Callable[[], None]] = set()  # Each is called once.

    def notify_all(self) -> None:
        super().notify_all()
        while self.listeners:
            self.listeners.pop()()

    def announce(self) -> None:
        with self:
            self.notify_all()
