"""Keeping the histories of a chain's streams: as long as any stage needs, and no longer."""

from collections.abc import Iterable, Mapping, Sequence

from voxloom.engine.graph.cells import Array
from voxloom.stream.runtime.history import MAX_UTTERANCE, AudioHistory
from voxloom.stream.runtime.slots import Slots
from voxloom.stream.runtime.stream_record import StreamRecord
from voxloom.stream.stages.stage import INPUT, Stage
from voxloom.stream.utterances.base import MAX_PAD, UtteranceSettings

_MARGIN = 0.25  # seconds of history beyond what is known to be needed


class Histories:
    def __init__(self, stages: Sequence[Stage], pools: Sequence[Slots]) -> None:
        self._stages, self._pools, self._input = stages, pools, pools[0].sources
        self.passes_input = any(x.hears == INPUT and not x.hears_history for x in stages[1:])
        self._speech = [number for number, stage in enumerate(stages) if stage.finds_speech]
        self._margin = _MARGIN + sum(x.pre_roll + x.at(x.rates[-1]).latency for x in stages)
        self._margin += MAX_PAD * any(stage.hears_utterances for stage in stages)

    def of(self, stream: StreamRecord, number: int, coming: int = 0) -> AudioHistory:
        """Give the history of a stage's audio. The input's is first brought up to date.

        It ends where the input does, less the `coming` samples that are about to be appended.
        """
        history = stream.progress.histories[number]
        if number == INPUT:
            history.set_end(self._input.samples(stream.slot) - coming)
        return history

    def add(
        self, streams: Mapping[int, StreamRecord], number: int, made: dict[int, Array]
    ) -> list[int]:
        """Add a stage's audio to the histories of it. Returns the streams whose histories grew."""
        return [
            slot
            for slot, audio in made.items()
            if (stream := streams.get(slot))
            and number in stream.progress.histories
            and self.of(stream, number, len(audio)).append(audio)
        ]

    def trim(self, stream: StreamRecord) -> None:
        """Drop the history in which nothing can begin any more."""
        starts = (self._pools[n].earliest_start(stream.slot_in(n)) for n in self._speech)
        start = int((min(starts, default=0) - self._margin) * stream.rate)
        unfed = [x.start + x.fed for gate in stream.progress.gates.values() for x in gate.spans]
        for number in stream.progress.histories:
            history = self.of(stream, number)
            oldest = max(min([start, *unfed]), history.end - MAX_UTTERANCE * stream.rate)
            history.trim(min([oldest, *self._unheard(stream, number)]), stream.rate)
            if number == INPUT and not self.passes_input:  # so the turn can add to it by itself
                self._pools[0].tap(stream.slot, history.spare())

    def _unheard(self, stream: StreamRecord, heard: int) -> Iterable[int]:
        """Give where the stages that may wait for answers have got to, in one stage's audio."""
        for number, stage in enumerate(self._stages):
            if stage.hears == heard and isinstance(stage.decoder, UtteranceSettings):
                end, agenda = stream.progress.histories[heard].end, stream.progress.agendas[number]
                yield agenda.needed_from(end, stream.rate, stage.decoder)
            elif stage.hears == heard and stage.turns != INPUT and number in stream.later:
                yield self._pools[number].sources.samples(stream.later[number])
