"""`time=`: run and flush equal ONNX Runtime on the whole sequence, or the model is refused."""

import numpy as np
import pytest
from onnx import TensorProto

from support.commands import run
from support.onnx_models import END, Net, assert_close, session, streamed
from voxloom.engine import Engine, ModelError, load
from voxloom.stream import Pipeline

C = 4  # Every layer takes and gives (1, C, time).


def length(n, x, axis=2):
    return n.Gather(n.Shape(x), [axis])


def causal(n, x):
    return n.Conv(x, n.normal(C, C, 3), n.normal(C), pads=[4, 0], dilations=[2])


def centred(n, x):
    return n.Conv(x, n.normal(C, 1, 5), n.normal(C), auto_pad="SAME_UPPER", group=C)


def chomped(n, x):
    return n.Slice(n.Tanh(n.Conv(x, n.normal(C, C, 3), n.normal(C), pads=[2, 2])), [0], [-2], [2])


def cut_at_both_ends(n, x):
    y = n.Conv(x, n.normal(C, C, 3), n.normal(C), pads=[2, 2])
    return n.Slice(y, [1], n.Add(length(n, x), 1), [2])


def padded_with_a_number(n, x):
    return n.Conv(n.Pad(x, [0, 0, 1, 0, 0, 2], 0.5), n.normal(C, C, 4))


def padded_with_its_edges(n, x):
    return n.Conv(n.Pad(x, [0, 0, 2, 0, 0, 1], mode="edge"), n.normal(C, C, 5), pads=[0, 1])


def joined_to_zeros(n, x):
    return n.Conv(n.Concat(np.zeros((1, C, 2), "f"), x, axis=2), n.normal(C, C, 3))


def previous_frame(n, x):
    return n.Sub(x, n.Pad(n.Slice(x, [0], [-1], [2]), [0, 0, 1, 0, 0, 0]))


def next_frame(n, x):
    return n.Mul(n.Sigmoid(x), n.Pad(x, [0, 0, -1, 0, 0, 1]))


def last_frame_blanked(n, x):
    return n.Pad(n.Slice(x, [0], [-1], [2]), [0, 0, 0, 0, 0, 1])


def residual(n, x):
    return n.Add(x, centred(n, x))


def strided(n, x):
    return n.Conv(x, n.normal(C, C, 3), n.normal(C), pads=[1, 1], strides=[2])


def every_third(n, x):
    return n.Slice(x, [0], [END], [2], [3])


def transposed(n, x):
    return n.ConvTranspose(x, n.normal(C, C, 3), n.normal(C), pads=[1, 3], dilations=[2])


def pooled(n, x):
    settings = {"kernel_shape": [3], "pads": [1, 1]}
    means = [n.AveragePool(x, count_include_pad=counted, **settings) for counted in (0, 1)]
    return n.Sum(n.MaxPool(x, **settings), *means)


def two_dimensional(n, x):
    image = n.Transpose(n.Unsqueeze(n.Pad(x, [0, 0, 2, 0, 0, 0]), [1]), perm=[0, 1, 3, 2])
    y = n.Conv(image, n.normal(2, 1, 3, 3), pads=[0, 1, 0, 1], strides=[1, 2])
    y = n.Resize(n.ReduceMax(y, [1]), "", [1.0, 1.0, 1.0, 2.0], mode="linear")
    return n.Reshape(n.Transpose(y, perm=[0, 1, 3, 2]), [0, C, -1])


def recurrent(n, x, kind="LSTM", **settings):
    ways = 1 + (settings.get("direction") == "bidirectional")
    weights = *n.recurrent_weights(kind, C, C, ways), "", n.normal(ways, 1, C)
    y = getattr(n, kind)(n.Transpose(x, perm=[2, 0, 1]), *weights, hidden_size=C, **settings)
    return n.Transpose(n.ReduceSum(y, [1], keepdims=0), perm=[1, 2, 0])


def gated(n, x):
    return recurrent(n, x, "GRU")


