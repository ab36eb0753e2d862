"""Vosk's folders and Kaldi's files, as people have them."""

import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

from support import tones
from support.commands import run
from support.features import features
from support.tones import CASES, RATE, transcripts
from voxloom.engine import ModelError
from voxloom.stream import ManifestError, Pipeline

AUDIO, WORDS = tones.speak("eat a kite . tin net")
TEXTS = ["eat a kite", "tin net"]


def heard(model, **settings):
    return transcripts(Pipeline.load(model, settings).score(AUDIO, RATE).events)


def flattened(folder):
    """The old layout, which has no model.conf."""
    (folder / "conf/model.conf").unlink()
    for path in [x for x in folder.rglob("*") if x.is_file() and x.parent.name != "ivector"]:
        path.rename(folder / path.name)
    return folder


@pytest.fixture
def folder(tmp_path):
    return tones.copy(tmp_path / "vosk-model-tones")


@pytest.fixture
def talk(tmp_path):
    soundfile.write(tmp_path / "talk.wav", AUDIO, RATE)
    return tmp_path / "talk.wav"


@pytest.mark.parametrize("kind", ["composed", "const", "nnet1"])
def test_words_and_their_times(tmp_path, kind):
    model = CASES / "nnet1.toml" if kind == "nnet1" else tones.copy(tmp_path / "m", kind)
    events = Pipeline.load(model).score(AUDIO, RATE).events
    assert transcripts(events) == TEXTS
    words = [word for x in events if x.type == "transcript" for word in x.words]
    for word, (_, *times) in zip(words, WORDS, strict=True):
        assert [word.start, word.end] == pytest.approx(times, abs=0.061)


def test_the_models_own_settings_are_used(folder):
    decoder = tones.pipeline().stage_at(RATE).decoder
    assert (decoder.beam, decoder.max_active, decoder.endpoints[1].silence) == (14, 3000, 0.6)
    with (folder / "conf/model.conf").open("a") as file:
        file.writelines(f"--endpoint.rule{n}.min-trailing-silence=9\r\n" for n in (2, 3, 4))
    assert heard(folder) == ["eat a kite tin net"]


def test_the_old_layout(folder):
    assert " ".join(heard(f"vosk:{flattened(folder)}")) == "eat a kite tin net"


def test_a_zip_loads_as_published_and_names_what_is_not_used(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path / "home"))
    for name in "rescore", "rnnlm":
        (folder / name).mkdir()
        (folder / name / "large").write_text("unread")
    shutil.make_archive(folder, "zip", tmp_path, folder.name)
    with zipfile.ZipFile(f"{folder}.zip", "a") as archive:
        archive.writestr("../../words.txt", "kept inside")
    shutil.rmtree(folder)
    for name in f"{folder}.zip", f"vosk:{folder}":
        with pytest.warns(UserWarning, match="rescore/ and rnnlm/ will not be used"):
            assert heard(name) == TEXTS
    (unpacked,) = (tmp_path / "home/unpacked").iterdir()
    assert [*tmp_path.rglob("words.txt")] == [unpacked / "words.txt"]
    assert not [*unpacked.rglob("large")]


def test_a_zip_from_windows(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path / "home"))
    with zipfile.ZipFile(f"{folder}.zip", "w") as archive:
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            archive.write(path, "\\".join(path.relative_to(tmp_path).parts))
    assert heard(f"{folder}.zip") == TEXTS


def test_a_switch_may_be_a_digit(folder):
    for name, line in [
        ("conf/mfcc.conf", "--use-energy=0"),
        ("conf/model.conf", "--endpoint.rule1.must-contain-nonsilence=1"),
        ("ivector/online_cmvn.conf", "--norm-vars=0"),
    ]:
        with (folder / name).open("a") as file:
            file.write(line)
    assert Pipeline.load(folder).stage_at(RATE).decoder.endpoints[0].speech is True


