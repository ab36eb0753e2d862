"""The state of the streams that run at one native rate: a flat record for each slot."""

from collections import Counter

import numpy as np

from voxloom.engine.backend import Backend, RingView, State, offsets
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.nodes import DRAINED, SATURATIONS
from voxloom.engine.structs import MIRROR, REFLECT, STREAM, ZERO
from voxloom.stream.audio.resample import Resampler
from voxloom.stream.audio.sample_format import FLOAT_SIZE, SampleFormat, SampleFormats
from voxloom.stream.stages.assembly import OUTPUT
from voxloom.stream.stages.loaded import LoadedStage

Filters = dict[str, Resampler]  # by their names in a snapshot
INWARD, OUTWARD, FAR = "resampler", "back", "far"
_FIELDS = {INWARD: "inward", OUTWARD: "outward", FAR: "far"}  # of a `STREAM`
NEVER = 1 << 62  # an offset


class Sources:
    """What each slot is fed, whichever native rate it runs at."""

    def __init__(self, slots: int) -> None:
        self.natives = np.zeros(slots, np.int64)  # 0 while the slot is free
        self.rates = np.ones(slots, np.int64)
        self.formats = SampleFormats(slots)
        self.fed = np.zeros(slots, np.int64)  # bytes, with floats counted as if encoded
        self.taken = np.zeros(slots, np.int64)  # those of them that have had their turn
        self.stops = np.full(slots, NEVER)  # a turn takes none beyond these, nor an end there

    def samples(self, slot: int) -> int:
        """Count the samples of a stream that have had their turn."""
        return self.formats[slot].samples(self.taken.item(slot))


class Records:
    """A record holds the network's memories, a `STREAM`, and the samples of unfinished frames.

    The history of a resampler, whose size depends on the stream's rate, lies in that resampler.
    """

    def __init__(self, stage: LoadedStage, slots: int, backend: Backend) -> None:
        self._stage, framing = stage, stage.framing
        size = STREAM.size + FLOAT_SIZE * framing.channels * max(framing.size, framing.least)
        self.state = State(stage.model.graph, backend.rings, slots, size)
        own = self.state.records[:, self.state.size :]
        self.streams = own[:, : STREAM.size].view(STREAM.dtype)[:, 0]
        self.history = own[:, STREAM.size : size].view(np.float32)
        self.filters: dict[int, Filters] = {}  # for each rate in use
        self.resumed_saturations = np.zeros(slots, np.int64)  # counted before a snapshot
        self._users = Counter[int]()
        self._saved = {f"engine.{name}": self.state.memories[name] for name in stage.model.states}

    def description(self) -> dict[str, int | Array]:
        """Tell the compiled turn of the stage and the records."""
        stage, framing, graph = self._stage, self._stage.framing, self._stage.model.graph
        return {
            "native": stage.rate,
            "records": self.state.records,
            "pitch": self.state.records.strides[0],
            "own": self.state.size,
            "drained": offsets(graph)[0][DRAINED] if graph.tail else 0,
            "size": framing.size,
            "hop": framing.hop,
            "lead": framing.lead,
            "least": framing.least,
            "history": self.history.shape[1] // framing.channels,
            "channels": framing.channels,
            "edge": {"zero": ZERO, "mirror": MIRROR, "reflect": REFLECT}[framing.edge],
            "lookahead": graph.lookahead,
            "stride": graph.stride,
            "tail": graph.tail,
            "outputs": graph.outputs[OUTPUT].size,
            "skip": -1 if stage.skip is None else stage.skip,
        }

    def open(self, slot: int, rate: int, format: SampleFormat) -> None:
        native, slots = self._stage.rate, len(self.streams)
        if rate not in self.filters:
            filters = {} if rate == native else {INWARD: Resampler(rate, native, slots)}
            if filters and self._stage.skip is not None:
                filters[OUTWARD] = Resampler(native, rate, slots)
            if filters and self._stage.framing.channels > 1:
                filters[FAR] = Resampler(rate, native, slots)
            self.filters[rate] = filters
        self._users[rate] += 1
        self.reset(slot, rate, format)

    def reset(self, slot: int, rate: int, format: SampleFormat) -> None:
        self.state.reset(slot)
        self.resumed_saturations[slot] = 0
        stream = self.streams[slot]
        stream["width"], stream["channels"] = format.width, format.channels
        stream["alaw"] = format.encoding == "alaw"
        for name, resampler in self.filters[rate].items():
            stream[_FIELDS[name]] = resampler.words.ctypes.data
            resampler.history.recent[slot] = resampler.history.seen[slot] = 0

    def close(self, slot: int, rate: int) -> None:
        self.state.release([slot])
        self._users[rate] -= 1
        if not self._users[rate]:
            del self._users[rate], self.filters[rate]

    def frames_in_all(self, slot: int, rate: int, coming: int) -> int:
        """Count the frames of a stream that ends after so many more samples."""
        inward = self.filters[rate].get(INWARD)
        native = inward.coming(slot, coming, True) if inward else coming
        return self._stage.framing.count(int(self.streams["seen"][slot]) + native)

    def saturations(self, slots: Array) -> Array:
        """Count, for each of these streams, the values that have not fitted fixed point."""
        total = self.resumed_saturations[slots]
        for counts in (x[slots] for name, x in self.state.memories.items() if SATURATIONS in name):
            total += np.nansum(counts.reshape(len(slots), -1), 1, float).astype(np.int64)
        return total

    def arrays(self, rate: int) -> dict[str, Array | RingView]:
        """Give views with a row for each slot, by their names in a snapshot at this rate."""
        arrays = {"given": self.streams["given"], "rows": self.streams["rows"]}
        arrays |= {"framer.recent": self.history, "framer.seen": self.streams["seen"]}
        for name, resampler in self.filters[rate].items():
            arrays |= resampler.history.arrays(name)
        return arrays | self._saved
