"""One input's events on their way to a printer."""

import heapq
import itertools
import math
from collections.abc import Sequence

from voxloom.stream import Event
from voxloom.stream.corpus.findings import Warnings
from voxloom.tools.common import printable, report
from voxloom.tools.output.events import Printer


class EventOrder:
    """Warnings go to standard error. The events of several channels are put in order of start.

    One that must `wait`, as the printer is another input's, prints all when it ends.
    """

    def __init__(self, printer: Printer, name: str, ids: Sequence[str], wait: bool = False) -> None:
        self._printer, self._name, self._ids, self._wait = printer, name, ids, wait
        self._warnings, self._count = Warnings(), itertools.count()
        self._held: list[tuple[float, int, int, Event]] = []  # a heap
        if not wait:
            printer.begin(name, ids)

    def take(self, stream: int, event: Event) -> None:
        if event.type == "warning":
            if self._warnings.is_new(event):
                report("warning", printable(f"{self._name}: {event.text}"))
        elif len(self._ids) > 1:
            for part in self._printer.parts(event):
                heapq.heappush(self._held, (part.start, stream, next(self._count), part))
        elif self._wait:
            self._held.append((0, stream, next(self._count), event))
        else:
            self._printer.event(self._ids[stream], event)

    def holds(self, horizon: float) -> bool:
        """Whether an event that starts before this time waits to be printed."""
        return bool(self._held) and self._held[0][0] < horizon

    def release(self, horizon: float) -> None:
        """No event is still to come that starts before this time."""
        while self.holds(horizon):
            _, stream, _, event = heapq.heappop(self._held)
            self._printer.event(self._ids[stream], event)

    def end(self, seconds: float, whole: bool) -> None:
        if self._wait:
            self._printer.begin(self._name, self._ids)
        self.release(math.inf)
        self._printer.end(seconds, whole)
