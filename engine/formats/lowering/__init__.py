"""From a body of ops to the graph of one step, for the ONNX, TFLite and OpenVINO importers.

Each of them only has to read its file into a `ParsedModel`.
"""

from collections.abc import Collection

from voxloom.engine.errors import ModelError
from voxloom.engine.formats.lowering import restarts, streaming
from voxloom.engine.formats.lowering.inputs import SettledInputs, settle_inputs
from voxloom.engine.formats.lowering.walk import Walk, check_support
from voxloom.engine.formats.options import Options, check_names
from voxloom.engine.formats.states import pair_states
from voxloom.engine.graph.nodes import Graph
from voxloom.engine.operators.body import Body, ParsedModel
from voxloom.engine.operators.streaming.recurrences import make_memory


def build(source: ParsedModel, options: Options) -> Graph:
    body = source.body
    check_asked(options, "output or inner tensor", body.names)
    wanted = [*(options.outputs or body.outputs), *(options.states or {}).values()]
    ops = body.needed(wanted)
    check_support(source, ops)
    inputs = settle_inputs(body, ops, wanted, options)
    if inputs.time:
        return streaming.build(source, inputs, options)
    walk = restarts.MeasuringWalk(source)
    graph = _single_step(walk, inputs, wanted, options)
    if not options.separate_windows:
        restarts.check(walk, graph, inputs, options.shapes)
    return graph


def check_asked(options: Options, kind: str, known: Collection[str]) -> dict[str, str]:
    """Check the tensors that the caller names. Return the option that first names each."""
    asked: dict[str, str] = {}
    for option, names in ("outputs", options.outputs), ("states", (options.states or {}).values()):
        check_names(option, names or (), kind, known)
        asked |= {name: option for name in names or () if name not in asked}
    return asked


def _single_step(walk: Walk, inputs: SettledInputs, wanted: list[str], options: Options) -> Graph:
    """Build a model that already describes one step: some inputs and outputs become memories."""
    body = walk.source.body
    b, fed = walk.b, walk.declare(inputs.shapes)
    if options.states is None and len(fed) > 1:
        known = {*fed, *inputs.constants}
        wanted = wanted + [name for name in body.outputs if _inputs_of(body, name) <= known]
    values = walk.main({**fed, **inputs.constants}, list(dict.fromkeys(wanted)))

    states = options.states
    if states is None:
        shapes = {name: values[name].shape for name in body.outputs if name in values}
        feeds = {(origin, name) for name in shapes for origin in _inputs_of(body, name)}
        states = pair_states(inputs.shapes, shapes, feeds)
    for name, output in states.items():
        new, shape = b.tensor(values[output]), inputs.shapes[name]
        if [n for n in new.shape if n != 1] != [n for n in shape if n != 1]:
            raise ModelError(
                f"state {name!r} has shape {shape}, but its next value {output!r} has {new.shape}"
            )
        make_memory(b, name, fed[name], new.reshape(*shape), output)
    outputs = options.outputs or [name for name in body.outputs if name not in states.values()]
    return b.finish({name: b.tensor(values[name]) for name in outputs or body.outputs})


def _inputs_of(body: Body, output: str) -> set[str]:
    read = {output, *(name for op in body.needed([output]) for name in op.reads)}
    return {port.name for port in body.inputs if port.name in read} - body.weights.keys()
