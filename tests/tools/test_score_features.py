"""`voxloom score` on archives of features."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from support.commands import SPEECH, run, start
from support.data import package, shared
from support.ir import Ir, noise
from support.kaldi import CASES, assert_same, mutants, read_archive, scores, write_archive
from voxloom.engine import load
from voxloom.stream.corpus import features as scoring
from voxloom.stream.corpus.matrices import MatrixError
from voxloom.tools.inputs.matrices import entries, parse_source
from voxloom.tools.inputs.recordings import Inputs


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(CASES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def score(arguments, model="lstm.nnet", status=0):
    return run("score", "--model", model, *arguments.split(), status=status)


def assert_archives(actual, expected):
    assert list(actual) == list(expected)
    for key in expected:
        assert_same(actual[key], expected[key])


@pytest.mark.parametrize(
    "source", ["ark:input.ark", "input.ark", "ark,s,cs:in.txt", "scp:in.scp", "in.npz"]
)
def test_every_kind_of_input(source):
    features = read_archive("input.ark")
    write_archive("ark,t,scp:in.txt,in.scp", features)
    np.savez_compressed("in.npz", **{key: x.astype(float) for key, x in features.items()})
    result = score(f"{source} --scores ark:out.ark")
    assert_archives(read_archive("out.ark"), read_archive("lstm.ark"))
    assert result.stdout.splitlines()[-1].split() == ["24", "24", "all", "4", "utterances"]


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ("pooling.nnet", "--no-softmax", "pooling_no_softmax"),
        ("lstm.nnet", "--counts lstm.counts", "lstm_log_priors"),
        ("lstm.nnet", "--feature-transform transform.nnet", "lstm_transformed"),
        (
            "tdnn_lstm.mdl",
            "--input ivector=ark:ivectors.txt --counts tdnn_lstm.mdl --subsampling 3",
            "tdnn_lstm_priors_sub3",
        ),
    ],
)
def test_options(model, options, expected):
    score(f"ark:input.ark {options} --scores out.npz", model)
    assert_archives(dict(np.load("out.npz")), read_archive(f"{expected}.ark"))


def test_context_and_output_layers():
    score("input.ark --context 2,1 --output-layer output --output-layer splice2 --scores out.npz")
    model = load("lstm.nnet", context=(2, 1), outputs=["output", "splice2"])
    expected = scores(model, read_archive("input.ark")["u17"])
    assert_same(np.load("out.npz")["u17"], np.hstack([expected["output"], expected["splice2"]]))


def test_an_ir_file_with_priors():
    folder, ir = shared("kaldi/nnet1_lstm"), shared("ir/kaldi-converted/nnet1_lstm_v4/model.xml")
    options = "--counts", folder / "model.counts", "--scores", "out.npz"
    run("score", "--model", ir, f"ark:{folder}/input.ark", *options)
    assert_archives(dict(np.load("out.npz")), read_archive(folder / "output_loglikes.ark"))


@pytest.mark.parametrize("role", ["--model", "--feature-transform"])
def test_scores_never_replace_the_weights_of_an_ir(role, folder):
    ir, width = Ir(10), load("lstm.nnet").inputs["input"][-1]
    total = ir.add("Add", [ir.input("x", 1, width), ir.const(noise(1, width))], (1, width))
    ir.add("Result", [total])
    ir.save(folder)
    refusal = score(f"input.ark {role} model.xml --scores ark:model.bin", status=2)
    assert "model.bin is an input" in refusal.stderr
    assert (folder / "model.bin").read_bytes() == ir.weights


def test_utterances_are_alone_and_stay_in_order(monkeypatch):
    monkeypatch.setattr(scoring, "_CALL_VALUES", 2000)
    rng = np.random.default_rng(0)
    features = {f"k{n}": rng.normal(size=(rng.integers(1, 30), 4)) for n in rng.permutation(150)}
    write_archive("ark:many.ark", features | {"empty": np.zeros((0, 0))})
    score("ark:many.ark --scores ark:out.ark --subsampling 2")
    saved, model = read_archive("out.ark"), load("lstm.nnet", subsampling=2)
    assert list(saved) == [*features, "empty"]
    for key, frames in features.items():
        np.testing.assert_array_equal(saved[key], scores(model, frames)["output"])


def write_many(count=150):
    """Features, and i-vectors in another order. One utterance fails, and one has no i-vector."""
    rng = np.random.default_rng(0)
    features = {f"k{n}": rng.normal(size=(rng.integers(1, 30), 4)) for n in range(count)}
    features["k7"][0, 0] = np.nan
    write_archive("ark,scp:many.ark,many.scp", features)
    np.savez("many.npz", **{key: x.astype(np.float32) for key, x in features.items()})
    write_archive("ark:iv.ark", {key: rng.normal(size=(1, 2)) for key in [*features][:0:-1]})
    return "--input ivector=iv.ark --subsampling 2"


@pytest.mark.parametrize(
    "source", ["many.ark", "scp:many.scp", "many.npz --precision int16 --input-scale input=99"]
)
def test_jobs_and_shards_give_the_same_bytes(source):
    source += " --input-scale ivector=99" * ("int16" in source)
    call, model = f"{source} {write_many(70)} --format jsonl", "tdnn_lstm.raw"
    alone = score(f"{call} --scores ark:one.ark --jobs 1", model, status=1)
    assert (alone.stdout.count("\n"), alone.stderr.count("error")) == (68, 2)
    assert score(call, model, status=1).stdout == alone.stdout
    assert score(f"{call} --scores ark:two.ark --jobs 2", model, status=1).output == alone.output
    for part in 1, 2, 3:
        shard = f"{call} --scores ark:{part}.ark --shard {part}/3 --reference one.ark"
        assert "not compared" not in score(shard, model, status=1).stderr
    joined = b"".join(Path(f"{part}.ark").read_bytes() for part in (1, 2, 3))
    assert joined == Path("one.ark").read_bytes() == Path("two.ark").read_bytes()


def test_a_resume_scores_only_what_is_left(monkeypatch):
    call, model = f"many.ark {write_many()} --scores ark:out.ark", "tdnn_lstm.raw"
    whole, saved = score(call, model, status=1).output, Path("out.ark").read_bytes()
    Path("out.ark").unlink()
    read, original = [], scoring.inputs_of

    def watched(network, key, matrices):
        read.append(key)
        if len(read) == 100 and stopping:
            raise KeyboardInterrupt
        return original(network, key, matrices)

    def stop():
        read.clear()
        assert "add --resume" in score(call, model, status=130).stderr
        read.clear()

    monkeypatch.setattr(scoring, "inputs_of", watched)
    stopping = True
    stop()
    assert not Path("out.ark").exists()
    assert "differs in its model" in score(f"{call} --resume --subsampling 3", model, 2).stderr
    assert score(f"{call} --resume", model, status=1).output == whole
    assert (Path("out.ark").read_bytes(), 149 - 64 <= len(read) <= 150 - 64) == (saved, True)
    stop()
    stopping = False
    Path("iv.ark").touch()
    score(f"{call} --resume", model, status=1)
    assert len(read) == 149


def test_pipes():
    command = "score -m lstm.nnet ark:- --scores ark:- --reference lstm.ark"
    with start(*command.split()) as process:
        out, errors = process.communicate((CASES / "input.ark").read_bytes())
    assert (process.returncode, errors.count(b"\n")) == (0, 6)
    with open("out.ark", "wb") as file:  # noqa: PTH123
        file.write(out)
    assert_archives(read_archive("out.ark"), read_archive("lstm.ark"))


def test_keys_keep_their_bytes(folder):
    (folder / "in.ark").write_bytes(b"caf\xe9 [ 1 2 3 4 ]\n")
    assert "caf\\xe9" in score("in.ark --scores ark:out.ark").stdout
    assert (folder / "out.ark").read_bytes().startswith(b"caf\xe9 \0BFM ")


def matrices(text):
    inputs = Inputs()
    return {e.key: e.read() for e in entries([parse_source(text)], inputs)}, inputs.failures


def test_lists_with_ranges_and_compression_read_as_in_kaldi(folder):
    io, frames = package("kaldi_native_io"), read_archive("input.ark")["u17"]
    with io.CompressedMatrixWriter("ark,scp:packed.ark,packed.scp") as writer:
        writer.write("a", frames, io.CompressionMethod.kSpeechFeature)
    place = (folder / "packed.scp").read_text().split()[1]
    ranges = ["", "[2:5]", "[0:3,1:2]", "[:,3:3]"]
    lines = [f"k{n} {place}{text}\n" for n, text in enumerate(ranges)]
    (folder / "in.scp").write_text("".join(lines))
    expected = read_archive("in.scp", prefix="scp")
    assert_archives(matrices("scp:in.scp")[0], expected)

    (folder / "in.scp").write_text("".join(lines) + "\n# note\n", "utf-8-sig", newline="\r\n")
    assert_archives(matrices("scp:in.scp")[0], expected)
    (folder / "in.scp").write_text(f"k {place}[15:19]")
    assert_same(matrices("scp:in.scp")[0]["k"], expected["k0"][15:])


def test_a_list_that_moved_with_its_archive():
    found, _ = matrices(f"scp:{shared('kaldi/features/fbank.scp')}")
    assert_archives(found, read_archive(shared("kaldi/features/fbank.ark")))


def test_bad_entries_are_reported_and_the_rest_are_scored(folder):
    (folder / "nan.txt").write_text("[ 1 2 nan 4 ]")
    (folder / "wide.txt").write_text("[ 1 2 3 4 5 ]")
    faults = {
        "a touch ran |": "line 1: commands are never run",
        "b missing.ark:3": "line 2: missing.ark: No such file",
        "c input.ark:99999": "line 3: input.ark:99999: it is cut short",
        "d input.ark:3[1:0]": "line 4: the range '1:0' does not fit",
        "e": "line 5: expected a key and a file's name",
        "f nan.txt": "f: NaN, infinity or overflow",
        "g wide.txt": "g: a row has 5 values, but 'input' takes 4",
        "h /dev/zero": "line 8: /dev/zero is not a regular file",
        "a input.ark:3": "a is given again",
    }
    (folder / "in.scp").write_text("\n".join([*faults, "u1 input.ark:3"]))
    errors = score("scp:in.scp --scores ark:out.ark", status=1).stderr
    assert [cause for cause in faults.values() if cause not in errors] == []
    assert_archives(read_archive("out.ark"), {"u1": read_archive("lstm.ark")["u1"]})
    assert not (folder / "ran").exists()


def test_a_cut_archive_keeps_what_came_before(folder):
    (folder / "cut.ark").write_bytes((folder / "input.ark").read_bytes()[:-5])
    assert "cut.ark: u17: it is cut short" in score("cut.ark --scores out.npz", status=1).stderr
    assert list(np.load("out.npz")) == ["u1", "u2", "u4"]


@pytest.mark.parametrize("file", ["in.npz", "in.scp"])
def test_damaged_lists_and_numpy_archives(file, folder):
    np.savez_compressed("in.npz", **read_archive("input.ark"))
    (folder / "in.scp").write_text("u1 input.ark:3[0:0,0:3]\nu2 input.ark:37\n")
    refused = 0
    for content in mutants((folder / file).read_bytes(), 300):
        (folder / file).write_bytes(content)
        try:
            refused += bool(matrices(file)[1])
        except MatrixError:
            refused += 1
    assert 50 < refused < 300


def test_other_inputs_are_paired_by_key():
    features, rng = read_archive("input.ark"), np.random.default_rng(0)
    online = {key: rng.normal(size=(-(-len(features[key]) // 5), 2)) for key in ("u17", "u1", "u4")}
    write_archive("ark:online.ark", online)
    command, model = "input.ark --input ivector=online.ark --scores out.npz", "tdnn_lstm.raw"
    assert "'ivector' has 4 rows for 17 frames" in score(command, model, status=1).stderr
    errors = score(f"{command} --input-period 5", model, status=1).stderr
    assert errors == "voxloom: error: u2: it is not in online.ark\n"

    write_archive(
        "ark:frames.ark", {key: x.repeat(5, 0)[: len(features[key])] for key, x in online.items()}
    )
    score("input.ark --input ivector=frames.ark --scores frames.npz", model, status=1)
    assert_archives(dict(np.load("out.npz")), dict(np.load("frames.npz")))


def test_the_figures_of_a_comparison():
    exact, rng = read_archive("lstm.ark"), np.random.default_rng(0)
    noise = {key: rng.normal(0, 0.1, exact[key].shape) for key in reversed(exact)}
    write_archive("ark:ref.ark", {key: exact[key] + x for key, x in noise.items()})
    lines = score("input.ark --reference ark:ref.ark --format jsonl").stdout.splitlines()
    assert [json.loads(line)["id"] for line in lines] == list(exact)

    def figures(error):
        rms = np.sqrt((error**2).mean(axis=1)).mean()
        return [abs(error).max(), abs(error).mean(), rms, abs(error).std()]

    last = json.loads(lines[-1])
    printed = [last[f"{name}_error"] for name in ("max", "avg", "avg_rms", "stdev")]
    assert printed == pytest.approx(figures(noise["u17"]), abs=1e-6)
    total = score("input.ark --reference ark:ref.ark").stdout.splitlines()[-1].split()[2:6]
    assert [*map(float, total)] == pytest.approx(figures(np.vstack([*noise.values()])), rel=1e-3)


def test_a_comparison_can_fail():
    score("input.ark --reference lstm.ark --tolerance 1e-4")
    exact = read_archive("lstm.ark")
    changed = {"u1": exact["u1"] + 0.01, "u4": exact["u2"], "u17": exact["u17"] * np.nan}
    write_archive("ark:ref.ark", changed | {"extra": exact["u1"]})
    result = score("input.ark --reference ref.ark --tolerance 1e-3 --scores out.npz", status=1)
    assert result.stderr.splitlines() == [
        "voxloom: error: u1: max error 0.01 is more than 0.001",
        "voxloom: error: u2: it is not in ref.ark",
        "voxloom: error: u4: its scores have shape (4, 5), but in ref.ark (2, 5)",
        "voxloom: error: u17: max error inf is more than 0.001",
        "voxloom: warning: ref.ark: not compared, having no scores: extra",
    ]
    assert_archives(dict(np.load("out.npz")), exact)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ark:touch ran |"], "never run"),
        (["input.ark", "--reference", "scp:| touch ran"], "never run"),
        (["ark,x:input.ark"], "'x' is not an option"),
        (["input.ark", SPEECH], "is not ark:FILE"),
        ([SPEECH], "For audio, give a manifest"),
        ([SPEECH, "-m", "silero-vad", "--no-softmax"], "--no-softmax is for features"),
        (["input.ark", "-m", "silero-vad"], "name a model file"),
        (["input.ark", "--threshold", "0.5"], "--threshold is for audio"),
        (["input.ark", "--format", "rttm"], "table or jsonl"),
        (["input.ark", "--tolerance", "1"], "needs --reference"),
        (["input.ark", "--context", "5"], "two numbers"),
        (["input.ark", "--input", "ivector=ivectors.ark"], "but the model has 'input'"),
        (["input.ark", "-m", "tdnn_lstm.raw"], "--input ivector="),
        (["ark:-", "--shard", "1/2"], "a pipe cannot be shared"),
        (["input.ark", "--resume"], "needs a file"),
        (["ark:-", "--reference", "ark:-"], "only one"),
        (["input.ark", "--scores", "ark:input.ark"], "is an input"),
        (["input.ark", "--scores", "ark:lstm.nnet"], "is an input"),
        (["in.scp", "--scores", "ark:input.ark"], "is an input"),
    ],
)
def test_wrong_calls(arguments, cause, folder):
    (folder / "in.scp").write_text("u1 input.ark:3\n")
    before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    assert cause in run("score", "-m", "lstm.nnet", *arguments, status=2).stderr
    assert {path: path.read_bytes() for path in folder.iterdir() if path.is_file()} == before
