"""The importer of OpenVINO IR, versions 1 to 7, 10 and 11."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from voxloom.engine.errors import ModelError
from voxloom.engine.formats import lowering
from voxloom.engine.formats.openvino import extras, markup, ports
from voxloom.engine.formats.openvino.layers.state import pair_variables
from voxloom.engine.formats.openvino.net import LEGACY, IrLayer, IrPort, Net, NetReader
from voxloom.engine.formats.openvino.translation import check_support, macros, write_key
from voxloom.engine.formats.openvino.weights import WeightsFile
from voxloom.engine.formats.options import Options
from voxloom.engine.operators.body import Body, Op, ParsedModel
from voxloom.engine.operators.macros import output_op
from voxloom.engine.runtime.runnable import Runnable


def read(path: Path, options: Options) -> Runnable:
    root = markup.parse(path)
    beside = _weights_beside(path)
    reader = NetReader.of(root, WeightsFile(beside))
    net = reader.net(root)
    inputs, outputs = ports.inputs_of(root, reader, net), ports.outputs_of(net)
    if reader.version in LEGACY:
        if options.time:
            raise ModelError("time= needs IR version 10 or later: older files fix every shape")
        options = replace(options, states=options.states or {})  # Memory layers hold their state

    means = extras.means(root, {x.name: port.dims for port, x in inputs.items()}, reader.weights)
    ranges = extras.ranges(root)
    asked, writers = _asked(net, outputs, options), pair_variables(net)
    check_support(net.needed((asked if options.outputs else outputs | asked).values(), writers))
    ops, weights = [], {}
    for port, x in inputs.items():
        kind, reads = "Identity", [x.name]
        if x.name in means:
            kind, reads = "Sub", [x.name, f"the mean of {x.name}"]
            weights[reads[1]] = means[x.name]
        ops.append(Op(x.name, kind, tuple(reads), (net.key(port),), {}))
    ops += _ops_behind(net, outputs | asked, writers)
    body = Body(tuple(inputs.values()), tuple(outputs), weights, tuple(ops))
    graph = lowering.build(ParsedModel(body), options)
    return Runnable(graph, ranges, companions=[beside] if beside.is_file() else [])


def _weights_beside(path: Path) -> Path:
    usual, upper = path.with_suffix(".bin"), path.with_suffix(".BIN")
    return upper if upper.exists() and not usual.exists() else usual


def _asked(net: Net, outputs: dict[str, IrPort], options: Options) -> dict[str, IrPort]:
    """Find the tensors that the caller names."""
    known = ports.tensors_of(net) | {name: {port} for name, port in outputs.items()}
    asked = {}
    for name, option in lowering.check_asked(options, "output, layer or tensor", known).items():
        if len(known[name]) > 1:
            raise ModelError(f"{option} names {name!r}, but several layers have that name")
        (asked[name],) = known[name]
    return asked


def _ops_behind(
    net: Net, tensors: Mapping[str, IrPort], writers: dict[IrLayer, IrLayer]
) -> list[Op]:
    """Make the ops that give these tensors their names, and write the variables that they read."""
    ends = list(tensors.values())
    ops = macros(net, net.needed(ends, writers), ends, writers)
    for name, port in tensors.items():
        behind = net.needed([port], writers) if writers else []
        writes = [write_key(writers[layer]) for layer in behind if layer in writers]
        ops.append(output_op(name, [net.key(port), *writes]))
    return ops
