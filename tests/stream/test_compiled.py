"""Quantised pipelines, and pipelines in one file."""

import numpy as np
import pytest

from support import data
from support.commands import SPEECH
from support.pipelines import TINY, assert_same, bursts, from_catalogue, streamed, tiny, tiny_table
from voxloom.engine import Model, ModelError, load
from voxloom.engine.graph.builder import Builder
from voxloom.engine.graph.timing import Clock, Timeline
from voxloom.stream import ManifestError, Pipeline, StreamError


@pytest.mark.parametrize("name", ["silero-vad", "dtln", "firered-vad"])
def test_a_saved_pipeline_needs_nothing_else(name, tmp_path, monkeypatch):
    pipeline = from_catalogue(name)
    pipeline.save(tmp_path / "all.vlm")
    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path / "empty"))
    again = Pipeline.load(tmp_path / "all.vlm")
    assert (again.name, again.rates) == (name, pipeline.rates)
    for rate in pipeline.rates:
        audio = data.speech()[:20_000]
        assert_same(again.score(audio, rate), pipeline.score(audio, rate))
    assert not (tmp_path / "empty" / "weights").exists()


def test_a_saved_pipeline_with_files_runs_where_there_can_be_no_cache(tmp_path, monkeypatch):
    pipeline = from_catalogue("firered-vad")
    pipeline.save(tmp_path / "all.vlm")
    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path / "all.vlm" / "cache"))
    assert_same(Pipeline.load(tmp_path / "all.vlm").score(SPEECH), pipeline.score(SPEECH))


def test_version_1_still_loads():
    assert_same(
        Pipeline.load(TINY.with_suffix(".vlm")).score(bursts(3), 8000),
        tiny().score(bursts(3), 8000),
    )


def test_settings_are_kept_and_the_decoders_can_change(tmp_path):
    settings = {"decoder.speech_pad_ms": 0, "decoder.max_speech_duration_s": float("inf")}
    Pipeline.load(TINY, settings).save(path := tmp_path / "tiny.vlm")
    more = {"decoder.min_silence_duration_ms": 900}
    expected = Pipeline.load(TINY, settings | more).score(bursts(3), 8000)
    assert_same(Pipeline.load(path, more).score(bursts(3), 8000), expected)
    with pytest.raises(ManifestError, match="was fixed when the pipeline was compiled"):
        Pipeline.load(path, {"network.softmax": False})


def test_networks_and_pipelines_stand_in_for_each_other_where_they_can(tmp_path):
    tiny().save(tmp_path / "pipeline.vlm")
    load(tmp_path / "pipeline.vlm").save(tmp_path / "network.vlm")
    pipeline = Pipeline.from_settings(tiny_table() | {"network": {"path": "network.vlm"}}, tmp_path)
    assert_same(pipeline.score(bursts(2), 8000), tiny().score(bursts(2), 8000))
    with pytest.raises(ManifestError, match="is a network"):
        Pipeline.load(tmp_path / "network.vlm")
    from_catalogue("dtln").save(tmp_path / "chain.vlm")
    with pytest.raises(ModelError, match=r"use Pipeline\.load"):
        load(tmp_path / "chain.vlm")


def test_a_quantised_pipeline_streams_saves_and_keeps_its_snapshots_apart(tmp_path):
    plain = from_catalogue("silero-vad")
    quantised = plain.quantize("int8", SPEECH)
    quantised.save(tmp_path / "q.vlm")
    again = Pipeline.load(tmp_path / "q.vlm")
    assert (plain.precision, again.precision) == ("float32", "int8")
    audio = data.speech()[:40_000]
    with again.hub(2) as hub, quantised.hub(1) as source, plain.hub(1) as other:
        assert_same(streamed(hub, audio, [160, 7001], rate=16000), quantised.score(audio, 16000))
        snapshot = source.open("call", rate=16000).snapshot()
        hub.open("moved", snapshot=snapshot)
        with pytest.raises(StreamError, match="precision"):
            other.open("moved", snapshot=snapshot)


def test_calibration_on_quiet_audio_holds_up_to_full_scale():
    audio = data.speech()[:48_000]
    plain, loud = from_catalogue("dtln"), audio / abs(audio).max()
    pipeline = plain.quantize("int16", [(loud / 100, 16000)])
    ours, truth = pipeline.score(loud, 16000), plain.score(loud, 16000)
    assert ours.saturations == 0
    assert abs(ours.audio - truth.audio).max() < 0.01


def test_a_later_networks_look_ahead_saturates_nothing_in_an_earlier_one(tmp_path):
    b = Builder()
    Model(b.finish({"y": b.affine(b.input("x", (80,)) - 0.5, np.eye(80))})).save(tmp_path / "1.vlm")
    time = Timeline(b := Builder())
    frames, clock = time.window("wait", b.input("x", (80,)), Clock(), 0, 3, "zero")
    Model(time.finish({"y": frames[0]}, clock)).save(tmp_path / "2.vlm")
    table = {
        "rates": [8000],
        "frontend": {"type": "window", "size": 80, "hop": 80},
        "network": [{"path": "1.vlm"}, {"path": "2.vlm"}],
    }
    audio = np.random.default_rng(0).normal(0.5, 0.01, 800)
    pipeline = Pipeline.from_settings(table, tmp_path).quantize("int16", [(audio, 8000)])
    assert pipeline.score(audio, 8000).saturations == 0
    audio[-1] = 30
    with pytest.warns(UserWarning, match="1 values did not fit"):
        assert pipeline.score(audio, 8000).saturations == 1


@pytest.mark.filterwarnings("ignore:.*did not fit fixed point")
def test_saturation_is_told_at_the_end_and_outlasts_a_snapshot(tmp_path):
    b = Builder()
    Model(b.finish({"y": b.affine(b.input("x", (80,)), np.eye(80))})).save(tmp_path / "1.vlm")
    table = {"frontend": {"type": "window", "size": 80, "hop": 80}, "network": {"path": "1.vlm"}}
    pipeline = Pipeline.from_settings(table, tmp_path).quantize("int16", input_scales={"x": 2**16})
    audio = np.repeat(np.float32([0.9, 0]), 800)
    (told,) = pipeline.score(audio, 16000).events
    assert (told.type, told.start) == ("warning", 0.1)
    assert told.text.startswith("800 values did not fit fixed point")
    with pipeline.hub() as hub:
        (stream := hub.open("a")).feed(audio[:1000])
        (stream := hub.open("b", snapshot=stream.snapshot())).feed(audio[1000:])
        assert stream.finish().events == [told]
