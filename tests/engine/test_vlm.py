import hashlib
import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.graphs import assert_close, assert_same_bits, random_graph, random_inputs, small_lstm
from voxloom.engine import Engine, Model, ModelError, load, register_layer, vlm
from voxloom.engine.formats import custom
from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.timing import Clock, Timeline

STORED = Path(__file__).parent / "version1"


def everything():
    """A quantised model with each kind of compiled node, look-ahead and a stride."""
    b = Builder()
    time = Timeline(b)
    frames, clock = time.window("w", b.input("x", (11,)), Clock(), 1, 1, "repeat")
    outputs, clock = time.inline("lstm", small_lstm(33, 8, 3).graph, {"x": frames}, Clock(1, 2))
    y = b.map("min", np.inf, outputs["y"]) * np.arange(3)
    model = Model(time.finish({"y": y, "most": b.reduce("max", y)}, clock))
    return model.quantize("int8", [random_inputs(model, 20)], pwl_max_error=0.01)


def whole(model, backend="native"):
    engine = Engine(model, backend=backend)
    x = {
        name: np.sin(np.arange(9.0 * np.prod(s))).reshape(9, *s) for name, s in model.inputs.items()
    }
    rows = engine.run(x), engine.flush()
    return {name: np.concatenate([part[name] for part in rows]) for name in model.outputs}


def sealed(body):
    return body + hashlib.sha256(body).digest()


@pytest.mark.parametrize("seed", [*range(8), None])
def test_a_saved_model_gives_the_same_bits(seed, tmp_path):
    model = everything() if seed is None else Model(random_graph(seed))
    model.save(tmp_path / "model.bin")
    again = load(tmp_path / "model.bin")
    assert (again.states, again.quantization) == (model.states, model.quantization)
    assert_same_bits(whole(again), whole(model))
    assert vlm.encode(vlm.Bundle([again])) == (tmp_path / "model.bin").read_bytes()


def test_version_1_still_loads():
    model = load(STORED / "model.vlm")
    assert (model.precision, model.lookahead, model.stride) == ("int8", 1, 2)
    assert_close(whole(model), json.loads((STORED / "outputs.json").read_text()), 1e-6)


def test_version_3_still_loads():
    folder = STORED.with_name("version3")
    assert (folder / "model.vlm").read_bytes()[8] == 3
    model = load(folder / "model.vlm")
    assert_close(whole(model), json.loads((folder / "outputs.json").read_text()), 1e-6)


@pytest.mark.parametrize(
    "name",
    ["stream/version1/tiny.vlm", "engine/version2/attention.vlm", "engine/version3/model.vlm"],
)
def test_a_stored_model_keeps_its_identity_in_the_current_version(name):
    """Job folders and snapshots know a model by a hash of the bytes that it was stored with."""
    stored = (STORED.parents[1] / name).read_bytes()
    written = vlm.encode(bundle := vlm.decode(stored))
    assert written[8] == vlm.VERSION
    assert vlm.canonical(bundle) == stored
    assert {vlm.checksum(bundle, data) for data in (None, stored, written)} == {stored[-32:]}


def test_a_custom_layer_is_stored_as_data(tmp_path, monkeypatch):
    monkeypatch.setattr(custom, "_FUNCTIONS", {})
    register_layer("Scale")(lambda layer, x: x * layer.weights["by"] + layer.attributes["plus"])
    b = Builder()
    layer = custom.CustomLayer(
        type="Scale", name="s", attributes={"plus": 2}, weights={"by": np.arange(3)}
    )
    model = Model(b.finish({"y": custom.lower(b, layer, [b.input("x", (3,))], 1)[0]}))
    model.save(tmp_path / "m.vlm")
    assert_same_bits(whole(load(tmp_path / "m.vlm")), whole(model))
    custom._FUNCTIONS.clear()
    with pytest.raises(ModelError, match="no function is registered for the type 'Scale'"):
        load(tmp_path / "m.vlm")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:20], "cut short"),
        (lambda data: data[:-1], "checksum"),
        (lambda data: data[:900] + b"?" + data[901:], "checksum"),
        (lambda data: data[:8] + b"\5" + data[9:], "version 5, and this Voxloom reads 1"),
    ],
)
def test_damage_is_named(damage, message, tmp_path):
    (tmp_path / "m.vlm").write_bytes(damage((STORED / "model.vlm").read_bytes()))
    with pytest.raises(ModelError, match=f"m.vlm: .*{message}"):
        load(tmp_path / "m.vlm")


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def test_an_altered_file_with_a_right_checksum_is_refused_or_runs():
    data = (STORED / "model.vlm").read_bytes()[:-32]
    (length,) = struct.unpack_from("<I", data, 12)
    text, arrays = data[16 : 16 + length], data[16 + length :]
    paths, rng = list(places(json.loads(text)))[1:], np.random.default_rng(0)
    odd = [0, 1, -1, 2, 7, 2**31, 2**40, "", "int32", "int64", "inf", "nan", "add", [], [0], None]
    loaded = 0
    for trial in range(1500):
        header, blob = json.loads(text), bytearray(arrays)

        def parent(path, at=header):
            for key in path[:-1]:
                at = at[key]
            return at

        target, source = (paths[i] for i in rng.integers(len(paths), size=2))
        if trial % 5 == 0:
            blob[rng.integers(len(blob))] ^= 1 << rng.integers(8)
        else:
            copied = json.loads(json.dumps(parent(source)[source[-1]]))
            parent(target)[target[-1]] = odd[rng.integers(len(odd))] if trial % 2 else copied
        changed = json.dumps(header).encode()
        try:
            file = sealed(data[:12] + struct.pack("<I", len(changed)) + changed + blob)
            for model in vlm.decode(file).models:
                loaded += 1
                if model.lookahead < 10 and loaded % 8 == 0:
                    assert whole(model).keys() == model.outputs.keys()
        except ModelError:
            pass
    assert 50 < loaded < 1000


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "m.vlm"
    path.write_bytes(b"old")
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        small_lstm().save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_loading_imports_no_importer():
    code = "import sys, voxloom.engine as e; e.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, STORED / "model.vlm"], text=True)
    assert "vlm" in modules
    assert not [name for name in ("onnx", "kaldi", "openvino") if name in modules]
