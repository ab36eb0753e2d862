"""Each type of model that sherpa-onnx publishes gives its tokens, and others are refused."""

import functools
import random
import tomllib

import msgspec
import numpy as np
import pytest
import soundfile
from fuzz.sherpa import TARGETS

from support import sherpa
from support.commands import SPEECH, run
from support.data import package, shared
from support.manual import MANUAL, blocks
from support.pipelines import assert_same, streamed
from support.sherpa import RATE
from voxloom.engine import ModelError
from voxloom.stream import Pipeline, snapshots

SAID = soundfile.read(SPEECH, 4 * RATE, dtype="float32")[0]
SILENCE = np.zeros(2 * RATE, np.float32)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda kind: sherpa.write(tmp_path_factory.mktemp(kind), kind))


@functools.cache
def spelling(folder, **settings):
    """Load a model for greedy search, with each token as a word that spells it, at its own time."""
    labels = [line.split()[0] for line in (folder / "tokens.txt").read_text("utf-8").splitlines()]
    labels = [label.replace("▁", "_") for label in labels]
    settings |= {"labels": labels, "beam": 1, "delay_ms": 0}
    return Pipeline.load(f"sherpa:{folder}", settings)


def words(result):
    return [word for event in result.events if event.type == "transcript" for word in event.words]


def assert_same_tokens(folder, samples, pipeline=None, **options):
    padded = np.concatenate([samples, SILENCE])
    found = words((pipeline or spelling(folder)).score(padded, RATE))
    expected = sherpa.greedy(folder, padded, **options)
    assert len({token for token, _ in expected}) > 3
    assert [(word.text.replace("_", " "), round(word.start, 2)) for word in found] == expected
    return expected


@pytest.mark.parametrize("kind", sherpa.TYPES)
def test_greedy_tokens_and_their_times_are_sherpas(tiny, kind):
    assert_same_tokens(tiny(kind), SAID)


def test_whispers_features_are_used_if_the_metadata_asks(tmp_path):
    assert_same_tokens(sherpa.write(tmp_path, "zipformer2", whisper=True), SAID)


def test_a_multilingual_model_is_told_the_language(tmp_path):
    sherpa.write(tmp_path, "nemo", prompts={"auto": 101, "de-DE": 0, "en-US": 9})
    detected = assert_same_tokens(tmp_path, SAID)
    german = spelling(tmp_path, language="de")
    assert assert_same_tokens(tmp_path, SAID, german, language="de") != detected
    with pytest.raises(ModelError, match="no language 'fr', only auto, de-de, en-us"):
        spelling(tmp_path, language="fr")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The trained model in floats, since two runtimes round 8-bit layers in different ways."""
    folder = tmp_path_factory.mktemp("trained")
    for path in shared("models/zipformer").iterdir():
        if ".int8" in path.name:
            sherpa.dequantize(path, folder / path.name.replace(".int8", ""))
        else:
            (folder / path.name).symlink_to(path)
    return folder


def clips():
    paths = sorted(shared("audio/librispeech").glob("*.flac"))[1::20]
    return [soundfile.read(path, dtype="float32")[0] for path in paths]


def test_a_trained_model_gives_sherpas_tokens(trained):
    assert_same_tokens(trained, np.concatenate(clips()))


def test_the_end_of_a_stream_loses_no_word(trained):
    pipeline = spelling(trained)
    for clip in clips():
        cut = clip[: np.flatnonzero(abs(clip) > 0.05 * abs(clip).max())[-1]]
        padded = words(pipeline.score(np.concatenate([cut, SILENCE]), RATE))
        found = words(pipeline.score(cut, RATE))
        assert [word.text for word in found] == [word.text for word in padded]
        assert found[-1].end <= len(cut) / RATE


@pytest.mark.parametrize("kind", ["lstm", "conformer", "nemo"])
def test_the_end_is_heard_as_far_as_by_sherpas_server(tiny, kind):
    layout, framing = sherpa.TYPES[kind], spelling(tiny(kind)).stage_at(RATE).framing
    for length in range(1, RATE, 331):
        frames = (length + round(0.8 * RATE) + 80) // 160
        assert framing.count(length) >= len(range(0, frames - layout.window, layout.shift))


@pytest.mark.parametrize("kind", ["conformer", "nemo", "zipformer2-ctc"])
def test_packets_of_any_size_give_the_same_events(tiny, kind):
    pipeline = spelling(tiny(kind))
    with pipeline.hub(1) as hub:
        result = streamed(hub, SAID, [1, 4999, 160, 12_345], encoding="f32le")
    assert words(result)
    assert_same(result, pipeline.score(SAID, RATE))


def aged(saved, chunks, layout):
    """Move a stream's clocks on, and the counts among its states."""
    snapshot, samples = snapshots.decode(saved), chunks * layout.shift * 160
    arrays, frames = dict(snapshot.arrays), chunks * layout.shift // layout.stride
    gains = {"rows": chunks, "framer.seen": samples, "taken": samples}
    for name, data in arrays.items():
        if name in gains:
            arrays[name] = (np.frombuffer(data, np.int64) + gains[name]).tobytes()
        elif "len" in name or "position" in name:
            arrays[name] = (np.frombuffer(data, np.float32) + np.float32(frames)).tobytes()
    search = msgspec.msgpack.decode(snapshot.decoder)
    search |= {key: search[key] + frames for key in ("began", "frames")}
    later = {"offset": snapshot.offset + 4 * samples, "decoder": msgspec.msgpack.encode(search)}
    return snapshots.encode(msgspec.structs.replace(snapshot, arrays=arrays, **later))


