"""How far a job has come, how fast it goes and how long it has left."""

import time

from voxloom.stream.corpus.run import Progress
from voxloom.tools.common import report
from voxloom.tools.output.terminal import Bar, StatusLine, clock

_LOGGING = 30  # seconds between lines, where standard error is no terminal


class Meter:
    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self.line = StatusLine(delay=0.5)
        self._logged = time.monotonic()
        self._first: tuple[float, Progress] | None = None  # so that starting up does not count

    def show(self, progress: Progress) -> None:
        now = time.monotonic()
        if self._first is None and progress.seconds:
            self._first = now, progress
        if self.line.due:
            bar = [] if progress.share is None else [Bar(progress.share)]
            self.line.show(*bar, self._describe(progress, now))
        elif not self.line.enabled and progress.share is not None and now > self._logged + _LOGGING:
            report("progress", self._describe(progress, now).strip())
            self._logged = now

    def _describe(self, progress: Progress, now: float) -> str:
        parts = [] if progress.share is None else [f"{int(100 * progress.share):3}%"]
        if self._inputs > 1:
            parts.append(f"{progress.inputs:,}/{self._inputs:,} files")
        parts.append(f"{clock(progress.seconds)} audio")
        if self._first and (elapsed := now - self._first[0]) > 0.3:
            first = self._first[1]
            speed = max(progress.seconds - first.seconds, 0) / elapsed
            parts.append(f"{speed:,.{int(speed < 10)}f}x")
            if progress.share and (gained := progress.share - (first.share or 0)) > 0:
                parts.append(f"{clock(elapsed * (1 - progress.share) / gained + 0.99)} left")
        return "  ".join(parts)
