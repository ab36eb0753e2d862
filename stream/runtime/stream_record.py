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
from voxloom.stream.runtime.gating import Gate
from voxloom.stream.runtime.history import AudioHistory, Position, UtteranceAudio
from voxloom.stream.runtime.ordering import Timing
from voxloom.stream.stages.stage import Stage

Keys = list[dict[str, Any]]  # for each stage, the keys of its decoder that a stream has set


class ChainProgress(msgspec.Struct):
    """The state that lies between a stream's stages, keyed by their numbers."""

    histories: dict[int, AudioHistory] = {}  # of the input, or the audio that a stage makes
    utterances: dict[int, UtteranceAudio] = {}
    gates: dict[int, Gate] = {}
    saturations: Position = 0  # of the later stages' runs that have ended

    @classmethod
    def blank(cls, stages: Sequence[Stage], position: int, utterances: bool) -> Self:
        progress = cls()
        for number, stage in enumerate(stages):
            if stage.gated:
                progress.gates[number] = Gate()
            elif utterances and stage.finds_speech:
                progress.utterances[number] = UtteranceAudio()
            else:
                continue
            progress.histories[stage.hears] = AudioHistory(position, bytearray())
        return progress

    @property
    def under_way(self) -> bool:
        """Whether an utterance or a span has begun, so that each step has work for the stream."""
        speaking = any(each.start is not None for each in self.utterances.values())
        return speaking or any(gate.spans for gate in self.gates.values())

    def restore(self, saved: "SavedStream") -> None:
        """Take a snapshot's progress, as far as this stream has a use for it."""
        old = saved.progress
        if old.gates.keys() != self.gates.keys():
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


NO_PROGRESS = ChainProgress()  # of all streams that have one stage, and want no utterances


class SavedStream(msgspec.Struct):
    """What a snapshot holds beside its first stage. Each `name` is part of the stored format."""

    fingerprint: bytes
    keys: Keys = msgspec.field(name="settings")
    stages: list[bytes | None]  # a snapshot of each later one that is running
    progress: ChainProgress = msgspec.field(name="course")


class KeyChange(NamedTuple):
    offset: int  # from which the keys hold
    keys: Keys


@dataclass(eq=False, slots=True)
class StreamRecord:
    """All that a chain knows of one stream. `slot` is its slot in the first stage."""

    slot: int
    timing: Timing
    keys: Keys  # These are replaced and never changed, so that streams can share them.
    progress: ChainProgress
    later: dict[int, int] = field(default_factory=dict)  # its slot in each later stage that runs
    changes: list[KeyChange] = field(default_factory=list)  # that wait for their audio

    @property
    def rate(self) -> int:
        return self.timing.rate

    def slot_in(self, number: int) -> int:
        return self.later[number] if number else self.slot

    def decoder(self, number: int) -> Settings | None:
        return own_decoder(self.timing.stages[number], self.rate, self.keys[number])


def own_decoder(stage: Stage, rate: int, keys: dict[str, Any]) -> Settings | None:
    """Give the settings of a stage's decoder with a stream's own keys, if it has any."""
    if not keys:
        return None
    loaded = stage.at(rate)
    try:
        return loaded.decoder.changed(keys, loaded.layout)
    except ValueError as error:
        raise StreamError("settings", f"{stage.name}: {error}") from None
