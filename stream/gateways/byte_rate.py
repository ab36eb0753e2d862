"""Whether a live call's bytes come at the rate that its format implies.

Only a sender that keeps time can be judged, so a second with a pause or a burst in it counts for
nothing, and a sender of a file is never judged at all.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise

_WINDOW = 1.0  # seconds
_AGREEING = 3  # windows in a row that settle it
_PAUSE = 0.2  # seconds between two packets that no jitter explains
_TOLERANCE = 0.15
_COMPRESSED = 0.6  # of the right rate. G.711 takes half, and other codecs less.
_PACKET_TIMES = 0.02, 0.03  # seconds, as telephones send them


@dataclass
class ByteRateCheck:
    expected: int  # bytes a second
    others: Collection[int]  # the rates for which it might be mistaken
    _times: list[float] = field(default_factory=list)  # of this window's packets
    _window: int = 0  # bytes, after its first packet
    _began: float | None = None
    _total: int = 0  # bytes
    _verdicts: list[bool] = field(default_factory=list)  # whether each recent window was wrong
    _settled: bool = False

    def wrong_rate(self, size: int, now: float) -> float | None:
        """Count a packet. Returns the true bytes a second, once they are surely not as expected."""
        if self._settled:
            return None
        self._total += size
        self._began = now if self._began is None else self._began
        if not self._times or now - self._times[-1] > _PAUSE:
            self._times, self._window = [now], 0
            return None
        self._times.append(now)
        self._window += size
        if (seconds := now - self._times[0]) < _WINDOW:
            return None
        rate = self._window / seconds
        wrong = self._is_wrong(rate, size, self._total / self.expected - (now - self._began))
        judged = wrong or _near(rate, self.expected)
        self._verdicts = [*self._verdicts[1 - _AGREEING :], wrong] if judged else []
        self._settled = self._verdicts.count(wrong) == _AGREEING
        self._times, self._window = [now], 0
        return rate if wrong and self._settled else None

    def _is_wrong(self, rate: float, size: int, lead: float) -> bool:
        """`lead` is the seconds by which the whole call is ahead of the clock."""
        if _near(rate, self.expected):
            return False
        mistaken = any(
            size == round(other * time) and _near(rate, other)
            for other in self.others
            for time in _PACKET_TIMES
        )
        if rate > self.expected:  # A call that is catching up has no lead.
            return mistaken and lead > _WINDOW / 4
        return (mistaken or rate < _COMPRESSED * self.expected) and not self._is_lossy(size)

    def _is_lossy(self, size: int) -> bool:
        """Whether it is slow only for lack of some packets, while others come at the right pace."""
        if (due := size / self.expected) < min(_PACKET_TIMES):
            return False
        intervals = [after - before for before, after in pairwise(self._times)]
        return sum(interval < 1.25 * due for interval in intervals) > len(intervals) / 10


def _near(measured: float, nominal: float) -> bool:
    return abs(measured / nominal - 1) <= _TOLERANCE
