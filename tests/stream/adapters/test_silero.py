"""The oracle is the `silero-vad` wheel's own code on ONNX Runtime, with NumPy for PyTorch."""

import functools
import inspect

import numpy as np
import pytest
import soundfile

from benchmarks.peers import silero
from benchmarks.peers.silero import Tensor
from support import data
from support.commands import SPEECH
from support.pipelines import place_weights
from voxloom.stream import AudioError, StreamError
from voxloom.stream.adapters import silero as ours


@functools.cache
def theirs():
    data.package("onnxruntime")
    return silero.original(data.silero().parents[1])


@pytest.fixture
def model():
    place_weights("silero-vad")
    return ours.load_silero_vad()


@pytest.fixture
def original():
    return theirs().OnnxWrapper(str(data.silero()), force_onnx_cpu=True)


@pytest.mark.parametrize("name", sorted(set(ours.__all__) - {"load_silero_vad"}))
def test_signatures_are_sileros(name):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    mine, wanted = getattr(ours, name), getattr(theirs(), name)
    assert parameters(mine) == parameters(wanted)
    if inspect.isclass(mine):
        assert parameters(mine.__call__) == parameters(wanted.__call__)


@pytest.mark.filterwarnings("ignore:.*16000")
@pytest.mark.parametrize("rate", [8000, 16000, 48000])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_seconds": True},
        {"return_seconds": True, "time_resolution": 3, "threshold": 0.8, "speech_pad_ms": 333},
        {"max_speech_duration_s": 1.0, "min_silence_duration_ms": 900, "neg_threshold": 0.4},
    ],
)
def test_timestamps_equal_sileros(model, original, rate, options):
    audio = ours.read_audio(SPEECH, rate)[: int(9.3 * rate)]
    results = []
    for module, net in (ours, model), (theirs(), original):
        progress = []
        found = module.get_speech_timestamps(
            audio, net, sampling_rate=rate, progress_tracking_callback=progress.append, **options
        )
        results.append((found, progress))
    assert results[0] == results[1]
    assert len(results[0][0]) > 1


@pytest.mark.parametrize("length", [0, 1, 511, 512, 513, 65536, 65537])
def test_awkward_lengths(model, original, length):
    audio = data.speech()[8000:][:length]
    expected = theirs().get_speech_timestamps(audio, original, min_speech_duration_ms=0)
    assert ours.get_speech_timestamps(audio[None], model, min_speech_duration_ms=0) == expected


def test_the_model_gives_sileros_probabilities(model, original):
    rows = data.speech()[:40000].reshape(2, -1)
    calls = [(rows[:, at : at + 512], 16000) for at in range(0, 8192, 512)]
    calls += [(rows[0, :512], 16000), (rows[0, :256], 8000), (rows[1, :1024], 32000)]
    for x, rate in calls:  # another batch size or rate starts afresh
        np.testing.assert_allclose(model(x, rate), original(Tensor(x), rate), atol=1e-4)
    expected = original.audio_forward(Tensor(rows), 16000).numpy()
    np.testing.assert_allclose(model.audio_forward(rows, 16000), expected, atol=1e-4, strict=True)


