"""Timing made-up calls before a worker serves, so that it can judge a burst of real ones."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator

import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream.net.protocol import CHUNK, SLACK, WINDOW, Open
from voxloom.stream.net.worker.admission import CallCosts
from voxloom.stream.net.worker.cadence import PACKET, SHORT_FRAME, Cadence
from voxloom.stream.net.worker.streams import ServedStreams
from voxloom.stream.pipeline import Pipeline
from voxloom.stream.runtime.answering import Piece
from voxloom.stream.runtime.chain import state_size
from voxloom.stream.runtime.utterance_stages import UtteranceStages

_RATES = 8000, 16_000, 48_000  # telephones, speech models and browsers; others are interpolated
_MOST, _LANES = 256, 32  # calls of frames, and of chunks: a larger batch is no cheaper for each
_MEMORY = 128 << 20  # bytes of state
_UNMEASURED = 0.8e-6  # seconds a packet: its way through sockets, and states that outgrow the cache
_CREDIT = WINDOW - SLACK  # samples that a stream with none waiting may always send
_SPANS = 3  # that are timed, of which the median counts
_SEARCHES = 4  # calls with which a search for words is timed
_SPREAD = 0.2  # seconds of scores after which a search has reached its usual cost
_UTTERANCE, _SPEECH_RATE = 3, 16_000  # the seconds and the rate of a made-up one
_SOUND, _BANDS, _PITCH = 640, 12, 64  # a made-up vowel's samples, bands, and samples in a period


def measure(pipeline: Pipeline, slots: int, clock: Callable[[], float]) -> CallCosts:
    """What a call of this pipeline costs, in a worker with so many slots."""
    stages = [stage for stage in pipeline.stage_list if not stage.hears_utterances]
    # Noise opens no gate, so a stage that waits for speech is timed alone, as if all spoke.
    gated = [Pipeline(x.name, [x.alone()]) for x in stages if x.when == "speech"]
    parts = [_costs(each, slots, clock) for each in (pipeline, *gated)]
    searching = [x for x in stages if x.decoder.subject == "words" and x.when != "keyword"]
    search = sum(_search_share(Pipeline(x.name, [x.alone()]), clock) for x in searching)
    extra = search + _UNMEASURED / PACKET
    shares = (extra + sum(x.of_call(rate) for x in parts) for rate in _RATES)
    batches = sorted({audio for x in parts for audio in x.batches})
    wastes = (sum(x.waste(audio) for x in parts) for audio in batches)
    return CallCosts(_RATES, (*shares,), (*batches,), (*wastes,))


def time_answers(heard: UtteranceStages) -> None:
    """Give each utterance stage a first figure for its time, which real answers then correct."""
    sounds = itertools.islice(_babble(1, _SOUND), _UTTERANCE * _SPEECH_RATE // _SOUND)
    piece = Piece(0, (np.hstack([*sounds]) / 32768).astype(np.float32).tobytes())
    for answerer in heard.answerers.values():
        answerer.ask([piece], _SPEECH_RATE, answerer.defaults, urgent=True).exception()


def _costs(pipeline: Pipeline, slots: int, clock: Callable[[], float]) -> CallCosts:
    grain, _, cycle = cadence = Cadence.of(pipeline)
    # A large model gains from every doubling, up to a batch that fills the engine's lanes.
    most, enough = (_LANES, cycle) if cadence.hold else (_MOST, cycle / 2)
    most = max(min(slots, most, _MEMORY // state_size(pipeline.stage_list, pipeline.rates[-1])), 1)
    streams = ServedStreams(pipeline, most, 0, clock)
    times = {(calls := 1): _step_time(streams, 1, _RATES[0])}
    # Stop at a batch that takes long enough, unless that is hardly longer than a lone call takes.
    while calls < most and times[1] < cycle * 2:
        if times[calls] > max(enough, 2 * times[1]):
            break
        calls = min(calls * (4 if times[calls] < cycle / 4 else 2), most)
        times[calls] = _step_time(streams, calls, _RATES[0])
    full = [times[calls], *(_step_time(streams, calls, rate) for rate in _RATES[1:])]
    # A batch that fills the core has more calls than these to share the step's own cost.
    own = min(times[1], min(full) / 2)
    each = [(time - own * max(1 - time / cycle, 0)) / calls for time in full]
    return CallCosts(
        _RATES,
        tuple(time / grain for time in each),
        tuple(count * grain for count in times),
        tuple(max(time - each[0] * count, 0) for count, time in times.items()),
    )


def _search_share(pipeline: Pipeline, clock: Callable[[], float]) -> float:
    """What a call takes beyond a new one: its search begins late, and no batch shares it."""
    streams = ServedStreams(pipeline, _SEARCHES, 0, clock)
    early, late = (
        _step_time(streams, _SEARCHES, _RATES[0], after, _babble)
        for after in (0, pipeline.latency + _SPREAD)
    )
    return max(late - early, 0) / _SEARCHES / streams.cadence.grain


def _noise(calls: int, size: int) -> Iterator[Array]:
    """Packets of `size` samples of noise, with a row for each call."""
    return itertools.cycle(np.random.default_rng(0).integers(-5000, 5000, (4, calls, size), "i2"))


def _babble(calls: int, size: int) -> Iterator[Array]:
    """A buzz that changes colour, as vowels do. A search soon dismisses noise, at little cost."""
    packets = max(_SOUND // size, 1)
    random, pulses = np.random.default_rng(0), np.arange(packets * size) % _PITCH == 0
    while True:
        spectra = np.fft.rfft(pulses + random.normal(0, 0.005, (calls, len(pulses))))
        places = np.linspace(0, _BANDS - 1, spectra.shape[1])
        gains = [np.interp(places, range(_BANDS), x) for x in random.normal(size=(calls, _BANDS))]
        sounds = np.fft.irfft(spectra * np.exp(gains))
        sounds *= random.uniform(1500, 15_000, (calls, 1)) / abs(sounds).max(1, keepdims=True)
        yield from np.hsplit(sounds.astype("i2"), packets)


def _step_time(
    streams: ServedStreams,
    calls: int,
    rate: int,
    after: float = 0,
    sound: Callable[[int, int], Iterator[Array]] = _noise,
) -> float:
    """The time from a grain of each call to their replies, once `after` seconds have been run."""
    grain, latency, _ = streams.cadence
    rate = rate if streams.runs_at(rate) else streams.offer.rates[-1]
    chunks, samples = np.zeros(calls, CHUNK), round(rate * grain)
    requests = (Open(0, "", None, rate, "s16le", live=True) for _ in range(calls))
    slots = np.array([streams.open(1, request, None, True, True).slot for request in requests])
    steps, packets = math.ceil(SHORT_FRAME / grain), sound(calls, samples)

    def step(speaking: Array) -> None:
        packet = next(packets)
        for at in range(0, samples, _CREDIT):
            part = packet[:, at : at + _CREDIT]
            chunks["size"] = speaking * part[0].nbytes
            streams.feed(slots, chunks, part[speaking].ravel().view(np.uint8), False)
            chunks["offset"] += chunks["size"]
            while streams.busy:
                for output in streams.run_admitted()[0] or streams.run_background(1.0, calls)[0]:
                    streams.report(output)

    # Calls' frames do not end together. This also warms the caches.
    for n in range(steps + round((latency + after) / grain)):
        step(np.arange(calls) % steps <= n)
    spans = []
    for _ in range(_SPANS):
        started = streams.clock()
        for _ in range(steps):
            step(np.ones(calls, np.bool_))
        spans.append((streams.clock() - started) / steps)
    for slot in slots.tolist():
        streams.close(slot)
    return statistics.median(spans)
