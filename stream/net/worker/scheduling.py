"""Which of a worker's streams are calls, which go first, and which have fallen behind.

A stream is *live* while its audio comes no faster than speech. A live stream that the worker has
made room for is *seated*, and its audio is run as it comes. All other audio, that of files above
all, waits for the time that is left over.
"""

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.net.protocol import PACE

_LEAD = 0.6  # seconds ahead of the clock that mark a file: less than the credit at 48 kHz
_CATCH_UP = 1.0  # seconds of a pause that a call may make up at once
_IDLE = 30.0  # seconds without audio, after which a stream gives up its seat
_LATE, _ON_TIME = 0.25, 0.1  # seconds behind at which a call is late, and is so no longer


class Schedule:
    def __init__(self, slots: int) -> None:
        self.costs = np.zeros(slots)  # the share of a core that each would take in real time
        self.live, self.seated, self.late = np.zeros((3, slots), np.bool_)
        self.delays = np.zeros(slots)  # of the live streams, at the last review
        self.demand = 0.0  # the cost of all the live streams
        self._open, self._ahead = np.zeros((2, slots), np.bool_)
        self._calls, self._files = np.zeros((2, slots), np.bool_)  # by their clients' word
        self._lead = np.zeros(slots)
        # When audio last came, since when some has waited, and when it last had time left over.
        self._heard, self._waiting, self._served = np.zeros((3, slots))

    @property
    def files(self) -> int:
        return int(np.count_nonzero(self._ahead))

    def open(self, slot: int, cost: float, live: bool | None, seated: bool, now: float) -> None:
        self._open[slot], self.costs[slot], self.seated[slot] = True, cost, seated
        self._calls[slot], self._files[slot] = live is True, live is False
        self._ahead[slot], self.live[slot] = live is False, live is not False
        self._lead[slot], self._heard[slot], self._served[slot] = 0, now, 0
        self.demand += cost * (live is not False)

    def close(self, slot: int) -> None:
        self.demand -= self.costs.item(slot) * self.live.item(slot)
        for flags in self._open, self._ahead, self.live, self.seated, self.late:
            flags[slot] = False

    def hear(self, slots: Array, seconds: Array, idle: Array, now: float, stall: float) -> None:
        """Audio has come, for streams that are `idle` if they had none waiting.

        It may have been there for all of the worker's last step, which took `stall`.
        """
        lead = self._lead[slots] - (now - self._heard[slots]) * PACE
        # What we have kept waiting is no lead.
        lead = np.where(self.late[slots], lead, np.maximum(lead, -_CATCH_UP - 2 * stall)) + seconds
        self._lead[slots], self._heard[slots] = np.minimum(lead, 2 * _LEAD), now
        self._waiting[slots[idle]] = now - stall
        if len(ahead := slots[lead > _LEAD]):  # their room is free at once, for the next file
            self._ahead[ahead], files = True, ahead[self.live[ahead] & ~self._calls[ahead]]
            self.live[files] = self.seated[files] = False
            self.demand -= float(self.costs[files].sum())

    def review(self, queued: Array, now: float) -> None:
        """`queued` is each slot's seconds of audio that wait."""
        silence = now - self._heard
        self._ahead &= self._files | (queued > 0) | (self._lead - silence * PACE > _LEAD / 2)
        self.live = self._open & (self._calls | (~self._ahead & (silence < _IDLE)))
        self.seated &= self.live
        self.demand = float(self.costs @ self.live)
        self.delays = np.minimum(now - self._waiting, queued) * self.live
        self.late = self.delays > np.where(self.late, _ON_TIME, _LATE)

    def seat(self, room: float) -> float:
        """Seat the live streams that fit this share of a core. Returns what is left of it."""
        slots = np.flatnonzero(self.live & ~self.seated)
        slots = slots[self.costs[slots].cumsum() <= room]
        self.seated[slots] = True
        return room - float(self.costs[slots].sum())

    def first(self, slots: Array) -> Array:
        """Whether each one's audio is run as it comes."""
        return np.asarray(self.seated[slots] & ~self._ahead[slots])

    def queue(self, slots: Array, count: int, now: float) -> Array:
        """These in the order for the time left over, which the first `count` will now have."""
        slots = slots[np.lexsort((self._served[slots], ~self.live[slots]))]
        self._served[slots[:count]] = now
        return slots