def test_options_that_change_no_result_are_passed_over(folder):
    with (folder / "conf/mfcc.conf").open("a") as file:
        file.write("--vtln-low=100\n--allow-downsample=true\n")
    assert heard(folder) == TEXTS


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("conf/model.conf", "--beam=wide", "--beam: expected float, got text"),
        ("conf/model.conf", "--beam=nan", "--beam: expected float > 0"),
        ("conf/model.conf", "--baem=13", "unknown option '--baem': did you mean '--beam'"),
        ("conf/model.conf", "--max-active=1", "--max-active: expected int >= 2"),
        ("conf/model.conf", "--frame-subsampling-factor=0", "--frame-subsampling-factor: exp"),
        ("conf/model.conf", "--frames-per-chunk", "--frames-per-chunk: expected int, got bool"),
        ("conf/model.conf", "--endpoint.silence-phones=1:", "--endpoint.silence-phones: exp"),
        ("conf/model.conf", "--endpoint.rule2.min-trailing-silence=", "--endpoint.rule2.min-"),
        ("conf/mfcc.conf", "--sample-frequency=8", "--sample-frequency: expected int >="),
        ("conf/mfcc.conf", "--window-type=square", "--window-type cannot be 'square'"),
        ("conf/mfcc.conf", "--num-ceps=99", "frontend: num_ceps .99. cannot exceed"),
        ("conf/mfcc.conf", "--high-freq=7600", ".*high_freq"),
        ("conf/mfcc.conf", "--high-freq=360", "20 to 360 Hz is too narrow"),
        ("conf/model.conf", "--endpoint.rule3.min-trailing-silence=0.", "--endpoint.rule3 waits"),
        ("ivector/online_cmvn.conf", "--cmn-win", "unknown key 'cmn_win'"),
        ("graph/disambig_tid.int", "52", "it lists 52, which is a transition's id"),
    ],
)
def test_a_bad_value_is_reported_with_its_file(folder, name, line, message):
    with (folder / name).open("a") as file:
        file.write(line)
    with pytest.raises(ModelError, match=f"{name}: {message}"):
        Pipeline.load(folder)


HARM = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "comments": lambda path: path.write_text("# nothing\n\n"),
    "halved": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
}


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize(("graph", "layout"), [("composed", Path), ("const", flattened)])
def test_every_damaged_file_is_refused_by_name(tmp_path, graph, layout, harm):
    folder = layout(tones.copy(tmp_path / "m", graph))
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        if path.name == "online_cmvn.conf" and harm in ("empty", "comments"):
            continue  # Kaldi's recipes write just that.
        if (graph, path.name) == ("const", "disambig_tid.int"):
            continue  # A whole graph has no use for it.
        if (layout, harm, path.name) == (flattened, "missing", "word_boundary.int"):
            continue  # This layout cannot tell that from a model which was published without it.
        sound = path.read_bytes()
        HARM[harm](path)
        with pytest.raises((ManifestError, ModelError), match=re.escape(path.name)):
            Pipeline.load(folder)
        path.write_bytes(sound)


def test_a_cut_table_of_words_cannot_rename_a_word(tmp_path):
    with (tones.copy(tmp_path / "m", "const") / "graph/words.txt").open("a") as file:
        file.write("#0 1")
    with pytest.raises(ModelError, match=r"words\.txt: line \d+ has an earlier word's number"):
        Pipeline.load(tmp_path / "m")


def test_a_model_without_word_boundaries_runs_on_request(folder):
    (folder / "graph/phones/word_boundary.int").unlink()
    with pytest.raises(ManifestError, match='set word_boundaries to ""'):
        Pipeline.load(folder)
    assert heard(folder, word_boundaries="") == TEXTS
    assert heard(f"silero-vad+{folder}", word_boundaries="") == TEXTS