def across_frequency(n, x):
    bins = n.Transpose(x, perm=[1, 2, 0])
    state = n.Expand(n.normal(2, 1, 2), n.Concat([2], length(n, x), [2], axis=0))
    weights = n.recurrent_weights("GRU", 1, 2, 2)
    y = n.GRU(bins, *weights, "", state, hidden_size=2, direction="bidirectional")
    return n.Unsqueeze(n.ReduceMean(y, [1, 3], keepdims=0), [0])


def scanned(n, x):
    body = Net()
    state = body.Add(body.Mul(body.input("state", [1, C]), 0.5), body.input("frame", [1, C]))
    settings = {"num_scan_inputs": 1, "scan_input_axes": [2], "scan_output_axes": [2]}
    graph = body.graph([state, body.Tanh(state)])
    return n.Scan(n.normal(1, C), x, body=graph, outputs=2, **settings)[1]


def merged_and_restored(n, x):
    rows = n.Reshape(n.Transpose(x, perm=[0, 2, 1]), n.Concat(n.Mul(length(n, x), 2), [2], axis=0))
    y = n.Softmax(n.Gemm(rows, n.normal(2, 2), n.normal(2)))
    shape = n.Concat([1], n.Div(length(n, y, 0), 2), [-1], axis=0)
    return n.Transpose(n.Reshape(y, shape), perm=[0, 2, 1])


def frame_by_frame(n, x):
    low, high = n.Split(n.MatMul(n.normal(C, C), x), [1, 3], axis=1, outputs=2)
    y = n.Concat(high, n.Add(low, n.ConstantOfShape(n.Shape(low))), axis=1)
    return n.Einsum(n.Gather(y, [3, 1, 0, 0], axis=1), n.normal(C, C), equation="bct,cd->bdt")


def unbound(n, x):
    halves, rows = n.SplitToSequence(x, 2, axis=1), n.SplitToSequence(x, axis=1, keepdims=0)
    swapped = n.Concat(n.SequenceAt(halves, -1), n.SequenceAt(halves, 0), axis=1)
    return n.Add(swapped, n.Tanh(n.SequenceAt(rows, 2)))


def infinite_on_silence(n, x):
    return n.Tanh(n.Log(n.Abs(n.Add(x, n.Mul(x, x)))))


TIMINGS = {  # look-ahead and stride
    causal: (0, 1),
    centred: (2, 1),
    chomped: (0, 1),
    cut_at_both_ends: (1, 1),
    padded_with_a_number: (2, 1),
    padded_with_its_edges: (4, 1),
    joined_to_zeros: (0, 1),
    previous_frame: (0, 1),
    next_frame: (1, 1),
    last_frame_blanked: (1, 1),
    residual: (2, 1),
    strided: (1, 2),
    every_third: (0, 3),
    transposed: (1, 1),
    pooled: (1, 1),
    two_dimensional: (0, 1),
    recurrent: (0, 1),
    gated: (0, 1),
    across_frequency: (0, 1),
    scanned: (0, 1),
    merged_and_restored: (0, 1),
    frame_by_frame: (0, 1),
    unbound: (0, 1),
}


def chain(folder, *layers, seed=0):
    net = Net(seed=seed)
    x = net.input("x", (1, C, "time"))
    for layer in layers:
        x = layer(net, x)
    return net.save(folder, x)


def assert_streams(path, lengths=(1, 2, 7, 12)):
    model, oracle = load(path, time={"x": 2}), session(path)
    for count in lengths:
        x = Net(seed=count).normal(1, C, count)
        (rows,) = streamed(model, {"x": x[0].T}).values()
        assert_close(np.concatenate(rows, -1), oracle.run(None, {"x": x})[0])
    return model


@pytest.mark.parametrize("layer", TIMINGS)
def test_layer(tmp_path, layer):
    model = assert_streams(chain(tmp_path, layer), (2, 3, 7, 12))
    assert (model.lookahead, model.stride) == TIMINGS[layer]


def normalised(n, x):
    y = n.BatchNormalization(x, n.normal(C), n.normal(C), n.normal(C), np.ones(C, "f"))
    y = n.LayerNormalization(n.Transpose(y, perm=[0, 2, 1]), n.normal(C), n.normal(C))
    return n.Transpose(y, perm=[0, 2, 1])


