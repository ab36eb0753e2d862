"""What cannot be read is refused with the file's name and the cause."""

import random
import re

import numpy as np
import pytest

from support.tflite_models import Graph, weights
from voxloom.engine import Engine, ModelError, load, register_layer
from voxloom.engine.formats import custom


def varied():
    """A little of everything: a variable, scales, a convolution, a branch and a signature."""
    g = Graph()
    start, branch = g.inner(), g.inner()
    first, again = (
        each.op(
            "VAR_HANDLE", to=[each.tensor(dtype="resource")], options="VarHandle", sharedName="v"
        )
        for each in (start, g)
    )
    start.op("ASSIGN_VARIABLE", first, weights(1, 1, 1, 2), to=[])
    g.op("CALL_ONCE", to=[], options="CallOnce", initSubgraphIndex=start.number)
    g.own.operators.reverse()
    x = g.input([1, 1, 1, 2], "int8", scale=0.1)
    joined = g.op("CONCATENATION", g.op("READ_VARIABLE", again), x, options="Concatenation", axis=1)
    g.op("ASSIGN_VARIABLE", again, x, to=[])
    taps = g.constant(np.ones((2, 2, 1, 2), np.int8), scale=[0.5, 0.25])
    y = g.op("CONV_2D", joined, taps, weights(2), options="Conv2D", strideH=1, strideW=1)
    branch.gives(branch.op("TILE", branch.input([1]), [1, 2, 1, 1]))
    links = {"thenSubgraphIndex": branch.number, "elseSubgraphIndex": branch.number}
    return g.sign({"x": x}, {"y": g.op("IF", np.array(True), y, options="If", **links)})


def mutants(content, count):
    rng = random.Random(0)
    for _ in range(count):
        at = rng.randrange(8, len(content) - 4)
        word = rng.choice([0, 1, 2, 3, 64, 1 << 16, (1 << 31) - 1, -1, -2, -(1 << 31)])
        yield rng.choice(
            [
                content[:at],
                content[:at] + rng.randbytes(1) + content[at + 1 :],
                content[: at & ~3]
                + word.to_bytes(4, "little", signed=True)
                + content[(at & ~3) + 4 :],
            ]
        )


def refusal(path):
    with pytest.raises(ModelError, match=f"^{re.escape(str(path))}: ") as caught:
        load(path)
    return str(caught.value)


@pytest.mark.filterwarnings("error")
def test_a_damaged_file_is_refused_or_runs(tmp_path):
    path, refusals = varied().save(tmp_path), []
    assert load(path).outputs == {"y": (1, 4, 1, 2)}
    for content in mutants(path.read_bytes(), 500):
        path.write_bytes(content)
        try:
            model = load(path)
        except ModelError as error:
            refusals.append(str(error))
            continue
        zeros = {name: np.zeros((1, *shape)) for name, shape in model.inputs.items()}
        assert Engine(model, backend="reference").step(zeros).keys() == model.outputs.keys()
    assert 250 < len(refusals) < 500
    assert all(text.startswith(f"{path}: ") and len(text) < 1000 for text in refusals)


def test_a_file_cut_short(tmp_path):
    path = varied().save(tmp_path)
    path.write_bytes(path.read_bytes()[:-200])
    assert "the file is truncated or damaged" in refusal(path)


def test_unsupported_operators_are_named_together(tmp_path):
    g = Graph()
    x = g.op("RNN", g.input([4]), to=[g.tensor(name="first;fused")])
    message = refusal(g.gives(g.op("FlexErf", x, to=[g.tensor(name="second")])).save(tmp_path))
    assert "tflite.RNN (node 'first'), tflite.custom.FlexErf (node 'second')" in message


def test_an_unsupported_operator_can_run_in_python(tmp_path, monkeypatch):
    monkeypatch.setattr(custom, "_FUNCTIONS", {})
    register_layer("Twice")(lambda layer, x: 2 * x)
    g = Graph()
    path = g.gives(g.op("Twice", g.input([2], name="x"), to=[g.tensor(name="y")])).save(tmp_path)
    assert Engine(load(path), backend="reference").step({"x": [[1.0, 2.0]]})["y"].tolist() == [
        [2, 4]
    ]


def test_a_subgraph_that_calls_itself(tmp_path):
    g = Graph()
    for each in g, g.inner():
        links = {"thenSubgraphIndex": 1, "elseSubgraphIndex": 1}
        each.gives(each.op("IF", np.array(True), each.input([1]), options="If", **links))
    assert "subgraph 1 is missing, or calls itself" in refusal(g.save(tmp_path))


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("shape", [3], "it is damaged: 16 bytes are no FLOAT32 of shape (3,)"),
        ("shape", [1 << 30], "shape (1073741824,) is too large"),
        ("type", 17, "INT4 constants are not supported"),
    ],
)
def test_a_bad_constant_is_named(field, value, cause, tmp_path):
    g = Graph()
    constant = g.constant(weights(4), name="gain")
    setattr(g.own.tensors[constant.index], field, value)
    path = g.gives(g.op("MUL", g.input([4]), constant)).save(tmp_path)
    assert f"gain (tensor 0.0): {cause}" in refusal(path)


def test_weights_may_lie_after_the_tables(tmp_path):
    g, gain = Graph(), weights(4)
    g.gives(g.op("MUL", g.input([4], name="x"), gain, to=[g.tensor(name="y")]))
    g.model.buffers[1] = g.schema.BufferT(offset=4096, size=gain.nbytes)
    path = g.save(tmp_path)
    assert "truncated" in refusal(path)
    path.write_bytes(path.read_bytes().ljust(4096, b"\0") + gain.tobytes())
    assert np.array_equal(
        Engine(load(path), backend="reference").step({"x": [[1.0] * 4]})["y"][0], gain
    )
