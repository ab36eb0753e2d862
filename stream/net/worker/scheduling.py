"""Which of a worker's streams are calls, which go first, and which have fallen behind.

A stream is *live* while its audio comes no faster than speech. A live stream that the worker has
made room for is *admitted*, and its audio is run as it comes. All other audio, that of files above
all, waits for the time that is left over.
"""

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.net.protocol import PACE

_LEAD = 0.6  # seconds ahead of the clock that mark a file: less than the credit at 48 kHz
_CATCH_UP = 1.0  # seconds of a pause that a call may make up at once
_IDLE = 30.0  # seconds without audio, after which a stream no longer counts as live
_LATE, _ON_TIME = 0.25, 0.1  # seconds behind at which a call is late, and is so no longer


class StreamSchedule:
    def __init__(self, slots: int) -> None:
        self.costs = np.zeros(slots)  # the share of a core that each would take in real time
        self.live, self.admitted, self.late = np.zeros((3, slots), np.bool_)
        self.delays = np.zeros(slots)  # of the live streams, at the last review
        self.demand = 0.0  # the cost of all the live streams
        self._open, self._ahead = np.zeros((2, slots), np.bool_)
        self._calls, self._files = np.zeros((2, slots), np.bool_)  # as their clients declared
        self._lead = np.zeros(slots)  # the seconds by which each one's audio is ahead of the clock
        # When audio last came, since when some has waited, and when it last had time left over.
        self._heard, self._waiting, self._served = np.zeros((3, slots))

    @property
    def files(self) -> int:
        return int(np.count_nonzero(self._ahead))

    @property
    def catching_up(self) -> bool:
        """Whether an admitted call has a backlog, as it has after a failover."""
        return bool((self.admitted & self._ahead).any())

    def open(self, slot: int, cost: float, live: bool | None, admitted: bool, now: float) -> None:
        self._open[slot], self.costs[slot], self.admitted[slot] = True, cost, admitted
        self._calls[slot], self._files[slot] = live is True, live is False
        self._ahead[slot], self.live[slot] = live is False, live is not False
        self._lead[slot], self._heard[slot], self._served[slot] = 0, now, 0
        self.demand += cost * (live is not False)

    def close(self, slot: int) -> None:
        self.demand -= self.costs.item(slot) * self.live.item(slot)
        for flags in self._open, self._ahead, self.live, self.admitted, self.late:
            flags[slot] = False

    def receive(self, slots: Array, seconds: Array, idle: Array, now: float, stall: float) -> None:
        """Note that so many seconds of audio have come. The `idle` streams had none waiting.

        It may have been there for all of the worker's last step, which took `stall`.
        """
        lead = self._lead[slots] - (now - self._heard[slots]) * PACE
        # Audio that the worker itself has kept waiting gives no lead.
        lead = np.where(self.late[slots], lead, np.maximum(lead, -_CATCH_UP - 2 * stall)) + seconds
        self._lead[slots], self._heard[slots] = np.minimum(lead, 2 * _LEAD), now
        self._waiting[slots[idle]] = now - stall
        if len(ahead := slots[lead > _LEAD]):  # A file's room is free at once, for the next stream.
            self._ahead[ahead], files = True, ahead[self.live[ahead] & ~self._calls[ahead]]
            self.live[files] = self.admitted[files] = False
            self.demand -= float(self.costs[files].sum())

    def review(self, queued: Array, now: float) -> None:
        """Find which streams are live and which are late, given the seconds that wait in each."""
        silence = now - self._heard
        self._ahead &= self._files | (queued > 0) | (self._lead - silence * PACE > _LEAD / 2)
        self.live = self._open & (self._calls | (~self._ahead & (silence < _IDLE)))
        self.admitted &= self.live
        self.demand = float(self.costs @ self.live)
        self.delays = np.minimum(now - self._waiting, queued) * self.live
        self.late = self.delays > np.where(self.late, _ON_TIME, _LATE)

    def admit(self, room: float) -> float:
        """Admit the live streams that fit this share of a core. Returns what is left of it."""
        slots = np.flatnonzero(self.live & ~self.admitted)
        slots = slots[self.costs[slots].cumsum() <= room]
        self.admitted[slots] = True
        return room - float(self.costs[slots].sum())

    def runs_first(self, slots: Array) -> Array:
        """Whether each one's audio is run as it comes."""
        return np.asarray(self.admitted[slots] & ~self._ahead[slots])

    def queue(self, slots: Array, count: int, now: float) -> Array:
        """Order these streams for the time left over, which the first `count` will now have."""
        slots = slots[np.lexsort((self._served[slots], ~self.live[slots]))]
        self._served[slots[:count]] = now
        return slots