def flattened(n, x):
    rows = n.Gemm(n.Flatten(x, axis=2), n.normal(C, C), transA=1)
    return n.Unsqueeze(n.Transpose(rows), [0])


def squeezed(n, x):
    return n.Unsqueeze(n.Add(n.Squeeze(x), n.CastLike(2, x)), [0])


def transformed(n, x):
    return n.ReduceSum(n.DFT(n.Unsqueeze(x, [3]), axis=1), [3], keepdims=0)


def expanded_as_pytorch_does(n, x):
    shape = n.Concat([-1, C], n.Cast(n.Div(n.Size(x), [C]), to=TensorProto.INT64), axis=0)
    return n.Expand(n.ReduceMean(x, [1]), n.Where(n.Equal(shape, -1), 1, shape))


def rounded_by_channel(n, x):
    grid = np.array([0.5, 0.25, 0.125, 1], "f"), np.zeros(C, np.int8)
    return n.DequantizeLinear(n.QuantizeLinear(x, *grid), *grid)


def looked_up(n, x):
    return n.Gather(n.normal(2), n.Cast(n.Greater(x, 0.0), to=TensorProto.INT64))


@pytest.mark.parametrize(
    "layer",
    [
        normalised,
        flattened,
        squeezed,
        transformed,
        expanded_as_pytorch_does,
        rounded_by_channel,
        looked_up,
    ],
)
def test_a_layer_that_works_within_a_frame(tmp_path, layer):
    model = assert_streams(chain(tmp_path, layer), (2, 7))
    assert not model.states


@pytest.mark.parametrize("seed", range(25))
def test_random_chains(tmp_path, seed):
    layers = np.random.default_rng(seed).choice(list(TIMINGS), 4)
    assert_streams(chain(tmp_path, *layers, seed=seed), (19, 20, 21, 36))


def unpadded(n, x):
    return n.Conv(x, n.normal(C, C, 3), n.normal(C))


def unpadded_and_strided(n, x):
    return n.Conv(x, n.normal(C, C, 4), n.normal(C), strides=[2])


def halved(n, x):
    return n.MaxPool(x, kernel_shape=[2], strides=[2])


def overpadded(n, x):
    return n.Conv(x, n.normal(C, C, 3), n.normal(C), pads=[2, 2])


def without_its_end(n, x):
    return n.Slice(x, [0], [-2], [2])


def cropped_residual(n, x):
    y = unpadded(n, x)
    return n.Add(y, n.Slice(x, n.Neg(length(n, y)), [END], [2]))


RESIZING = [unpadded, unpadded_and_strided, halved, overpadded, without_its_end, cropped_residual]


@pytest.mark.parametrize("layer", RESIZING)
def test_a_layer_that_changes_the_length(tmp_path, layer):
    model = assert_streams(chain(tmp_path, layer), (4, 5, 6, 13))
    model.save(tmp_path / "saved.vlm")
    assert load(tmp_path / "saved.vlm").graph.surplus == model.graph.surplus != 0


@pytest.mark.parametrize("seed", range(20))
def test_random_chains_that_change_the_length(tmp_path, seed):
    random = np.random.default_rng(seed)
    layers = random.permutation([*random.choice(RESIZING, 2), *random.choice(list(TIMINGS), 2)])
    assert_streams(chain(tmp_path, *layers, seed=seed), (60, 61, 62, 63))


def test_a_stream_shorter_than_an_unpadded_kernel_has_no_rows(tmp_path):
    (rows,) = streamed(
        load(chain(tmp_path, unpadded), time={"x": 2}), {"x": np.ones((2, C))}
    ).values()
    assert len(rows) == 0


