"""A recogniser of a new kind: an encoder in the graph, and a decoder that runs two networks."""

import msgspec
import numpy as np
import onnx.parser
import pytest

from support.pipelines import assert_same
from voxloom.stream import Event, ManifestError, Pipeline, StreamError, snapshots
from voxloom.stream.decoders import DECODERS
from voxloom.stream.decoders.base import Decoder, Settings
from voxloom.stream.results import joined

RATE, HOP = 8000, 4
NETWORKS = {
    "encoder": "(float[4] x) => (float[1] y) { y = ReduceMax(x) }",
    "predictor": "(float[1] x, float[1] h) => (float[1] y, float[1] g) "
    "{ g = Add(x, h) y = Identity(g) }",
    "joiner": "(float[1] x, float[1] p) => (float[1] y) { y = Sub(x, p) }",
}


class Greedy(Settings, frozen=True):
    """A transducer in small: it emits a token whenever the joiner's score passes a threshold."""

    networks = "predictor", "joiner"

    threshold: float = 0.0

    def create(self, layout, slots):
        return GreedySearch(self.threshold, layout, slots)


class GreedySearch(Decoder):
    def __init__(self, threshold, layout, slots):
        self.threshold, self.layout = threshold, layout
        self.networks, self.predicted = layout.start_networks(slots), np.zeros((slots, 1), "f")

    def arrays(self):
        return {"predicted": self.predicted}

    def open(self, slot, saved):
        if saved is not None:
            self.networks.restore(slot, msgspec.msgpack.decode(saved))

    def save(self, slot):
        return msgspec.msgpack.encode(self.networks.save(slot))

    def decode(self, rows):
        owners, numbers = rows.owners(), rows.numbers()
        for row in np.unique(numbers).tolist():
            inputs = {
                int(owners[i]): {"x": rows.scores[[i]], "p": self.predicted[[owners[i]]]}
                for i in np.flatnonzero(numbers == row)
            }
            scores = self.networks.run("joiner", inputs)
            tokens = {k: {"x": x["y"] / 2} for k, x in scores.items() if x["y"] > self.threshold}
            for slot, outputs in self.networks.run("predictor", tokens).items():
                self.predicted[slot] = outputs["y"][0]
                score = outputs["y"].item()
                rows.emit(slot, Event("token", self.layout.seconds(row), score=score), row=row)


def expected(audio, threshold=0.0):
    predicted, tokens = np.float32(0), []
    for row, peak in enumerate(audio.reshape(-1, HOP).max(axis=1)):
        if peak - predicted > threshold:
            predicted += (peak - predicted) / 2
            tokens.append(Event("token", row * HOP / RATE, score=float(predicted)))
    return tokens


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setitem(DECODERS, "greedy", Greedy)
    for name, text in NETWORKS.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> g {text}')
        onnx.save(model, tmp_path / f"{name}.onnx")

    def load(*names):
        states = {"predictor": {"states": {"h": "g"}}}
        networks = [{"path": f"{name}.onnx", **states.get(name, {})} for name in names or NETWORKS]
        table = {"rates": RATE, "frontend": {"type": "window", "size": HOP, "hop": HOP}}
        table |= {"network": networks, "decoder": {"type": "greedy"}}
        return Pipeline.from_settings(table, tmp_path)

    return load


def noise(seed):
    return np.random.default_rng(seed).uniform(-1, 1, 400).astype(np.float32)


def test_streams_share_the_networks_and_begin_afresh_in_a_used_slot(load):
    with load().hub(3) as hub:
        for seeds in range(3), range(3, 6):
            streams = {seed: hub.open(seed) for seed in seeds}
            for seed, stream in streams.items():
                stream.feed(noise(seed))
            for seed, stream in streams.items():
                result = stream.finish()
                assert result.events == expected(noise(seed)) != []
                assert result.scores.size == 0


@pytest.mark.parametrize("threshold", [0.0, 0.01])
def test_their_state_goes_through_snapshots_and_changes_of_settings(load, threshold):
    audio = noise(0)
    with load().hub(2) as hub:
        stream = hub.open("a", settings={"threshold": threshold})
        results = [stream.run(audio[:10])]
        saved = stream.snapshot()
        stream.abort()
        stream = hub.open("a", snapshot=saved)
        results.append(stream.run(audio[10:22]))
        stream.configure({"threshold": threshold})
        results += [stream.run(audio[22:]), stream.finish()]
        assert joined(results).events == expected(audio, threshold)

        short = msgspec.msgpack.encode({"predictor": {"h": b"12"}})
        forged = snapshots.encode(msgspec.structs.replace(snapshots.decode(saved), decoder=short))
        with pytest.raises(StreamError, match="laid out by another version"):
            hub.open("b", snapshot=forged)


def test_they_are_saved_with_the_pipeline(load, tmp_path):
    load().save(tmp_path / "all.vlm")
    again = Pipeline.load(tmp_path / "all.vlm")
    assert_same(again.score(noise(0), RATE), load().score(noise(0), RATE))


def test_a_manifest_that_lacks_one_is_refused(load):
    with pytest.raises(ManifestError, match=r"a \[network\] for each of predictor, joiner"):
        load("joiner")
