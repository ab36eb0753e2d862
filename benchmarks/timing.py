"""Fair timing: contenders take turns on one core, so that all meet the same machine."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import click

Key = TypeVar("Key")
Item = TypeVar("Item")
Work = Callable[[], object]

TURNS = 15
_STRETCH = 8  # packets between looks at the clock, which is slow if it is the CPU's

seconds_option = click.option(
    "--seconds",
    type=click.FloatRange(0, 600, min_open=True),
    default=1.0,
    show_default=True,
    help="How long each contender runs for each figure.",
)


def race(
    contenders: Mapping[Key, Work],
    seconds: float,
    turns: int = TURNS,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[Key, float]:
    """The median seconds a call of each contender. With 0 seconds, a turn is a call."""
    samples: dict[Key, list[float]] = {key: [] for key in contenders}
    for _ in range(turns):
        for key, work in contenders.items():
            if seconds:
                work()  # brings its data back to the cache
            calls, start = 0, clock()
            while (elapsed := clock() - start) < seconds / turns or not calls:
                work()
                calls += 1
            samples[key].append(elapsed / calls)
    return {key: statistics.median(times) for key, times in samples.items()}


def fastest(settings: Mapping[Key, Work]) -> Key:
    """Which of a peer's settings to race with, from a short trial."""
    times = race(settings, 0.2, turns=5)
    return min(times, key=times.__getitem__)


def race_over(
    packets: Sequence[Item], contenders: Mapping[Key, Callable[[Item], object]], seconds: float
) -> dict[Key, float]:
    """Each contender's CPU seconds a packet, on all threads, as it goes round and round them."""

    def stretches(take: Callable[[Item], object]) -> Work:
        endless = itertools.cycle(packets)

        def work() -> None:
            for packet in itertools.islice(endless, _STRETCH):
                take(packet)

        return work

    work = {key: stretches(take) for key, take in contenders.items()}
    times = race(work, seconds, clock=time.process_time)
    return {key: taken / _STRETCH for key, taken in times.items()}
