"""Running stages one at a time, with no gates, on audio that is held in memory."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from voxloom.engine import Model
from voxloom.engine.graph.cells import Array
from voxloom.stream.audio.given import opened
from voxloom.stream.decoders.base import Layout, Scores
from voxloom.stream.decoders.networks import Ports
from voxloom.stream.errors import AudioError
from voxloom.stream.results import Result
from voxloom.stream.runtime import offline
from voxloom.stream.stages.assembly import OUTPUT, Assembly
from voxloom.stream.stages.loaded import LoadedStage
from voxloom.stream.stages.manifest import Recipe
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
    """Run a stage at its own rate, whatever the clip's is."""
    return offline.score([Stage.of(stage)], clip.name, [clip.samples], clip.rate)


def heard(stages: Sequence[Stage], stage: Stage, clip: Waveform) -> Waveform:
    """Give the clip as it reaches a stage, after any denoisers before it."""
    if stage.hears == INPUT:
        return clip
    before = stages[stage.hears]
    result = _whole(before.at(clip.rate), heard(stages, before, clip))
    return clip._replace(samples=np.asarray(result.audio))


def network_inputs(stage: LoadedStage, number: int, clips: Iterable[Waveform]) -> Iterator[Ports]:
    """Give, for each clip that the stage hears, the inputs of one of its networks."""
    recipe, model = stage.manifest.recipes[stage.rate], stage.networks[number]
    if number >= recipe.in_graph:
        name = stage.decoder.networks[number - recipe.in_graph]
        undecoded = replace(stage, decoder=Scores())
        for clip in clips:
            yield stage.decoder.network_inputs(stage.layout, name, _whole(undecoded, clip).scores)
        return
    start = _up_to(stage, recipe, number)
    ends = np.cumsum([math.prod(shape) for shape in model.inputs.values()])
    for clip in clips:
        columns = np.split(_whole(start, clip).scores, ends[:-1], axis=1)
        yield dict(zip(model.inputs, columns, strict=True))


def _up_to(whole: LoadedStage, recipe: Recipe, number: int) -> LoadedStage:
    """Make a stage whose scores are the inputs of a network of the graph, side by side."""
    assembly = Assembly(recipe, whole.manifest.locate)
    for earlier in range(number):
        assembly.add(earlier, recipe.networks[earlier], whole.networks[earlier])
    graph = assembly.fed_to(recipe.networks[number], whole.networks[number])
    step, width = whole.framing.hop * graph.stride, graph.outputs[OUTPUT].size
    layout = Layout(whole.rate, step, width, whole.manifest.locate)
    return replace(whole, model=Model(graph), decoder=Scores(), layout=layout, skip=None)


def _whole(stage: LoadedStage, clip: Waveform) -> Result:
    result = run(stage, clip)
    if result.error:
        raise AudioError(f"{clip.name}: {result.error}")
    return result
