"""A large model is prepared once, and its weights are mapped from the cache."""

import mmap
import os
import subprocess
import sys

import numpy as np
import pytest

from support.graphs import assert_same_bits, random_inputs, small_lstm
from support.onnx_models import Net
from voxloom.engine import Engine, ModelError, cache, load, register_layer, vlm
from voxloom.engine.codegen import costs, variants
from voxloom.engine.codegen.variants import Variant
from voxloom.engine.formats import custom
from voxloom.engine.graph.nodes import Affine
from voxloom.engine.runtime import runnable
from voxloom.engine.storage import home


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    (home() / "code").mkdir(parents=True, exist_ok=True)
    (tmp_path / "home" / "code").symlink_to(home() / "code")
    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(cache, "LARGE", 1000)
    monkeypatch.setattr(custom, "_FUNCTIONS", {})
    return tmp_path / "home" / "mapped"


@pytest.fixture
def path(tmp_path):
    small_lstm().save(tmp_path / "model.vlm")
    return tmp_path / "model.vlm"


def result(model):
    engine = Engine(model, 40)
    inputs = random_inputs(model, 40)["x"]
    return {n: engine.step({"x": inputs[:n]}, range(n))["y"] for n in (1, 3, 40)}


def is_mapped(array):
    while getattr(array, "base", None) is not None:
        array = array.base
    return isinstance(array, mmap.mmap)


def entries(folder):
    return sorted(path for path in folder.iterdir() if not path.suffix)


@pytest.fixture(scope="module")
def expected():
    return result(small_lstm())


def test_a_second_start_prepares_nothing(expected, folder, path, monkeypatch):
    assert_same_bits(result(load(path)), expected)
    for module, name in (vlm, "read"), (runnable, "schedule"), (variants, "lower"):
        monkeypatch.setattr(module, name, None)
    assert_same_bits(result(model := load(path)), expected)
    assert all(is_mapped(n.weights) for n in model.graph.nodes if isinstance(n, Affine))
    assert all(is_mapped(x) for _, _, x in model.native.variants[Variant.MANY].weights)


def test_a_second_process_uses_the_entries_of_the_first(folder, path):
    script = (
        "import sys; from voxloom.engine import *; from voxloom.engine import cache;"
        "cache.LARGE = 1000; Engine(load(sys.argv[1]), 40)"
    )
    made = []
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script, path], check=True)
        made.append(entries(folder))
    assert made[0] == made[1] != []


def test_variants_are_made_only_for_as_many_streams_as_there_are():
    Engine(model := small_lstm())
    assert list(model.native.variants) == [Variant.ONE]
    Engine(model, 100)
    assert list(model.native.variants) == [Variant.ONE, Variant.FEW, Variant.MANY]


def test_huge_weights_get_no_third_order(expected, monkeypatch):
    monkeypatch.setattr(costs, "_HUGE_WEIGHTS", 1000)
    assert_same_bits(result(model := small_lstm()), expected)
    assert list(model.native.variants) == [Variant.ONE, Variant.FEW]


def test_int8_weights_stay_8_bits_wide():
    model = small_lstm()
    Engine(model := model.quantize("int8", [random_inputs(model, 20)]), 100)
    stored = [x for each in model.native.variants.values() for *_, x in each.weights]
    assert {x.dtype.name for x in stored} == {"int8"}


def test_a_mapped_model_is_saved_as_the_same_bytes(folder, path):
    load(path).save(copy := path.with_name("copy.vlm"))
    assert copy.read_bytes() == path.read_bytes()


def test_a_changed_file_is_read_anew(folder, path):
    result(load(path))
    (other := small_lstm(seed=1)).save(path)
    assert_same_bits(result(load(path)), result(other))


def test_a_file_that_changes_as_it_is_read_is_not_kept(expected, folder, path, monkeypatch):
    def read(*arguments, original=vlm.read):
        small_lstm(seed=1).save(path)
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(vlm, "read", read)
        with pytest.raises(ModelError, match="changed while it was being read"):
            load(path)
    small_lstm().save(path)
    assert_same_bits(result(load(path)), expected)


def test_weights_that_a_python_layer_makes_follow_its_code(folder, tmp_path):
    net = Net()
    path = net.save(tmp_path, net.MatMul(net.input("x", [20]), net.Unpack(net.normal(20, 20))))
    made = []
    for scale in 1, 2:
        register_layer("Unpack")(lambda _, weights, scale=scale: scale * weights)
        made += Engine(load(path)).step({"x": np.ones((1, 20))}).values()
    assert np.array_equal(2 * made[0], made[1])


DAMAGE = {
    "gone": None,
    "empty": lambda b: b"",
    "cut": lambda b: b[64:],
    "zeroed": lambda b: bytes(len(b)),
    "flipped": lambda b: b[:200] + bytes([b[200] ^ 1]) + b[201:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_made_again(expected, folder, path, damage):
    result(load(path))
    for entry in entries(folder):
        good = entry.read_bytes()
        entry.unlink()
        if DAMAGE[damage]:
            entry.write_bytes(DAMAGE[damage](good))
        cache._mapped.clear()  # as in a new process
        assert_same_bits(result(load(path)), expected)
        assert len(entry.read_bytes()) == len(good)


def test_an_unusable_cache_is_no_error(expected, folder, path):
    folder.write_text("a file in the way")
    assert_same_bits(result(load(path)), expected)


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for age, key in enumerate("abc"):
        cache.kept(key, lambda: np.ones(100))
        os.utime(max(entries(folder), key=os.path.getmtime), (age, age))
    assert [cache.kept(key, lambda: None) is None for key in "cba"] == [False, False, True]


def test_processes_that_start_together_make_an_entry_once(folder):
    script = (
        "import time, numpy; from voxloom.engine import cache;"
        "print(cache.kept(0, lambda: time.sleep(0.5) or numpy.random.random(3)))"
    )
    started = [subprocess.Popen([sys.executable, "-c", script], stdout=-1) for _ in range(3)]
    (printed,) = {process.communicate(timeout=120)[0] for process in started}
    assert printed.startswith(b"[")
