"""How fast a gateway may take new calls, and when it has no time for any more.

A call's cost shows only once it speaks. So a burst waits in the listening socket's backlog, and is
let in ever more slowly as the measured load nears its target, as in TCP's slow start.
"""

import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from voxloom.stream.gateways.scoreboard import State

MAX_PACE = 1600.0  # connections a second
_FIRST_PACE, _LEAST_PACE = 400.0, 50.0
_TARGET = 0.8  # the share of its time that calls may take
_BUSY = 0.6  # the share from which another process is the better place for a call
_SETTLING = 0.6  # seconds over which the spare time is given out, so that the measurement keeps up
_SMOOTHING = 3  # samples over which the load is taken
_PATIENCE = 5  # samples in a row that find no time, before calls are refused
_MAX_DELAY = 0.025  # seconds by which a sample may be late
_PROMPT = 0.004  # seconds. A loop that is no later than this is busy only with small batches.
_MANY_CALLS = 100  # Fewer than these are not what takes the time.
_MANY_PEERS = 10  # Fewer than these are not worth another process.
_SCHEDSTAT = Path("/proc/thread-self/schedstat")


class Clocks(NamedTuple):
    wall: float
    cpu: float  # of the whole process
    runnable: float  # for which this thread ran or waited for a core, where the system tells

    @classmethod
    def read(cls) -> "Clocks":
        runnable = 0.0
        with suppress(OSError):
            runnable = sum(map(int, _SCHEDSTAT.read_bytes().split()[:2])) / 1e9
        return cls(time.monotonic(), time.process_time(), runnable)


class Admission:
    def __init__(self) -> None:
        self.state = State.LIGHT
        self.pace = _FIRST_PACE  # new calls a second
        self._samples = deque[Clocks](maxlen=_SMOOTHING + 1)
        self._delays = deque[float](maxlen=_PATIENCE)
        self._streak = 0  # of samples that found no time
        self._held = 0  # the calls that it had when it became full

    def sample(self, clocks: Clocks, delay: float, calls: int, files: int) -> None:
        """Take note of how late this sample is, and of the calls and files that are sending."""
        self._samples.append(clocks)
        wall, *spent = (new - old for new, old in zip(clocks, self._samples[0], strict=True))
        load = max(*spent, 1e-6) / (wall or 1)
        self._delays.append(delay)
        is_loaded = load > _TARGET and fmean(self._delays) > _PROMPT
        # Files take whatever time is left, so they must not keep calls out.
        is_pressed = calls >= _MANY_CALLS and (delay > _MAX_DELAY or (is_loaded and not files))
        # Refusing takes time too, so once calls have left, the load is measured without it.
        has_shrunk = self.state == State.FULL and calls < 0.95 * self._held
        self._streak = self._streak + 1 if is_pressed and not has_shrunk else 0
        if self._streak >= _PATIENCE:
            self._held = self._held if self.state == State.FULL else calls
            self.state = State.FULL
        elif is_pressed or (load > _BUSY and calls + files >= _MANY_PEERS):
            self.state = State.BUSY
        else:
            self.state = State.LIGHT
        if is_pressed:
            self.pace = 0
        elif calls < _MANY_CALLS:
            self.pace = _FIRST_PACE
        else:
            spare = calls * min(1 / load - 1, 2)
            self.pace = min(max(spare / _SETTLING, _LEAST_PACE, calls / 10), MAX_PACE)
