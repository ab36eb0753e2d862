"""ONNX's own node tests, from the installed package, for every operator that we claim."""

import functools
import importlib
import pkgutil
import re
import warnings

import numpy as np
import onnx
from onnx.backend.test.case import node as suite

from support.data import ROOT
from voxloom.engine import Engine, ModelError, load
from voxloom.engine.formats.onnx.file import MIN_OPSET
from voxloom.engine.formats.onnx.rewriter import EXPANSIONS
from voxloom.engine.operators.call import LOWERINGS

CLAIMED = {*LOWERINGS, *EXPANSIONS}
COMPILED = 150  # one case in so many also runs as machine code
LOAD_TIME = re.compile(r"\w+Window|Constant\w*|Loop|Range")  # their first input cannot be fed

# Each reason, and the names of the cases that fail for it.
REFUSED = {
    "floats of 8 or 4 bits, and strings": r".*(FLOAT8|FLOAT4|_e4m3|_e5m2|float4|equal_string).*",
    "training": r"training_.*|.*_training_mode",
    "empty tensors": r"gemm_.*_empty_.*|logsoftmax_empty_.*|reduce_(l|m|sum_sq).*_empty_set.*",
    "resizes that are not plain": r"resize_.*(cubic|antialias|crop|_not_).*",
    "sequences and optionals": r"(identity|if|loop..)_(seq|opt).*|split_to_sequence_2",
    "a pool's indices, and a diagonal": r"maxpool_with_argmax.*|einsum_.*diagonal",
}
DIFFERENT = {
    "NaN or infinity fails the stream": (
        r"cast(like)?(_(to_)?(B?FLOAT(16)?|DOUBLE)){2}|isnan.*|mod_float_edge.*|.*tied_maxima"
    ),
    "integers do not wrap around": r"cast(like)?_FLOAT(16)?_to_U?INT[24]",
    "float32's rounding": r"celu_bfloat16|dft_inverse(_opset19)?|logsoftmax_small.*float(32|64).*",
    "we agree with ONNX Runtime": r"averagepool_3d_dilations_large_.*_is_1_ceil_mode_is_True",
}


@functools.cache
def cases():
    """Without the forms in which an operator is replaced by its definition."""
    starts = tuple(kind.lower() for kind in CLAIMED)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for module in pkgutil.iter_modules(suite.__path__):  # importing one makes its cases
            if module.name.replace("_", "").startswith(starts):
                importlib.import_module(f"{suite.__name__}.{module.name}")
    return [
        case
        for case in suite._NodeTestCases
        if "_expanded" not in case.name and {n.op_type for n in case.model.graph.node} <= CLAIMED
    ]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def loaded(case, path):
    """The case's model and what to feed it. Inputs that cannot be fed become weights."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, opset = model.graph, model.opset_import[0]
    opset.version = max(opset.version, MIN_OPSET)  # a case has the opset of its operator's birth
    values = (np.asarray(as_array(x)) for x in case.data_sets[0][0])
    fed = dict(zip((port.name for port in graph.input), values, strict=True))
    needs_data = all(x.size for x in fed.values()) and not LOAD_TIME.fullmatch(
        graph.node[0].op_type
    )
    graph.input.append(onnx.helper.make_tensor_value_info("idle", onnx.TensorProto.FLOAT, [1]))
    while True:
        path.write_bytes(model.SerializeToString())
        try:
            return load(path, shapes={name: x.shape for name, x in fed.items()}, states={}), fed
        except ModelError:
            if not fed or (len(fed) == 1 and needs_data):
                raise
            name, value = fed.popitem()
            graph.initializer.append(onnx.numpy_helper.from_array(value, name))


def run(case, path, backend):
    model, fed = loaded(case, path)
    frames = {name: np.asarray(x, np.float32)[None] for name, x in (fed | {"idle": [0]}).items()}
    results = Engine(model, backend=backend).step(frames)
    for ours, theirs in zip(results.values(), map(as_array, case.data_sets[0][1]), strict=True):
        assert ours[0].shape == np.shape(theirs)
        np.testing.assert_allclose(ours[0], np.asarray(theirs, float), case.rtol, case.atol)


def expected_outcome(case):
    for outcome, reasons in ("refused", REFUSED), ("different", DIFFERENT):
        if any(re.fullmatch(f"test_({names})", case.name) for names in reasons.values()):
            return outcome
    return "passed"


def outcome(case, path, backend="reference"):
    try:
        run(case, path, backend)
    except ModelError:
        return "refused"
    except AssertionError:
        return "different"
    return "passed"


def test_every_case_passes_or_is_listed(tmp_path):
    outcomes = {case.name: outcome(case, tmp_path / "case.onnx") for case in cases()}
    assert outcomes == {case.name: expected_outcome(case) for case in cases()}


def test_a_sample_passes_as_machine_code(tmp_path):
    for case in [case for case in cases() if expected_outcome(case) == "passed"][::COMPILED]:
        assert outcome(case, tmp_path / "case.onnx", "native") == "passed", case.name


def test_every_operator_has_cases():
    tested = {node.op_type for case in cases() for node in case.model.graph.node}
    assert set(filter(onnx.defs.has, CLAIMED)) - tested == {"SequenceAt"}


def test_the_manual_has_the_count():
    manual = " ".join((ROOT / "docs/models.md").read_text().split())
    version, *counts = re.search(r"ONNX (\S+) has (\S+) node tests .*? (\S+) pass", manual).groups()
    if onnx.__version__.startswith(version):  # another release has other cases
        passed = sum(expected_outcome(case) == "passed" for case in cases())
        assert counts == [f"{len(cases()):,}", f"{passed:,}"]
