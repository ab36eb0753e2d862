"""Files that are damaged, hostile or merely saved in another way."""

import random
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

from support.data import shared
from support.ir import Ir, noise, step
from support.memory import memory_limit
from voxloom.engine import Engine, ModelError, load


@pytest.fixture
def path(tmp_path):
    ir = Ir()
    old = ir.add("Memory", [], (1, 4), name="read", id="m", index=1, size=2)
    total = ir.add("Eltwise", [ir.input("x", 1, 4), old], (1, 4), name="sum")
    data = {"out-size": 4, "blobs": {"weights": noise(4, 4)}}
    dense = ir.add("FullyConnected", [total], (1, 4), name="dense", **data)
    ir.add("Memory", [dense], name="write", id="m", index=0, size=2)
    ir.add("Clamp", [dense], (1, 4), name="clamp", min=-0.5, max=0.5)
    return ir.save(tmp_path)


EDGE = '<edge from-layer="3" from-port="1" to-layer="5" to-port="0" />'
FAULTS = [
    ('version="5"', 'version="9"', "IR version 9 is not supported"),
    ("<net ", '<!DOCTYPE net [<!ENTITY a "b">]><net ', "DTD or entities"),
    ("<net ", '<?xml version="1.0"?><!DOCTYPE net SYSTEM "model.bin"><net ', "DTD or entities"),
    ("<net ", '<?xml version="1.0" encoding="nonsense"?><net ', "damaged: unknown encoding"),
    ("</net>", "", "cut short or damaged"),
    ("</net>", "<a>" * 99 + "</a>" * 99 + "</net>", "nested 64 deep"),
    ("layers>", "things>", "not OpenVINO IR"),
    ('id="5" type', 'id="3" type', r"'clamp'.*id, 3, is also that of layer 'dense'"),
    ('to-layer="5"', 'to-layer="6"', "edge from id 3 to id 6: there is no layer with id 6"),
    ('to-layer="5" to-port="0"', 'to-layer="5" to-port="1"', "'clamp'.*no input port 1"),
    (EDGE, EDGE * 2, "'clamp'.*port 0 has two edges"),
    ('from-layer="1" from-port="0"', 'from-layer="3" from-port="1"', "'(sum|dense)'.*cycle"),
    (
        '"x"><data /><input /><output><port id="0"><dim>1',
        '"x"><output><port id="0"><dim>2',
        r"'sum'.*\(1, 4\).*'x'.*\(2, 4\)",
    ),
    ("<dim>4", "<dim>0", "'read'.*output port 0.*must be positive"),
    ("<dim>4", "<dim>four", "'read'.*must be whole numbers"),
    ("<dim>4", "<dim>999999999", "too large"),
    ('offset="0"', 'offset="4"', "'dense'.*bytes 4 to 68 of model.bin, which has 64"),
    ('offset="0"', 'offset="-4"', "'dense'.*bytes -4 to 60"),
    ('size="64"', 'size="60"', r"'dense'.*15 weights, but needs shape \(4, 4\)"),
    ('size="64"', 'size="0"', "'dense'.*weights are missing"),
    ('precision="FP32"', 'precision="Q78"', "'dense'.*precision 'q78' is not supported"),
    ('out-size="4"', "", "'dense'.*'out-size' is missing"),
    ('max="0.5"', 'max="0,5"', "'clamp'.*max='0,5' must be a number"),
    ('id="m" index="0"', 'id="n" index="0"', "'read'.*no layer writes its variable, 'm'"),
    ('type="Clamp"', 'type="Eltwise"', "'clamp'.*cannot take 1 input"),
    (
        'type="Clamp" name="clamp"><data',
        'type="Tile" name="clamp"><data axis="1" tiles="2"',
        r"'clamp'.*dims \(1, 4\).*give \(1, 8\)",
    ),
    *(
        ('type="Clamp"', f'type="{kind}"', rf"unsupported layer type: {kind} \(layer 'clamp'\)")
        for kind in ("BinaryConvolution", "DepthToSpace", "SpaceToDepth", "RNN")
    ),
]


