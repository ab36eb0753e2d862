"""State as ports, as resource variables and as variable tensors; and `time=`."""

import numpy as np
import pytest

from support.tflite_models import Graph, Ref, error, weights
from voxloom.engine import Engine, ModelError, load

TANH = 4


def handle(g, name):
    return g.op("VAR_HANDLE", to=[g.tensor(dtype="resource")], options="VarHandle", sharedName=name)


def with_variables(initial=True):
    """A ring of frames, which is read again once it is written, and a gain that never changes."""
    g = Graph()
    start = g.inner()
    start.op("ASSIGN_VARIABLE", handle(start, "gain"), weights(2), to=[])
    if initial:
        start.op("ASSIGN_VARIABLE", handle(start, "ring"), weights(3, 2), to=[])
    g.op("CALL_ONCE", to=[], options="CallOnce", initSubgraphIndex=start.number)
    ring, x = handle(g, "ring"), g.input([1, 2], name="x")
    old = g.op("READ_VARIABLE", ring, to=[g.tensor([3, 2], name="old")])
    joined = g.op("CONCATENATION", old, x, options="Concatenation")
    g.op("ASSIGN_VARIABLE", ring, g.op("SLICE", joined, [1, 0], [3, 2]), to=[])
    new = g.op("READ_VARIABLE", ring, to=[g.tensor([3, 2])])
    gain = g.op("READ_VARIABLE", handle(g, "gain"), to=[g.tensor([2])])
    return g.gives(g.op("MUL", g.op("SUB", new, old), gain))


def lstm(kind, shape, time_major=False, peepholes=False, coupled=False, projected=False, **fields):
    g, width = Graph(), 5
    x = g.input(shape, name="x")
    gates = [
        None if coupled and not gate else weights(*dims, seed=gate)
        for dims in ((width, shape[-1]), (width, width), (width,))
        for gate in range(4)
    ]
    gates[-2] += 3  # so that the cell grows until it is clipped
    peeks = [
        weights(width, seed=n + 4) if peepholes and (n or not coupled) else None for n in range(3)
    ]
    projection = weights(width, width) if projected else None
    states = [g.tensor([shape[int(time_major)], width], isVariable=True) for _ in "hc"]
    if kind != "LSTM":
        fields["timeMajor"] = time_major
    y = g.op(
        kind,
        *(x, *gates[:8], *peeks, *gates[8:], projection, None, *states, *[None] * 4),
        options="LSTM" if kind == "LSTM" else "UnidirectionalSequenceLSTM",
        **{"fusedActivationFunction": TANH, **fields},
    )
    return g.gives(y)


def test_variables(tmp_path):
    path = with_variables().save(tmp_path)
    assert error(path, 6) < 1e-6
    assert load(path).states == {"ring": (3, 2)}


def test_a_reset_gives_a_variable_its_first_value(tmp_path):
    engine = Engine(load(with_variables().save(tmp_path), outputs=["old"]), backend="reference")
    for _ in range(2):
        rings = engine.run({"x": np.ones((4, 1, 2))})["old"]
        assert np.array_equal(rings[0], weights(3, 2))
        assert np.all(rings[3] == 1)
        engine.reset()


def test_variables_that_cannot_run_are_named(tmp_path):
    with pytest.raises(ModelError, match="variable 'ring' is read before it has a value"):
        load(with_variables(initial=False).save(tmp_path))
    with pytest.raises(ModelError, match="time= is for whole sequences, but 'ring' is kept"):
        load(with_variables().save(tmp_path), time={"x": 0})


@pytest.mark.parametrize("new", ["state", "state_out"])
def test_ports_have_the_names_of_the_signature(new, tmp_path):
    g = Graph()
    state, x = g.input([1, 3]), g.input([1, 3])
    total = g.op("ADD", x, state)
    path = g.sign({"x": x, "state": state}, {new: total, "y": g.op("TANH", total)}).save(tmp_path)
    model = load(path)
    assert [list(x) for x in (model.inputs, model.states, model.outputs)] == [
        ["x"],
        ["state"],
        ["y"],
    ]
    assert error(path) < 1e-6
    assert error(path, constants={"state": 0.5}) < 1e-6


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"cellClip": 0.8},
        {"peepholes": True},
        {"peepholes": True, "coupled": True},
        {"fusedActivationFunction": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("kind", "shape", "time_major"),
    [
        ("LSTM", [2, 3], False),
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", [2, 4, 3], False),
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", [4, 2, 3], True),
    ],
)
def test_a_fused_lstm_keeps_its_state(kind, shape, time_major, settings, tmp_path):
    assert error(lstm(kind, shape, time_major, **settings).save(tmp_path)) < 1e-5


def test_an_lstm_with_a_projection_is_refused(tmp_path):
    with pytest.raises(ModelError, match="an LSTM with a projection is not supported"):
        load(lstm("LSTM", [1, 3], projected=True).save(tmp_path))


def test_a_whole_sequence_runs_frame_by_frame(tmp_path):
    g = lstm("UNIDIRECTIONAL_SEQUENCE_LSTM", [1, 9, 3], cellClip=0.8)
    x = g.op("EXPAND_DIMS", Ref(g.own.outputs[0]), 1)
    x = g.op("PAD", x, [[0, 0], [0, 0], [2, 0], [0, 0]])
    window = {"padding": 1, "strideH": 1, "strideW": 1}
    x = g.op("CONV_2D", x, weights(4, 1, 3, 5), weights(4), options="Conv2D", **window)
    y = g.op("FULLY_CONNECTED", x, weights(2, 4), None, options="FullyConnected", keepNumDims=True)
    assert error(g.gives(y).save(tmp_path), 20, time={"x": 1}) < 1e-5


def test_svdf(tmp_path):
    g = Graph()
    given = g.input([2, 3]), weights(8, 3), weights(8, 5), weights(4)
    state = g.tensor([2, 40], isVariable=True)
    y = g.op("SVDF", *given, state, options="SVDF", rank=2, fusedActivationFunction=1)
    assert error(g.gives(y).save(tmp_path), 8) < 1e-5
