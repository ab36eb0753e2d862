"""CTC's prefix beam search."""

import itertools
import json
from collections import defaultdict
from dataclasses import astuple
from pathlib import Path

import msgspec
import numpy as np
import pytest

from support import ctc, data
from support.pipelines import streamed
from voxloom.stream import Pipeline, StreamError
from voxloom.stream.decoders.base import Layout, Rows
from voxloom.stream.decoders.ctc import CtcBeam
from voxloom.stream.results import joined

WIDE = {"beam": 128, "margin": 1000}


def decoder_of(width, locate=None, **settings):
    return CtcBeam(**settings).create(Layout(1000, 100, width, locate), 1)


def search(scores, cuts=(), **settings):
    """At each cut, the search moves to a new decoder."""
    scores, events, saved = np.asarray(scores, np.float32), [], None
    for first, last in itertools.pairwise([0, *cuts, len(scores)]):
        decoder = decoder_of(scores.shape[1], **settings)
        decoder.open(0, saved)
        decoder.decode(rows := Rows.of(0, first, 100 * last, scores[first:last]))
        saved = decoder.save(0)
        events += rows.events.pop(0, [])
    decoder.finish(rows, 0, len(scores), 100 * len(scores))
    return events + rows.events.get(0, [])


def text_of(events):
    return " ".join(event.text for event in events if event.type == "transcript")


def collapsed(path):
    return " ".join("_ab"[label] for label, _ in itertools.groupby(path) if label)


def certain(labels, path):
    return np.eye(len(labels))[[labels.index(label) for label in path]]


@pytest.fixture(scope="module")
def tones():
    return Pipeline.from_settings(ctc.TABLE)


def test_the_best_text_is_the_one_whose_alignments_add_up_to_most():
    random, beats_greedy = np.random.default_rng(0), 0
    for _ in range(60):
        shares, totals = random.dirichlet([2, 1, 1], 6), defaultdict(float)
        for path in itertools.product(range(3), repeat=6):
            totals[collapsed(path)] += shares[range(6), path].prod()
        best = max(totals, key=totals.get)
        beats_greedy += best != collapsed(shares.argmax(axis=1))
        for scores in shares, np.log(shares), np.log(shares) + random.normal(0, 5, (6, 1)):
            assert text_of(search(scores, labels=[*"_ab"], **WIDE)) == best
    assert beats_greedy > 15


@pytest.mark.parametrize("labels", [["", " ", *"abc"], ["", "▁a", "▁be", "c", "de"]])
def test_words_equal_those_of_pyctcdecode(labels, monkeypatch):
    for wheel in "pyctcdecode==0.5.0", "pygtrie==2.5.0":
        monkeypatch.syspath_prepend(data.wheel(wheel))
    peer, random = data.package("pyctcdecode").build_ctcdecoder(labels), np.random.default_rng(1)
    for _ in range(15):
        logits = random.normal(0, 2, (12, 5))
        # The peer also adds up sequences that differ only in spaces. So spaces are made certain.
        logits[:, 1] -= 99 * (labels[1] == " ")
        logits[[4, 9], 1] += 198 * (labels[1] == " ")
        logits[0, 2] += 99
        expected = peer.decode_beams(logits, 200, -20, -20, prune_history=False)[0][0]
        assert text_of(search(logits, labels=labels, beam=64, margin=20)) == expected


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("<s> h i | | _ y o _ o | </s>", "hi yoo"),
        ("h i <space> <unk>", "hi <unk>"),
        ("▁he ll o ▁ w orld", "hello world"),
        ("▁caf <0xC3> <0xA9> ▁x <0xC3>", "café x\ufffd"),
        ("play ##ing ball", "playing ball"),
        ("你 好 好 _ 好", "你好好"),
    ],
)
def test_pieces_join_into_words(path, text):
    labels = list(dict.fromkeys(["_", *path.split()]))
    assert text_of(search(certain(labels, path.split()), labels=labels)) == text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("vocab.json", json.dumps({"b": 2, "a": 0, "|": 1, "<pad>": 3})),
        ("tokens.txt", "\ufeffa 0\r\n  1\r\n<blk> 3\r\nb 2\r\n\r\n"),
        ("tokens.txt", "a 0\n▁ 1\nb 2\n<blk> 3\n#0 4\n#1 5\n"),
        ("vocab.txt", "a\n \nb\n"),
        ("vocab.txt", "a\n|\nb\n \n"),
        ("spm.vocab", "a\t0\n▁\t-1.5\nb\t-2\n"),
    ],
)
def test_labels_are_read_as_toolkits_write_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    scores = np.eye(4)[[0, 2, 3, 2, 1, 0]]
    assert text_of(search(scores, labels=name, blank=-1, locate=tmp_path.joinpath)) == "abb a"


