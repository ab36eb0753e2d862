import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import soundfile

from support.commands import SPEECH, run
from support.corpus import ECHO, write_corpus
from support.data import package
from support.pipelines import TINY, bursts, place_weights
from voxloom.tools.scoring.detection import compare

TRUTH = [(0.1, 0.7), (1.25, 1.5), (2.0, 2.9)]
RTTM = "".join(f"SPEAKER call 1 {a} {b - a:.2f} <NA> <NA> ann <NA> <NA>\n" for a, b in TRUTH)
LABELS = "".join(f"{a}\t{b}\tsome words\n" for a, b in TRUTH)


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("call.wav", bursts(3), 8000)
    Path("clean.rttm").write_text(RTTM)


def evaluate(*arguments, status=0):
    result = run("evaluate", "-m", TINY, *arguments, "-f", "jsonl", status=status)
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr


def whole(seconds):
    core = package("pyannote.core")
    return core.Timeline([core.Segment(0, seconds)])


def figures(line):
    return [line[name] for name in ("speech", "missed", "false_alarm", "detection_error")]


def annotation(segments):
    core = package("pyannote.core")
    made = core.Annotation()
    for number, segment in enumerate(segments):
        made[core.Segment(*segment), number] = f"speaker {number % 3}"
    return made


def oracle(collar):
    return package("pyannote.metrics.detection").DetectionErrorRate(collar=collar)


def scattered(random, count, seconds):
    """Segments that overlap, touch, are empty and pass the end."""
    starts = random.uniform(0, seconds, count).round(1)
    return np.stack([starts, starts + random.exponential(1, count).round(1)], axis=1).tolist()


@pytest.mark.parametrize("collar", [0, 0.25, 2])
def test_errors_are_those_of_pyannote(collar):
    random = np.random.default_rng(0)
    for _ in range(100):
        truth, found = (scattered(random, random.integers(12), 20) for _ in range(2))
        x = compare(truth, found, 20, collar)
        given = oracle(collar)(annotation(truth), annotation(found), uem=whole(20), detailed=True)
        expected = [
            given[name] for name in ("total", "miss", "false alarm", "detection error rate")
        ]
        assert [x.speech, x.missed, x.false_alarm, x.rate] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("model", [TINY, "silero-vad"])
def test_a_sweep_equals_pyannote_on_a_run_at_each_threshold(model):
    place_weights("silero-vad")
    random, paths = np.random.default_rng(1), write_corpus("in", 4, longest=9)
    paths.append(Path("in/speech.wav"))
    soundfile.write(paths[-1], soundfile.read(SPEECH)[0][:150_001], 17_000)  # ends in speech
    with Path("all.rttm").open("w") as file:
        for path in paths:
            for start, end in scattered(random, 4, soundfile.info(path).duration):
                file.write(f"SPEAKER {path.stem} 1 {start} {end - start} <NA> <NA> a <NA> <NA>\n")
    truths = package("pyannote.database.util").load_rttm("all.rttm")
    call = "in", "-m", model, "--max-speech-duration-s", 2
    lines, _ = evaluate(*call, "--reference", "all.rttm", "--collar", 0.2, "--threshold", 0.42)
    files = {line["id"]: line for line in lines if line["type"] == "file"}
    sweep = {line["threshold"]: line for line in lines if line["type"] == "sweep"}
    assert lines[len(paths)] == sweep[0.42] | {"type": "total"}
    assert lines[-1]["detection_error"] == min(x["detection_error"] for x in sweep.values())

    for threshold in 0.05, 0.42, 0.9, lines[-1]["threshold"]:
        printed = run("score", *call, "--threshold", threshold, "-f", "jsonl").stdout
        events, metric = [*map(json.loads, printed.splitlines())], oracle(0.2)
        for path in paths:
            found = annotation((x["start"], x["end"]) for x in events if x["id"] == path.stem)
            rate = metric(truths[path.stem], found, uem=whole(soundfile.info(path).duration))
            assert threshold != 0.42 or files[path.stem]["detection_error"] == pytest.approx(rate)
        expected = [metric["total"], metric["miss"], metric["false alarm"], abs(metric)]
        assert figures(sweep[threshold]) == pytest.approx(expected, abs=1e-9)


