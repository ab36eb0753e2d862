"""The record that a chain keeps for each stream, and the form of it that goes into snapshots."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import msgspec

from voxloom.stream import snapshots
from voxloom.stream.audio.sample_format import FLOAT_SIZE
from voxloom.stream.decoders.base import Settings
from voxloom.stream.errors import StreamError
from voxloom.stream.runtime.asking import Agenda
from voxloom.stream.runtime.endpointing import Keys
from voxloom.stream.runtime.gating import Gate
from voxloom.stream.runtime.history import AudioHistory, Position, UtteranceAudio
from voxloom.stream.runtime.ordering import Timing
from voxloom.stream.stages.stage import INPUT, Stage


class Marker(msgspec.Struct):
    """A "turn_end" or, with no stage, a "flushed". It waits for the transcripts before it."""

    time: float
    stage: int
    position: Position
    score: float | None = None


class ChainProgress(msgspec.Struct):
    """The state that lies between a stream's stages, keyed by their numbers."""

    histories: dict[int, AudioHistory] = {}  # of the input, or the audio that a stage makes
    utterances: dict[int, UtteranceAudio] = {}
    gates: dict[int, Gate] = {}
    saturations: Position = 0  # of the later stages' runs that have ended
    agendas: dict[int, Agenda] = {}
    markers: list[Marker] = []
    file: bool = False  # whether its speech may wait to fill a window

    @classmethod
    def blank(cls, stages: Sequence[Stage], position: int, utterances: bool) -> Self:
        progress = cls()
        for number, stage in enumerate(stages):
            if stage.hears_utterances:
                progress.agendas[number] = Agenda()
            elif stage.gated:
                progress.gates[number] = Gate()
            elif utterances and stage.finds_speech:
                progress.utterances[number] = UtteranceAudio()
            elif not stage.hears_history:
                continue
            progress.histories[stage.hears] = AudioHistory(position, bytearray())
        return progress

    @property
    def under_way(self) -> bool:
        """Whether an utterance or a span has begun, so that each step has work for the stream."""
        speaking = any(each.start is not None for each in self.utterances.values())
        speaking = speaking or any(agenda.under_way for agenda in self.agendas.values())
        return speaking or any(gate.spans for gate in self.gates.values())

    @property
    def unanswered(self) -> list[int]:
        """The end of the first utterance that waits for an answer, in each stage that has one."""
        return [agenda.cuts[0].latest for agenda in self.agendas.values() if agenda.cuts]

    def restore(self, saved: "SavedStream", stages: Sequence[Stage], rate: int) -> None:
        """Take a snapshot's progress, as far as this stream has a use for it."""
        old = saved.progress
        if old.gates.keys() != self.gates.keys() or old.agendas.keys() != self.agendas.keys():
            raise snapshots.refusal("it was taken with other stages")
        for number, gate in old.gates.items():
            times = [x for span in gate.spans for x in (span.opened, span.closed)]
            if (saved.stages[number] and not gate.spans) or any(map(math.isnan, times)):
                raise snapshots.refusal("it is damaged")
        uneven = [x.size % FLOAT_SIZE or x.size != len(x.data) for x in old.histories.values()]
        if any(uneven) or any(len(x.data) % FLOAT_SIZE for x in old.utterances.values()):
            raise snapshots.refusal("it is damaged")
        self.histories = {n: old.histories.get(n, each) for n, each in self.histories.items()}
        self.utterances = {n: old.utterances.get(n, each) for n, each in self.utterances.items()}
        self.gates, self.saturations = old.gates, old.saturations
        self.agendas, self.markers, self.file = old.agendas, old.markers, old.file
        if not {x.stage for x in self.markers} <= {INPUT, *self.agendas}:
            raise snapshots.refusal("it is damaged")
        for number, agenda in self.agendas.items():
            history, start = self.histories[stages[number].hears], agenda.endpointer.start
            sound = all(len(x.data) % FLOAT_SIZE == 0 for x in agenda.window)
            sound &= all(len(x.keys) == len(stages) and x.time >= 0 for x in agenda.cuts)
            if not sound or (start is not None and start < history.begin):
                raise snapshots.refusal("it is damaged")
            for cut in agenda.cuts:
                for stage, keys in zip(stages, cut.keys, strict=True):
                    own_decoder(stage, rate, keys)


NO_PROGRESS = ChainProgress()  # of all streams that have one stage, and want no utterances


class SavedStream(msgspec.Struct):
    """What a snapshot holds beside its first stage. Each `name` is part of the stored format."""

    fingerprint: bytes
    keys: Keys = msgspec.field(name="settings")
    stages: list[bytes | None]  # a snapshot of each later one that is running
    progress: ChainProgress = msgspec.field(name="course")
    flushes: Position = 0


class Change(NamedTuple):
    """New keys from an offset on, or a flush there."""

    offset: int
    keys: Keys
    flush: bool = False


@dataclass(eq=False, slots=True)
class StreamRecord:
    """All that a chain knows of one stream. `slot` is its slot in the first stage."""

    slot: int
    timing: Timing
    keys: Keys  # These are replaced and never changed, so that streams can share them.
    progress: ChainProgress
    later: dict[int, int] = field(default_factory=dict)  # its slot in each later stage that runs
    changes: list[Change] = field(default_factory=list)  # that wait for their audio
    flushes: int = 0  # that have been made
    _settings: dict[int, tuple[dict[str, Any], Settings]] = field(default_factory=dict)

    @property
    def rate(self) -> int:
        return self.timing.rate

    @property
    def latest_keys(self) -> Keys:
        return self.changes[-1].keys if self.changes else self.keys

    def slot_in(self, number: int) -> int:
        return self.later[number] if number else self.slot

    def decoder(self, number: int) -> Settings | None:
        return own_decoder(self.timing.stages[number], self.rate, self.keys[number])

    def settings(self, number: int, keys: Keys | None = None) -> Settings:
        """Give a stage's settings with these keys, or else the present ones."""
        stage, own = self.timing.stages[number], (keys or self.keys)[number]
        if number not in self._settings or self._settings[number][0] != own:
            usual = self.timing.loaded[number].decoder
            self._settings[number] = own, own_decoder(stage, self.rate, own) or usual
        return self._settings[number][1]


def own_decoder(stage: Stage, rate: int, keys: dict[str, Any]) -> Settings | None:
    """Give the settings of a stage's decoder with a stream's own keys, if it has any."""
    if not keys:
        return None
    loaded = stage.at(rate)
    try:
        return loaded.decoder.changed(keys, loaded.layout)
    except ValueError as error:
        raise StreamError("settings", f"{stage.name}: {error}") from None
