"""The grammar of a list of phrases, and the words that it can hold."""

import math
import random
from collections import Counter
from itertools import pairwise

import pytest

from support import tones
from support.pipelines import streamed
from support.tones import RATE, transcripts
from voxloom.stream import Pipeline
from voxloom.stream.adapters.vosk import KaldiRecognizer, Model
from voxloom.stream.recognition.vocabulary import Vocabulary

AUDIO = tones.speak("eat [unk] a")[0]


def language():
    stage = tones.pipeline().stage_at(RATE)
    return stage.decoder.loaded(stage.layout).language


@pytest.mark.parametrize("seed", range(20))
def test_the_grammar_is_the_bigram_model_of_the_words_that_the_model_has(seed):
    chance = random.Random(seed)
    drawn = [chance.choices([*tones.WORDS, "né", "zebra"], k=chance.randrange(6)) for _ in range(9)]
    lists = [["tea"], *drawn[: chance.randrange(10)]]
    choice = language().choice(tuple(map(" \t".join, lists)))
    assert choice.missing == ("zebra",) * any("zebra" in words for words in lists)

    counts = {"": Counter()}  # Its order is that of the states, on which stored snapshots rest.
    for words in lists:
        for word, after in pairwise(["", *(x for x in words if x != "zebra"), ""]):
            for history in {"", word}:
                counts.setdefault(history, Counter())[after] += 1
    states, histories = choice.grammar.states, list(counts)
    assert len(states) == len(histories) + 1
    for n, (history, counted) in enumerate(counts.items()):
        first, middle, end = states[n]["first"], states[n]["middle"], states[n + 1]["first"]
        costs = {"": states[n]["final"]} if states[n]["final"] < math.inf else {}
        for _, id, weight, to in choice.grammar.arcs[middle:end].tolist():
            assert language().vocabulary.spelling(id) == histories[to]
            costs[histories[to]] = weight
        assert costs == pytest.approx(
            {word: math.log(2 * counted.total() / count) for word, count in counted.items()}
        )
        back_offs = choice.grammar.arcs[first:middle][["weight", "next"]].tolist()
        assert back_offs == [(pytest.approx(math.log(2)), 0)] * bool(history)


def test_words_are_found_as_in_a_dictionary():
    chance = random.Random(0)
    words = ["".join(chance.choices("abé말", k=chance.randrange(1, 8))) for _ in range(4000)]
    known = Vocabulary.of({id: word.encode() for id, word in enumerate(words[:2047], 1)})
    places = {word: place for place, word in reversed([*enumerate(words[:2047])])}
    asked = [*words, "", "\udc80"]
    assert known.find(asked).tolist() == [places.get(word, -1) for word in asked]


@pytest.mark.parametrize("own", ["<UNK>", "<unk>"])
def test_unk_means_the_models_unknown_word_and_is_spelt_as_listed(tmp_path, own):
    grammar = tones.copy(tmp_path / "m") / "graph/Gr.fst"
    grammar.write_bytes(grammar.read_bytes().replace(b"[unk]", own.encode()))
    with Pipeline.load(tmp_path / "m").hub(1) as hub:
        for listed, heard in (["[unk]"], "[unk]"), ([own], own), (["[unk]", own], own), ([], own):
            phrases = ["eat a", *listed] * bool(listed)
            events = streamed(hub, AUDIO, [4000], settings={"phrases": phrases}).events
            assert transcripts(events) == [f"eat {heard} a"]
            assert {x.type for x in events} == {"partial", "transcript"}
    recognizer = KaldiRecognizer(Model(tmp_path / "m"), RATE, '["eat a", "[unk]"]')
    recognizer.AcceptWaveform(AUDIO.tobytes())
    assert '"text" : "eat [unk] a"' in recognizer.FinalResult()


def test_a_flood_of_unknown_words_is_summed_up():
    with tones.pipeline().hub(1) as hub:
        result = streamed(hub, AUDIO, [4000], settings={"phrases": ["a", *map(str, range(1200))]})
    assert sum(x.type == "unknown_word" for x in result.events) == 1000
    assert ["lacks 200 words" in x.text for x in result.events if x.type == "warning"] == [True]
