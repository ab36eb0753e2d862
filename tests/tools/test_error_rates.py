"""`voxloom evaluate` with a model that gives words."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

from support import ctc
from support.commands import run
from support.data import package
from voxloom.tools.scoring.error_rates import Edits, edits, normalized

HEARD = {"a1": "the cat sat" + "." * 9 + "on a mat", "yes": "yes it is"}
SAID = {"a1": "the cat sat on the red mat", "yes": "yes is"}
A, YES = SAID.values()


@pytest.fixture(autouse=True)
def _corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ctc.write_model(tmp_path)
    Path("talks").mkdir()
    for id, text in HEARD.items():
        soundfile.write(f"talks/{id}.wav", ctc.spoken(text), ctc.RATE)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def evaluate(reference, *options, inputs="talks", status=0):
    arguments = inputs, "--reference", reference, "-m", "tones.toml", "-j", 1, *options
    return run("evaluate", *arguments, status=status)


def references(*arguments, **options):
    lines = map(json.loads, evaluate(*arguments, "-f", "jsonl", **options).stdout.splitlines())
    return {line["id"]: line["reference"] for line in lines if line["type"] == "file"}


def test_the_figures_equal_jiwers():
    jiwer, random = package("jiwer"), np.random.default_rng(0)
    pairs = [
        [random.choice(["a", "an", "né", "A", "말"], random.integers(12)).tolist() for _ in "rh"]
        for _ in range(200)
    ]
    for some in [[pair] for pair in pairs] + [pairs]:
        texts = [[" ".join(pair[side]) for pair in some] for side in (0, 1)]
        own, peer = sum((edits(*pair) for pair in some), Edits()), jiwer.process_words(*texts)
        assert (own.wer, own.cer) == (peer.wer, jiwer.cer(*texts))
        for name in "substitutions", "deletions", "insertions":
            assert getattr(own, name) == getattr(peer, name)


def test_the_table():
    write({"text": f"a1 {A}\nyes {YES}\n"})
    assert evaluate("text").stdout == (
        "id     words  substituted  deleted  inserted     WER     CER\n"
        "a1         7            1        1         0  28.57%  26.92%\n"
        "yes        2            0        0         1  50.00%  50.00%\n"
        "all 2      9            1        1         1  33.33%  31.25%\n"
        "\nThe word error rate is 33.33%, and the character error rate is 31.25%.\n"
    )


@pytest.mark.parametrize(
    ("reference", "files"),
    [
        ("ref.txt", {"ref.txt": f"\ufeffyes\t{YES} \r\n\r\na1  {A}\r\nother x\r\n"}),
        ("ref.txt", {"ref.txt": f"a1.wav {A}\nyes.wav {YES}".encode("utf-16")}),
        ("d", {"d/text": f"a1 {A}\nyes {YES}", "d/wav.scp": "", "d/split/text": "a1 x"}),
        ("talks", {"talks/a1.txt": A.replace(" on", "\non"), "talks/yes.lab": YES}),
        ("talks", {"talks/a1.txt": f"a1 {A}", "talks/yes.txt": YES, "talks/x.json": "{\n}"}),
        ("talks", {"talks/1-2.trans.txt": f"a1 {A}\nyes {YES}", "talks/README.txt": "Hello."}),
        ("ref", {"ref": f"<s> {A} </s> (a1)\n{YES} (yes)\n"}),
        ("r.csv", {"r.csv": f'File_name;Text\ntalks/a1.wav;"{A}"\n;\nyes.wav;{YES}\n'}),
        ("r.tsv", {"r.tsv": f'client\tpath\tsentence\n"x\ta1.mp3\t{A}\ny\tyes.mp3\t{YES}\n'}),
        ("r.tsv", {"r.tsv": f"a1\t{A}\nyes\t{YES}\n"}),
        ("r.csv", {"r.csv": f"Calls, week 2\n,\nFilename,Text\nC:\\x\\a1.wav,{A}\nyes.wav,{YES}"}),
        ("r.csv", {"r.csv": f"sep=;\r\nFile name;Channel;Text\r\na1;0;{A}\r\nyes;0;{YES}\r\n"}),
        ("r.txt", {"r.txt": f'ID\tText\r\na1\t"{A}"\r\nyes\t"yes\nis"\r\n'.encode("utf-16")}),
        ("r.tsv", {"r.tsv": f'Week 2\n"id"\t"text"\n"a1"\t"{A}"\n"yes"\t"{YES}"\n'}),
        (
            "r",
            {
                "r/a1.vtt": f"WEBVTT\n\nNOTE x\n\none\n00:01.000 --> 00:02.000\n<v Al>{A}</v>\n",
                "r/yes.txt": "1.0\t2.0\tis\n0.0\t1.0\tyes\n",
            },
        ),
    ],
)
def test_references_as_people_have_them(reference, files):
    write(files)
    assert references(reference) == SAID


def test_labels_may_come_through_a_pipe():
    reading, writing = os.pipe()
    with os.fdopen(reading), os.fdopen(writing, "w") as labels:
        labels.write("0.0\t1.0\tyes\n1.0\t2.0\tis\n")
        labels.close()
        assert references(f"/dev/fd/{reading}", inputs="talks/yes.wav") == {"yes": YES}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a1.txt", "Agent: the cat sat\nCustomer: on the\nred mat"),
        ("a1.txt", "[00:01] Dr. Li: the cat sat\n\nspeaker 2 (0:03):\non the red mat"),
        ("text", "a1 AGENT: the cat sat CUSTOMER: on the red mat"),
        ("r.csv", "id,text\na1,agent: the cat sat\na1,customer:on the red mat"),
        ("a1.txt", "[Agent]: the cat sat\n**Customer:** on the red mat"),
        ("a1.txt", "1. Agent (Bob): the cat Speaker Two: sat\n2. Speaker Two: on the red mat"),
        ("a1.srt", "0:0:1,0 --> 0:0:2,0\n- Al: the cat sat\n- Bo: on the red mat"),
    ],
)
def test_speakers_before_each_turn_are_named_and_not_counted(name, text):
    write({name: text})
    assert references(name, inputs="talks/a1.wav") == {"a1": A}
    assert "taken for speakers" in evaluate(name, inputs="talks/a1.wav").stderr


def test_a_colon_outside_a_dialogue_loses_no_word():
    for text, named in {
        "Note: yes": "'Note:'",
        "he said: yes\nshe said: no": "'said:'",
        "hello there. Agent: yes Customer: no": "'Agent:', 'Customer:'",
        "at 10:30\nsee http://a.b for one thing: this": "",
    }.items():
        write({"yes.txt": text})
        assert references("yes.txt", inputs="talks/yes.wav") == {"yes": " ".join(text.split())}
        told = evaluate("yes.txt", inputs="talks/yes.wav").stderr
        assert (f"counted as words: {named}" in told) == bool(named)
    write({"yes.txt": "Al: it is: yes\nBo: tell Mary: no"})
    assert references("yes.txt", inputs="talks/yes.wav") == {"yes": "it is: yes tell Mary: no"}


@pytest.mark.parametrize("names", ["0 1", "1 2", "A B", "left Right"])
def test_a_column_of_channels_tells_them_apart(names):
    soundfile.write("call.wav", np.zeros((800, 2)), ctc.RATE)
    left, right = names.split()
    rows = f"call.wav,{right},1,b\ncall.wav,{left},2,c\ncall.wav,{left},0.5,a"
    write({"r.csv": f"file,channel,start,text\n{rows}"})
    write({"r.ctm": f"call {left} 0 1 a\ncall {left} 2 1 c\ncall {right} 1 1 b"})
    for name in "r.csv", "r.ctm":
        assert references(name, inputs="call.wav") == {"call": "a b c"}
        assert references(name, "--channel=1", inputs="call.wav") == {"call": "b"}
        split = references(name, "--channel=split", inputs="call.wav")
        assert split == {"call-ch0": "a c", "call-ch1": "b"}
    write({"r.csv": "file,channel,text\ncall,agent,a\ncall,customer,b"})
    refused = evaluate("r.csv", "--channel=split", inputs="call.wav", status=1).stderr
    assert "r.csv: it names the channels 'agent', 'customer'" in refused


@pytest.mark.parametrize("style", ["text", "jsonl", "csv", "ctm", "srt", "vtt", "textgrid"])
def test_what_score_writes_is_a_reference(style):
    run("score", "talks", "-m", "tones.toml", "-j", 1, "-f", style, "-o", "out/")
    assert references("out") == {"a1": "the cat sat on a mat", "yes": "yes it is"}


def test_a_nemo_manifest_is_both_the_inputs_and_their_reference():
    lines = [
        {"audio_filepath": "a1.wav", "offset": 1.5, "duration": 1.3, "text": "on the red mat"},
        {"audio_filepath": "a1.wav", "duration": 1.5, "text": "the cat sat"},
        {"audio_filepath": "yes.wav", "duration": 0.9, "text": YES},
    ]
    write({"talks/m.json": "\n".join(map(json.dumps, lines))})
    found = references("talks/m.json", inputs="talks/m.json")
    assert list(found.values()) == [line["text"] for line in lines]
    assert references("talks/m.json") == SAID


def test_chinese_is_compared_by_its_characters_however_it_is_spaced():
    assert edits(["你好", "AI", "世界"], ["你", "好AI世间"]) == Edits(5, 1, 0, 0, 6, 1)


def test_case_and_punctuation_count_unless_normalised():
    write({"truth.txt": "Yes, [noise] it is."})
    strict = evaluate("truth.txt", inputs="talks/yes.wav")
    assert "rate is 75.00%" in strict.stdout
    assert "with --normalize, the word error rate is 0.00%" in strict.stderr
    assert references("truth.txt", "--normalize", inputs="talks/yes.wav") == {"yes": "yes it is"}
    assert (
        references("truth.txt", "--ignore=[NOISE]", inputs="talks/yes.wav")["yes"] == "Yes, it is."
    )
    write({"truth.txt": "cafe\u0301"})
    assert references("truth.txt", inputs="talks/yes.wav") == {"yes": "caf\xe9"}
    assert normalized(["'It\u2019s", "ill-made,'", "cafe\u0301"]) == ["it's", "ill", "made", "café"]


@pytest.mark.parametrize(
    ("reference", "files", "cause"),
    [
        ("text", {"text": "a1 x\nb y"}, "no reference has the id 'yes'"),
        ("text", {"text": "yes x\nyes y"}, "text: line 2: the id 'yes' is given again"),
        ("r.txt", {"r.txt": b"caf\xe9"}, "r.txt: it is not UTF-8"),
        ("r.rttm", {"r.rttm": "SPEAKER yes 1 0 1"}, "an RTTM has no words"),
        ("r.json", {"r.json": '{"audio_filepath": "yes.wav"}'}, 'line 1: expected the words in "t'),
        ("r.csv", {"r.csv": "id,text\nyes,one, two"}, "line 2: expected 2 columns"),
        ("r.srt", {"r.srt": "yes"}, "no cue"),
        ("r", {"r/yes.txt": "x", "r/out.ctm": "yes 1 0 1 x"}, "both r/out.ctm and r/yes.txt"),
    ],
)
def test_a_reference_that_cannot_be_used_is_named(reference, files, cause):
    write(files)
    assert cause in evaluate(reference, inputs="talks/yes.wav", status=1).stderr


def test_the_options_of_speech_are_refused():
    assert "are for speech" in evaluate("talks", "--sweep", status=2).stderr
