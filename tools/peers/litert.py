"""LiteRT, the runtime of TFLite files, to compare results and speed with."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np

from voxloom.engine.graph.cells import Array, Shape
from voxloom.tools.options.networks import Network
from voxloom.tools.peers import runtimes
from voxloom.tools.peers.runtimes import Buffers, can_run

NAME = "LiteRT"

Details = dict[str, Any]  # of a tensor, as LiteRT gives them


def serves(network: Network) -> bool:
    return can_run(network, "TFLite") and importlib.util.find_spec("ai_edge_litert") is not None


class LiteRt:
    """One stream, on one thread. Quantised ports take and give the floats that they mean."""

    def __init__(self, network: Network, shapes: Mapping[str, Shape], xnnpack: bool = True) -> None:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        model = network.model
        kernels = "BUILTIN" if xnnpack else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
        self._peer = peer = Interpreter(
            str(network.path),
            num_threads=1,
            experimental_op_resolver_type=OpResolverType[kernels],
            experimental_preserve_all_tensors=bool(network.options.get("outputs")),
        )
        tensors = peer.get_tensor_details()
        self.quantised = any(x["quantization_parameters"]["scales"].size for x in tensors)
        inputs, outputs = _by_name(peer.get_input_details()), _by_name(tensors)
        for key in list(peer.get_signature_list())[:1]:
            runner = peer.get_signature_runner(key)
            inputs, outputs = runner.get_input_details(), outputs | runner.get_output_details()
            del runner  # the interpreter refuses to run while something else refers to it

        self._inputs, self._outputs = inputs, {name: outputs[name] for name in model.outputs}
        fed_back = {name: x.fed_by for name, x in model.graph.memories.items() if x.fed_by}
        self._states = [(inputs[name], outputs[output]) for name, output in fed_back.items()]
        for name, shape in {**model.states, **shapes}.items():
            if name in inputs:
                inputs[name] = inputs[name] | {"shape": shape}
                peer.resize_tensor_input(inputs[name]["index"], shape)
        peer.allocate_tensors()
        for name, port in inputs.items():
            value = (network.options.get("constants") or {}).get(name, 0)
            self._set(port, np.broadcast_to(value, port["shape"]))

    def step(self, inputs: Buffers) -> Buffers:
        for name, x in inputs.items():
            self._set(self._inputs[name], x)
        self._peer.invoke()
        outputs = {name: self._get(port) for name, port in self._outputs.items()}
        carried = [(port, self._get(output)) for port, output in self._states]
        for port, x in carried:
            self._set(port, x)
        return outputs

    def _set(self, port: Details, x: Array) -> None:
        step, zero = port["quantization"]
        if step:
            bounds = np.iinfo(port["dtype"])
            x = np.clip(np.round(x / np.float32(step)) + zero, bounds.min, bounds.max)
        self._peer.set_tensor(
            port["index"], x.astype(port["dtype"], copy=False).reshape(port["shape"])
        )

    def _get(self, port: Details) -> Array:
        step, zero = port["quantization"]
        x: Array = self._peer.get_tensor(port["index"]).astype(np.float32, copy=False)
        return (x - zero) * step if step else x


def _by_name(tensors: list[Details]) -> dict[str, Details]:
    return {x["name"]: x for x in tensors}


def run(network: Network, frames: Buffers) -> Buffers:
    """LiteRT's outputs for one utterance, as flat rows."""
    return runtimes.run(network, frames, LiteRt)
