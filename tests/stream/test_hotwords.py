"""Hotwords and keywords, which transducers and CTC match alike."""

import numpy as np
import pytest

from support import data, transducers
from support.transducers import audio_of
from voxloom.stream import Pipeline, StreamError

LABELS = [
    "_",
    "▁",
    "▁HEY",
    "▁NO",
    "▁NOVA",
    "VA",
    "▁NOAH",
    "N",
    "O",
    "V",
    "A",
    "▁GO",
    "'",
    "S",
    "你",
    "好",
]
PAUSE = " _" * 25


@pytest.fixture(scope="module", params=["transducer", "ctc-beam"])
def pipeline(request, tmp_path_factory):
    if request.param == "transducer":
        return transducers.load(tmp_path_factory.mktemp("model"), LABELS, delay_ms=0)
    frontend = {"type": "window", "size": 320, "hop": 320, "scale": transducers.GAIN}
    decoder = {"type": "ctc-beam", "labels": [*LABELS, *["<pad>"] * (320 - len(LABELS))]}
    return Pipeline.from_settings({"rates": 8000, "frontend": frontend, "decoder": decoder})


def said(tokens):
    """Each token takes two frames. In "A/B", A is a little likelier than B."""
    scores = np.zeros((2 * len(tokens.split()), len(LABELS)))
    scores[1::2, 0] = 19
    for row, choices in zip(scores[::2], tokens.split(), strict=True):
        for rank, label in enumerate(choices.split("/")):
            row[LABELS.index(label)] = 19 - 0.3 * rank
    return audio_of(scores)


def heard(pipeline, *steps, **settings):
    """A step is tokens, or else new settings."""
    with pipeline.hub(1) as hub:
        call, events = hub.open("call", settings=settings), []
        for step in steps:
            if isinstance(step, str):
                events += call.run(said(step)).events
            else:
                call.configure(step)
        events += call.finish().events
    return [event for event in events if event.type != "partial"]


def brief(events):
    return [event.text or f"{event.type}: {event.label}" for event in events]


@pytest.mark.parametrize("nova", ["▁NOAH/▁NOVA", "▁GO/▁NO VA", "▁ S/N O V A"])
def test_a_hotword_wins_a_close_call_however_it_is_split(pipeline, nova):
    assert brief(heard(pipeline, f"▁HEY {nova} ▁GO")) != ["HEY NOVA GO"]
    assert brief(heard(pipeline, f"▁HEY {nova} ▁GO", hotwords=["Nova"])) == ["HEY NOVA GO"]


def test_a_hotword_earns_nothing_for_its_start_or_inside_a_word(pipeline):
    assert brief(heard(pipeline, "▁GO/▁HEY ▁NO", hotwords=["hey nova"])) == ["GO NO"]
    assert brief(heard(pipeline, "▁NOAH/▁NOVA S", hotwords=["nova"])) == ["NOAHS"]


def test_a_hotword_does_not_overrule_clear_speech_or_raise_its_own_confidence(pipeline):
    assert brief(heard(pipeline, "▁NOAH", hotwords=["nova"])) == ["NOAH"]
    (event,) = heard(pipeline, "▁NOAH/▁NOVA", hotwords=["nova"])
    assert event.words[0].confidence == pytest.approx(1 / (1 + np.exp(0.3)), abs=1e-3)


def test_hotwords_change_in_the_middle_of_an_utterance(pipeline):
    steps = "▁NOAH/▁NOVA ▁GO" + PAUSE + " ▁HEY", {"hotwords": ["hey nova"]}, "▁NOAH/▁NOVA" + PAUSE
    events = heard(pipeline, *steps, {"hotwords": []}, "▁HEY ▁NOAH/▁NOVA")
    assert brief(events) == ["NOAH GO", "HEY NOVA", "HEY NOAH"]


@pytest.mark.parametrize("typed", ["hey nova", "Hey, Nova!", " HEY\u00a0 nova ", "ｈｅｙ-nova"])  # noqa: RUF001
def test_a_keyword_is_given_once_as_it_was_typed_with_its_times(pipeline, typed):
    (event,) = heard(pipeline, "▁GO ▁HEY ▁NO VA ▁GO ▁NOVA" + PAUSE, keywords=[typed])
    assert (event.type, event.label) == ("keyword", typed.strip())
    assert (event.start, event.end) == pytest.approx((0.08, 0.28))
    assert event.score > 0.99


