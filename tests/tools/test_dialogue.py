"""A call as one transcript in reading order, and such a transcript as a reference."""

import io
import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import soundfile

from support import ctc
from support.commands import run
from voxloom.stream import Event, Word
from voxloom.tools.inputs import dialogues
from voxloom.tools.inputs.speakers import Speakers
from voxloom.tools.output.dialogue import Dialogue
from voxloom.tools.output.turns import turns

AGENT, CUSTOMER = "your name please" + "." * 24 + "thank you", "." * 20 + "it is john smith"
SAID = {"call-ch0": "your name please thank you", "call-ch1": "it is john smith"}
MODEL = "-m", "tones.toml", "-j", 1


@pytest.fixture(autouse=True)
def _call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ctc.write_model(tmp_path)
    Path("in").mkdir()
    channels = [ctc.spoken(text.ljust(50, ".")) for text in (AGENT, CUSTOMER)]
    soundfile.write("in/call.wav", np.stack(channels, axis=1), ctc.RATE)


def transcript(script, space=" "):
    """A word takes 0.3 s, and "@N" moves to N seconds. All is one event, as Whisper gives it."""
    words, at = [], 0.0
    for part in script.split():
        if part.startswith("@"):
            at = float(part[1:])
        else:
            words.append(Word(part, at, at := at + 0.3))
    text = space.join(word.text for word in words)
    return [Event("transcript", words[0].start, at, text=text, words=tuple(words))]


@pytest.mark.parametrize(
    ("first", "second", "order"),
    [
        ("a b c @1.6 d e", "@0.4 mhm", "a b c d e|mhm"),
        ("a b c @1.3 d e", "@0.9 mhm", "a b c d e|mhm"),
        ("A b, @1.8 c d. @9 E.", "@1 Mhm.", "A b, c d.|Mhm.|E."),
        ("Name? @0.8 Good.", "@0.4 Al.", "Name?|Al.|Good."),
        ("a b c d @1.6 long answer here", "@0.6 and why is", "a b c d|and why is|long answer here"),
        ("a b @5 c @30 d", "@40 e", "a b c d|e"),
        ("a b c @3 d", "@0.7 e f g h i j", "a b c|e f g h i j|d"),
    ],
)
def test_the_order_is_a_readers(first, second, order):
    found = turns([transcript(first), transcript(second)])
    assert "|".join(turn.text.strip() for turn in found) == order


def test_chinese_gets_no_spaces():
    first = transcript("你 好。", "") + transcript("@3 我 是 AI", "")
    assert turns([first, transcript("@9 好")])[0].text.strip() == "你好。我是AI"


@pytest.mark.parametrize("seed", range(8))
def test_every_word_is_printed_once_in_its_speakers_order_and_read_back(seed):
    random, names = np.random.default_rng(seed), ["dr. o'neil (2nd)", "{0}*", "客户"]
    vocabulary = ["a", "B.", "c?", "Note:", "#", "[1]", "é", "<i>"]
    printer = Dialogue("words", True, file := io.BytesIO(), speakers=names)
    printer.begin("call", ids := [f"call-ch{n}" for n in range(3)])
    said = {name: random.choice(vocabulary, 30).tolist() for name in names}
    for id, words in zip(ids, said.values(), strict=True):
        starts = (0.3 + random.exponential(0.6, 30)).cumsum()
        script = " ".join(f"@{at} {word}" for at, word in zip(starts, words, strict=True))
        printer.event(id, *transcript(script))
    printer.end(40, whole=True)
    lines = [*dialogues.parse(text := file.getvalue().decode())]
    assert [x.speaker for x in lines if x.speaker] == [*zip(names, range(3), strict=True)]
    whole = "\n".join(x.label for x in lines)
    read = Speakers([whole], names).turns(whole)
    assert {n: " ".join(x.text for x in read if x.speaker == n).split() for n in names} == said

    for _ in range(10):
        damaged = np.array([*text])
        damaged[random.integers(len(text), size=40)] = random.choice([*"#:\n[]-0 ,(\\"], 40)
        with suppress(ValueError):
            lines = [*dialogues.parse("".join(damaged))]
            known = [x.speaker[0] for x in lines if x.speaker]
            whole = "\n".join(x.label for x in lines)
            assert Speakers([whole], known).turns(whole)


def test_a_call_is_printed_with_names_times_and_talk_time():
    assert run("score", "in", *MODEL, "--speakers", "Agent, Customer").stdout == (
        "# Recording: call\n# Length: 00:05.0\n"
        "# Channel 0: Agent, talk time 00:02.4 (48%) in 2 turns\n"
        "# Channel 1: Customer, talk time 00:01.6 (31%) in 1 turn\n\n"
        "[00:00.0 - 00:01.6] Agent: your name please\n\n"
        "[00:02.0 - 00:03.6] Customer: it is john smith\n\n"
        "[00:04.0 - 00:04.9] Agent: thank you\n"
    )


def test_names_that_do_not_fit_are_not_used():
    soundfile.write("in/mono.wav", mono := ctc.spoken(AGENT), ctc.RATE)
    soundfile.write("in/twice.wav", np.stack([mono] * 3, axis=1), ctc.RATE)
    told = run("score", "in", *MODEL, "--speakers=A,B,C", "-o", "out/").stderr
    assert re.search(r"(?s)call.wav: --speakers names 3.*one channel.*twice.*same speech", told)
    assert "Speaker 2: it is john smith" in Path("out/call.txt").read_text()
    assert Path("out/mono.txt").read_text().count("] Speaker 1: ") == 2
    run("score", "in", *MODEL, "--speakers=X,Y", "-o", "out/", "--resume")
    assert "] Y: it is john smith" in Path("out/call.txt").read_text()
    for wrong in (
        "--speakers=A,a",
        "--speakers=A,",
        "--speakers=A -f srt",
        "-f dialogue --channel=0",
    ):
        run("score", "in/call.wav", *MODEL, *wrong.split(), status=2)


def references(text, *options, status=0):
    Path("fixed.txt").write_text(text)
    call = "evaluate", "in", "--reference=fixed.txt", *MODEL, "-f", "jsonl", *options
    result = run(*call, status=status)
    lines = map(json.loads, result.stdout.splitlines())
    return result.stderr if status else {x["id"]: x["reference"] for x in lines if "id" in x}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        (" - ", " \u2013 "),
        ("john ", "john\n"),
        (r"\[.*\] Customer", "CUSTOMER"),
        ("] Customer", "] John Smith"),
        (r"\n\n\[00:02", " [00:02"),
        ("^", "Checked on Monday\n"),
        ("$", "\n# The line was bad."),
    ],
)
def test_a_corrected_dialogue_is_compared_channel_by_channel(old, new):
    text = run("score", "in", *MODEL, "--speakers", "Agent,Customer").stdout
    assert references(re.sub(old, new, text)) == SAID


def test_plain_turns_go_to_the_named_channel_or_to_where_they_were_heard():
    text = "Al: your name please\nBo: it is john smith\nAl: thank you"
    assert references(text) == {"call": "your name please it is john smith thank you"}
    assert references(text, "--channel=split") == references(text, "--speakers=al,Bo") == SAID
    assert [*references(text, "--speakers=Bo,Al").values()] == [*SAID.values()][::-1]
    assert references(text, "--speakers=Al,Bo", "--channel=1") == {"call": SAID["call-ch1"]}
    assert "'Cy' is not known" in references(f"{text}\nCy: what", "--channel=split", status=1)
    assert "has 2 channels" in references(text, "--speakers=X,Al,Bo", status=1)