@pytest.mark.parametrize("kind", ["zipformer2", "conformer"])
@pytest.mark.parametrize("days", [8, 1000])  # past 2^24 frames, and past 2^31
def test_words_and_times_stay_exact_after_days(tiny, kind, days):
    layout, seconds = sherpa.TYPES[kind], days * 86_400
    with spelling(tiny(kind)).hub(2) as hub:
        young = hub.open("young", encoding="f32le")
        young.run(np.tile(SILENCE, 3))
        old = hub.open(
            "old", snapshot=aged(young.snapshot(), seconds * 100 // layout.shift, layout)
        )
        for stream in young, old:
            stream.feed(SAID)
        expected, found = words(young.finish()), words(old.finish())
    assert len(found) > 5
    assert [(x.text, x.confidence) for x in found] == [(x.text, x.confidence) for x in expected]
    times = [[(word.start, word.end) for word in each] for each in (found, expected)]
    np.testing.assert_allclose(np.subtract(*times), seconds, rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", ["lstm", "nemo", "nemo-ctc"])
def test_an_int8_file_is_chosen_and_runs_in_8_bits(tmp_path, kind):
    quantization = package("onnxruntime.quantization")
    floats = sherpa.first_network(sherpa.write(tmp_path, kind))
    for path in [*tmp_path.glob("*.onnx")]:
        quantization.quantize_dynamic(path, path.with_suffix(".int8.onnx"))
    pipelines = [Pipeline.load(f"sherpa:{path}") for path in (tmp_path, floats)]
    assert [pipeline.precision for pipeline in pipelines] == ["int8x8", "float32"]
    texts = [" ".join(word.text for word in words(x.score(SAID, RATE))) for x in pipelines]
    assert package("rapidfuzz.fuzz").ratio(*texts) > 60


def test_the_manuals_manifest_describes_a_transducer(tmp_path):
    (text,) = (x for x in blocks(MANUAL / "manifests.md", "toml") if '"transducer"' in x)
    for path in [*sherpa.write(tmp_path, "zipformer2").glob("*.onnx")]:
        path.rename(path.with_stem(path.stem.partition("-")[0]))
    described = Pipeline.from_settings(tomllib.loads(text), tmp_path).score(SAID, RATE)
    assert words(described)
    assert_same(described, Pipeline.load(tmp_path).score(SAID, RATE))


OFFLINE = {"decode_chunk_len": None, "T": None}


@pytest.mark.parametrize(
    ("kind", "metadata", "message"),
    [
        ("zipformer2", {"model_type": "ebranchformer"}, "type 'ebranchformer'. Voxloom runs"),
        ("zipformer2", OFFLINE | {"model_type": "whisper-tiny"}, "of the type 'whisper-tiny'"),
        ("zipformer2-ctc", OFFLINE | {"model_type": "wenet_ctc"}, "of the type 'wenet_ctc'"),
        ("zipformer2", OFFLINE, "an offline model, of the type 'zipformer2'"),
        ("nemo", {"cache_last_channel_dim1": None}, "an offline model, of the type 'EncDec"),
        ("nemo", {"normalize_type": "per_feature"}, "'per_feature', needs the whole"),
        ("lstm", {"model_type": None}, "its metadata has no model_type"),
        ("lstm", {"T": "nine"}, "needs a positive number for 'T', not 'nine'"),
        ("zipformer2", {"feature": "mfcc"}, "it needs 'mfcc' features"),
    ],
)
def test_other_models_are_refused_by_name(tmp_path, kind, metadata, message):
    sherpa.retag(path := sherpa.first_network(sherpa.write(tmp_path, kind)), **metadata)
    said = run("score", SPEECH, "--model", f"sherpa:{tmp_path}", status=1).stderr
    assert message in said
    assert str(path) in said


def test_a_type_is_refused_before_the_files_that_it_lacks(tmp_path):
    sherpa.retag(sherpa.first_network(sherpa.write(tmp_path, "lstm")), model_type="paraformer")
    next(tmp_path.glob("joiner*")).unlink()
    with pytest.raises(ModelError, match="of the type 'paraformer'"):
        Pipeline.load(tmp_path)


@pytest.mark.parametrize("name", TARGETS)
def test_damage_is_refused_or_harmless(name):
    (target, seeds), chance, refused = TARGETS[name], random.Random(name), 0
    for seed in seeds():
        target(seed)
        for _ in range(8):
            data = bytearray(seed)
            for at in chance.sample(range(1, len(data)), 2):
                data[at] = chance.choice(b"0123456789 \n\xff")
            refused += target(bytes(data)) is None
    assert refused
