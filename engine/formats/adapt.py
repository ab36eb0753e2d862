"""The options of `load` that work on any format's graph, once it has been read."""

import operator
import os
from pathlib import Path
from typing import Any

from voxloom.engine.errors import ModelError, blame
from voxloom.engine.formats.scores import rescore
from voxloom.engine.graph import limits
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Array
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.graph.timing import EVERY_STEP, Clock, Timeline


def adapt(
    graph: Graph,
    transform: Graph | None,
    softmax: Any,
    counts: Any,
    context: Any,
    subsampling: Any,
) -> Graph:
    if not isinstance(softmax, bool):
        raise ModelError(f"softmax must be True or False, not {softmax!r}")
    left, right = _frames("context", context, 2, 0, "two numbers of frames, left and right")
    (stride,) = _frames("subsampling", [subsampling], 1, 1, "a whole number")
    if not softmax or counts is not None:
        graph = rescore(graph, softmax, None if counts is None else _priors(counts))
    if transform is not None:
        graph = _transformed(graph, transform)
    if left or right or stride > 1:
        graph = _retimed(graph, left, right, stride)
    return graph


def file_option(option: str, given: Any) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise ModelError(f"{option} must be a file's name, not {given!r}")
    return Path(given)


def _frames(option: str, given: Any, count: int, least: int, wanted: str) -> list[int]:
    try:
        values = [operator.index(value) for value in given]
    except TypeError:
        values = []
    if len(values) != count or not least <= min(values) <= max(values) <= limits.MAX_LOOKAHEAD:
        raise ModelError(
            f"{option} must be {wanted}, from {least} to {limits.MAX_LOOKAHEAD:,}, "
            f"not {given if count > 1 else given[0]!r}"
        )
    return values


def _priors(counts: Any) -> Array:
    from voxloom.engine.formats.kaldi.priors import log_priors  # a .vlm loads with no importer

    path = file_option("counts", counts)
    with blame(f"counts: {path}"):
        return log_priors(path)


def _transformed(graph: Graph, transform: Graph) -> Graph:
    """The transform feeds the first input. Any others wait for it."""
    if len(transform.inputs) != 1 or len(transform.outputs) != 1:
        raise ModelError("a feature transform must have one input and one output")
    time = Timeline(b := Builder())
    (first, fed), *others = graph.inputs.items()
    (source,) = transform.inputs.values()
    raw = b.input(first, source.shape)
    results, clock = time.inline("transform", transform, {source.name: raw})
    (features,) = results.values()
    if features.size != fed.size:
        raise ModelError(
            f"the feature transform gives {features.size} values, but the network takes {fed.size}"
        )
    inputs = {n: time.delay(n, b.input(n, node.shape), EVERY_STEP, clock) for n, node in others}
    return time.finish(*time.inline("network", graph, {first: features, **inputs}, clock))


def _retimed(graph: Graph, left: int, right: int, stride: int) -> Graph:
    """Feed the edge frames again, drop as many outputs, and keep one in `stride` of the rest."""
    extra = left + right
    if extra % graph.stride:
        raise ModelError(f"context must add up to a multiple of the stride, {graph.stride}")
    time = Timeline(b := Builder())
    inputs: dict[str, Tensor] = {}
    for name, node in graph.inputs.items():
        inputs[name] = b.input(name, node.shape)
        if extra:
            with b.layer("context"):
                inputs[name] = time.padded(f"context/{name}", inputs[name], left)[0]
    outputs, clock = time.inline("network", graph, inputs, padding=extra)
    return time.finish(outputs, Clock(clock.delay + extra, clock.stride * stride, clock.surplus))