@pytest.mark.parametrize("first", RESIZING)
def test_a_later_network_ends_where_an_earlier_one_does(tmp_path, first):
    frontend = {"type": "window", "size": 2, "splice": [0, 1], "subsample": 2}
    paths = [
        chain(tmp_path, *layers).rename(tmp_path / f"{number}.onnx")
        for number, layers in enumerate([[first], [centred, unpadded]])
    ]
    alone = {"rates": [8000], "frontend": frontend}
    networks = [{"path": str(path), "time": {"x": 2}} for path in paths]
    pipelines = [Pipeline.from_settings(table) for table in (alone, alone | {"network": networks})]
    for count in range(60, 68, 2):
        features, scores = (p.score(Net().normal(count), rate=8000).scores for p in pipelines)
        expected = features.T[None]
        for path in paths:
            (expected,) = session(path).run(None, {"x": expected})
        assert_close(scores, expected[0].T)


def test_a_stream_shorter_than_its_look_ahead(tmp_path):
    assert_streams(chain(tmp_path, centred, strided, recurrent, residual))


def test_the_frames_of_a_flush_reach_no_memory(tmp_path):
    assert_streams(chain(tmp_path, infinite_on_silence, causal, recurrent, residual))


def test_a_result_from_the_last_frame_is_given_for_every_frame(tmp_path):
    path = chain(tmp_path, recurrent, lambda n, x: n.Softmax(n.Gather(x, -1, axis=2)))
    x = Net().normal(1, C, 6)
    (rows,) = streamed(load(path, time={"x": 2}), {"x": x[0].T}).values()
    for count, row in enumerate(rows, 1):
        assert_close(row, session(path).run(None, {"x": x[..., :count]})[0])


def stacked_state(folder, also=None):
    net = Net()
    x, state = net.input("x", ("time", 1, C)), net.input("state", (2, 1, C))
    finals = []
    for start in net.Split(state, [1, 1], outputs=2):
        y, h = net.GRU(x, *net.recurrent_weights("GRU", C, C), "", start, hidden_size=C, outputs=2)
        x = net.Squeeze(y, [1])
        finals.append(h)
    x = net.Add(x, net.ReduceSum(state), name="peek") if also else x
    return net.save(folder, [x, net.Concat(*finals, axis=0, outputs=["final"])])


@pytest.mark.parametrize("states", [None, {"state": "final"}])
def test_state_ports_stay_the_states(tmp_path, states):
    path, x = stacked_state(tmp_path), Net().normal(9, 1, C)
    model = load(path, time={"x": 0}, states=states)
    assert model.states == {"state": (2, 1, C)}
    (rows,) = streamed(model, {"x": x[:, None]}).values()
    expected, _ = session(path).run(None, {"x": x, "state": np.zeros((2, 1, C), "f")})
    assert_close(rows[:, 0], expected)


def test_an_initial_state_that_is_also_read_is_refused(tmp_path):
    with pytest.raises(ModelError, match="reads the initial state"):
        load(stacked_state(tmp_path, also=True), time={"x": 0})


def as_float(n, x):
    return n.Cast(x, to=TensorProto.FLOAT)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (lambda n, x: recurrent(n, x, direction="reverse"), r"\(LSTM\).*unbounded future"),
        (lambda n, x: recurrent(n, x, direction="bidirectional"), r"\(LSTM\).*unbounded future"),
        (lambda n, x: n.Softmax(x, name="over"), r"'over' \(Softmax\).*unbounded future"),
        (lambda n, x: n.Sub(x, n.ReduceMean(x, [2])), r"\(ReduceMean\).*unbounded future"),
        (lambda n, x: n.InstanceNormalization(x, *n.normal(2, C)), "unbounded future"),
        (lambda n, x: n.MatMul(n.Transpose(x, perm=[0, 2, 1]), x), r"\(MatMul\).*every frame"),
        (lambda n, x: n.MatMul(x, n.Transpose(x, perm=[0, 2, 1])), "sums over time"),
        (lambda n, x: n.Slice(x, [-1], [-END], [2], [-1]), "reverses time"),
        (lambda n, x: n.Sub(x, n.Slice(x, [-1], [END], [2])), r"\(Sub\).*last frame"),
        (lambda n, x: n.Slice(x, [-3], [END], [2]), r"\(Slice\) takes the last frames"),
        (lambda n, x: n.Slice(x, [0], [500], [2]), "first 500 frames"),
        (lambda n, x: n.Div(x, as_float(n, length(n, x))), r"\(Cast\) needs the length"),
        (lambda n, x: n.Add(x, as_float(n, n.Range(0, length(n, x), 1))), r"\(Range\) needs the"),
        (lambda n, x: n.Slice(x, [0], n.Min(length(n, x), [9]), [2]), r"\(Min\) needs the length"),
        (lambda n, x: n.Add(x, n.normal(7)), "fixed length 7"),
        (lambda n, x: n.Reshape(x, [1, -1]), "several frames into one row"),
        (lambda n, x: n.Reshape(x, [1, -1, C]), "several frames into one row"),
        (lambda n, x: n.SequenceAt(n.SplitToSequence(x, axis=2), 0), "unrolls time"),
        (lambda n, x: n.SequenceAt(n.SplitToSequence(x, 3, axis=1), 0), "equal parts"),
        (lambda n, x: n.Concat(x, x, axis=2), "one sequence after another"),
        (lambda n, x: n.ConvTranspose(x, n.normal(C, C, 2), strides=[2]), "more frames than"),
        (lambda n, x: n.Conv(x, n.normal(C, C, 3), strides=[2], auto_pad="SAME_UPPER"), "pads by"),
        (lambda n, x: n.Add(x, strided(n, x)), r"sequences of T and \(T \+ 1\) // 2 frames"),
    ],
)
def test_refusals(tmp_path, layer, cause):
    with pytest.raises(ModelError, match=cause):
        load(chain(tmp_path, layer), time={"x": 2})


