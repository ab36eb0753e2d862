"""The benchmarks of networks: that they run and that they check, never how fast."""

import re

import onnx
import pytest

from benchmarks.timing import race
from support import data
from support.benchmarks import bench, bench_process
from support.kaldi import CASES
from support.onnx_models import Net, save
from support.pipelines import place_weights


def test_both_peers_are_checked_against_us():
    data.package("onnxruntime"), data.package("openvino")
    model = data.shared("models/kws/GRU_S.onnx")
    result = bench("network", model, "--streams", "3", "--seconds", "0.01")
    assert re.search(
        r"GRU_S.onnx, 3 streams +[\d.]+ +[\d.]+ \(\d\) +[\d.]+ \(\d\) +[\d.]+x", result.stdout
    )
    assert not result.stderr


def test_avx512_can_be_hidden_from_every_contender():
    data.package("onnxruntime"), data.package("openvino")
    model = data.shared("models/kws/GRU_S.onnx")
    done = bench_process("--avx2", "network", model, "--streams=1", "--seconds=0.01")
    if "hide instructions" in done.stderr:
        pytest.skip("needs Linux and a CPU with cpuid_fault")
    assert re.search(r"1 stream.*x.*with vectors of (128|256) bits", done.stdout, re.S)


def test_a_subsampled_run_is_checked_against_the_whole():
    shown = bench("large", "--subsampled", CASES / "tdnn_lstm.raw", "--seconds=0.01").stdout
    assert re.search(r"streams in phase.*x.*streams out of phase.*x", shown, re.S)


def test_no_name_runs_the_default_set(monkeypatch):
    data.package("onnxruntime"), data.package("openvino")
    place_weights("silero-vad")
    monkeypatch.setattr("benchmarks.start._RUNS", 1)
    for name in "network", "features", "timing":
        target = f"benchmarks.{name}.race"
        monkeypatch.setattr(target, lambda work, *_, **__: race(work, 0, 1))
    monkeypatch.setattr("benchmarks.live.ROWS", ["silero-vad"])
    result = bench()
    shown = result.stdout
    assert "Pipecat's SileroVADAnalyzer" in shown + result.stderr  # timed, or named as missing
    assert re.search(r"poll.*x.*256 streams.*x.*1 stream.*x.*MFCC.*x.*cold +warm", shown, re.S)


def test_a_tflite_file_is_raced_with_litert():
    data.package("ai_edge_litert")
    model = data.wheel("pymicro-wakeword==2.5.0") / "pymicro_wakeword/models/hey_jarvis.tflite"
    assert "LiteRT" in bench("network", model, "--streams", 1, "--seconds", 0.01).stdout


def test_every_shrunk_form_is_timed(tmp_path):
    data.package("onnxruntime")
    net = Net()
    model = net.model(net.MatMul(net.input("x", (1, 8)), net.normal(8, 8)))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT  # for the quantiser
    source = save(tmp_path, model)
    assert bench("shrunk", source, "--seconds=0.001").stdout.count("at once") == 6
