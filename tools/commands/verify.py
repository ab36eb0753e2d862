"""`voxloom verify`: check that a compiled model gives the results of its source."""

import math
import sys
from pathlib import Path
from typing import Any

import click
import numpy as np

from voxloom.engine import Engine, Model, vlm
from voxloom.engine.debug.probe import LayerError, largest_error, layer_errors
from voxloom.engine.graph.cells import Array
from voxloom.engine.passes import simplify
from voxloom.engine.quantize import fidelity
from voxloom.engine.quantize.fidelity import Difference
from voxloom.stream import Pipeline
from voxloom.stream.fixed_point import running
from voxloom.stream.fixed_point.comparison import Comparison
from voxloom.stream.texts import printable
from voxloom.tools.common import report
from voxloom.tools.inputs.matrices import MatrixSource
from voxloom.tools.inputs.utterances import input_options
from voxloom.tools.options.headings import FEATURES, FIXED_POINT, MODEL_FILES, GroupedCommand
from voxloom.tools.options.networks import Network, load_options, networks_of, open_model
from voxloom.tools.options.precision import Precision, frames, precision_options, recordings
from voxloom.tools.output.table import print_table
from voxloom.tools.peers import litert, runtimes
from voxloom.tools.peers.deviation import Deviation
from voxloom.tools.peers.signals import babble

Utterances = list[dict[str, Array]]

_FLOAT_TOLERANCE = 1e-4
_NOISE_FRAMES = 100


@click.command(cls=GroupedCommand, headings=[FIXED_POINT, FEATURES, MODEL_FILES])
@click.argument("name", metavar="MODEL")
@click.argument("arguments", metavar="[INPUT]...", nargs=-1)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="The largest error that passes. By default 1e-4, in float models alone.",
)
@click.option("--against", metavar="MODEL", help="The float model that a quantised one came from.")
@click.option(
    "--layers", "by_layer", is_flag=True, help="List each layer's error against the reference."
)
@precision_options
@input_options
@load_options
def command(
    name: str,
    arguments: tuple[str, ...],
    tolerance: float | None,
    against: str | None,
    by_layer: bool,
    precision: Precision,
    others: dict[str, MatrixSource],
    period: int | None,
    **loading: Any,
) -> None:
    """Run MODEL compiled, and compare it with ONNX Runtime, LiteRT or else the NumPy reference.

    Fixed point is compared with float, layer by layer and in its final result. INPUTs are audio
    for a pipeline, and archives of features for a model file; without any, a made-up signal is
    used. An error is absolute up to 1, and relative above. The exit status is 1 if one is past the
    tolerance, or if the result is worse than that of float.

    \b
    Examples:
      voxloom verify silero-vad call.wav
      voxloom verify final.nnet ark:test.ark --precision int8 --calibrate ark:train.ark
      voxloom verify vad-int8.vlm call.wav --against silero-vad
    """
    source = open_model(against or name, loading)
    tried = precision.of(source, others, period)
    if precision.precision and source.precision != "float32":
        source = tried if tried.precision == "float32" else source.quantize("float32")
    if against:  # An 8-bit file loads as its original does, but compiling has fixed the options.
        tried = open_model(name, {} if vlm.is_vlm(Path(name)) else loading)
    originals = networks_of(against or name, source, loading)
    networks = networks_of(name, tried, {})
    if _outline(source, originals) != _outline(tried, networks):
        raise click.UsageError(
            f"{name} and {against} have different inputs, outputs or subsampling: "
            "give the options that it was compiled with"
        )
    if not networks:
        raise click.UsageError(f"{name} has no network")

    files = recordings(arguments) if arguments and isinstance(source, Pipeline) else []
    passed = True
    for original, network in zip(originals, networks, strict=True):
        if isinstance(source, Pipeline):
            assert original.stage
            audio = _audio(files, original.rate)
            data = list(
                source.network_inputs(original.stage, audio, original.rate, original.number)
            )
        elif arguments:
            data = frames(arguments, source, others, period)
        else:
            data = [runtimes.noise(source, _NOISE_FRAMES)]
        data = [utterance for utterance in data if len(next(iter(utterance.values())))]
        if not data:
            raise click.ClickException("the inputs have no frames")
        click.secho(printable(network.title), bold=True)
        passed &= _verify(original, network.model, data, tolerance, by_layer)
    if tried.precision != "float32" == source.precision:
        if isinstance(source, Pipeline) and isinstance(tried, Pipeline):
            clips = [*map(running.read, _audio(files, source.rates[-1]))]
            found = Comparison(source.stage_list, clips).differences(tried.stage_list)
            passed &= _judge([difference for _, _, difference in found])
        elif arguments:  # One of them is a model file, so there is one network.
            ours, truth = (fidelity.outputs(each.model, data) for each in (network, original))
            passed &= _judge(fidelity.of_outputs(ours, truth))
        else:
            click.echo("Noise says little about the result: for a verdict on it, give INPUTs.")
    sys.exit(0 if passed else 1)


