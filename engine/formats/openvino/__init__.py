"""The importer of OpenVINO IR, versions 1 to 7, 10 and 11."""

from dataclasses import replace
from pathlib import Path

from voxloom.engine.errors import ModelError
from voxloom.engine.formats import onnx
from voxloom.engine.formats.openvino import extras, markup, ports
from voxloom.engine.formats.openvino.assembly import Assembly, check_support
from voxloom.engine.formats.openvino.layers.state import pair_variables
from voxloom.engine.formats.openvino.net import LEGACY, Net, NetReader, Port
from voxloom.engine.formats.openvino.weights import Weights
from voxloom.engine.formats.options import Options, check_names
from voxloom.engine.model import Model
from voxloom.engine.operators.body import ParsedModel
from voxloom.engine.operators.macros import OPSET


def read(path: Path, options: Options) -> Model:
    root = markup.parse(path)
    beside = _weights_beside(path)
    reader = NetReader.of(root, Weights(beside))
    net = reader.net(root)
    inputs, outputs = ports.inputs_of(root, reader, net), ports.outputs_of(net)
    if reader.version in LEGACY:
        if options.time:
            raise ModelError("time= needs IR version 10 or later: older files fix every shape")
        options = replace(options, states=options.states or {})  # Memory layers hold their state

    shapes = {given.name: port.dims for port, given in inputs.items()}
    means = extras.means(root, shapes, reader.weights)
    ranges = extras.ranges(root)
    asked = _asked(net, outputs, options)
    wanted = asked if options.outputs else outputs | asked
    check_support(net.needed(wanted.values(), pair_variables(net)))
    assembly = Assembly(reader.weights)
    body = assembly.main(net, inputs, outputs | asked, list(outputs), means)
    graph = onnx.build(ParsedModel(body, OPSET, {}), options)
    return Model(graph, ranges, companions=[beside] if beside.is_file() else [])


def _weights_beside(path: Path) -> Path:
    usual, upper = path.with_suffix(".bin"), path.with_suffix(".BIN")
    return upper if upper.exists() and not usual.exists() else usual


def _asked(net: Net, outputs: dict[str, Port], options: Options) -> dict[str, Port]:
    """The tensors that the caller names."""
    known = ports.tensors_of(net) | {name: {port} for name, port in outputs.items()}
    asked = {}
    fed_back = (options.states or {}).values()
    for option, names in ("outputs", options.outputs or ()), ("states", fed_back):
        check_names(option, names, "output, layer or tensor", known)
        for name in names:
            if len(known[name]) > 1:
                raise ModelError(f"{option} names {name!r}, but several layers have that name")
            (asked[name],) = known[name]
    return asked