def test_the_last_label_may_be_a_space(tmp_path):
    (tmp_path / "v.txt").write_text("_\na\nb\n \n")
    assert text_of(search(np.eye(4)[[1, 3, 2]], labels="v.txt", locate=tmp_path.joinpath)) == "a b"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("v.json", b"[1]", "not a JSON object"),
        ("v.txt", b"a 0\nb 2\n", "no label for column 1"),
        ("v.txt", b"\xff", "not UTF-8"),
        ("v.txt", b"a\n", "there are 1 labels"),
    ],
)
def test_bad_labels_are_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        decoder_of(4, tmp_path.joinpath, labels=name)


def test_partials_grow_and_a_pause_ends_the_utterance(tones):
    events = tones.score(ctc.spoken("..a bb" + "." * 9 + "c"), ctc.RATE).events
    assert [(event.type[0], event.text) for event in events] == [
        *[("p", "a"), ("p", "a b"), ("p", "a bb"), ("t", "a bb")],
        *[("p", "c"), ("t", "c")],
    ]
    assert [astuple(word)[:3] for word in events[3].words] == [("a", 0.2, 0.26), ("bb", 0.4, 0.56)]


def test_unbroken_speech_is_cut_between_words_and_its_state_stays_small(tones):
    text, sizes, events = "speech without end " * 12, [], []
    with tones.hub(1) as hub:
        call = hub.open("call", settings={"max_utterance_s": 2})
        for piece in np.array_split(ctc.spoken(text), 30):
            events += call.run(piece).events
            sizes.append(len(call.snapshot()))
        events += call.finish().events
    assert text_of(events) == text.strip()
    assert max(event.end - event.start for event in events) < 2.8
    assert max(sizes) < 6000


def test_results_depend_on_no_chunking_or_snapshot():
    random = np.random.default_rng(2)
    scores = random.normal(0, 2, (300, 5)) + np.outer(np.arange(300) % 60 > 40, [9, 0, 0, 0, 0])
    settings = {"labels": ["_", " ", *"abc"], "max_utterance_s": 3}
    whole = search(scores, **settings)
    assert sum(event.type == "transcript" for event in whole) > 5
    for count in 1, 20, 299:
        cuts = sorted(random.choice(range(1, 300), count, replace=False))
        assert search(scores, cuts, **settings) == whole


def test_a_stream_gives_the_same_words_in_packets_and_after_a_move(tones):
    audio = ctc.spoken("one two" + "." * 9 + "three")
    whole = tones.score(audio, ctc.RATE).events
    with tones.hub(2) as hub:
        assert streamed(hub, audio, [77, 1000]).events == whole
        first = hub.open("first")
        before = first.run(audio[:4321])
        second = hub.open("second", snapshot=first.snapshot())
        second.feed(audio[4321:])
        assert joined([before, second.finish()]).events == whole


def test_a_snapshot_of_version_2_goes_on_with_no_confidence_for_its_words(tones):
    audio, saved = ctc.spoken("one two three"), Path(__file__).with_name("version2")
    with tones.hub(1) as hub:
        call = hub.open("call", snapshot=(saved / "ctc.snapshot").read_bytes())
        call.feed(audio[5000:])
        words = call.finish().events[-1].words
    whole = tones.score(audio, ctc.RATE).events[-1].words
    assert [astuple(word)[:3] for word in words] == [astuple(word)[:3] for word in whole]
    assert [word.confidence for word in words] == [None, None, whole[2].confidence]


def test_alternatives_have_the_chances_of_all_their_alignments():
    shares, totals = np.random.default_rng(3).dirichlet([1, 1, 1], 4), defaultdict(float)
    for path in itertools.product(range(3), repeat=4):
        totals[collapsed(path)] += shares[range(4), path].prod()
    found = search(shares, labels=[*"_ab"], alternatives=4, **WIDE)[-1].alternatives
    assert [x.text for x in found] == sorted(totals, key=totals.get, reverse=True)[:4]
    assert [x.confidence for x in found] == pytest.approx([totals[x.text] for x in found], 1e-4)


@pytest.mark.parametrize(
    "beam", [[], [[[9], [[0, 1]], 0, 0]], [[[1], [], 0, 0]], [[[], [], np.nan, 0]], "x"]
)
def test_a_damaged_search_is_refused(beam):
    with pytest.raises(StreamError, match="damaged"):
        decoder_of(2, labels=["a"]).open(0, msgspec.msgpack.encode({"beam": beam}))


def test_a_stream_cannot_make_the_search_much_costlier(tones):
    wide = Pipeline.from_settings(ctc.TABLE | {"decoder": ctc.TABLE["decoder"] | {"beam": 64}})
    with tones.hub(2) as narrow, wide.hub(2) as hub:
        narrow.open(0, settings={"margin": 1000, "max_utterance_s": 60})
        hub.open(0, settings={"margin": 12})
        with pytest.raises(StreamError, match=r"cannot raise margin above 12\.5"):
            hub.open(1, settings={"margin": 1000})
        with pytest.raises(StreamError, match="cannot raise max_utterance_s above 60"):
            narrow.open(1, settings={"max_utterance_s": 120})
