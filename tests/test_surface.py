"""What is public stays compatible, so a change to it has to show as a change to surface.txt.

Running this file writes the listing anew. A line that goes, or changes other than by gaining an
argument or a choice, needs an upgrade step in CHANGELOG.md.
"""

import ast
import importlib
import inspect
import re
from pathlib import Path

import click
import msgspec

from voxloom.stream.adapters.silero import _Model
from voxloom.stream.net.client.asynchronous import AsyncStream
from voxloom.stream.net.client.blocking import RemoteStream
from voxloom.tools.main import COMMANDS, voxloom

LISTING = Path(__file__).with_name("surface.txt")
MODULES = ["engine", "stream", "stream.catalogue", "stream.adapters.silero", "stream.adapters.vosk"]
RETURNED = [RemoteStream, AsyncStream, _Model]  # by public calls, under no public name
INTERNAL = {
    *(f"{kind}.__init__" for kind in ("Entry", "Hub", "Model", "Pipeline", "Stream")),
    *(f"{kind.__name__}.__init__" for kind in RETURNED),
    "Entry.path",
    *(f"Pipeline.{name}" for name in ("network_inputs", "stage_list", "stage_at")),
    *(f"{kind}.{name}" for kind in ("Batch", "Result") for name in ("others", "widths")),
    *(f"Model.{name}" for name in ("companions", "graph", "quantization", "ranges")),
    *(f"Model.{name}" for name in ("backend", "frame_groups", "native", "optimised", "schedule")),
    *("Batch.__init__", "HubLike.__init__", "StreamLike.__init__"),
    *("Batch.by_id", "Batch.of"),
    "RemoteStream.polled_seconds",
}


def call(name, function):
    """A signature without its annotations, whose spelling depends on Python's version."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "cls")
    ]
    text = re.sub(r"<(\w+) [^>]*>", r"<\1>", str(inspect.Signature(parameters)))
    return "async " * inspect.iscoroutinefunction(function) + name + text


def attributes(kind):
    """A dataclass's fields, and what methods assign to `self`."""
    nodes = ast.walk(ast.parse(inspect.getsource(kind)))
    targets = [n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)]
    assigned = [n.attr for n in targets if ast.unparse(n.value) == "self"]
    return [*inspect.get_annotations(kind), *assigned]


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("voxloom")]
    names = {name for base in ours for name in [*vars(base), *attributes(base)]}
    if issubclass(kind, msgspec.Struct):  # Its constructor is no method.
        yield "    " + call("__init__", kind)
    for name in sorted(names):
        special = re.fullmatch("__(init|call|enter|aenter)__", name)
        if (special or not name.startswith("_")) and f"{kind.__name__}.{name}" not in INTERNAL:
            value = getattr(kind, name, None)
            yield "    " + (call(name, value) if callable(value) else name)


def python():
    for path in MODULES:
        module = importlib.import_module(f"voxloom.{path}")
        yield f"\n{module.__name__}"
        for name in sorted(module.__all__):
            value = getattr(module, name)
            if not inspect.isclass(value):
                yield "  " + call(name, value)
                continue
            base = f"({value.__base__.__name__})" if issubclass(value, Exception) else ""
            yield f"  class {name}{base}"
            yield from members(value)
    yield "\nreturned by the above"
    for kind in RETURNED:
        yield f"  class {kind.__name__}"
        yield from members(kind)


def commands():
    found = {name: voxloom.get_command(None, name) for name in COMMANDS}
    for name, command in list(found.items()):
        found |= {f"{name} {own}": x for own, x in getattr(command, "commands", {}).items()}
    for name in sorted(found):
        yield f"\nvoxloom {name}"
        parameters = found[name].params
        yield from (f"  {flag(each)}" for each in parameters if isinstance(each, click.Argument))
        options = [each for each in parameters if isinstance(each, click.Option)]
        yield from (f"  {text}" for text in sorted(map(flag, options)))


def flag(parameter):
    if isinstance(parameter, click.Argument):
        return parameter.human_readable_name
    names = " ".join(sorted([*parameter.opts, *parameter.secondary_opts], key=len, reverse=True))
    value = "|".join(getattr(parameter.type, "choices", ["VALUE"]))
    return names if parameter.is_flag else f"{names} {value}" + "..." * parameter.multiple


def listing():
    return "\n".join([*python(), *commands()]).lstrip() + "\n"


def test_the_public_surface_is_as_listed():
    assert listing().splitlines() == LISTING.read_text().splitlines()


if __name__ == "__main__":
    LISTING.write_text(listing())