@pytest.mark.parametrize("beside", [[], ["silence.csl", "align_lexicon.int"]])
def test_a_model_that_never_had_word_boundaries_runs_with_a_warning(folder, beside):
    """Kaldi makes none where phones do not depend on their place in a word, as for Mandarin."""
    shutil.rmtree(phones := folder / "graph/phones")
    for name in beside:
        phones.mkdir(exist_ok=True)
        (phones / name).write_text("1\n")
    with pytest.warns(UserWarning, match="rough times"):
        assert heard(folder) == TEXTS
    phones.mkdir(exist_ok=True)
    (phones / "word_boundary.txt").touch()
    with pytest.raises(ManifestError, match=r"word_boundary\.int"):
        Pipeline.load(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("conf/pitch.conf", "", "needs pitch features"),
        ("conf/model.conf", "beam=3", r"model\.conf: line 1 is not of the form"),
        ("conf/model.conf", "--beam=10", "does not set --acoustic-scale, --frame-subsampling-f"),
        ("conf/mfcc.conf", "--sample-frequency=8000", "takes 8 features, .* gives 13"),
        ("graph/disambig_tid.int", "", r"HCLr\.fst: .* disambiguation symbols are not listed"),
        ("graph/Gr.fst", "0 1 a a", r"Gr\.fst: not a graph in OpenFst's binary form"),
    ],
)
def test_parts_that_do_not_fit_are_refused(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises((ManifestError, ModelError), match=message):
        Pipeline.load(folder)


def test_keys_that_the_search_would_ignore_are_refused(folder):
    with pytest.raises(ManifestError, match="takes no 'activation'"):
        Pipeline.load(folder, {"network.activation": "softmax"})


def test_a_compiled_file_holds_the_whole_model(folder, talk):
    run("compile", folder, "-o", compiled := folder.with_suffix(".vlm"))
    shutil.rmtree(folder)
    assert heard(compiled) == TEXTS


def test_the_network_is_calibrated_on_the_recordings_own_features(talk):
    pipeline, frontend = tones.pipeline(), {"use_energy": False, "num_ceps": 8, "dither": 1}
    (inputs,) = pipeline.network_inputs(pipeline.stage_list[0], [talk], RATE, 0)
    assert np.array_equal(inputs["input"], features("kaldi-mfcc", AUDIO, RATE, **frontend))
    assert len(np.unique(inputs["ivector"], axis=0)) == len(inputs["input"]) // 24 + 1


def test_the_network_can_be_verified_and_quantised(folder, talk):
    assert "against the NumPy reference: ok" in run("verify", folder, talk).stdout
    fixed = Pipeline.load(folder).quantize("int16", [talk])
    assert fixed.precision == "int16"
    assert transcripts(fixed.score(talk).events) == TEXTS


def test_the_command(folder, talk):
    def score(*arguments, status=0):
        return run("score", talk, f"--model=vosk:{folder}", *arguments, status=status)

    assert score("--format=text").stdout.splitlines() == TEXTS
    assert "00:00:00,210 --> 00:00:01,590\neat a kite\n" in score("--format=srt").stdout
    assert "kite" not in score("--set", 'phrases=["eat a", "[unk]"]').stdout
    assert "did you mean 'phrases'" in score("--set", "phrase=1", status=2).stderr
    assert "gives words, and no scores" in score("--scores", "ark:-", status=2).stderr
    score("--plot", picture := talk.with_suffix(".svg"))
    assert "eat a kite" in picture.read_text()


def test_a_corpus_is_transcribed_and_evaluated(tmp_path):
    texts = {"a": "ten ink", "b": "knit . at tea", "c": "in"}
    for id, text in texts.items():
        soundfile.write(tmp_path / f"{id}.wav", tones.speak(text)[0], RATE)
    model, output = f"--model={CASES / 'model'}", tmp_path / "heard" / "text"
    output.parent.mkdir()
    run("score", tmp_path, model, "--jobs=2", "--resume", "--output", output)
    assert output.read_text() == "a ten ink\nb knit at tea\nc in\n"
    output.write_text("a ten ink\nb knit at net\nc in\n")
    assert "16.67" in run("evaluate", tmp_path, model, "--reference", output).stdout
