"""The decoder that searches over tokens share: its streams, and their snapshots."""

from collections.abc import Sequence
from typing import cast

import msgspec

from voxloom.engine.graph.cells import Array
from voxloom.stream import snapshots
from voxloom.stream.decoders.base import Decoder, Layout, Rows, Settings
from voxloom.stream.decoders.hypotheses import UNKNOWN, Hypothesis
from voxloom.stream.decoders.search import MAX_BEAM, TokenSearch
from voxloom.stream.decoders.utterances import SearchState, StreamSearch

_SAVED = Hypothesis.__struct_fields__.index("match")


class BeamDecoder(Decoder):
    """Takes all streams through their frames in step. A subclass extends their beams."""

    def __init__(self, settings: TokenSearch, layout: Layout) -> None:
        self._layout, self._lexicon = layout, settings.lexicon(layout)
        self._defaults, self._settings = settings, dict[int, TokenSearch]()
        self._streams: dict[int, StreamSearch] = {}
        self._start = b""  # the `state` of a hypothesis at the start of a stream

    def advance(self, streams: Sequence[StreamSearch], frames: Array) -> None:
        """Extend each stream's beam by its frame. It is left empty if a network gives NaN."""
        raise NotImplementedError

    def adopt(self, slot: int, settings: Settings) -> bool:
        own = self._settings[slot] = cast(TokenSearch, settings)
        if slot in self._streams:
            self._streams[slot].change(own)
        return True

    def open(self, slot: int, saved: bytes | None) -> None:
        own = self._settings.get(slot, self._defaults)
        if saved is None:
            utterance = SearchState([Hypothesis(state=self._start)], spotting=own.wakes)
        else:
            utterance = self._restored(saved)
        stream = self._streams[slot] = StreamSearch(own, self._lexicon, utterance)
        # The pipeline's own phrases were reported when it was loaded.
        if saved is None and stream.matcher and own.phrases != self._defaults.phrases:
            utterance.unknown = stream.matcher.missing

    def restart(self, slot: int) -> None:
        super().restart(slot)
        self._streams[slot].utterance.unknown = []

    def close(self, slot: int) -> None:
        self._settings.pop(slot, None)
        self._streams.pop(slot, None)

    def save(self, slot: int) -> bytes:
        utterance = self._streams[slot].utterance
        beam = [msgspec.structs.astuple(each)[:_SAVED] for each in utterance.beam]
        return msgspec.msgpack.encode(msgspec.structs.replace(utterance, beam=beam))

    def decode(self, rows: Rows) -> None:
        each = self._lexicon.frames
        frames = rows.scores.reshape(-1, self._layout.width // each)
        live = rows.streams[rows.counts > 0].tolist()
        for slot, _, first, length, _ in live:
            stream = self._streams[slot]
            stream.length, stream.utterance.frames = length / self._layout.rate, first * each
            rows.emit(slot, *stream.start(), row=first)
        done = 0
        while live := [x for x in live if done < x[1] * each and x[0] not in rows.errors]:
            streams = [self._streams[slot] for slot, *_ in live]
            beams = [stream.utterance.beam for stream in streams]
            self.advance(streams, frames[[at * each + done for *_, at in live]])
            for (slot, _, first, _, _), stream, beam in zip(live, streams, beams, strict=True):
                if not stream.utterance.beam:
                    stream.utterance.beam = beam
                    rows.errors[slot] = "the stream failed: its search met NaN or infinity"
                elif events := stream.listen(ends_row=done % each == each - 1):
                    rows.emit(slot, *events, row=first + done // each)
            done += 1

    def finish(self, rows: Rows, slot: int, count: int, length: int) -> None:
        stream = self._streams[slot]
        stream.length = length / self._layout.rate
        rows.emit(slot, *stream.finish())

    def _restored(self, saved: bytes) -> SearchState:
        """Check a saved state, which may come from a peer."""

        def is_sound(each: Hypothesis) -> bool:
            known = max(each.tokens, default=0) < len(self._lexicon.vocabulary.tokens)
            scores = each.closed < 1e30 and each.open < 1e30 and each.score > -1e30
            chances = all(UNKNOWN <= chance <= 1 for chance in each.chances)
            fits = len(each.tokens) == len(each.spans) == len(each.chances)
            return known and scores and chances and fits and len(each.state) == len(self._start)

        utterance = snapshots.unpack(saved, SearchState)
        for each in utterance.beam:
            each.chances = each.chances or (UNKNOWN,) * len(each.tokens)
        if not (0 < len(utterance.beam) <= MAX_BEAM and all(map(is_sound, utterance.beam))):
            raise snapshots.refusal("it is damaged")
        return utterance