def write_grid(path, form="long_textgrid"):
    praat = package("praatio.textgrid")
    grid = praat.Textgrid()
    spoken = [(*times, 'a "2"\n声!') for times in TRUTH]
    grid.addTier(praat.IntervalTier("words", [*spoken, (0.8, 1.2, "silent")], 0, 3))
    grid.addTier(praat.PointTier("tones", [(1.0, "H")], 0, 3))
    grid.addTier(praat.IntervalTier("noise", [(0, 3, "hum")], 0, 3))
    grid.save(path, form, includeBlankSpaces=True)
    return Path(path).read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_kind_of_reference_reads_alike(encoding):
    texts = {
        "a.rttm": ";; notes\nSPKR-INFO call 1 <NA> <NA> <NA> unknown ann <NA> <NA>\n\n" + RTTM,
        "call.rttm": RTTM.replace("call", "waveform"),
        "b.rttm": RTTM.replace("call", "call.wav").replace(" ", "\t"),
        "Labels 1.txt": LABELS.replace(".", ",") + "\\\t100\t4000\n1\t1\ta point\n",
        "long.TextGrid": write_grid("grid"),
        "short.txt": write_grid("grid", "short_textgrid"),
    }
    expected = evaluate("call.wav", "--reference", "clean.rttm", "--collar", 0.1)[0][0]
    assert expected["speech"] == pytest.approx(1.45)
    for name, text in texts.items():
        Path(name).write_text(text, encoding, newline="\r\n")
        lines, _ = evaluate("call.wav", "--reference", name, "--collar", 0.1, "--tier", "words")
        assert figures(lines[0]) == pytest.approx(figures(expected)), name


def test_tiers_and_labels_can_be_chosen():
    write_grid("call.TextGrid")
    call = "call.wav", "--reference", "call.TextGrid"
    lines, notes = evaluate(*call)
    assert (lines[0]["speech"], "1 of 'silent'" in notes) == (3, True)
    assert evaluate(*call, "--ignore", "HUM")[0][0]["speech"] == pytest.approx(2.15)
    assert "it has 'words', 'noise'" in evaluate(*call, "--tier", "word", status=1)[1]


@pytest.mark.parametrize("style", ["rttm", "audacity", "textgrid"])
def test_a_folder_of_our_own_output_has_no_error(style):
    write_corpus("in", 3)
    Path("in/deep").mkdir()
    soundfile.write("in/deep/000.wav", bursts(2), 8000)
    soundfile.write("in/quiet.wav", np.zeros(0), 8000)
    run("score", "in", "-m", TINY, "-f", style, "-o", "truth/")
    Path("truth/README.txt").write_text("no labels")
    lines, errors = evaluate("in", "--reference", "truth", "--jobs", 1)
    assert [line["type"] for line in lines[4:6]] == ["file", "total"]
    assert ("in/quiet.wav is taken to have no speech" in errors) == (style != "textgrid")
    assert (lines[5]["detection_error"], lines[-1]["threshold"]) == (
        pytest.approx(0, abs=2e-3),
        0.5,
    )


def test_an_input_with_no_reference_is_reported_and_left_out():
    for name in "other", "clean":
        soundfile.write(f"{name}.wav", bursts(3), 8000)
    lines, errors = evaluate("other.wav", "clean.wav", "call.wav", "--reference", ".", status=1)
    assert "other.wav: no reference has the id 'other'; the first ids there are 'call'" in errors
    assert [line["id"] for line in lines if "id" in line] == ["call"]
    Path("again.rttm").write_text(RTTM)
    assert "both again.rttm and clean.rttm" in evaluate("call.wav", "--reference", ".", status=1)[1]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.rttm", RTTM + "SPEAKER call 1 3", "a.rttm: line 4: expected SPEAKER"),
        ("a.rttm", RTTM.replace("call", "my call"), "line 1: an id cannot hold a space"),
        ("a.rttm", RTTM.replace("1.25", "nan"), "line 2: expected a number of seconds"),
        ("a.txt", "start\tend\n", "line 1: expected a number of seconds, but found 'start'"),
        ("a.txt", "#REF!\t1\tword\n", "but found '#REF!'"),
        ("a.txt", "2\t1\tword\n", "ends at 1, before its start at 2"),
        ("a.TextGrid", '"ooTextFile" "TextGrid" 0 3 <exists> 1e9', "cut short"),
        ("a.TextGrid", '"ooTextFile" "TextGrid" 0 3 <exists> 0 "IntervalTier"', "holds more"),
        ("a.TextGrid", "ooBinaryFile", "Save as text file"),
    ],
)
def test_a_bad_reference_is_named(name, text, message):
    Path(name).write_text(text)
    lines, errors = evaluate("call.wav", "--reference", name, status=1)
    assert (lines, message in errors) == ([], True)


def test_a_reference_that_outlasts_its_audio_gets_a_warning():
    Path("ms.txt").write_text("100\t700\n")
    assert "goes on to 700.00 s" in evaluate("call.wav", "--reference", "ms.txt")[1]


def test_the_table_and_the_curve_name_the_best():
    package("matplotlib")
    call = "call.wav", "--reference", "clean.rttm"
    best = evaluate(*call)[0][-1]
    named = f"{best['threshold']:g}", f"{best['detection_error']:.2%}"
    table = run("evaluate", *call, "-m", TINY, "--sweep", "--plot", "a.svg").stdout
    assert table.endswith("The best threshold is {}, which gives {}.\n".format(*named))
    assert "\n0.95 " in table
    texts = [each.text for each in ElementTree.parse("a.svg").findall(".//{*}text")]
    assert "best: {} gives {}".format(*named) in texts
    Path("echo.toml").write_text(ECHO)
    assert "no speech segments" in run("evaluate", *call, "-m", "echo.toml", status=2).stderr