@pytest.mark.parametrize(("old", "new", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_fault_is_named(path, old, new, message):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ModelError, match=f"^{re.escape(str(path))}: .*{message}"):
        load(path)


def test_missing_weights_file(path):
    path.with_suffix(".bin").unlink()
    with pytest.raises(ModelError, match=r"'dense'.*model\.bin, which is missing"):
        load(path)


def test_bidirectional_legacy_sequence_is_refused(tmp_path):
    ir = Ir()
    ir.add("RNNSequence", [ir.input("x", 1, 2, 3)], (1, 2, 3), direction="Bidirectional")
    with pytest.raises(ModelError, match="direction='Bidirectional' is not supported"):
        load(ir.save(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
def test_as_editors_save_it(path, encoding):
    x = {"x": noise(1, 4)}
    expected = step(load(path), x)["clamp"]
    text = path.read_text().replace("><", ">\r\n<").replace("clamp", "borné")
    declared = encoding.removesuffix("-sig")
    path.write_bytes(f'<?xml version="1.0" encoding="{declared}"?>\r\n{text}\r\n'.encode(encoding))
    np.testing.assert_array_equal(step(load(path), x)["borné"], expected)


VALUES = ["", "0", "1", "-1", "2", "3", "7", "1,1", "0.5", "nan", "x", "65536", "4000000000"]
VALUES += ["9" * 18, "-" + "9" * 18, "1,99999,99999", "true", "Const", "Input", "Result", "Loop"]


def mutate(source, choose):
    """A file that is cut, has a byte changed or, mostly, is well-formed and wrong."""
    how = choose.randrange(12)
    if how < 2:
        at = choose.randrange(len(source))
        return source[:at] + (bytes([choose.randrange(256)]) + source[at + 1 :]) * how
    root = ElementTree.fromstring(source)
    elements = list(root.iter())
    if how < 4:
        parent = choose.choice([element for element in elements if len(element)])
        child = choose.choice(list(parent))
        parent.remove(child) if how == 2 else parent.append(child)
    elif how < 6:  # every dim of one length, so that the edges still agree
        dims = list(root.iter("dim"))
        old, new = choose.choice(dims).text, choose.choice(VALUES)
        for dim in dims:
            dim.text = new if dim.text == old else dim.text
    else:
        pool = [e for e in elements if e.attrib and (how < 9 or e.tag not in ("port", "edge"))]
        element = choose.choice(pool)
        key = choose.choice(list(element.attrib))
        alike = [other.get(key) for other in elements if key in other.attrib]
        element.set(key, choose.choice(choose.choice([VALUES, alike])))
    return ElementTree.tostring(root)


def check_mutants(original, folder, count, seed=0):
    """Returns how many of them loaded."""
    choose, loaded = random.Random(seed), 0
    path, weights = folder / "model.xml", original.with_suffix(".bin").read_bytes()
    for _ in range(count):
        damaged = bytearray(weights)
        if weights and choose.random() < 0.2:
            damaged[choose.randrange(len(damaged))] = choose.randrange(256)
            shutil.copyfile(original, path)
        else:
            path.write_bytes(mutate(original.read_bytes(), choose))
        path.with_suffix(".bin").write_bytes(damaged)
        try:
            model = load(path)
        except ModelError as error:
            if "this machine's memory" in str(error):  # a limit should have come first
                raise
            continue
        zeros = {name: np.zeros((1, *shape), "f") for name, shape in model.inputs.items()}
        assert Engine(model, backend="reference").step(zeros).keys() == model.outputs.keys()
        loaded += 1
    return loaded


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("layers/*/*.xml", 10), ("gru-v6/*.xml", 20), ("*/*v[27]/*.xml", 12), ("*-v11/*.xml", 20)],
)
def test_a_mutant_is_refused_or_runs(tmp_path, pattern, count):
    files = sorted(shared("ir").glob(pattern))
    with memory_limit(1 << 30):
        loaded = sum(check_mutants(file, tmp_path, count, seed) for seed, file in enumerate(files))
    assert 0 < loaded < count * len(files)