def _audio(files: list[str | Path], rate: int) -> list[running.Recording]:
    return [*files] or [(babble(rate, 3), rate)]


def _judge(differences: list[Difference]) -> bool:
    """Print the verdict on the final result, by the measure that quantising uses."""
    passed = all(each.share <= 1 for each in differences)
    verdict = click.style("ok", fg="green") if passed else click.style("WORSE", fg="red")
    click.echo(f"{click.style('The result against float32:', bold=True)} {verdict}")
    for each in differences:
        click.echo(f"  {printable(str(each))}{': FAILED' if each.share > 1 else ''}")
    return passed


def _verify(
    original: Network, model: Model, data: Utterances, tolerance: float | None, layers: bool
) -> bool:
    """Print how far a network is from its original, and say whether it passes."""
    engine = Engine(model)
    ours, saturated = list[Array](), 0
    for utterance in data:
        ours.append(_run(engine, utterance))
        saturated += sum(engine.saturations().values())
    two_models = model is not original.model
    if two_models:
        oracle, truth = original.model.precision, [_run(Engine(original.model), x) for x in data]
    else:
        oracle, truth = _oracle(original, data)
        # A file that scores a whole clip has one row, which is the stream's last.
        ours = [x[-1:] if len(y) == 1 else x for x, y in zip(ours, truth, strict=True)]
    if tolerance is None:
        rounds = oracle == litert.NAME and litert.LiteRt(original, model.inputs).quantised
        rounds |= oracle == runtimes.OnnxRuntime.name and runtimes.rounds(original)
        tolerance = math.inf if model.quantization or rounds else _FLOAT_TOLERANCE

    deviation, error = Deviation(), 0.0
    for got, wanted in zip(ours, truth, strict=True):
        deviation.add_rows(got, wanted)
        error = max(error, largest_error(got, wanted))
    passed = error <= tolerance and math.isfinite(error)
    verdict = click.style("ok", fg="green") if passed else click.style("FAILED", fg="red")
    if passed and math.isinf(tolerance):
        verdict = "" if two_models else "no verdict without --tolerance"
    rms = deviation.figures()["avg rms error"]
    click.echo(f"  {deviation.rows:,} frames against {oracle}{': ' if verdict else ''}{verdict}")
    click.echo(f"  largest error {error:.1e}, average RMS {rms:.1e}")
    if model.quantization:
        click.echo(f"  {saturated:,} values saturated")
        if not two_models:
            click.echo("  For a verdict against float, give the float model with --against.")

    if two_models or layers or not passed:
        graph = model.graph if model.quantization else simplify(model.graph)
        if two_models:
            errors = layer_errors(graph, simplify(original.model.graph), "native", data, tolerance)
        else:
            errors = layer_errors(graph, graph, "reference", data, tolerance)
        if two_models or layers:
            rows = [(f"{e.largest:.1e}", f"{e.rms:.4%}", name) for name, e in errors.items()]
            print_table([("  largest", "RMS", "layer"), *rows], ">><")
        if not passed:
            click.echo(f"  {_blame(errors, oracle if two_models else 'the reference')}")
    return passed


def _blame(errors: dict[str, LayerError], oracle: str) -> str:
    """Name the layer that departs first in time. Memories carry its error to earlier layers."""
    name = min(errors, key=lambda name: errors[name].departs_at, default="")
    if not errors or math.isinf(frame := errors[name].departs_at):
        return f"No layer departs from {oracle} by that much."
    return f"The first layer to depart from {oracle} is {name!r}, at frame {frame}."


def _oracle(network: Network, data: Utterances) -> tuple[str, list[Array]]:
    """Run the file's own runtime, or else the reference. Give its name and its outputs."""
    onnx = runtimes.OnnxRuntime.installed() and runtimes.can_run(network)
    if onnx or litert.serves(network):
        name, run = (runtimes.OnnxRuntime.name, runtimes.run) if onnx else (litert.NAME, litert.run)
        try:
            return name, [_joined(run(network, x)) for x in data]
        except Exception as error:  # their exceptions share no base
            report("warning", f"{name} cannot run this: {str(error).splitlines()[0]}")
    engine = Engine(network.model, backend="reference")
    return "the NumPy reference", [_run(engine, utterance) for utterance in data]


def _run(engine: Engine, utterance: dict[str, Array]) -> Array:
    engine.reset()
    return np.concatenate([_joined(engine.run(utterance)), _joined(engine.flush())])


def _joined(outputs: dict[str, Array]) -> Array:
    return np.hstack([y.reshape(len(y), math.prod(y.shape[1:])) for y in outputs.values()])


def _outline(source: Model | Pipeline, networks: list[Network]) -> object:
    """Give what two models must share to be compared."""
    models = (network.model for network in networks)
    ports = [(x.inputs, x.outputs, x.stride, x.graph.surplus) for x in models]
    stages = source.stage_list if isinstance(source, Pipeline) else ()
    return ports, [(stage.rates, type(stage.decoder)) for stage in stages if len(stages) > 1]
