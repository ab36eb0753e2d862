"""Opens and changes of settings, whose cost is up to their sender, and so must delay only it.

They get a few milliseconds in each round of the worker's loop. One that takes longer is followed
by a pause. A large request waits for any such pause, and a small one only for a pause that a small
one of its own client has caused, since a gateway is one client for many calls.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Set
from typing import NamedTuple

from voxloom.stream.errors import StreamError
from voxloom.stream.net.worker.transfers import Key

MAX_WAITING = 64 << 20  # bytes of one client's requests
_SMALL = 1024  # bytes
_SHARE = 0.005  # seconds in a round
_PAUSE, _LONGEST_PAUSE = 4, 4.0  # times what a request took beyond that, and seconds


class _Request(NamedTuple):
    run: Callable[[], None]
    size: int


class RequestQueue:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self.spent = clock, 0.0  # seconds in this round
        self._waiting: dict[Key, deque[_Request]] = {}  # in order for each stream
        self._sizes = Counter[int]()  # by session, as are the next two
        self._used: dict[int, float] = {}  # seconds, since the queue was last idle
        self._small_from: dict[int, float] = {}
        self._large_from = -math.inf

    @property
    def waiting(self) -> Set[Key]:
        return self._waiting.keys()

    @property
    def due(self) -> float:
        """When `attend` will next have work."""
        starts = (self._start(key[0], queue[0]) for key, queue in self._waiting.items())
        return min(starts, default=math.inf)

    def submit(self, key: Key, size: int, run: Callable[[], None]) -> None:
        """Run it now if it is small and there is time, and otherwise in its turn."""
        session, request = key[0], _Request(run, max(size, _SMALL))
        if size <= _SMALL and key not in self._waiting and self._may_run(session, request):
            return self._run(session, request)
        if self._sizes[session] >= MAX_WAITING:
            raise StreamError("full", f"{MAX_WAITING >> 20} MiB of this client's requests wait")
        self._sizes[session] += request.size
        self._waiting.setdefault(key, deque()).append(request)

    def attend(self) -> None:
        """End a round, with the requests of the clients that have had the least time."""
        self.spent = 0.0
        for key in sorted(self._waiting, key=lambda key: self._used.get(key[0], 0)):
            if self.spent >= _SHARE:
                break
            while (queue := self._waiting.get(key)) and self._may_run(key[0], queue[0]):
                request = self._waiting.pop(key).popleft()
                self._sizes[key[0]] -= request.size
                if queue:
                    self._waiting[key] = queue  # behind the other streams of its client
                self._run(key[0], request)
        self.spent = 0.0
        if not self._waiting and self._clock() >= self._large_from:
            self._used.clear()

    def drop(self, session: int, epoch: int) -> None:
        if queue := self._waiting.pop((session, epoch), None):
            self._sizes[session] -= sum(request.size for request in queue)

    def forget(self, session: int) -> None:
        self._waiting = {key: queue for key, queue in self._waiting.items() if key[0] != session}
        for table in self._sizes, self._used, self._small_from:
            table.pop(session, None)

    def _start(self, session: int, request: _Request) -> float:
        if request.size > _SMALL:
            return self._large_from
        return self._small_from.get(session, -math.inf)

    def _may_run(self, session: int, request: _Request) -> bool:
        return self.spent < _SHARE and self._clock() >= self._start(session, request)

    def _run(self, session: int, request: _Request) -> None:
        began = self._clock()
        request.run()
        took = self._clock() - began
        self.spent, self._used[session] = self.spent + took, self._used.get(session, 0) + took
        until = began + took + min(_PAUSE * (took - _SHARE), _LONGEST_PAUSE)
        if request.size > _SMALL:
            self._large_from = until
        else:
            self._small_from[session] = until
