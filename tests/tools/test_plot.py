import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import soundfile

from support import data, sherpa, stages
from support.commands import SPEECH, run
from support.pipelines import TINY, bursts, from_catalogue, place_weights
from voxloom.stream import Event, Pipeline
from voxloom.tools.plot.sketch import COLUMNS, Columns, Sketch, Spectrogram


@pytest.fixture
def figures(monkeypatch, tmp_path):
    """The figures that get drawn."""
    monkeypatch.chdir(tmp_path)
    module, drawn = data.package("voxloom.tools.plot.figure"), []
    draw = module.draw
    monkeypatch.setattr(module, "draw", lambda *what: drawn.append(draw(*what)) or drawn[-1])
    return drawn


def texts(path):
    return [each.text for each in ElementTree.parse(path).findall(".//{*}text")]


def titles(figure):
    return [panel.axes[0].get_title("left") for panel in figure.subfigs]


@pytest.mark.parametrize("merge", [np.fmax, np.add])
@pytest.mark.parametrize("length", [1, COLUMNS, COLUMNS + 1, 100_003])
def test_columns_are_bounded_and_do_not_depend_on_chunking(merge, length):
    random = np.random.default_rng(length)
    rows, columns = random.integers(99, size=(length, 2)).astype(float), Columns(merge)
    for part in np.split(rows, np.sort(random.integers(length, size=30))):
        columns.add(part)
    assert min(length, COLUMNS // 2) <= len(columns.values) <= COLUMNS
    expected = [merge.reduce(part) for part in np.split(rows, columns.edges()[1:-1])]
    np.testing.assert_array_equal(columns.values, expected)


def test_a_tone_has_its_pitch_and_level():
    spectrogram = Spectrogram(16000)
    for part in np.array_split(0.1 * np.sin(np.arange(800_000) * np.pi / 8), 999):
        spectrogram.add(part)
    levels = spectrogram.decibels()[1:]
    assert set(levels.argmax(axis=1) * 16000 / 512) == {1000}
    np.testing.assert_allclose(levels.max(axis=1), -20, atol=0.01)


def test_events_are_bounded_and_keep_gaps_that_show():
    sketch = Sketch("long", 1000, makes_audio=False)
    for second in range(30_000):
        if not 10_000 <= second < 11_000:
            sketch.take({}, [Event("speech", second, second + 0.5)])
    assert len(sketch.events) <= 2 * COLUMNS
    assert (sketch.events[0].start, sketch.events[0].end) == (0, 9999.5)
    assert (sketch.events[1].start, sketch.events[-1].end) == (11_000, 29999.5)


def test_the_picture_shows_what_was_found(figures, tmp_path):
    result = from_catalogue("silero-vad").score(SPEECH)
    assert run("score", SPEECH, "--plot", "a.PNG").stdout == run("score", SPEECH).stdout
    assert (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")
    upper, lower = figures[0].subfigs[0].axes
    wave, bars = (each.get_paths() for each in upper.collections)
    assert wave[0].vertices[:, 1].max() == soundfile.read(SPEECH)[0].max()
    spans = [(bar.vertices[:, 0].min(), bar.vertices[:, 0].max()) for bar in bars]
    np.testing.assert_allclose(spans, [(e.start, e.end) for e in result.events if e.end])
    curve = lower.collections[0].get_paths()[0].vertices[1 : len(result.scores) + 1]
    np.testing.assert_allclose(curve[:, 0], (np.arange(len(curve)) + 0.5) * 0.032)
    np.testing.assert_array_equal(curve[:, 1], result.scores[:, 0])


def test_workers_give_the_same_picture_and_the_command_scores_nothing(figures, monkeypatch):
    for name in "ab":
        soundfile.write(f"{name}.wav", bursts(2), 8000)
    call = "score", "a.wav", "b.wav", "-m", TINY, "--plot"
    run(*call, "one.png", "--jobs", 1)
    monkeypatch.delattr("voxloom.stream.corpus.scorer.Scorer.run")
    monkeypatch.delattr("voxloom.stream.Pipeline.hub")
    run(*call, "two.png", "--jobs", 2)
    assert Path("one.png").read_bytes() == Path("two.png").read_bytes()


def test_a_denoiser_gets_spectrograms_on_one_scale(figures):
    place_weights("dtln")
    soundfile.write("noise.wav", bursts(2, 16000), 16000)
    run("score", "noise.wav", "--model", "dtln", "--plot", "a.pdf")
    before, after = (axes.images[0] for axes in figures[0].subfigs[0].axes)
    assert before.get_clim() == after.get_clim()
    assert before.get_extent() == after.get_extent()
    assert before.get_array()[:, 50:80].mean() > after.get_array()[:, 50:80].mean() + 10


def test_names_and_labels_stay_text(figures):
    name, folder = r"$\frac{a$ <b>&_話.wav", data.ROOT / "samples" / "keywords"
    soundfile.write(name, *soundfile.read(folder / "commands.flac"))
    labels = ["$x^$", "_no", *"abcdefgh", "other"]
    options = "-m", folder / "keywords.toml", "--set", f"decoder.labels={labels}"
    assert not run("score", name, *options, "--plot", "a.svg").stderr
    found = texts("a.svg")
    assert (found.count(name), found.count("$x^$"), found.count("_no")) == (1, 2, 2)


def test_many_scores_make_a_heat_map(figures, tmp_path):
    (tmp_path / "m.toml").write_text('rates = [16000]\n[frontend]\ntype = "logfbank"\n')
    run("score", SPEECH, "-m", "m.toml", "--plot", "a.png")
    assert len(figures[0].subfigs[0].axes[1].images[0].get_array()) == 26


def test_several_inputs_share_a_picture_or_fill_a_folder(figures, tmp_path):
    soundfile.write("two.wav", np.stack([bursts(1), bursts(1, seed=1)], axis=1), 8000)
    soundfile.write("empty.wav", np.zeros(0), 8000)
    soundfile.write("nan.wav", np.full(999, np.nan), 8000, "FLOAT")
    (tmp_path / "bad.wav").write_text("no audio")
    call = "score", "two.wav", "bad.wav", "nan.wav", "empty.wav", "-m", TINY
    errors = run(*call, "--channel", "split", "--plot", "all.svg", status=1).stderr
    assert errors.count("voxloom:") == 2
    assert titles(figures[0]) == [
        "two.wav, channel 0",
        "two.wav, channel 1",
        "empty.wav, channel 0",
    ]
    run(*call, "--plot", "pictures/", status=1)
    assert {path.name for path in (tmp_path / "pictures").iterdir()} == {"two.png", "empty.png"}


def test_streams_past_the_limit_are_counted(figures, monkeypatch):
    monkeypatch.setattr("voxloom.tools.plot.timelines.MAX_STREAMS", 2)
    for name in "abc":
        soundfile.write(f"{name}.wav", np.zeros((99, 3)), 8000)
    call = "score", "a.wav", "b.wav", "-m", TINY, "--plot", "a.svg"
    assert "first 2 of 6 streams" in run(*call, "--channel", "split").stderr
    assert "give --plot a folder/" in run(*call, "c.wav", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([SPEECH, "--plot", "a.gif"], ".png, .svg, .pdf"),
        ([SPEECH, "--plot", "-"], "name of a file"),
        ([SPEECH, "--plot", "a.png", "--output", "a.png", "-f", "csv"], "another output"),
        (["-", "--plot", "a.png"], "save the pipe"),
        ([SPEECH, "--plot", "a.png"], "-m pip install matplotlib"),
    ],
)
def test_a_wrong_call_is_refused_before_any_work(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "voxloom.tools.plot.figure", raising=False)
    result = run("score", *arguments, status=2)
    assert message in result.stderr
    assert not result.stdout
    assert not list(tmp_path.iterdir())


def test_each_stage_gets_a_row_from_workers_too(figures, tmp_path):
    path = stages.write(tmp_path, "filter", "vad", "whistle", ("runs", stages.ON_KEYWORD))
    soundfile.write("a.wav", audio := stages.scene(8000, *stages.COMMANDS), 8000, "FLOAT")
    run("score", "a.wav", SPEECH, "--model", path, "--plot", "out/", "--jobs", 2)
    rows = figures[0].subfigs[0].axes
    assert [row.get_ylabel() for row in rows][1:] == ["after (kHz)", "vad", "whistle", "runs"]
    scores = Pipeline.load(path).score(audio, 8000).stages["vad"].scores[:, 0]
    curve = rows[2].collections[0].get_paths()[0].vertices[1 : len(scores) + 1]
    np.testing.assert_array_equal(curve[:, 1], scores)


def test_a_transducers_words_are_drawn_and_workers_do_not_repeat_its_warning(figures, capfd):
    soundfile.write("a.wav", bursts(2), 8000)
    model = "--model", f"sherpa:{sherpa.write(Path('model'), 'lstm')}", "--set=hotwords=r2"
    result = run("score", "a.wav", SPEECH, *model, "--plot", "out/", "--jobs", 2)
    assert (result.stderr + capfd.readouterr().err).count("cannot spell 'r2'") == 1
    assert figures[0].subfigs[0].axes[0].texts
