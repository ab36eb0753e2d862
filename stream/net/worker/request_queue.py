"""Opens and changes of settings, whose cost is up to their sender, and so must delay only it.

They get a few milliseconds in each round of the worker's loop. One that takes longer is followed
by a pause. A large request waits for any such pause, and a small one only for a pause that a small
one of its own client has caused, since a gateway is one client for many calls.
"""

import math
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from voxloom.stream.errors import StreamError
from voxloom.stream.net.worker.transfers import StreamKey

MAX_WAITING = 64 << 20  # bytes of one client's requests
_SMALL = 1024  # bytes
_SHARE = 0.005  # seconds in a round
_PAUSE = 4  # times what a request took beyond that share
_LONGEST_PAUSE = 4.0  # seconds


class _QueuedRequest(NamedTuple):
    run: Callable[[], None]
    size: int  # in bytes, with every small one counted as `_SMALL`


class RequestQueue:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self.spent = clock, 0.0  # seconds in this round
        self.waiting: dict[StreamKey, deque[_QueuedRequest]] = {}  # in order for each stream
        self._sizes = Counter[int]()  # each session's bytes that wait
        self._used: dict[int, float] = {}  # each session's seconds, since the queue was last idle
        self._small_from: dict[int, float] = {}  # when each session's pause for small ones ends
        self._large_from = -math.inf  # when everybody's pause for large ones ends

    @property
    def due(self) -> float:
        """When `attend` will next have work."""
        starts = (self._start(key, queue[0]) for key, queue in self.waiting.items())
        return min(starts, default=math.inf)

    def submit(self, key: StreamKey, size: int, run: Callable[[], None]) -> None:
        """Run a request now if it is small and there is time, and otherwise in its turn."""
        request = _QueuedRequest(run, max(size, _SMALL))
        if size <= _SMALL and key not in self.waiting and self._may_run(key, request):
            return self._run(key.session, request)
        if self._sizes[key.session] >= MAX_WAITING:
            raise StreamError("full", f"{MAX_WAITING >> 20} MiB of this client's requests wait")
        self._sizes[key.session] += request.size
        self.waiting.setdefault(key, deque()).append(request)

    def attend(self) -> None:
        """End a round, with the requests of the clients that have had the least time."""
        self.spent = 0.0
        for key in sorted(self.waiting, key=lambda key: self._used.get(key.session, 0)):
            if self.spent >= _SHARE:
                break
            while (queue := self.waiting.get(key)) and self._may_run(key, queue[0]):
                request = self.waiting.pop(key).popleft()
                self._sizes[key.session] -= request.size
                if queue:
                    self.waiting[key] = queue  # This puts it behind its client's other streams.
                self._run(key.session, request)
        self.spent = 0.0
        if not self.waiting and self._clock() >= self._large_from:
            self._used.clear()

    def drop(self, key: StreamKey) -> None:
        if queue := self.waiting.pop(key, None):
            self._sizes[key.session] -= sum(request.size for request in queue)

    def forget(self, session: int) -> None:
        self.waiting = {key: queue for key, queue in self.waiting.items() if key.session != session}
        for table in self._sizes, self._used, self._small_from:
            table.pop(session, None)

    def _start(self, key: StreamKey, request: _QueuedRequest) -> float:
        """The earliest time at which a request may run."""
        if request.size > _SMALL:
            return self._large_from
        return self._small_from.get(key.session, -math.inf)

    def _may_run(self, key: StreamKey, request: _QueuedRequest) -> bool:
        return self.spent < _SHARE and self._clock() >= self._start(key, request)

    def _run(self, session: int, request: _QueuedRequest) -> None:
        began = self._clock()
        request.run()
        took = self._clock() - began
        self.spent, self._used[session] = self.spent + took, self._used.get(session, 0) + took
        until = began + took + min(_PAUSE * (took - _SHARE), _LONGEST_PAUSE)
        if request.size > _SMALL:
            self._large_from = until
        else:
            self._small_from[session] = until