def centred_on_its_mean(n, x):
    """This cannot stream, so the time axis cannot be followed through it."""
    return n.Sub(x, n.ReduceMean(x, [2]))


def looped(n, x):
    body = Net()
    turn = body.input("turn", [], TensorProto.INT64)
    going = body.Identity(body.input("going", [], TensorProto.BOOL))
    state = body.Tanh(body.Add(body.input("state", [1, C]), body.Gather(x, turn, axis=2)))
    return n.Loop(n.Squeeze(length(n, x)), "", n.normal(1, C), body=body.graph([going, state]))


@pytest.mark.parametrize(
    "layers",
    [
        *([layer] for layer in (causal, joined_to_zeros, recurrent, scanned, looped)),
        *([centred_on_its_mean, x] for x in (causal, padded_with_a_number, gated, scanned)),
    ],
)
def test_pinning_time_is_refused_unless_windows_are_separate(tmp_path, layers):
    path, shapes = chain(tmp_path, *layers), {"x": (1, C, 5)}
    cures = r'model.onnx: node .* pass time=\{"x": 2\}\. .* pass separate_windows=True'
    with pytest.raises(ModelError, match=cures):
        load(path, shapes=shapes)
    windows = Net().normal(2, 1, C, 5)
    (ours,) = Engine(load(path, shapes=shapes, separate_windows=True)).run({"x": windows}).values()
    assert_close(ours[1], session(path).run(None, {"x": windows[1]})[0])


def test_a_manifest_and_a_command_can_say_that_windows_are_separate(tmp_path):
    path = chain(tmp_path, recurrent)
    shown = run("inspect", path, "--shape", f"x=1,{C},5", status=1).stderr
    assert "--time INPUT=AXIS, or --separate-windows" in shown
    run("inspect", path, "--shape", f"x=1,{C},5", "--separate-windows")

    def pipeline(size, **keys):
        network = {"path": path, "shapes": {"x": [1, C, 5]}} | keys
        frontend = {"type": "window", "size": size, "hop": size}
        return Pipeline.from_settings({"frontend": frontend, "network": network})

    with pytest.raises(ModelError, match="separate_windows"):
        pipeline(5 * C)
    pipeline(5 * C, separate_windows=True)
    pipeline(C, window_axis=2)


def test_pinning_is_allowed_where_nothing_is_forgotten(tmp_path):
    load(chain(tmp_path, across_frequency, frame_by_frame), shapes={"x": (1, C, 1)})
    load(chain(tmp_path, centred_on_its_mean, across_frequency), shapes={"x": (1, C, 3)})
    load(stacked_state(tmp_path), shapes={"x": (1, 1, C)})
