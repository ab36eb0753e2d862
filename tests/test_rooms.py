"""Imports run one way, with no circle, and each folder keeps its private names to itself."""

import ast
import graphlib
from collections import defaultdict

import pytest

from support.data import ROOT

FORBIDDEN = {
    "engine": ("voxloom.stream", "voxloom.tools", "soundfile", "zmq", "onnxruntime", "openvino"),
    "stream": ("voxloom.tools", "voxloom.engine.codegen", "llvmlite", "onnxruntime", "openvino"),
}
ALLOWED = {ROOT / "stream" / "utterances": "onnxruntime"}  # No streaming model runs there.
DOCUMENTED = {"_asdict", "_exit", "_fields", "_replace"}  # by Python, for all to use


def module_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["voxloom", *parts]).removesuffix(".__init__")


@pytest.fixture(scope="module")
def sources():
    """Each file's nodes, with those inside functions and under TYPE_CHECKING."""
    paths = [path for room in ("engine", "stream", "tools") for path in (ROOT / room).rglob("*.py")]
    assert paths
    return {path: list(ast.walk(ast.parse(path.read_bytes()))) for path in sorted(paths)}


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "these tests follow absolute imports only"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def lineage(name):
    """`a`, `a.b` and `a.b.c`, for `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[: n + 1]) for n in range(len(parts))]


def defined(nodes):
    for node in nodes:
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED


@pytest.mark.parametrize("room", FORBIDDEN)
def test_a_room_imports_nothing_from_above(sources, room):
    own = [path for path in sources if path.is_relative_to(ROOT / room)]
    names = [(path, name) for path in own for name in imported(sources[path])]
    names = [(path, name) for path, name in names if name != ALLOWED.get(path.parent)]
    assert not [(path, name) for path, name in names if name.startswith(FORBIDDEN[room])]


def test_the_package_needs_nothing_of_the_benchmarks(sources):
    names = [name for nodes in sources.values() for name in imported(nodes)]
    assert not [name for name in names if name.startswith("benchmarks")]


def test_there_is_no_import_circle(sources):
    modules = {module_of(path): nodes for path, nodes in sources.items()}
    needs = defaultdict(set)
    for module, nodes in modules.items():
        for name in imported(nodes):
            if found := [each for each in lineage(name) if each in modules]:
                # The packages on the way run too, but for those that the importer is inside.
                needs[module] |= {found[-1], *(set(found) - set(lineage(module)))}
    graphlib.TopologicalSorter(needs).prepare()  # raises CycleError, which lists the circle


def test_no_folder_imports_from_one_that_imports_from_it(sources):
    """Nor by way of others. A module that lies beside folders counts as one of them."""
    modules, needs = set(map(module_of, sources)), defaultdict(set)
    for path, nodes in sources.items():
        for name in imported(nodes):
            found = [each for each in lineage(name) if each in modules]
            pairs = zip(lineage(module_of(path))[1:], found, strict=False)
            if parting := next(((own, other) for own, other in pairs if own != other), None):
                needs[parting[0]].add(parting[1])
    assert "voxloom.stream.decoders" in needs["voxloom.stream.runtime"]
    graphlib.TopologicalSorter(needs).prepare()


def test_no_private_name_is_imported_from_another_folder(sources):
    folders = {module_of(path): path.parent for path in sources}
    assert not [
        (module_of(path), name)
        for path, nodes in sources.items()
        for name in imported(nodes)
        if any(map(is_private, name.split(".")))
        and folders.get(name.rpartition(".")[0]) != path.parent
    ]


def test_private_attributes_are_used_only_in_a_folder_that_defines_them(sources):
    names = defaultdict(set)
    for path, nodes in sources.items():
        names[path.parent].update(defined(nodes))
    assert not [
        f"{path.relative_to(ROOT)}:{node.lineno}: {ast.unparse(node)}"
        for path, nodes in sources.items()
        for node in nodes
        if isinstance(node, ast.Attribute) and is_private(node.attr)
        if ast.unparse(node.value) != "self" and node.attr not in names[path.parent]
    ]


def test_one_module_holds_what_differs_between_systems(sources):
    asking = {"sys.platform", "os.name", "fcntl", "resource", "termios", "msvcrt", "platform"}
    for path, nodes in sources.items():
        used = {*imported(nodes), *(ast.unparse(x) for x in nodes if isinstance(x, ast.Attribute))}
        assert bool(used & asking) == (path == ROOT / "engine" / "system.py"), path
