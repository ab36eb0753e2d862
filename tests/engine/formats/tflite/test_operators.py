"""Each operator, in a file of its own, gives what LiteRT gives."""

import re
from typing import NamedTuple

import numpy as np
import pytest

from support.data import ROOT
from support.tflite_models import Graph, error, weights
from voxloom.engine import ModelError, load
from voxloom.engine.formats.tflite.translation import TRANSLATIONS


class Fed(NamedTuple):
    shape: tuple
    through: str = ""  # an operator that brings it into the domain


X, IMAGE, POSITIVE = Fed((2, 3, 4)), Fed((1, 7, 6, 4)), Fed((2, 3, 4), "EXP")
TRUTH, WHOLE = Fed((2, 3, 4), "GREATER"), Fed((2, 3, 4), "ROUND")
SAME, VALID = 0, 1


def case(kind, *inputs, gives=("float32",), options="", **fields):
    return pytest.param(kind, inputs, gives, options, fields, id=kind)


def window(padding, strides=(1, 1), dilations=None, **fields):
    fields |= {"padding": padding, "strideH": strides[0], "strideW": strides[1]}
    return fields | dict(zip(["dilationHFactor", "dilationWFactor"], dilations or (), strict=False))


def strided(starts, ends, steps, **masks):
    return case("STRIDED_SLICE", X, starts, ends, steps, options="StridedSlice", **masks)


UNARY = (
    "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU_0_TO_1 "
    "RELU_N1_TO_1 ROUND SIGN SIN SQUARE TANH ZEROS_LIKE"
)
BINARY = "ADD SUB MUL DIV MAXIMUM MINIMUM PRELU SQUARED_DIFFERENCE FLOOR_DIV FLOOR_MOD"
TESTS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
PADS = [[0, 0], [2, 1], [0, 3]]

