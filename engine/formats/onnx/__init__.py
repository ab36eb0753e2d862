"""The ONNX importer."""

from pathlib import Path

from voxloom.engine.formats.lowering import restarts, stepwise, streaming
from voxloom.engine.formats.lowering.inputs import settle_inputs
from voxloom.engine.formats.lowering.walk import check_support
from voxloom.engine.formats.onnx import shrunk
from voxloom.engine.formats.onnx.file import parse
from voxloom.engine.formats.options import Options, check_names
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.model import Model
from voxloom.engine.operators.body import ParsedModel


def read(path: Path, options: Options) -> Model:
    source = shrunk.restore(parse(path), options)
    return Model(build(source, options), companions=source.companions)


def build(source: ParsedModel, options: Options) -> Graph:
    """The graph of an ONNX model, or of another format's that has been put in the same form."""
    body = source.body
    check_names("outputs", options.outputs or (), "output or inner tensor", body.names)
    check_names("states", (options.states or {}).values(), "output or inner tensor", body.names)
    wanted = [*(options.outputs or body.outputs), *(options.states or {}).values()]
    ops = body.needed(wanted)
    check_support(source, ops)
    inputs = settle_inputs(body, ops, wanted, options)
    if inputs.time:
        return streaming.build(source, inputs, options)
    graph = stepwise.build(walk := restarts.MeasuringWalk(source), inputs, options)
    if not options.separate_windows:
        restarts.check(walk, graph, inputs, options.shapes)
    return graph