@pytest.mark.parametrize(
    ("tokens", "keyword", "count"),
    [
        ("▁NO ▁NO ▁NO", "no", 3),
        ("▁NO VA ▁GO N O", "no", 0),
        ("▁HEY" + PAUSE + " ▁NOVA", "hey nova", 0),
        ("▁NOVA ' S", "nova\u2019s", 1),
        ("▁GO 好 你 好 好", "你好", 1),
        ("▁NOAH/▁GO/▁HEY/▁NO", "no", 0),
    ],
)
def test_a_keyword_is_whole_words_that_were_heard_well(pipeline, tokens, keyword, count):
    assert len(heard(pipeline, tokens, keywords=[keyword])) == count


def test_a_keyword_comes_without_waiting_for_the_end_of_the_utterance(pipeline):
    with pipeline.hub(1) as hub:
        call = hub.open("call", settings={"keywords": ["nova"]})
        assert brief(call.run(said("▁NOVA _ _ _")).events) == ["keyword: nova"]


def test_a_keyword_is_not_given_when_the_audio_after_it_may_be_gone(pipeline):
    steps = "▁NOAH/▁NOVA" + " _" * 15, {"keyword_threshold": 0.1}, "_"
    assert not heard(pipeline, *steps, keywords=["nova"], endpoint_ms=None)
    assert heard(pipeline, "▁NOAH/▁NOVA _ _ _", *steps[1:], keywords=["nova"], endpoint_ms=None)


def test_a_stream_turns_from_keywords_to_transcripts_and_back_with_no_word_lost(pipeline):
    steps = "▁GO ▁HEY ▁NOVA ▁NO", {"keywords": []}, "▁GO ▁NOAH", {"keywords": ["noah"]}, "▁GO ▁NOAH"
    events = heard(pipeline, *steps, keywords=["hey nova"])
    assert brief(events) == ["keyword: hey nova", "NO GO NOAH", "keyword: noah"]


def test_a_change_of_keywords_drops_no_word_of_the_transcript_that_follows(pipeline):
    steps = "▁NOVA ▁GO ▁HEY", {"keywords": ["nova", "noah"]}, "▁GO", {"keywords": []}, "▁NO"
    assert brief(heard(pipeline, *steps, keywords=["nova"])) == ["keyword: nova", "GO HEY GO NO"]


def test_quotes_round_a_phrase_are_no_apostrophes(pipeline):
    events = heard(pipeline, "▁HEY ▁NOVA ▁GO ' S", keywords=["'hey nova'", "\u2018go's\u2019"])
    assert [event.label[1:-1] for event in events] == ["hey nova", "go's"]


def test_a_new_keyword_is_not_found_in_what_was_said_before(pipeline):
    events = heard(pipeline, "▁GO ▁NO", {"keywords": ["nova", "go"]}, "▁NOVA", keywords=["nova"])
    assert brief(events) == ["keyword: nova"]


def test_what_cannot_be_spelt_is_reported(pipeline):
    events = heard(pipeline, "▁GO", {"hotwords": ["go 42"]}, "▁GO", hotwords=["nova", "hey Zoë"])
    assert brief(events) == ["unknown_word: Zoë", "unknown_word: 42", "GO GO"]
    with pytest.raises(StreamError, match="can spell no keyword: 'Zoë'"):
        heard(pipeline, keywords=["hey Zoë"])
    with pytest.raises(StreamError, match="can spell no keyword: ''"):
        heard(pipeline, keywords=[""])


def test_lists_past_the_limits_are_refused(pipeline):
    for phrases in ["a"] * 10_001, ["a" * 1001], ["a" * 1000] * 201:
        with pytest.raises(StreamError, match=r"hotwords|characters in all"):
            heard(pipeline, hotwords=phrases)


def test_a_trained_model_takes_any_phrase_as_a_wake_word():
    keywords = ["John Dashwood", "young man", "hey nova"]
    pipeline = Pipeline.load(f"sherpa:{data.shared('models/zipformer')}", {"keywords": keywords})
    labels = [event.label for event in pipeline.score(data.speech(), 16000).events]
    assert labels == ["John Dashwood", "young man"]


def test_a_bonus_does_not_draw_a_long_piece_to_a_frame_where_it_is_unsure():
    model = f"sherpa:{data.shared('models/zipformer')}"
    clip = data.shared("audio/librispeech/2414-128291-0001.flac")
    (event,) = Pipeline.load(model, {"keywords": ["something"]}).score(clip).events
    assert event.score > 0.9
