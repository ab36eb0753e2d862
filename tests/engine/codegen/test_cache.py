import os
import subprocess
import sys

import pytest

from support.data import ROOT
from support.graphs import assert_same_bits, random_graph, random_inputs
from voxloom.engine import Engine, Model
from voxloom.engine.codegen import jit


@pytest.fixture
def code(tmp_path, monkeypatch):
    result()  # loads the driver that all models share, so each adds just one entry
    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "code"


def result(seed=0):
    model = Model(random_graph(seed, operations=6))
    return Engine(model).step(random_inputs(model, 1))


def test_a_second_start_does_not_compile(code, monkeypatch):
    first = result()
    monkeypatch.setattr(jit, "_optimised", None)
    assert_same_bits(result(), first)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:200] + bytes([b[200] ^ 1]) + b[201:]],
    ids=["empty", "cut", "flipped"],
)
def test_a_damaged_entry_is_rebuilt(code, damage):
    first = result()
    (entry,) = code.iterdir()
    good = entry.read_bytes()
    entry.write_bytes(damage(good))
    assert_same_bits(result(), first)
    assert entry.read_bytes() == good


def test_the_entry_of_other_code_is_not_run(code):
    first = result(0)
    (entry,) = code.iterdir()
    result(1)
    (other,) = set(code.iterdir()) - {entry}
    other.replace(entry)
    assert_same_bits(result(0), first)


def test_an_unusable_cache_folder_is_no_error(code):
    code.parent.write_text("a file in the way")
    assert_same_bits(result(), result())


def test_concurrent_starts_leave_whole_entries(code):
    script = (
        "from support.graphs import *; from voxloom.engine import *;"
        "m = Model(random_graph(0, operations=6));"
        "print(Engine(m).step(random_inputs(m, 1))['last'].tobytes().hex())"
    )
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    processes = [
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment)
        for _ in range(4)
    ]
    printed = {process.communicate(timeout=120)[0].decode().strip() for process in processes}
    assert len(list(code.iterdir())) == 2  # the driver, and the model's kernels
    assert printed == {result()["last"].tobytes().hex()}