# fmt: off
CASES = [
    *(case(kind, X) for kind in UNARY.split()),
    *(case(kind, POSITIVE) for kind in ("LOG", "SQRT", "RSQRT", "RELU6")),
    *(case(kind, X, Fed((3, 1))) for kind in BINARY.split()),
    *(case(kind, WHOLE, WHOLE, gives=["bool"]) for kind in TESTS.split()),
    *(case("MUL", X, POSITIVE, options="Mul", fusedActivationFunction=n) for n in (1, 2, 3)),
    *(case(kind, TRUTH, TRUTH, gives=["bool"]) for kind in ("LOGICAL_AND", "LOGICAL_OR")),
    case("LOGICAL_NOT", TRUTH, gives=["bool"]),
    case("POW", POSITIVE, X),
    case("ADD_N", X, X, X),
    case("LEAKY_RELU", X, options="LeakyRelu", alpha=0.3),
    *(case("GELU", X, options="Gelu", approximate=rough) for rough in (False, True)),
    case("SELECT", Fed((2,), "GREATER"), X, X),
    case("SELECT_V2", Fed((4,), "GREATER"), X, 1.5),
    *(case("CAST", X, gives=[kind]) for kind in ("int32", "bool")),
    case("CAST", TRUTH),
    *(
        case(kind, X, axes, options="Reducer", keepDims=keep)
        for kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
        for axes, keep in (([0, -1, 2], False), (1, True))
    ),
    case("SUM", X, np.zeros(0, np.int32), options="Reducer"),
    *(case(f"REDUCE_{x}", TRUTH, [0], gives=["bool"], options="Reducer") for x in ("ANY", "ALL")),
    *(case(f"ARG_{x.upper()}", X, -1, gives=["int32"], options=f"Arg{x}", outputType=2)
      for x in ("Max", "Min")),
    case("CUMSUM", X, 1, options="Cumsum", exclusive=True, reverse=True),
    *(case("SOFTMAX", X, options="Softmax", beta=beta) for beta in (1, 0.5)),
    case("L2_NORMALIZATION", X, options="L2Norm"),
    case("RANGE", 2, 11, 3, gives=["int32"]),
    case("SHAPE", X, gives=["int32"], options="Shape", outType=2),
    case("FILL", [2, 3], Fed(())),
    case("BROADCAST_TO", Fed((3, 1)), [2, 3, 4]),
    case("TILE", X, [1, 2, 3]),
    case("RESHAPE", X, [4, -1]),
    case("RESHAPE", X, options="Reshape", newShape=[-1, 3]),
    case("RESHAPE", Fed((1,)), np.zeros(0, np.int32)),
    case("EXPAND_DIMS", X, -1),
    *(case("SQUEEZE", Fed((1, 3, 1)), options="Squeeze", squeezeDims=x) for x in ([], [-1])),
    case("TRANSPOSE", X, [-1, 0, 1]),
    case("CONCATENATION", X, weights(2, 3, 1), X, options="Concatenation", axis=-1),
    case("PACK", X, X, options="Pack", valuesCount=2, axis=-2),
    case("UNPACK", X, gives=["float32"] * 3, options="Unpack", num=3, axis=1),
    case("SPLIT", -1, X, gives=["float32"] * 2, options="Split", numSplits=2),
    case("SPLIT_V", X, [1, -1, 1], 2, gives=["float32"] * 3, options="SplitV", numSplits=3),
    case("SLICE", X, [0, 1, 1], [1, -1, 2]),
    strided([0, -2, 0], [0, 0, 3], [1, 1, 2], beginMask=1, endMask=3),
    strided([-1, 0, 0], [0, 0, 0], [1, -1, 1], beginMask=6, endMask=6, shrinkAxisMask=1),
    strided([0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsisMask=1, newAxisMask=2),
    case("REVERSE_V2", X, [1]),
    case("GATHER", X, [[3, 0], [1, 1]], options="Gather", axis=-1),
    case("GATHER_ND", X, [[1, 2], [0, 0]]),
    case("DYNAMIC_UPDATE_SLICE", X, Fed((1, 2, 2)), [1, 5, 1]),
    case("PAD", X, PADS),
    case("PADV2", X, PADS, -2.5),
    *(case("MIRROR_PAD", X, PADS, options="MirrorPad", mode=mode) for mode in (0, 1)),
    case("SPACE_TO_BATCH_ND", Fed((2, 7, 6, 2)), [2, 3], [[1, 2], [0, 3]]),
    case("BATCH_TO_SPACE_ND", Fed((12, 3, 2, 2)), [2, 3], [[1, 2], [1, 0]]),
    case("FULLY_CONNECTED", X, weights(5, 12), None, options="FullyConnected"),
    case("FULLY_CONNECTED", X, Fed((5, 4)), weights(5), options="FullyConnected"),
    case("FULLY_CONNECTED", X, weights(5, 4), weights(5), options="FullyConnected",
         keepNumDims=True, fusedActivationFunction=1),
    case("BATCH_MATMUL", X, weights(5, 4), options="BatchMatMul", adjY=True),
    case("BATCH_MATMUL", X, X, options="BatchMatMul", adjX=True),
    *(
        case(kind, IMAGE, weights(*shape), weights(8), options=options, **fields)
        for kind, options, shape in (
            ("CONV_2D", "Conv2D", (8, 3, 2, 4)),
            ("CONV_2D", "Conv2D", (8, 3, 2, 2)),  # two groups
            ("DEPTHWISE_CONV_2D", "DepthwiseConv2D", (1, 3, 2, 8)),
        )
        for fields in (window(SAME, (2, 3)),
                       window(VALID, (1, 1), (2, 3), fusedActivationFunction=3))
    ),
    *(
        case("TRANSPOSE_CONV", [1, *space, 5], weights(5, 3, 2, 4), IMAGE, weights(5),
             options="TransposeConv", **window(padding, (2, 3)))
        for padding, space in ((SAME, (14, 18)), (SAME, (13, 16)), (VALID, (15, 18)))
    ),
    *(
        case(kind, IMAGE, options="Pool2D", filterHeight=3, filterWidth=4,
             **window(padding, (2, 1)))
        for kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D")
        for padding in (SAME, VALID)
    ),
]
# fmt: on


def fed(g, x):
    value = g.input(x.shape)
    if x.through == "GREATER":
        return g.op("GREATER", value, 0.0, to=[g.tensor(x.shape, "bool")])
    return g.op(x.through, value) if x.through else value


@pytest.mark.parametrize(("kind", "inputs", "gives", "options", "fields"), CASES)
def test_an_operator(kind, inputs, gives, options, fields, tmp_path):
    g = Graph()
    inputs = [fed(g, x) if isinstance(x, Fed) else x for x in inputs]
    if not g.own.inputs:
        g.input([1])
    outputs = [g.tensor(dtype=dtype) for dtype in gives]
    g.op(kind, *inputs, to=outputs, options=options, **fields)
    assert error(g.gives(*outputs).save(tmp_path)) < 1e-5


@pytest.mark.parametrize("part", ["COMPLEX_ABS", "REAL", "IMAG"])
@pytest.mark.parametrize("samples", [12, 20])
def test_a_spectrum(part, samples, tmp_path):
    g = Graph()
    x = g.op("RFFT2D", g.input([3, 1, samples]), [1, 16], to=[g.tensor(dtype="complex64")])
    x = g.op("RESHAPE", x, [3, 9], to=[g.tensor(dtype="complex64")])
    assert error(g.gives(g.op(part, x)).save(tmp_path)) < 1e-5


def test_a_branch(tmp_path):
    g = Graph()
    yes, no, x = g.inner(), g.inner(), g.input([1])
    for branch, kind in (yes, "EXP"), (no, "SIN"):
        branch.gives(branch.op(kind, branch.input([1])))
    test = g.op("GREATER", x, 0.0, to=[g.tensor([1], "bool")])
    y = g.op("IF", test, x, options="If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    assert error(g.gives(y).save(tmp_path), 12) < 1e-5


def test_a_loop_over_frames(tmp_path):
    """As the converter writes a GRU."""
    g = Graph()
    test, body = g.inner(), g.inner()
    (count, *_), (n, h, x) = (
        [each.input([], "int32"), each.input([4]), each.input([3, 4])] for each in (test, body)
    )
    test.gives(test.op("LESS", count, 3, to=[test.tensor([], "bool")]))
    new = body.op("TANH", body.op("SUB", body.op("GATHER", x, n, options="Gather"), h))
    body.gives(body.op("ADD", n, 1, to=[body.tensor([], "int32")]), new, x)
    outputs = [g.tensor([], "int32"), g.tensor(), g.tensor()]
    links = {"condSubgraphIndex": 1, "bodySubgraphIndex": 2}
    g.op("WHILE", 0, weights(4), g.input([3, 4]), to=outputs, options="While", **links)
    assert error(g.gives(*outputs[:2]).save(tmp_path)) < 1e-5


def test_a_loop_along_an_open_axis_is_refused_unless_windows_are_separate(tmp_path):
    g = Graph()
    test, body = g.inner(), g.inner()
    (count, limit, *_), (n, length, h, x) = (
        [each.input([], "int32"), each.input([], "int32"), each.input([4]), each.input([1, 4])]
        for each in (test, body)
    )
    test.gives(test.op("LESS", count, limit, to=[test.tensor([], "bool")]))
    new = body.op("TANH", body.op("SUB", body.op("GATHER", x, n, options="Gather"), h))
    body.gives(body.op("ADD", n, 1, to=[body.tensor([], "int32")]), length, new, x)
    frames = g.input([1, 4], name="x", shapeSignature=[-1, 4])
    shape = g.op("SHAPE", frames, to=[g.tensor([2], "int32")])
    rows = g.op("GATHER", shape, 0, options="Gather", to=[g.tensor([], "int32")])
    outputs = [g.tensor([], "int32"), g.tensor([], "int32"), g.tensor(), g.tensor()]
    links = {"condSubgraphIndex": 1, "bodySubgraphIndex": 2}
    g.op("WHILE", 0, rows, weights(4), frames, to=outputs, options="While", **links)
    path = g.gives(outputs[2]).save(tmp_path)
    with pytest.raises(ModelError, match=r"WHILE.*start afresh"):
        load(path, shapes={"x": (3, 4)})
    assert load(path, shapes={"x": (3, 4)}, separate_windows=True).inputs == {"x": (3, 4)}


def test_the_manual_lists_every_operator():
    table = (ROOT / "docs/models.md").read_text().split("| TFLite operators |")[1].split("\n\n")[0]
    assert set(re.findall(r"\b[A-Z][A-Z\d_]+\b", table)) == TRANSLATIONS.keys()


def test_every_operator_has_a_case():
    here = {"RFFT2D", "COMPLEX_ABS", "REAL", "IMAG", "IF", "WHILE"}
    elsewhere = {"LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "SVDF", "QUANTIZE", "DEQUANTIZE"}
    assert {each.id for each in CASES} | here | elsewhere == TRANSLATIONS.keys()
