"""Timing made-up calls before a worker serves, so that it can judge a burst of real ones."""

import math
from collections.abc import Callable

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.net.protocol import CHUNK, Open
from voxloom.stream.net.worker.admission import Costs
from voxloom.stream.net.worker.streams import ServedStreams
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.runtime import ragged
from voxloom.stream.runtime.chain import state_size

_PACKET = 0.02  # seconds
_RATES = 8000, 16_000, 48_000  # telephones, speech models and browsers; others are interpolated
_MOST = 256  # calls: a larger batch is no cheaper for each
_MEMORY = 128 << 20  # bytes of state
_SPANS = 3  # that are timed, of which the middle one counts


def rehearse(pipeline: Pipeline, slots: int, clock: Callable[[], float]) -> Costs:
    """Noise opens no gate, so a stage that waits for speech is timed alone, as if all spoke."""
    gated = [Pipeline(x.name, [x]) for x in pipeline.parts if x.when == "speech"]
    costs, *more = (_costs(each, slots, clock) for each in (pipeline, *gated))
    shares = (sum(x.of_call(rate) for x in (costs, *more)) for rate in _RATES)
    return Costs(_RATES, (*shares,), costs.batches, costs.wastes)


def _costs(pipeline: Pipeline, slots: int, clock: Callable[[], float]) -> Costs:
    most = max(min(slots, _MOST, _MEMORY // state_size(pipeline.parts, pipeline.rates[-1])), 1)
    streams, frame = ServedStreams(pipeline, most, 0, clock), pipeline.frame_seconds
    times = {(calls := 1): _step_time(streams, 1, _RATES[0], frame)}
    # Stop at a batch that fills half the core, unless it takes hardly longer than a lone call does.
    while calls < most and times[1] < _PACKET * 2:
        if times[calls] > max(_PACKET / 2, 2 * times[1]):
            break
        calls = min(calls * (4 if times[calls] < _PACKET / 4 else 2), most)
        times[calls] = _step_time(streams, calls, _RATES[0], frame)
    full = [times[calls], *(_step_time(streams, calls, rate, frame) for rate in _RATES[1:])]
    # A batch that fills the core has more calls than these to share the step's own cost.
    own = min(times[1], min(full) / 2)
    each = [(time - own * max(1 - time / _PACKET, 0)) / calls for time in full]
    return Costs(
        _RATES,
        tuple(time / _PACKET for time in each),
        tuple(count * _PACKET for count in times),
        tuple(max(time - each[0] * count, 0) for count, time in times.items()),
    )


def _step_time(streams: ServedStreams, calls: int, rate: int, frame: float) -> float:
    """For a packet of each call, from its bytes to those of the reply."""
    chunks, size = np.zeros(calls, CHUNK), 2 * round(rate * _PACKET)
    requests = (Open(0, "", None, rate, "s16le", live=True) for _ in range(calls))
    chunks["slot"] = [streams.open(1, request, None, True, True).slot for request in requests]
    steps = math.ceil(max(frame, 0.08) / _PACKET)
    random = np.random.default_rng(0)
    noise = random.integers(-5000, 5000, (calls + steps) * size // 2, np.int16).view(np.uint8)

    def step(sizes: Array) -> None:
        chunks["size"] = sizes
        streams.feed(chunks, ragged.starts(sizes), noise[random.integers(steps) * size :], False)
        chunks["offset"] += chunks["size"]
        while streams.busy:
            for news in streams.run_first()[0] or streams.run_rest(1.0, calls)[0]:
                streams.report(news)

    # Calls' frames do not end together. This also warms the caches.
    for n in range(steps):
        step(np.where(np.arange(calls) % steps >= n, size, 0))
    spans = []
    for _ in range(_SPANS):
        started = streams.clock()
        for _ in range(steps):
            step(np.full(calls, size))
        spans.append((streams.clock() - started) / steps)
    for slot in chunks["slot"].tolist():
        streams.close(slot)
    return sorted(spans)[_SPANS // 2]
