"""Whatever `score` runs, a worker runs: it warms it up, and gives a client the same bits."""

import contextlib
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import tomli_w

from support import ctc, sherpa, stages, tones
from support.calls import spoken
from support.network import Peer, Server, audio_message
from support.pipelines import assert_same, tiny, write_large
from voxloom.stream import ManifestError, Pipeline, StreamError
from voxloom.stream.net.protocol import END, SNAPSHOT
from voxloom.stream.net.worker import warmup
from voxloom.stream.net.worker.cadence import Cadence
from voxloom.stream.net.worker.service import Limits, Service
from voxloom.stream.stages.stage import Stage, linked

RATE = 8000
WHISTLE = stages.scene(RATE, ("-", 0.2), ("w", 0.3))
AUDIO = np.concatenate([WHISTLE, tones.speak("eat")[0] / np.float32(32768), WHISTLE])


def every_order(manifests):
    """All the lists of these stages that make sense, with each gate that they can have."""
    for count in range(1, len(manifests) + 1):
        orders = itertools.permutations(manifests, count)
        gates = itertools.product(["always", "speech", "keyword"], repeat=count)
        for names, whens in itertools.product(orders, gates):
            parts = [Stage(x, manifests[x], when) for x, when in zip(names, whens, strict=True)]
            name = "+".join(f"{part.name}@{part.when}" for part in parts)
            with contextlib.suppress(ManifestError):
                yield Pipeline(name, linked(parts, name))


def test_every_order_of_a_denoiser_a_detector_a_wake_word_and_a_recogniser(monkeypatch):
    kinds = {name: stages.alone(name).stage_list[0] for name in ("filter", "vad", "whistle")}
    kinds["words"] = tones.pipeline().stage_list[0]
    # Each model is loaded once, and the warm-up takes fewer and longer steps.
    loaded = {id(part.manifest): part for part in kinds.values()}
    monkeypatch.setattr(
        "voxloom.stream.stages.loaded.make", lambda manifest, rate: loaded[id(manifest)].at(rate)
    )
    monkeypatch.setattr(Cadence, "of", lambda pipeline: Cadence(0.25, 0, 0.25))
    for name, value in {"_SPANS": 1, "_RATES": (RATE,), "_SEARCHES": 1}.items():
        monkeypatch.setattr(warmup, name, value)
    pipelines, seen = list(every_order({name: x.manifest for name, x in kinds.items()})), set()
    for pipeline in pipelines:
        service, expected = Service([pipeline], Limits(slots=1)), pipeline.score(AUDIO, RATE)
        service.warm_up()
        peer = Peer(service, "a")
        opened = peer.open(rate=RATE, encoding="f32le", snapshots=True)
        assert peer.say(audio_message((opened, 0, AUDIO.tobytes(), END))) == [], pipeline.name
        assert peer.events.get(1, []) == expected.events, pipeline.name
        assert (peer.scores[1], peer.ended) == (expected.scores.tobytes(), [1]), pipeline.name
        whens = {part.name: part.when for part in pipeline.stage_list}
        seen |= {(event.type, whens.get(event.stage)) for event in expected.events}
    assert len(pipelines) == 171
    assert seen >= {("transcript", "speech"), ("transcript", "keyword"), ("keyword", "speech")}


def test_a_transducer_goes_on_at_another_worker_from_a_snapshot_in_mid_chunk(tmp_path):
    """At 96 kHz its chunk is longer than a stream's credit."""
    pipeline, rate = Pipeline.load(f"sherpa:{sherpa.write(tmp_path, 'conformer')}"), 96_000
    audio, found, snapshot = spoken(16_000)[: 3 * 16_000].repeat(6), [], b""
    for part, flag in zip(np.split(audio, 2), (SNAPSHOT, END), strict=True):
        peer = Peer(Service([pipeline], Limits(slots=1)), "a")
        opened = peer.open(rate=rate, snapshot=snapshot)
        for at in range(0, len(part), 24_000):
            packet, flags = part[at : at + 24_000], flag * (at + 24_000 == len(part))
            message = audio_message((opened, opened.offset + 2 * at, packet.tobytes(), flags))
            assert peer.say(message) == []
        found, snapshot = found + peer.events[1], peer.saved.get(1)
    assert found == pipeline.score(audio, rate).events


def test_the_warm_up_runs_chunks_that_are_longer_than_the_credit(tmp_path, monkeypatch):
    monkeypatch.setattr(warmup, "_RATES", (96_000,))
    pipeline, ticks = Pipeline.load(write_large(tmp_path, 16)), itertools.count()
    monkeypatch.setattr(Cadence, "of", lambda pipeline: Cadence(1, 0, 0.1))
    frames = []
    pipeline = pipeline.with_decoder(lambda: SimpleNamespace(step=lambda *row: frames.append(row)))
    warmup.measure(pipeline, 1, lambda: next(ticks))
    assert len(frames) == 19  # of 0.2 s in four steps of a second, less the resampler's delay


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Paths of other decoders, and of pipelines that are quantised and compiled."""
    folder = tmp_path_factory.mktemp("models")
    stages.write(folder)
    beam, words = ctc.write_model(folder).name, f"vosk:{tones.CASES / 'model'}"
    spectra = {"rates": [8000, 16000], "frontend": {"type": "stft", "size": 16, "hop": 16}}
    tables = {"spectra": spectra | {"at": {"16000": {"frontend": {"size": 32, "hop": 32}}}}}
    for name, entries in {
        "cleaned words": [{"model": "filter.toml"}, {"model": words}],
        "gated beam": [{"model": "vad.toml"}, {"model": beam, "when": "speech"}],
        "uneven": [{"model": "vad.toml"}, {"model": "spectra.toml"}],
        "long " * 60: [{"model": "frames.toml"}, {"model": "runs.toml"}],
    }.items():
        tables[name[:20]] = {"version": 2, "name": name, "stage": entries}
    for name, table in tables.items():
        (folder / f"{name}.toml").write_text(tomli_w.dumps(table))
    tiny().quantize("int8", [(AUDIO, RATE)]).save(folder / "fixed.vlm")
    stages.listed(folder, *stages.LISTS["gated"]).save(folder / "whole.vlm")
    names = [*tables, "frames", "runs", "tones"]
    return [*(folder / f"{name}.toml" for name in names), *folder.glob("*.vlm")]


def test_other_decoders_and_compiled_pipelines_through_the_command(models):
    audio = np.concatenate([AUDIO, ctc.spoken("hi you")])
    with Server("--workers=1", "--slots=2", models=[*map(str, models)]) as server:
        for pipeline in map(Pipeline.load, models):
            with server.client(pipeline.name) as client:
                stream = client.open("call", RATE)
                stream.feed(audio)
                found, expected = stream.finish(), pipeline.score(audio, RATE)
            assert_same(found, expected)
            for name, own in expected.stages.items():
                assert_same(found.stages[name], own)
        with server.client("uneven") as client, pytest.raises(StreamError, match="as many scores"):
            client.open("call", 16_000)
