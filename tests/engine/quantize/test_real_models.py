"""What fixed point costs on real networks, with calibration data apart from the test data."""

import numpy as np
import pytest
import soundfile

from support import data
from support.pipelines import from_catalogue
from voxloom.engine import Engine, load


def archive(path):
    reader = data.package("kaldi_native_io").SequentialFloatMatrixReader(f"ark:{path}")
    return [np.array(matrix) for _, matrix in reader]


@pytest.mark.parametrize(
    ("precision", "limit"),
    [("int16", 0.002), ("int8", 0.006), ("int8x8", 0.008), ("int7x8", 0.015)],
)
def test_the_large_lstm_is_close_to_kaldi(precision, limit, tmp_path):
    folder = data.shared("kaldi/nnet1_lstm_large")
    model = load(folder / "model.nnet", softmax=False)
    (name,) = model.inputs
    first, second = archive(folder / "input.ark")
    quantised = model.quantize(precision, [{name: first}])
    (scores,) = Engine(quantised).run({name: second}).values()
    errors = scores - archive(folder / "output_nosoftmax.ark")[1]
    assert np.sqrt(np.square(errors).mean(axis=1)).mean() <= limit
    (exact,) = Engine(quantised, backend="reference").run({name: second[:10]}).values()
    assert exact.tobytes() == scores[:10].tobytes()

    quantised.save(tmp_path / "small.vlm")
    share = (tmp_path / "small.vlm").stat().st_size / (folder / "model.nnet").stat().st_size
    assert share <= (0.55 if precision == "int16" else 0.3)


@pytest.mark.parametrize(
    ("name", "hop"), [("Basic_LSTM_S", 320), ("LSTM_L", 320), ("LSTM_S", 640), ("GRU_S", 640)]
)
def test_keyword_accuracy_stays_within_half_a_point(name, hop):
    model, clips = (
        load(data.shared(f"models/kws/{name}.onnx")),
        np.load(data.shared("models/kws/clips.npz")),
    )
    features, tested = clips[f"hop{hop}"].astype(np.float32), np.arange(600) % 6 > 0

    def accuracy(model):
        engine = Engine(model, 500)
        *_, last = (engine.step({"x": frame}) for frame in features[tested].swapaxes(0, 1))
        return (last["probs"].reshape(500, -1).argmax(axis=1) == clips["labels"][tested]).mean()

    calibration = [{"x": clip} for clip in features[~tested]]
    in_float = accuracy(model)
    for precision in "int16", "int8", "int8x8":
        assert abs(accuracy(model.quantize(precision, calibration)) - in_float) <= 0.005


def commands():
    """Two minutes of each word."""
    files = (data.shared(f"audio/commands/{w}.opus") for w in ("yes", "no", "stop", "unknown"))
    return [soundfile.read(file, 120 * 16000, dtype="float32") for file in files]


def librivox():
    """Two files are enough, and quantising runs each at five levels."""
    return sorted(data.shared("audio/librivox").glob("*.wav"))[1:3]


def test_silero_decides_as_in_float():
    pipeline, files = from_catalogue("silero-vad"), commands()

    def decisions(each):
        return np.concatenate([each.score(*audio).scores for audio in files]) > 0.5

    in_float = decisions(pipeline)
    for precision, share in ("int16", 0.995), ("int8", 0.985), ("int8x8", 0.985):
        assert (decisions(pipeline.quantize(precision, librivox())) == in_float).mean() >= share


def si_sdr(made, clean):
    target = clean * (made @ clean) / (clean @ clean)
    return 10 * np.log10((target @ target) / np.square(made - target).sum())


def test_dtln_loses_under_a_fifth_of_a_decibel_even_after_ten_minutes():
    pipeline = from_catalogue("dtln")
    pairs = [
        [
            soundfile.read(data.shared(f"audio/noisy/{kind}/{n}.wav"))[0]
            for kind in ("noisy", "clean")
        ]
        for n in ("0119", "0174")
    ]
    noisy, clean = np.hstack(pairs).astype(np.float32)

    def run(each):
        """Each file's SI-SDR, and the audio of 30 rounds through both."""
        short = np.array([si_sdr(each.score(x, 16000).audio, truth) for x, truth in pairs])
        return short, each.score(np.tile(noisy, 30), 16000).audio.reshape(30, -1)

    their_short, theirs = run(pipeline)
    for precision in "int16", "int8":
        our_short, ours = run(pipeline.quantize(precision, librivox()))
        assert np.abs(our_short - their_short).max() <= 0.2, precision
        assert abs(si_sdr(ours[-1], clean) - si_sdr(theirs[-1], clean)) <= 0.2, precision
        errors = np.sqrt(np.square(ours - theirs).mean(axis=1))
        assert errors[-5:].mean() <= 1.25 * errors[1:6].mean(), precision
