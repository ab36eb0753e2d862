"""Imports run one way: tools -> stream -> engine."""

import ast

import pytest

from support.data import ROOT

FORBIDDEN = {
    "engine": ("voxloom.stream", "voxloom.tools", "soundfile", "zmq", "onnxruntime", "openvino"),
    "stream": ("voxloom.tools", "voxloom.engine.codegen", "llvmlite", "onnxruntime", "openvino"),
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("room", FORBIDDEN)
def test_a_room_imports_nothing_from_above(room):
    files = list((ROOT / room).rglob("*.py"))
    assert files
    found = [(f, name) for f in files for name in imported(f) if name.startswith(FORBIDDEN[room])]
    assert not found
