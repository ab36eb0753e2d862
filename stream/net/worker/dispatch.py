"""How a worker's time is shared among all its pipelines' streams, and whether a call still fits."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import HEARTBEAT, Behind, Listing, Load
from voxloom.stream.net.worker.admission import TARGET, Admission, StepTimes
from voxloom.stream.net.worker.streams import ServedStreams
from voxloom.stream.runtime.output import StepOutput

_REVIEW = 0.05  # seconds between looks at every stream's pace
# Both of these grow by the time for which the calls' chunks may be held.
_BACKGROUND = 0.005  # seconds of each step for files, and for calls that are not admitted
_OVERLOADED = 0.02  # seconds of admitted calls in one step, after which the background is skipped
_GRACE_PERIOD = 0.25  # seconds for which it may be skipped
_LANES = 32  # files that run together however long they take, while there is no call to hold up


class Dispatcher:
    def __init__(self, served: Sequence[ServedStreams], clock: Callable[[], float]) -> None:
        self._served, self._clock, self._admission = served, clock, Admission()
        self._schedules = [each.schedule for each in served]
        self._reviewed = self._reminded = self._background_ran = -math.inf

    @property
    def calls(self) -> int:
        return sum(int(np.count_nonzero(schedule.live)) for schedule in self._schedules)

    def fits(self, cost: float) -> bool:
        """Whether there is time for one more call of this cost. There always is for a lone one."""
        demand = self._demand()
        return demand < 1e-9 or demand + cost <= self._admission.limit

    def can_answer(self, served: ServedStreams) -> bool:
        """Whether the utterance stages, which have a core of their own, can take one more call."""
        if not (cost := served.answer_cost):
            return True
        demand = sum(each.answer_cost * int(each.schedule.live.sum()) for each in self._served)
        return not demand or demand + cost <= TARGET

    def run(
        self, deliver: Callable[[ServedStreams, list[StepOutput]], None], overhead: float
    ) -> None:
        """Take a step: admitted calls first, then the rest. Reading for it took `overhead`."""
        began, live, background, expected = self._clock(), 0, 0, 0.0
        for served in self._served:
            outputs, samples, seconds = served.run_admitted()
            deliver(served, outputs)
            live, expected = live + samples, expected + seconds
        now = self._clock()
        holds = [served.cadence.hold for served in self._served if served.schedule.live.any()]
        hold = min(holds, default=0)
        spare = began + hold - now
        if spare > -_OVERLOADED or now >= self._background_ran + _GRACE_PERIOD:
            for served in self._served:
                # Calls that replay their audio would never catch up in small, costly batches.
                owed = hold / 2 if hold and served.schedule.catching_up else 0
                seconds = max(spare / len(self._served), owed, _BACKGROUND)
                outputs, samples = served.run_background(seconds, 1 if holds else _LANES)
                deliver(served, outputs)
                background += samples
            self._background_ran = self._clock()
        if live:
            # The overhead is capped because a burst of opens is soon over.
            overhead = min(overhead, _OVERLOADED) * live / (live + background)
            self._admission.observe(now, StepTimes(now - began, expected, overhead))

    def review(self) -> Iterator[tuple[int, Behind]]:
        """If it is time, classify and admit the streams anew. Yields each session's delays."""
        if (now := self._clock()) < self._reviewed + _REVIEW:
            return
        self._admission.observe(now)
        self._reviewed, remind = now, now >= self._reminded + HEARTBEAT
        for served in self._served:
            yield from served.review(remind)
        if remind:
            self._reminded = now
            if late := self._late():
                log("calls behind", "warning", calls=late)
        room = self._admission.limit - sum(float(x.costs @ x.admitted) for x in self._schedules)
        for schedule in self._schedules:
            room = schedule.admit(max(room, 0))

    def describe(self, listing: Listing, load: Load) -> None:
        """Fill in what a call costs, and the figures about calls and files."""
        limit, busy = self._admission.limit, self._admission.busy
        for served in self._served:
            served.offer.cost = served.cost() / limit
        warmed_up = any(served.offer.cost for served in self._served)
        listing.used = round(max(self._demand() / limit if warmed_up else busy / TARGET, 0), 4)
        listing.files = sum(schedule.files for schedule in self._schedules)
        load.busy, load.calls, load.behind = round(busy, 3), self.calls, self._late()
        load.fell_behind = sum(served.fell_behind for served in self._served)

    def _demand(self) -> float:
        return sum(schedule.demand for schedule in self._schedules)

    def _late(self) -> int:
        return sum(int(schedule.late.sum()) for schedule in self._schedules)
