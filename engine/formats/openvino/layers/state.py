"""Variables: Memory pairs in legacy files, and ReadValue with Assign in later ones."""

import numpy as np

from voxloom.engine.errors import ModelError, blame
from voxloom.engine.formats.openvino.net import OPEN, IrLayer, Net
from voxloom.engine.formats.openvino.translation import LayerCall, legacy, modern
from voxloom.engine.formats.openvino.weights import dtype_of
from voxloom.engine.graph import limits
from voxloom.engine.graph.builder import Tensor
from voxloom.engine.operators.call import Value


def pair_variables(net: Net) -> dict[IrLayer, IrLayer]:
    """Find the layer that writes each variable, by the layer that reads it."""
    readers: dict[str, IrLayer] = {}
    writers: dict[str, IrLayer] = {}
    for layer in net.layers.values():
        if layer.kind in (("memory",) if layer.legacy else ("readvalue", "assign")):
            with blame(layer):
                name, reads = _variable(layer), _reads(layer)
                other = (readers if reads else writers).setdefault(name, layer)
                if other is not layer:
                    verb = "reads" if reads else "writes"
                    raise ModelError(f"{other} {verb} the variable {name!r} as well")
                if len(layer.outputs if reads else layer.inputs) != 1:
                    raise ModelError(f"it must have one {'output' if reads else 'input'} port")
    for layers, others, verb in (readers, writers, "writes"), (writers, readers, "reads"):
        for name, layer in layers.items():
            if name not in others:
                raise ModelError(f"{layer}: no layer {verb} its variable, {name!r}")
    return {layer: writers[name] for name, layer in readers.items()}


def _variable(layer: IrLayer) -> str:
    name = layer.data.text("id" if layer.legacy else "variable_id")
    return f"variable {name}" if name.startswith("@") else name  # "@" marks the runtime's own


def _reads(layer: IrLayer) -> bool:
    if layer.legacy:
        return layer.data.choice("index", ("0", "1")) == "1"
    return layer.kind == "readvalue"


@legacy("Memory", inputs=(0, 1))
def _memory(call: LayerCall) -> Value | list[Value]:
    if not _reads(call.layer):
        return _write(call)
    if call.has(0):
        raise ModelError('with index="1" it reads, and takes no input')
    return _read(call)


@modern("ReadValue", inputs=(0, 1))
def _read(call: LayerCall) -> Value:
    call.refuse_time()
    b, name = call.b, _variable(call.layer)
    shape = call[0].shape if call.has(0) else call.shape
    if OPEN in shape:
        raise ModelError("its variable has neither a fixed shape nor an initial value")
    limits.check_size(shape)
    initial = call[0] if call.has(0) else np.zeros(shape)
    if isinstance(initial, Tensor):
        started = b.memory(f"{name}/started", np.zeros(()))
        b.write(f"{name}/started", b.tensor(1))
        value = b.where(started, b.memory(name, np.zeros(shape)), initial)
    else:
        value = b.memory(name, initial)
    if call.layer.legacy:
        return value
    return call.cast(value, dtype_of(call.layer.outputs[0].precision))


@modern("Assign")
def _write(call: LayerCall) -> list[Value]:
    """The macro has what was read as one more input, and the write as one more output."""
    call.refuse_time()
    new, old, name = call[0], call[1], _variable(call.layer)
    if new.shape != old.shape:
        raise ModelError(f"it writes shape {new.shape} to {name!r}, which is read as {old.shape}")
    call.b.write(name, call.b.tensor(new))
    return [new] * (len(call.layer.outputs) + 1)
