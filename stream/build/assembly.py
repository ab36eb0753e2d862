"""Joining a front end, networks and overlap-add into one graph."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from voxloom.engine import Model
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.nodes import SATURATIONS, STEPS, Graph
from voxloom.engine.graph.timing import Timeline
from voxloom.engine.layers.activations import sigmoid
from voxloom.engine.layers.norms import softmax
from voxloom.engine.layers.recurrent import Activation
from voxloom.stream.build.manifest import Network, Quiet, Recipe, Signal
from voxloom.stream.decoders.base import Audio
from voxloom.stream.frontends.base import Frame
from voxloom.stream.frontends.spectral import Stft, Window

SAMPLES, FILLED, OUTPUT = "samples", "filled", "output"  # the graph's ports
_ACTIVATIONS: dict[str, Activation] = {"none": lambda x: x, "sigmoid": sigmoid, "softmax": softmax}


class Assembly:
    """Named signals flow from stage to stage, all on one clock. Raises ValueError on a misfit."""

    def __init__(self, recipe: Recipe, locate: Callable[[str], Path]) -> None:
        """Begin with the front end. `add` then joins each network."""
        self._recipe, self._frontend = recipe, recipe.frontend
        self._b = b = Builder()
        self._time = Timeline(b)
        self.framing = self._frontend.framing(recipe.rate)
        frame = Frame(b.input(SAMPLES, (self.framing.size,)), b.input(FILLED, ()))
        with b.layer("frontend"):
            features = self._frontend.build(self._time, frame, recipe.rate, locate)
        self._signals, self._clock = dict(features.signals), features.clock
        self._latest: Signal = "features"

    def fed_to(self, network: Network, model: Model) -> Graph:
        """The graph whose output is what this network would be given next, for calibration."""
        inputs = self._inputs(network, model)
        joined = self._b.concat([inputs[port].reshape(-1) for port in model.inputs])
        return self._time.finish({OUTPUT: joined}, self._clock)

    def scores(self) -> Graph:
        """The graph whose output is the last stage's."""
        scores, quiet = self._signals[self._latest].reshape(-1), self._recipe.quiet
        if quiet is None:
            return self._time.finish({OUTPUT: scores}, self._clock)
        due = self._quiet_too_long(scores, quiet)
        return _forgetting(self._time.finish({OUTPUT: scores}, self._clock), due)

    def audio(self, settings: Audio) -> tuple[Graph, int]:
        """The graph whose output is a hop of audio, and the samples that the last stage gives."""
        frontend, b, hop, size = self._frontend, self._b, self.framing.hop, self.framing.size
        if not isinstance(frontend, Window) or self._clock.stride > 1:
            raise ValueError('audio needs a "window" or "stft" front end, with no subsampling')
        if self._clock.surplus:
            raise ValueError("audio needs a frame out for each frame in: pad the convolutions")
        if self._recipe.quiet:
            raise ValueError("reset_when_quiet follows a score, and this pipeline makes audio")
        if self._recipe.networks and self._latest == "features":
            raise ValueError(
                'for audio, the last network needs gives = "mask", "spectrum" or "samples"'
            )
        with b.layer("overlap-add"):
            block = self._signal("samples").reshape(-1)
            if not hop <= block.size <= size:
                raise ValueError(f"audio needs {hop} to {size} samples a frame, not {block.size}")
            if settings.window and block.size == size:
                block = block * frontend.synthesis_window(self._recipe.rate)
            elif frontend.scale != 1:
                block = block / frontend.scale
            if overlap := block.size - hop:
                name = self._time.unique("overlap")
                past = b.memory(name, np.zeros(overlap))
                block = b.concat([block[:overlap] + past, block[overlap:]])
                b.write(name, self._time.when(self._clock, block[hop:], past))
        return self._time.finish({OUTPUT: block[:hop]}, self._clock), block.size

    def _inputs(self, network: Network, model: Model) -> dict[str, Tensor]:
        takes = network.takes or self._latest
        if isinstance(takes, str):
            takes = dict.fromkeys(list(model.inputs)[:1], takes)
        if takes.keys() != model.inputs.keys():
            raise ValueError(
                f"{network.path} has the inputs {list(model.inputs)}: "
                "name each of them in takes, states or constants"
            )
        inputs = {port: self._signal(signal) for port, signal in takes.items()}
        for port, x in inputs.items():
            if x.size != math.prod(model.inputs[port]):
                raise ValueError(
                    f"input {port!r} of {network.path} has shape {model.inputs[port]}, "
                    f"but a frame of {takes[port]} has {x.size} values"
                )
        return inputs

    def add(self, number: int, network: Network, model: Model) -> None:
        name, inputs = f"network{number}", self._inputs(network, model)
        if network.outputs is None and len(model.outputs) != 1:
            raise ValueError(
                f"{network.path} has {list(model.outputs)}: choose with outputs = [...]"
            )
        outputs, clock = self._time.inline(name, model.graph, inputs, self._clock)
        with self._b.layer(name):
            if clock != self._clock:  # what is never read again is dropped by the compiler
                self._signals = {
                    key: self._time.delay(f"delayed/{key}", x, self._clock, clock)
                    for key, x in self._signals.items()
                }
            self._clock = clock
            parts = [_ACTIVATIONS[network.activation](x.reshape(-1)) for x in outputs.values()]
            self._give(network, self._b.concat(parts))

    def _give(self, network: Network, x: Tensor) -> None:
        if network.gives in ("features", "samples"):
            self._signals[network.gives], self._latest = x, network.gives
            return
        spectrum = self._signal("spectrum")
        bins = spectrum.shape[0]
        if network.gives == "mask" and x.size == bins:
            spectrum = spectrum * x[:, None]
        elif x.size != 2 * bins:
            raise ValueError(f"{network.path} gives {x.size} values for a spectrum of {bins} bins")
        elif network.gives == "mask":
            a, b, c, d = spectrum[:, 0], spectrum[:, 1], x[0::2], x[1::2]
            spectrum = self._b.stack([a * c - b * d, a * d + b * c], axis=1)
        else:
            spectrum = x.reshape(bins, 2)
        self._signals["spectrum"], self._latest = spectrum, "spectrum"
        self._signals.pop("samples", None)

    def _signal(self, name: str) -> Tensor:
        if name in self._signals:
            return self._signals[name]
        if name == "samples" and isinstance(self._frontend, Stft):
            with self._b.layer("inverse"):
                return self._frontend.inverse(self._b, self._signals["spectrum"])
        if name == "samples" and type(self._frontend) is Window:
            return self._signals["features"]
        raise ValueError(f'this front end gives no {name}: use type = "stft"')

    def _quiet_too_long(self, scores: Tensor, quiet: Quiet) -> Tensor:
        """1 on the steps that complete another `quiet.seconds` of low scores."""
        if quiet.column >= scores.size:
            raise ValueError(f"reset_when_quiet: no column {quiet.column} in {scores.size} scores")
        b, clock = self._b, self._clock
        frames = math.ceil(quiet.seconds * self._recipe.rate / (self.framing.hop * clock.stride))
        with b.layer("reset_when_quiet"):
            before = b.memory("quiet", np.zeros(()))
            count = b.where(scores[quiet.column] < quiet.threshold, before + 1, 0)
            due = count >= frames
            b.write("quiet", self._time.when(clock, b.where(due, 0, count), before))
            return self._time.when(clock, due, 0)


def _forgetting(graph: Graph, due: Tensor) -> Graph:
    """The graph, but its networks' memories start again after a step on which `due` is set."""
    b = Builder()
    b.nodes = list(graph.nodes)
    with b.layer("reset_when_quiet"):
        for name, memory in graph.memories.items():
            value = Tensor(b, graph.writes[name], memory.dtype)
            if name.startswith("network") and not name.endswith(STEPS) and SATURATIONS not in name:
                initial = b.tensor(memory.initial.reshape(value.shape), memory.dtype)
                value = b.where(Tensor(b, due.cells), initial, value)
            b.write(name, value)
    outputs = {name: Tensor(b, cells) for name, cells in graph.outputs.items()}
    return b.finish(outputs, graph.lookahead, graph.stride, graph.surplus)
