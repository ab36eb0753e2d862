"""A graph's layers, drawn by Graphviz."""

import shutil
import subprocess
from pathlib import Path

import click

from voxloom.engine.graph import timekeeping
from voxloom.engine.graph.cells import sources
from voxloom.engine.graph.nodes import (
    SATURATIONS,
    Affine,
    Constant,
    Graph,
    Input,
    Map,
    Memory,
    Node,
)
from voxloom.stream.outputs import open_output
from voxloom.stream.texts import printable

_RENDERED = (".svg", ".png", ".pdf")


def check_suffix(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".dot", ".gv", *_RENDERED):
        raise click.UsageError(f"--graph writes .dot, {', '.join(_RENDERED)}")
    if suffix in _RENDERED and not shutil.which("dot"):
        raise click.UsageError(f"{suffix} needs Graphviz's `dot`: install it, or write a .dot file")


def draw(graph: Graph, path: Path) -> None:
    data, suffix = _dot(graph).encode(), path.suffix.lower()
    if suffix in _RENDERED:
        done = subprocess.run(["dot", f"-T{suffix[1:]}"], input=data, capture_output=True)
        if done.returncode:
            raise click.ClickException(f"dot failed: {done.stderr.decode(errors='replace')}")
        data = done.stdout
    with open_output(path) as file:
        file.write(data)


def kind(node: Node) -> str:
    """What a node does, in a few words."""
    formula = node.formula if isinstance(node, Map) else getattr(node, "activation", None) or ()
    ops = " ".join(dict.fromkeys(term.op for term in formula if term.args))
    if isinstance(node, Affine):
        _, outputs, taps = node.weights.shape
        precision = "" if node.weights.dtype.kind == "f" else f"{node.weights.dtype} "
        return f"{precision}affine {taps}→{outputs} {ops}".strip()
    return ops or type(node).__name__.lower()


def _dot(graph: Graph) -> str:
    """A box for each layer, so that an unrolled recurrence is one box. State returns dashed."""
    boxes: dict[tuple[str, str], dict[str, None]] = {}
    owners: dict[int, tuple[str, str]] = {}
    counters = timekeeping.counters(graph)  # which would have an edge to every window
    for number, node in enumerate(graph.nodes):
        if not (isinstance(node, Constant) or SATURATIONS in node.layer or number in counters):
            if isinstance(node, Input | Memory):
                owners[number], line = (kind(node), node.name), f"{node.size:,}"
            else:
                owners[number], line = ("layer", node.layer), kind(node)
            boxes.setdefault(owners[number], {})[line] = None
    reads = [(owners[n], x) for n in owners for x in graph.nodes[n].inputs]
    reads += [(("memory", name), cells) for name, cells in graph.writes.items()]
    for name, cells in graph.outputs.items():
        boxes["output", name] = {f"{cells.size:,}": None}
        reads.append((("output", name), cells))

    ids = {box: number for number, box in enumerate(boxes)}
    colours = {"input": "#dbeafe", "output": "#dcfce7", "memory": "#fef3c7", "layer": "white"}
    lines = ["digraph {", 'node [shape=box, style="rounded,filled", fontname=sans, fontsize=11]']
    for (role, name), details in boxes.items():
        label = "\\n".join(_escaped(text) for text in (name, *list(details)[:6]))
        lines.append(f'{ids[role, name]} [label="{label}", fillcolor="{colours[role]}"]')
    edges = {(owners.get(source), reader): None for reader, x in reads for source in sources(x)}
    for source, reader in edges:
        if source and reader in ids and (source != reader or reader[0] == "memory"):
            style = " [style=dashed, constraint=false]" if reader[0] == "memory" else ""
            lines.append(f"{ids[source]} -> {ids[reader]}{style}")
    return "\n".join([*lines, "}\n"])


def _escaped(text: str) -> str:
    return printable(text[-80:]).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