@pytest.mark.parametrize(("rate", "window"), [(8000, 256), (16000, 512)])
def test_the_iterator_equals_sileros_on_speech(model, original, rate, window):
    audio = ours.read_audio(SPEECH, rate)
    chunks = audio[: len(audio) // window * window].reshape(-1, window)
    mine = ours.VADIterator(model, sampling_rate=rate)
    wanted = theirs().VADIterator(original, sampling_rate=rate)
    for part in chunks[:50], chunks:
        found = [mine(chunk) for chunk in part]
        assert found == [wanted(chunk) for chunk in part]
        mine.reset_states()
        wanted.reset_states()
    assert sum(map(bool, found)) >= 7


class Echo:
    """A model whose probability is the first sample."""

    def __call__(self, x, rate):
        return x[:1]

    def reset_states(self):
        pass


def test_the_iterator_equals_sileros_on_any_scores():
    random, edges = np.random.default_rng(0), 0
    choices = {
        "threshold": [0.5, 0.1, 0.75, 0.0],
        "sampling_rate": [8000, 16000],
        "min_silence_duration_ms": [0, 32, 100, 96],
        "speech_pad_ms": [0, 30, 33.3, 400],
        "neg_threshold": [None, 0.25, 0.6],
    }
    for _ in range(200):
        options = {key: values[random.integers(len(values))] for key, values in choices.items()}
        both = [module.VADIterator(Echo(), **options) for module in (ours, theirs())]
        levels = random.choice([0, 0.25, 0.35, 0.5, 0.75, 1], 25)
        for row, score in enumerate(levels.repeat(random.geometric(0.3, 25))):
            chunk = np.full(options["sampling_rate"] * 32 // 1000, score, np.float32)
            if row == 50:
                both[0].threshold = both[1].threshold = 0.6
            seen = [(it(chunk, row % 2, 2), it.triggered, it.current_sample) for it in both]
            assert seen[0] == seen[1], options
            edges += bool(seen[0][0])
    assert edges > 1000


@pytest.mark.parametrize("name", ["collect_chunks", "drop_chunks"])
def test_chunks_equal_sileros(name):
    audio = np.arange(100, dtype=np.float32)
    spans = [{"start": 1, "end": 4}, {"start": 7, "end": 200}]
    for arguments in ([], audio), (spans, audio), (spans, audio, True, 10):
        expected = getattr(theirs(), name)(*arguments)
        assert getattr(ours, name)(*arguments).tolist() == expected.tolist()
    with pytest.raises(ValueError, match="sampling_rate"):
        getattr(ours, name)(spans, audio, seconds=True)


def test_audio_is_saved_mixed_and_resampled(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(3 * rate) / rate)

    ours.save_audio(tmp_path / "a.wav", np.stack([0.2 * tone(44100), 0.6 * tone(44100)]), 44100)
    assert soundfile.info(tmp_path / "a.wav").subtype == "PCM_16"
    read = ours.read_audio(tmp_path / "a.wav")
    assert (read.shape, read.dtype) == ((48000,), np.float32)
    np.testing.assert_allclose(read[100:-100], 0.4 * tone(16000)[100:-100], atol=1e-3)


@pytest.mark.filterwarnings("error")
def test_sound_above_the_models_band_is_not_folded_into_it(model):
    audio = ours.read_audio(SPEECH, 48000)
    whistling = audio + np.float32(0.5 * np.sin(np.arange(len(audio)) * 2 * np.pi * 15 / 48))
    found = [ours.get_speech_timestamps(x, model, sampling_rate=48000) for x in (audio, whistling)]
    assert len(found[0]) == len(found[1]) == 4
    for clean, other in zip(*found, strict=True):
        assert other == pytest.approx(clean, abs=1536)


def test_samples_at_an_integer_scale_are_refused(model, tmp_path):
    loud = data.speech()[:32000] * 32768
    soundfile.write(tmp_path / "a.wav", loud, 16000, "FLOAT")
    with pytest.raises(AudioError, match="int16 scale"):
        ours.read_audio(tmp_path / "a.wav")
    with pytest.raises(StreamError, match="int16 scale"):
        ours.get_speech_timestamps(loud.astype(np.int16), model)


def test_probabilities_can_be_drawn(model):
    pyplot = data.package("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    ours.get_speech_timestamps(data.speech()[:32000], model, visualize_probs=True)
    assert pyplot.gca().dataLim.x1 == pytest.approx(2, abs=0.04)
    pyplot.close()


def test_bad_input_is_named(model):
    with pytest.raises(ValueError, match="one channel"):
        ours.get_speech_timestamps(np.zeros((2, 999)), model)
    with pytest.raises(ValueError, match="not 44100"):
        ours.get_speech_timestamps(np.zeros(999), model, sampling_rate=44100)
    with pytest.raises(TypeError, match="load_silero_vad"):
        ours.get_speech_timestamps(np.zeros(999), Echo())
    with pytest.raises(ValueError, match="512 samples at 16000 Hz, not 480"):
        ours.VADIterator(model)(np.zeros(480))
    with pytest.raises(StreamError, match="NaN"):
        model(np.full(512, np.nan), 16000)
    model.reset_states()
    assert model(np.zeros(512), 16000).item() < 0.1
