"""Cutting the silences out of a recording, with a crossfade at each join."""

from collections.abc import Iterable, Iterator

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.results import Event

FADE = 0.02  # seconds


def spoken(events: Iterable[Event]) -> list[tuple[float, float]]:
    """List the times in which any stage found speech or a word. A transcript may span a silence."""
    times = []
    for event in events:
        if event.type in ("speech", "keyword") and event.end:
            times.append((event.start, event.end))
        times += [(word.start, word.end) for word in event.words or ()]
    return times


def kept(speech: Iterable[tuple[float, float]], pause: float, rate: int) -> list[tuple[int, int]]:
    """Widen the speech into stretches of frames that leave `pause` seconds at each join.

    The margins hold the weak starts and ends of words, which detectors miss, and the crossfades.
    """
    margin = max((pause + FADE) / 2, FADE)
    stretches: list[tuple[int, int]] = []
    for start, end in sorted(speech):
        first, last = round((start - margin) * rate), round((end + margin) * rate)
        if stretches and first <= stretches[-1][1]:
            first, before = stretches.pop()
            last = max(last, before)
        stretches.append((first, last))
    return stretches


def spliced(
    blocks: Iterator[Array], stretches: Iterable[tuple[int, int]], rate: int, length: int
) -> Iterator[Array]:
    """Join stretches of a recording of `length` frames. Only their faded edges are changed."""
    fade, reader = round(FADE * rate), _Reader(blocks)
    # The two sides of a join are unrelated noise, whose level an equal-power fade keeps.
    rise = np.sin((np.arange(fade, dtype=np.float32)[:, None] + 0.5) / fade * np.pi / 2)
    tail: Array | None = None
    for first, last in stretches:
        if first + fade > length:
            break
        if first > 0:
            for _ in reader.until(first):
                pass
            head = reader.faded(rise)
            yield head if tail is None else head + tail
        yield from reader.until(last - fade if last < length else length)
        tail = reader.faded(rise[::-1]) if last < length else None
    if tail is not None:
        yield tail


class _Reader:
    """Gives blocks of (frames, channels) again, cut at any frames."""

    def __init__(self, blocks: Iterator[Array]) -> None:
        self._blocks, self._at = blocks, 0
        self._rest: Array = np.empty((0, 1))

    def until(self, frame: int) -> Iterator[Array]:
        while self._at < frame:
            if not len(self._rest):
                if (block := next(self._blocks, None)) is None:
                    raise EOFError
                self._rest = block
            part, self._rest = np.split(self._rest, [frame - self._at])
            self._at += len(part)
            yield part

    def faded(self, gains: Array) -> Array:
        return np.asarray(np.concatenate([*self.until(self._at + len(gains))]) * gains)
