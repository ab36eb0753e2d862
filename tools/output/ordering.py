"""One input's events on their way to a printer."""

import heapq
import itertools
import math
from collections.abc import Sequence

from voxloom.stream import Event
from voxloom.stream.corpus.listing import WarningFilter
from voxloom.stream.texts import printable
from voxloom.tools.common import report
from voxloom.tools.output.events import Printer


class EventOrder:
    """Prints warnings to standard error, and the events of several channels in order of start.

    With `wait`, nothing is printed until the end, so that other inputs can share the printer.
    """

    def __init__(self, printer: Printer, name: str, ids: Sequence[str], wait: bool = False) -> None:
        self._printer, self._name, self._ids, self._wait = printer, name, ids, wait
        self._warnings, self._count = WarningFilter(), itertools.count()
        self._held: list[tuple[float, int, int, Event]] = []  # a heap
        if not wait:
            printer.begin(name, ids)

    def take(self, stream: int, event: Event) -> None:
        if event.type == "unknown_word":
            report("warning", printable(f"the model cannot hear {event.label!r} in the phrases"))
        elif event.type == "warning":
            if self._warnings.is_new(event):
                report("warning", printable(f"{self._name}: {event.text}"))
        elif len(self._ids) > 1:
            for part in self._printer.parts(event):
                heapq.heappush(self._held, (part.start, stream, next(self._count), part))
        elif self._wait:
            self._held.append((0, stream, next(self._count), event))
        else:
            self._printer.event(self._ids[stream], event)

    def release(self, watermark: float) -> None:
        """Print the held events that start before this time, as no earlier one can come."""
        while self._held and self._held[0][0] < watermark:
            _, stream, _, event = heapq.heappop(self._held)
            self._printer.event(self._ids[stream], event)

    def end(self, seconds: float, whole: bool) -> None:
        if self._wait:
            self._printer.begin(self._name, self._ids)
        self.release(math.inf)
        self._printer.end(seconds, whole)
