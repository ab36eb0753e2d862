"""A model that already describes one step: some of its inputs and outputs become memories."""

from collections.abc import Mapping

import numpy as np

from voxloom.engine.errors import ModelError, blame
from voxloom.engine.formats.lowering.inputs import Inputs
from voxloom.engine.formats.lowering.walk import Walk
from voxloom.engine.formats.options import Options
from voxloom.engine.formats.states import pair_states
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.cells import Shape, sources
from voxloom.engine.graph.nodes import Graph, Memory
from voxloom.engine.operators.body import Body
from voxloom.engine.operators.call import Whole


def build(walk: Walk, inputs: Inputs, options: Options) -> Graph:
    body = walk.source.body
    b, fed = walk.b, declare(walk, inputs.shapes)
    wanted = [*(options.outputs or body.outputs), *(options.states or {}).values()]
    if options.states is None and len(fed) > 1:
        known = {*fed, *inputs.constants}
        wanted += [name for name in body.outputs if _inputs_of(body, name) <= known]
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


def declare(walk: Walk, shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
    """An input node for each. Which of them are states is known only after the walk."""
    fed = {}
    for port in walk.source.body.inputs:
        if port.name in shapes:
            with blame(f"input {port.name!r}"):
                x = walk.b.input(port.name, shapes[port.name])
            fed[port.name] = x if port.dtype == np.float32 else Whole(walk.b, x.cells)
    return fed


def make_memory(b: Builder, name: str, old: Tensor, new: Tensor, output: str = "") -> None:
    """Turn the input node of `old` into a memory that starts at zero."""
    memory = Memory(layer=name, name=name, initial=np.zeros(old.shape, np.float32), fed_by=output)
    b.nodes[sources(old.cells)[0]] = memory
    b.write(name, new)


def _inputs_of(body: Body, output: str) -> set[str]:
    read = {output, *(name for op in body.needed([output]) for name in op.reads)}
    return {port.name for port in body.inputs if port.name in read} - body.weights.keys()
