"""Joining a front end, networks and overlap-add into one graph."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from voxloom.engine import Engine, Model, ModelError
from voxloom.engine.graph.builder import Builder, Tensor
from voxloom.engine.graph.nodes import SATURATIONS, STEPS, Graph
from voxloom.engine.graph.timing import Clock, Timeline
from voxloom.engine.layers.activations import sigmoid
from voxloom.engine.layers.norms import softmax
from voxloom.engine.passes.partial_sums import keep_partial_sums
from voxloom.engine.passes.sliding import slide
from voxloom.stream.decoders.base import DRY, Audio
from voxloom.stream.frontends import dsp, far_end
from voxloom.stream.frontends.base import Frame
from voxloom.stream.frontends.erb import Erb
from voxloom.stream.frontends.spectral import Mel, Spectral, Stft, Window
from voxloom.stream.stages.manifest import Network, Quiet, Recipe
from voxloom.stream.validation import suggestion

SAMPLES, FILLED, OUTPUT = "samples", "filled", "output"  # the graph's ports
_SPECTRAL = "mask", "filter", "spectrum"
_KINDS = "features", "scores", "samples", *_SPECTRAL  # other names are a manifest's own
_FAR_END = {"far_end": "features", "far_end_spectrum": "spectrum", "far_end_samples": "samples"}
_ORIGINAL = "original spectrum"  # which filters read
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "sigmoid": sigmoid,
    "softmax": softmax,
}


class Assembly:
    """Named signals pass between networks, all on one clock. Raises ValueError on a misfit."""

    def __init__(self, recipe: Recipe, locate: Callable[[str], Path]) -> None:
        """Begin with the front end. `add` then joins each network."""
        self._recipe, self._frontend = recipe, recipe.frontend
        self._b = b = Builder()
        self._time = Timeline(b)
        self.framing = self._frontend.steps(recipe.rate)
        if takes_far_end(recipe):
            self.framing = replace(self.framing, channels=2)
        size, channels = self.framing.size, self.framing.channels
        samples = b.input(SAMPLES, (size * channels,)).reshape(size, channels)
        self._frame = frame = Frame(samples[:, 0], b.input(FILLED, ()))
        with b.layer("frontend"):
            features = self._frontend.build(self._time, frame, recipe.rate, locate)
        self._signals, self._clock = dict(features.signals), features.clock
        if channels > 1:
            with b.layer("far_end"):
                self._add_far_end(Frame(samples[:, 1], frame.filled), locate)
        self._latest = "features"  # what a network takes by default
        self._lag = 0  # frames by which the spectrum is older than the clock says
        if "spectrum" in self._signals and any("filter" in each.given for each in recipe.networks):
            self._signals[_ORIGINAL] = self._signals["spectrum"]

    def _add_far_end(self, frame: Frame, locate: Callable[[str], Path]) -> None:
        """Line the far end up with its echo, and give it the microphone's front end."""
        frontend, framing, rate = self._frontend, self.framing, self._recipe.rate
        if not isinstance(frontend, Stft | Mel) or frontend.chunk or self._clock != Clock():
            raise ValueError(
                'a far end needs an "stft" or "mel" front end, with no chunk, and with no deltas, '
                "stack, subsample or splice that looks ahead"
            )
        if framing.edge != "zero" or framing.hop > framing.size:
            raise ValueError('a far end needs frontend.edge = "zero", and no gaps between frames')
        frame = far_end.aligned(self._time, frontend, rate, self._signals["spectrum"], frame)
        own = frontend.build(self._time, frame, rate, locate).signals
        own["samples"] = frame.samples if frontend.scale == 1 else frame.samples * frontend.scale
        self._signals |= {name: own[kind] for name, kind in _FAR_END.items()}

    def fed_to(self, network: Network, model: Model) -> Graph:
        """Give the graph whose output is what this network would take next, for calibration."""
        inputs = self._inputs(network, model)
        joined = self._b.concat([inputs[port].reshape(-1) for port in model.inputs])
        return self._time.finish({OUTPUT: joined}, self._clock)

    def sliding(self, network: Network, model: Model) -> Model:
        """Make the network take frames. If it reads a window of them, that starts as silence."""
        if network.partial_sums:
            graph = keep_partial_sums(model.graph)
            model = Model(graph, model.ranges, model.quantization, model.companions)
        if network.window_axis is None:
            return model
        port, takes = next(iter(model.inputs)), network.takes
        signal = takes.get(port) if isinstance(takes, dict) else takes
        so_far = self._time.finish({OUTPUT: self._signal(signal or self._latest)}, self._clock)
        steps, size = self._clock.delay + 1, self.framing.size
        samples = np.zeros((steps, size * self.framing.channels))
        frames = {SAMPLES: samples, FILLED: np.full(steps, float(size))}
        (silence,) = Engine(Model(so_far), backend="reference").run(frames)[OUTPUT]
        try:
            graph = slide(model.graph, port, network.window_axis, network.window_step, silence)
        except ModelError as error:
            raise ValueError(f"{network.path}: {error}") from None
        return Model(graph, model.ranges, model.quantization, model.companions)

    def scores(self) -> Graph:
        """Give the graph whose output is the signal "scores", or else the last network's."""
        scores = self._signals.get("scores", self._signals[self._latest]).reshape(-1)
        quiet = self._recipe.quiet
        if quiet is None:
            return self._time.finish({OUTPUT: scores}, self._clock)
        due = self._quiet_too_long(scores, quiet)
        return _forgetting(self._time.finish({OUTPUT: scores}, self._clock), due)

    def audio(self, settings: Audio) -> tuple[Graph, int, int]:
        """Give the graph of a hop of audio, and the size and lag of the last network's block."""
        frontend, b, hop, size = self._frontend, self._b, self.framing.hop, self.framing.size
        if not isinstance(frontend, Window) or self._clock.stride > 1:
            raise ValueError('audio needs a "window" or "stft" front end, with no subsampling')
        if frontend.chunk:
            raise ValueError("audio is made a frame at a time: leave out frontend.chunk")
        if self._clock.surplus:
            raise ValueError("audio needs a frame out for each frame in: pad the convolutions")
        if self._recipe.quiet:
            raise ValueError("reset_when_quiet follows a score, and this pipeline makes audio")
        if self._recipe.networks and self._latest not in ("spectrum", "samples"):
            raise ValueError(
                "for audio, the last network needs "
                'gives = "mask", "filter", "spectrum" or "samples"'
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
            audio, delay = block[:hop], settings.delay + self._lag * hop
            if (share := settings.memories().get(DRY)) is not None:
                dry = b.memory(DRY, np.array(share))
                b.write(DRY, dry)
                audio = audio * (1 - dry) + self._heard(size - block.size - delay) * dry
        return self._time.finish({OUTPUT: audio}, self._clock), block.size, delay

    def _heard(self, start: int) -> Tensor:
        """Give a hop of the input from this place in the clock's frame, which may lie before it."""
        hop = self.framing.hop
        back = max(-(start // hop), 0)
        newest = self._frame.samples[max(start, 0) :][:hop]
        hops, _ = self._time.window("dry", newest, Clock(), back + self._clock.delay, 0, "zero")
        return hops.reshape(-1)[min(start, 0) + back * hop :][:hop]

    def _inputs(self, network: Network, model: Model) -> dict[str, Tensor]:
        takes = network.takes or self._latest
        if isinstance(takes, str):
            takes = dict.fromkeys(list(model.inputs)[:1], takes)
        if takes.keys() != model.inputs.keys():
            raise ValueError(
                f"{network.path} has the inputs {list(model.inputs)}: "
                "name each of them in takes, states or constants"
            )
        matrices = [x for x, shape in (model.inputs | model.outputs).items() if len(shape) > 1]
        if stray := [port for port in network.transposed if port not in matrices]:
            raise ValueError(f"{network.path} cannot transpose {stray[0]!r}, only {matrices}")
        inputs = {port: self._signal(signal) for port, signal in takes.items()}
        for port, x in inputs.items():
            if x.size != math.prod(model.inputs[port]):
                raise ValueError(
                    f"input {port!r} of {network.path} has shape {model.inputs[port]}, "
                    f"but a frame of {takes[port]} has {x.size} values"
                )
            if port in network.transposed:
                *others, rows, columns = model.inputs[port]
                inputs[port] = _swapped(x.reshape(*others, columns, rows))
        return inputs

    def add(self, number: int, network: Network, model: Model) -> None:
        name, inputs = f"network{number}", self._inputs(network, model)
        gives = self._destinations(number, network, model)
        outputs, clock = self._time.inline(name, model.graph, inputs, self._clock)
        outputs |= {x: _swapped(outputs[x]) for x in network.transposed if x in outputs}
        with self._b.layer(name):
            if clock != self._clock:
                wanted = {*_KINDS, _ORIGINAL, self._latest, *self._taken_after(number)}
                self._signals = {
                    key: self._time.delay(f"delayed/{key}", x, self._clock, clock)
                    for key, x in self._signals.items()
                    if key in wanted
                }
            self._clock = clock
            for signal in dict.fromkeys(gives.values()):
                parts = [x.reshape(-1) for port, x in outputs.items() if gives.get(port) == signal]
                self._give(network, signal, [*map(_ACTIVATIONS[network.activation], parts)])

    def _destinations(self, number: int, network: Network, model: Model) -> dict[str, str]:
        """Name the signal to which each output in use goes."""
        gives, ports = network.gives, list(model.outputs)
        if isinstance(gives, str):
            if network.outputs is None and len(ports) != 1:
                raise ValueError(f"{network.path} has {ports}: choose with outputs = [...]")
            gives = dict.fromkeys(ports, gives)
        if not gives or gives.keys() - ports:
            raise ValueError(f"{network.path} has the outputs {ports}, but gives names {[*gives]}")
        known = [*_KINDS, *sorted(self._taken_after(number))]
        for signal in gives.values():
            if signal not in known:
                raise ValueError(
                    f"{network.path} gives {signal!r}, which no later network names in takes: "
                    + suggestion(signal, known)
                )
        return gives

    def _taken_after(self, number: int) -> set[str]:
        return {name for later in self._recipe.networks[number + 1 :] for name in later.taken}

    def _give(self, network: Network, signal: str, parts: list[Tensor]) -> None:
        x = self._b.concat(parts)
        if (network.scale, network.offset) != (1, 0):
            x = x * network.scale + network.offset
        if signal == "scores":
            self._signals[signal] = self._b.concat([self._signals.get(signal, x[:0]), x])
        elif signal in _SPECTRAL:
            self._signals["spectrum"], self._latest = self._enhanced(network, signal, x), "spectrum"
            self._signals.pop("samples", None)
        else:
            self._signals[signal], self._latest = x, signal

    def _enhanced(self, network: Network, signal: str, x: Tensor) -> Tensor:
        """Give the spectrum, once a network's mask, filter or spectrum has been applied."""
        spectrum, wait = self._signal("spectrum"), network.lag - self._lag
        if wait < 0:
            raise ValueError(f"{network.path} needs lag = {self._lag}, as the spectrum is so late")
        spectrum, self._lag = self._past("lag", spectrum, wait)[0], network.lag
        bins, taps = spectrum.shape[0], network.taps
        if signal == "filter":
            low, rest = divmod(x.size, 2 * taps)
            if rest or low > bins:
                raise ValueError(
                    f"{network.path} gives {x.size} values, which are not "
                    f"{taps} complex taps for each of up to {bins} bins"
                )
            frames = self._past("filter", self._signals[_ORIGINAL][:low], taps - 1)
            terms = dsp.product(frames.transpose(1, 0, 2), x.reshape(low, taps, 2))
            return self._b.concat([self._b.reduce("add", terms, 1), spectrum[low:]])
        if signal == "mask" and x.size == bins:
            return spectrum * x[:, None]
        if signal == "mask" and isinstance(self._frontend, Erb) and x.size == self._frontend.bands:
            return spectrum * x[self._frontend.band_of_bins(self._recipe.rate), None]
        if x.size != 2 * bins:
            raise ValueError(f"{network.path} gives {x.size} values for a spectrum of {bins} bins")
        return dsp.product(spectrum, x.reshape(bins, 2)) if signal == "mask" else x.reshape(bins, 2)

    def _past(self, name: str, x: Tensor, count: int) -> Tensor:
        """Stack so many earlier frames of x and then this one, along a new first axis."""
        return self._time.window(name, x, self._clock, count, 0, "zero")[0]

    def _signal(self, name: str) -> Tensor:
        if name in self._signals:
            return self._signals[name]
        if name == "samples" and isinstance(self._frontend, Spectral):
            with self._b.layer("inverse"):
                return self._frontend.inverse(self._b, self._signals["spectrum"])
        if name == "samples" and type(self._frontend) is Window:
            return self._signals["features"]
        if name in ("spectrum", "samples"):
            raise ValueError(f'this front end gives no {name}: use type = "stft"')
        raise ValueError(f"there is no signal {name!r} to take: {suggestion(name, self._signals)}")

    def _quiet_too_long(self, scores: Tensor, quiet: Quiet) -> Tensor:
        """Give 1 on the steps that complete another `quiet.seconds` of low scores."""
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


def takes_far_end(recipe: Recipe) -> bool:
    return any(network.taken & _FAR_END.keys() for network in recipe.networks)


def _swapped(x: Tensor) -> Tensor:
    return x.move(np.swapaxes, -1, -2)


def _forgetting(graph: Graph, due: Tensor) -> Graph:
    """Make the networks' memories start again after a step on which `due` is set."""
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
