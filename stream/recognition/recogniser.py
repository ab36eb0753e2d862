"""The decoder of many streams: their network runs as one batch, and then each is searched."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import msgspec
import numpy as np

from voxloom.engine.graph.cells import Array
from voxloom.stream import snapshots
from voxloom.stream.decoders import missing
from voxloom.stream.decoders.base import Decoder, Layout, Rows, Settings
from voxloom.stream.decoders.networks import Ports
from voxloom.stream.recognition import beam
from voxloom.stream.recognition.inputs import AcousticInputs
from voxloom.stream.recognition.language import Language
from voxloom.stream.recognition.search import Searcher, UtteranceState
from voxloom.stream.recognition.settings import ACOUSTIC, Search
from voxloom.stream.results import Event

_BAD_VALUE = "the acoustic model's input or state held NaN, infinity or a value above 1e30"
_OVERFLOW = "its search had more paths than it can hold: lower beam, beam_delta or max_active"

_Features = dict[int, tuple[int, Array]]  # for each slot, the number of its next frame, and frames


class KaldiModel:
    """What all the streams of a stage share. Raises ValueError if the parts do not fit."""

    def __init__(self, settings: Search, layout: Layout) -> None:
        self.network = layout.networks[ACOUSTIC]
        self.inputs = AcousticInputs(settings, self.network, layout.width, layout.locate)
        self.language = Language(settings, layout.locate)
        self.seconds = layout.seconds(self.network.stride)  # of a row of acoustic scores
        widths = [int(np.prod(shape)) for shape in self.network.outputs.values()]
        needed = int(self.language.transitions["column"].max()) + 1
        if widths != [needed]:
            raise ValueError(
                f"the transition model is for {needed} scores a frame, "
                f"but the network gives {' and '.join(map(str, widths))}"
            )


class _SavedSearch(msgspec.Struct):
    inputs: bytes
    network: Mapping[str, bytes]
    utterance: UtteranceState
    unknown: list[str]


@dataclass
class _StreamSearch:
    inputs: Array
    searcher: Searcher
    unknown: list[str]  # words of its phrases, yet to be reported


class Recogniser(Decoder):
    def __init__(self, settings: Search, shared: KaldiModel, layout: Layout, slots: int) -> None:
        self._shared, self._layout = shared, layout
        self.networks = layout.start_networks(slots)
        self._work = beam.Work.blank()
        self._defaults, self._settings = settings, dict[int, Search]()
        self._streams: dict[int, _StreamSearch] = {}
        self._warm_up()

    def adopt(self, slot: int, settings: Settings) -> bool:
        before = self._settings.get(slot, self._defaults)
        own = self._settings[slot] = cast(Search, settings)
        if stream := self._streams.get(slot):
            stream.searcher.tune(own)
            if own.phrases != before.phrases:
                stream.unknown = self._unknown(own)
        return True

    def open(self, slot: int, saved: bytes | None) -> None:
        shared, own = self._shared, self._settings.get(slot, self._defaults)
        searcher = Searcher(shared.language, shared.seconds, self._work, own)
        self._streams[slot] = _StreamSearch(shared.inputs.blank(), searcher, self._unknown(own))
        if saved is not None:
            self._resume(slot, saved)

    def restart(self, slot: int) -> None:
        unreported = self._streams[slot].unknown
        super().restart(slot)
        self._streams[slot].unknown = unreported

    def close(self, slot: int) -> None:
        self._settings.pop(slot, None)
        self._streams.pop(slot, None)

    def save(self, slot: int) -> bytes:
        own, network = self._streams[slot], self.networks.save(slot)[ACOUSTIC]
        saved = _SavedSearch(own.inputs.tobytes(), network, own.searcher.utterance, own.unknown)
        return msgspec.msgpack.encode(saved)

    def decode(self, rows: Rows) -> None:
        """Decode in rounds, as a stream's next i-vector rests on its search so far."""
        waiting: _Features = {}
        for slot, count, first, _, at in rows.streams[rows.counts > 0].tolist():
            waiting[slot], stream = (first, rows.scores[at : at + count]), self._streams[slot]
            if stream.unknown:
                events = missing.events(stream.unknown, self._layout.seconds(first))
                rows.emit(slot, *events, row=first)
                stream.unknown = []
        while waiting:
            waiting = self._round(rows, waiting)

    def finish(self, rows: Rows, slot: int, count: int, length: int) -> None:
        if rest := self._shared.inputs.rest(self._streams[slot].inputs, count):
            outputs = self.networks.run(ACOUSTIC, {slot: rest})[slot]
            rows.emit(slot, *(event for event, _ in self._search(slot, outputs)))
        if count and slot not in self.networks.failed:
            outputs = self.networks.flush(ACOUSTIC, slot)
            rows.emit(slot, *(event for event, _ in self._search(slot, outputs)))
        rows.emit(slot, *self._streams[slot].searcher.finish())
        self._report_overflow(rows, slot)

    def _round(self, rows: Rows, waiting: _Features) -> _Features:
        """Run and search each slot's frames up to its next i-vector, and return the rest."""
        inputs, network = self._shared.inputs, self._shared.network
        ready, rest = dict[int, Ports](), {}
        for slot, (first, features) in waiting.items():
            stream, count = self._streams[slot], inputs.room(first)
            searched = stream.searcher.rows, stream.searcher.utterance.voiced
            if ports := inputs.take(stream.inputs, first, features[:count], *searched):
                ready[slot] = ports
            if count < len(features):
                rest[slot] = first + count, features[count:]
        if not ready:
            return rest
        for slot, outputs in self.networks.run(ACOUSTIC, ready).items():
            for event, row in self._search(slot, outputs):
                rows.emit(slot, event, row=inputs.due(row * network.stride + network.lookahead))
            self._report_overflow(rows, slot)
        for slot in self.networks.failed.intersection(ready):
            rows.errors[slot] = f"the stream failed: {_BAD_VALUE}"
        return {slot: frames for slot, frames in rest.items() if slot not in rows.errors}

    def _report_overflow(self, rows: Rows, slot: int) -> None:
        if self._streams[slot].searcher.overflowed:
            rows.errors.setdefault(slot, f"the stream failed: {_OVERFLOW}")

    def _search(self, slot: int, outputs: Ports) -> list[tuple[Event, int]]:
        (scores,) = outputs.values()
        if not len(scores):
            return []
        return list(self._streams[slot].searcher.search(scores.reshape(len(scores), -1)))

    def _unknown(self, own: Search) -> list[str]:
        """List the words of a stream's own phrases that the model lacks.

        The pipeline's own phrases were reported when it was loaded.
        """
        is_own = own.phrases != self._defaults.phrases
        return list(self._shared.language.choice(own.phrases).missing) if is_own else []

    def _warm_up(self) -> None:
        """Load the kernels now, and not while streams wait."""
        self.open(0, None)
        inputs, stream = self._shared.inputs, self._streams[0]
        first = inputs.room(0)
        if inputs.period and self._layout.backend == "native":
            self._shared.network.frame_groups.expect(first, inputs.period)
        inputs.take(stream.inputs, 0, np.zeros((first, self._layout.width), "f"), 0, 0)
        outputs = self._shared.network.outputs
        self._search(0, {name: np.zeros((1, *shape), "f") for name, shape in outputs.items()})
        stream.searcher.finish()
        self.close(0)

    def _resume(self, slot: int, data: bytes) -> None:
        stream, saved = self._streams[slot], snapshots.unpack(data, _SavedSearch)
        if len(saved.inputs) != stream.inputs.nbytes:
            raise snapshots.refusal("its state is laid out by another version of Voxloom")
        self.networks.restore(slot, {ACOUSTIC: saved.network})
        stream.inputs = np.frombuffer(saved.inputs, np.uint8).copy().view(stream.inputs.dtype)
        stream.unknown = saved.unknown
        stream.searcher.resume(saved.utterance)
