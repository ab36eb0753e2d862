"""How a worker's time is shared among all its pipelines' streams, and whether a call still fits."""

import math
from collections.abc import Callable, Iterator, Sequence

from voxloom.stream.net.logs import log
from voxloom.stream.net.protocol import HEARTBEAT, Behind, Listing, Load
from voxloom.stream.net.worker.admission import TARGET, Admission, Step
from voxloom.stream.net.worker.streams import ServedStreams
from voxloom.stream.runtime.output import StepOutput

_REVIEW = 0.05  # seconds between looks at every stream's pace
_REST = 0.005  # seconds of each step for the streams that are not seated,
_HARD = 0.02  # unless the seated ones took this long,
_MERCY = 0.25  # and then only this often
_LANES = 32  # files that run together however long they take, while there is no call to hold up


class Dispatcher:
    def __init__(self, served: Sequence[ServedStreams], clock: Callable[[], float]) -> None:
        self._served, self._clock, self._admission = served, clock, Admission()
        self._schedules = [streams.schedule for streams in served]
        self._reviewed = self._reminded = self._rested = -math.inf

    @property
    def calls(self) -> int:
        return sum(int(schedule.live.sum()) for schedule in self._schedules)

    def fits(self, cost: float) -> bool:
        """A lone call always does."""
        demand = self._demand()
        return demand < 1e-9 or demand + cost <= self._admission.limit

    def run(
        self, deliver: Callable[[ServedStreams, list[StepOutput]], None], overhead: float
    ) -> None:
        """Take a step: the seated streams, and then the others. Reading for it took `overhead`."""
        began, live, rest, expected = self._clock(), 0, 0, 0.0
        for streams in self._served:
            news, samples, seconds = streams.run_first()
            deliver(streams, news)
            live, expected = live + samples, expected + seconds
        if (now := self._clock()) < began + _HARD or now >= self._rested + _MERCY:
            least = 1 if any(schedule.live.any() for schedule in self._schedules) else _LANES
            for streams in self._served:
                news, samples = streams.run_rest(_REST, least)
                deliver(streams, news)
                rest += samples
            self._rested = self._clock()
        if live:
            overhead = min(overhead, _HARD) * live / (live + rest)  # a burst of opens is soon over
            self._admission.observe(now, Step(now - began, expected, overhead))

    def review(self) -> Iterator[tuple[int, Behind]]:
        """If it is time, sort and seat the streams anew. Yields news of delays, by session."""
        if (now := self._clock()) < self._reviewed + _REVIEW:
            return
        self._admission.observe(now)
        self._reviewed, remind = now, now >= self._reminded + HEARTBEAT
        for streams in self._served:
            yield from streams.review(remind)
        if remind:
            self._reminded = now
            if late := self._late():
                log("calls behind", "warning", calls=late)
        room = self._admission.limit - sum(float(x.costs @ x.seated) for x in self._schedules)
        for schedule in self._schedules:
            room = schedule.seat(max(room, 0))

    def describe(self, listing: Listing, load: Load) -> None:
        admission = self._admission
        for streams in self._served:
            streams.offer.cost = streams.cost() / admission.limit
        rehearsed = any(streams.offer.cost for streams in self._served)
        used = self._demand() / admission.limit if rehearsed else admission.busy / TARGET
        listing.used, listing.files = round(max(used, 0), 4), sum(x.files for x in self._schedules)
        load.busy, load.calls, load.behind = round(admission.busy, 3), self.calls, self._late()
        load.fell_behind = sum(streams.fell_behind for streams in self._served)

    def _demand(self) -> float:
        return sum(schedule.demand for schedule in self._schedules)

    def _late(self) -> int:
        return sum(int(schedule.late.sum()) for schedule in self._schedules)
