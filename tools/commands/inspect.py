"""`voxloom inspect`: show what a model takes, gives, keeps and costs."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from voxloom.engine import Model
from voxloom.engine.codegen.planner import plan
from voxloom.engine.codegen.records import RecordPlan
from voxloom.engine.graph import timekeeping
from voxloom.engine.graph.nodes import SATURATIONS, Affine, Host, weight_bytes
from voxloom.engine.passes import Schedule
from voxloom.stream import Pipeline
from voxloom.stream.texts import printable
from voxloom.tools.inputs.recordings import Inputs
from voxloom.tools.options.headings import MODEL_FILES, GroupedCommand
from voxloom.tools.options.networks import files_of, load_options, networks_of, open_model
from voxloom.tools.options.overwrite import overwrite_option
from voxloom.tools.output.table import print_table
from voxloom.tools.plot import graphs


@click.command(cls=GroupedCommand, headings=[MODEL_FILES])
@click.argument("name", metavar="MODEL")
@click.option("--layers", is_flag=True, help="List the layers. A quantised model always does.")
@click.option("--profile", is_flag=True, help="Time each layer.")
@click.option(
    "--streams",
    type=click.IntRange(1, 10_000),
    default=1,
    show_default=True,
    help="The batch size for --profile.",
)
@click.option("--plan", "memory", is_flag=True, help="Show the memory plan.")
@click.option(
    "--graph",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw the layers to FILE.dot or, with Graphviz installed, to .svg, .png or .pdf.",
)
@overwrite_option
@load_options
def command(
    name: str,
    layers: bool,
    profile: bool,
    streams: int,
    memory: bool,
    graph: Path | None,
    **loading: Any,
) -> None:
    """Describe MODEL: a model file, a manifest or a name from the catalogue.

    \b
    Examples:
      voxloom inspect silero-vad
      voxloom inspect vad.onnx --shape input=1,576 --constant sr=16000
      voxloom inspect final.mdl --profile --streams 256 --graph final.svg
    """
    if graph:
        graphs.check_suffix(graph)
    source = open_model(name, loading)
    if graph:
        Inputs(lists=files_of(name, source, loading)).protect([graph])
    if isinstance(source, Pipeline):
        _describe_pipeline(source)
    for number, network in enumerate(networks_of(name, source, loading)):
        model = network.model
        gap = "\n" if number or network.rate else ""
        click.secho(gap + printable(network.title), bold=True)
        _describe(model)
        if layers or model.quantization:
            _list_layers(model)
        if profile:
            _show_profile(model, streams)
        if memory:
            _show_plan(model.schedule)
    if graph:
        drawn = source.stage_at(source.rates[-1]).model if isinstance(source, Pipeline) else source
        graphs.draw(drawn.optimised, graph)


def _fact(label: str, value: object) -> None:
    click.echo(f"  {label:<12}{printable(str(value))}")


def _table(rows: Sequence[Sequence[object]], align: str) -> None:
    click.echo()
    print_table(rows, align)


def _describe_pipeline(pipeline: Pipeline) -> None:
    click.secho(printable(pipeline.name), bold=True)
    for stage in pipeline.stage_list:
        if len(pipeline.stage_list) > 1:
            _fact("stage", f"{stage.name}, after {stage.when}" if stage.gated else stage.name)
        recipe = stage.manifest.recipes[stage.rates[-1]]
        _fact("rates", ", ".join(f"{rate} Hz" for rate in stage.rates))
        if not stage.hears_utterances:
            _fact("front end", type(recipe.frontend).__name__)
        _fact("decoder", type(recipe.decoder).__name__)
    _fact("frame", f"{pipeline.frame_seconds * 1000:g} ms")
    _fact("latency", f"{pipeline.latency * 1000:g} ms")


def _describe(model: Model) -> None:
    graph = model.optimised
    for kind, shapes in ("input", model.inputs), ("output", model.outputs), ("state", model.states):
        for name, shape in shapes.items():
            scale = model.input_scales.get(name) if kind == "input" else None
            _fact(kind, f"{name} {shape}" + (f", or int16 at scale {scale:g}" if scale else ""))
    weights = {n.weights_id: n.weights for n in graph.nodes if isinstance(n, Affine)}.values()
    state = sum(graph.memories[name].initial.nbytes for name in model.states)
    _fact("precision", model.precision)
    _fact("weights", f"{sum(w.size for w in weights):,} in {weight_bytes(graph.nodes):,} bytes")
    _fact("a frame", f"{model.schedule.operations:,} operations")
    _fact("a stream", f"{state:,} bytes of state")
    if model.lookahead or model.stride > 1:
        _fact("look-ahead", f"{model.lookahead} frames")
        _fact("stride", model.stride)
    if len(parts := graph.parts()) > 1:
        for number, part in enumerate(parts, 1):
            names = [graph.nodes[i].layer for i in part]
            names = [name for name in names if name and SATURATIONS not in name] or ["-"]
            _fact(f"part {number}", f"compiled, from {names[0]} to {names[-1]}")
            if number < len(parts) and isinstance(cut := graph.nodes[part.stop], Host):
                _fact("cut by", f"{cut.function}, whose type is registered to run in Python")


def _list_layers(model: Model) -> None:
    operations = Counter[str]()
    counters = timekeeping.counters(model.graph)
    for number, node in enumerate(model.graph.nodes):
        if node.operations and SATURATIONS not in node.layer and number not in counters:
            operations[node.layer] += node.operations
    if not model.quantization:
        _table([("operations", "layer"), *((f"{n:,}", k) for k, n in operations.items())], "><")
        return
    rows = [("precision", "range", "scale", "error", "layer")]
    for name in operations:
        if layer := model.quantization.layers.get(name):
            span = f"±{layer.range:.3g}" if layer.range else ""
            scale = f"{layer.scale:g}" if layer.scale else ""
            error = f"{layer.error:.3%}" if layer.error else ""
            reason = f"  ({layer.reason})" if layer.reason else ""
            rows.append((layer.precision, span, scale, error, name + reason))
        else:
            rows.append(("float32", "", "", "", name))
    _table(rows, "<>>><")


def _show_profile(model: Model, streams: int) -> None:
    costs = model.profile(streams)
    total = sum(cost.seconds for cost in costs)
    rows = [("µs a frame", "share", "operations", "GOP/s", "layer")]
    for layer, operations, seconds in [*costs, ("all", sum(c.operations for c in costs), total)]:
        if seconds:
            rate = f"{operations / seconds / 1e9:.1f}" if operations else ""
            share = f"{seconds / total:.0%}"
            rows.append((f"{seconds * 1e6:.2f}", share, f"{operations:,}", rate, layer))
    _table(rows, ">>>><")


def _show_plan(schedule: Schedule) -> None:
    graph = schedule.whole
    made = plan(RecordPlan(graph, schedule.rings, 1))
    rows: list[tuple[object, ...]] = [("node", "offset", "bytes", "until", "what")]
    for number, buffer in made.buffers.items():
        node = graph.nodes[number]
        place = "" if buffer.replaces is None else f", in place on {buffer.replaces}"
        until = "end" if buffer.last_use == len(graph.nodes) else buffer.last_use
        what = f"{graphs.kind(node)} {node.layer}".strip() + place
        rows.append((number, buffer.offset, buffer.size, until, what))
    _table(rows, ">>>><")
    separate = sum(buffer.size for buffer in made.buffers.values())
    click.echo(f"{made.size:,} bytes for each stream of a batch; without reuse, {separate:,}")
