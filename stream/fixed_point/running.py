"""Running stages one at a time, with no gates, on audio that is held in memory."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.given import opened
from voxloom.stream.errors import AudioError
from voxloom.stream.results import Result
from voxloom.stream.runtime.offline import score_blocks
from voxloom.stream.runtime.slots import Slots
from voxloom.stream.stages.loaded import LoadedStage, feeding
from voxloom.stream.stages.stage import INPUT, Stage

Recording = str | os.PathLike[str] | tuple[ArrayLike, int]


class Waveform(NamedTuple):
    name: str
    samples: Array
    rate: int


def read(recording: Recording) -> Waveform:
    audio, given = recording if isinstance(recording, tuple) else (recording, None)
    with opened(audio, given, None) as (name, blocks, rate):
        return Waveform(name, np.concatenate([np.zeros(0, np.float32), *blocks]), rate)


def run(stage: LoadedStage, clip: Waveform) -> Result:
    """At the stage's own rate, whatever the clip's is."""
    slots = Slots(lambda _: stage, 1, live=False)
    return score_blocks(slots, slots.take, clip.name, [clip.samples], clip.rate)


def heard(parts: Sequence[Stage], part: Stage, clip: Waveform) -> Waveform:
    """The clip as it reaches a stage, after any denoisers before it."""
    if part.hears == INPUT:
        return clip
    before = parts[part.hears]
    result = _whole(before.at(clip.rate), heard(parts, before, clip))
    return clip._replace(samples=np.asarray(result.audio))


def network_inputs(
    stage: LoadedStage, number: int, clips: Iterable[Waveform]
) -> Iterator[dict[str, Array]]:
    """For each clip that the stage hears, what one of its networks is given."""
    start, inputs = feeding(stage.manifest, stage, number), stage.networks[number].inputs
    ends = np.cumsum([math.prod(shape) for shape in inputs.values()])
    for clip in clips:
        rows = _whole(start, clip).scores
        if stage.decoder.runs_network:
            yield stage.decoder.network_inputs(stage.layout, rows)
        else:
            yield dict(zip(inputs, np.split(rows, ends[:-1], axis=1), strict=True))


def _whole(stage: LoadedStage, clip: Waveform) -> Result:
    result = run(stage, clip)
    if result.error:
        raise AudioError(f"{clip.name}: {result.error}")
    return result
