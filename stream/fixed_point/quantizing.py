"""Calibrating every network of a pipeline, and widening layers until its results are right."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from voxloom.engine import Model, ModelError
from voxloom.engine.graph.formula import FLOAT
from voxloom.engine.quantize import search
from voxloom.engine.quantize.choice import matches
from voxloom.engine.quantize.quantize import Quantizer
from voxloom.stream.errors import ManifestError
from voxloom.stream.fixed_point import comparison, running
from voxloom.stream.fixed_point.running import Recording
from voxloom.stream.stages import bundles
from voxloom.stream.stages.stage import INPUT, Stage


def quantized(
    stages: Sequence[Stage],
    precision: str,
    recordings: Sequence[Recording] | None,
    options: Mapping[str, Any],
) -> list[Stage]:
    networks = [
        model for stage in stages for rate in stage.rates for model in stage.at(rate).networks
    ]
    if not networks:
        raise ManifestError(f"{stages[0].manifest.source}: it has no network to quantise")
    if recordings is not None and stages[0].takes_far_end:
        cause = "a recording has no far end to calibrate it on: use int8x8, with no recordings"
        raise ManifestError(f"{stages[0].manifest.source}: {cause}")
    if any(model.quantization for model in networks) and recordings is not None:
        return quantized(quantized(stages, FLOAT, None, {}), precision, recordings, options)
    own = functools.partial(_own_options, options, networks)
    if recordings is None:  # With no audio to run, each network can only be judged alone.
        return _with_networks(stages, lambda model: model.quantize(precision, **own(model)))

    clips = [*map(running.read, recordings)]
    if not any(clip.samples.any() for clip in clips):
        raise ModelError("the calibration data has no frames, or only silence")
    truth = comparison.Comparison(stages, comparison.excerpt(clips))
    quantizers: dict[Model, Quantizer] = {}
    for stage in stages:
        levels = clips, *truth.copies.values()
        heard = [[running.heard(stages, stage, clip) for clip in level] for level in levels]
        for loaded in map(stage.at, stage.rates):
            logged = False  # whether the next network takes the logarithm of what this one gives
            for number, model in reversed(list(enumerate(loaded.networks))):
                inputs = running.network_inputs(loaded, number, itertools.chain(*heard))
                data, *copies = ([next(inputs) for _ in level] for level in heard)
                quantizers[model] = Quantizer(model, precision, data, copies, logged, **own(model))
                logged = quantizers[model].structure.takes_logarithm

    def build(pinned: bool) -> list[Stage]:
        return _with_networks(stages, lambda model: quantizers[model].build(Model, pinned))

    def behind(stage: Stage, rates: Sequence[int]) -> search.Group:
        """Gather the networks of a stage, and of the denoisers that it hears."""
        group = tuple(quantizers[model] for rate in rates for model in stage.at(rate).networks)
        if stage.hears == INPUT:
            return group
        return group + behind(stages[stage.hears], stages[stage.hears].rates)

    def judge(built: list[Stage]) -> search.Verdicts:
        return [(x, behind(stages[number], [rate])) for number, rate, x in truth.differences(built)]

    return search.search(list(quantizers.values()), build, judge)


def _with_networks(stages: Sequence[Stage], change: Callable[[Model], Model]) -> list[Stage]:
    changed = []
    for stage in stages:
        loaded = [*map(stage.at, stage.rates)]
        models = {each.rate: [*map(change, each.networks)] for each in loaded}
        if any(models[each.rate] != [*each.networks] for each in loaded):
            stage = replace(stage, manifest=bundles.embedding(stage.manifest, loaded, models))
        changed.append(stage)
    return changed


def _own_options(options: Mapping[str, Any], networks: list[Model], model: Model) -> dict[str, Any]:
    """Leave out of the options the layers and inputs that belong to the other networks."""
    own = dict(options)
    for key, has in ("layers", _has_layer), ("input_scales", _has_input):
        own[key] = {
            name: value
            for name, value in (options.get(key) or {}).items()
            if has(model, name) or not any(has(other, name) for other in networks)
        }
    return own


def _has_layer(model: Model, pattern: str) -> bool:
    return any(matches(node.layer, pattern) for node in model.graph.nodes)


def _has_input(model: Model, name: str) -> bool:
    return name in model.inputs
