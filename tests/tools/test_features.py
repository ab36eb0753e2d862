from pathlib import Path

import numpy as np
import pytest
import python_speech_features as psf
import soundfile

from support.commands import run
from support.data import package
from support.features import assert_close, kaldi_features, noise


@pytest.fixture(autouse=True)
def _recordings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", noise(4000), 16000)
    soundfile.write("empty.wav", noise(0), 16000)
    soundfile.write("narrow.wav", noise(4000), 8000)
    soundfile.write("wide.flac", noise(12000), 48000)


def features(arguments, **options):
    return run("features", *arguments.split(), **options)


def saved():
    with np.load("out.npz") as archive:
        return dict(archive)


def test_each_input_gets_a_matrix_at_its_own_rate():
    result = features("a.wav empty.wav wide.flac --frontend mfcc --output out.npz")
    assert list(saved()) == ["a", "empty", "wide"]
    assert_close(saved()["a"], psf.mfcc(noise(4000)))
    assert_close(saved()["wide"], psf.mfcc(noise(12000), 48000, nfft=2048))
    assert saved()["empty"].shape == (0, 13)
    assert not result.stdout
    assert "wide.flac: features at 48000 Hz cannot be compared" in result.stderr


def test_resampling_gives_all_inputs_one_rate():
    result = features("a.wav wide.flac --frontend stft --resample 16000 -o out.npz")
    assert saved()["a"].shape == saved()["wide"].shape == (29, 257)
    assert not result.stderr


def test_settings_and_a_kaldi_archive():
    settings = "--set num_mel_bins=40 --set frontend.window_type=hamming"
    features(f"a.wav --frontend kaldi-fbank {settings} -o ark:out.ark")
    with package("kaldi_native_io").SequentialFloatMatrixReader("ark:out.ark") as archive:
        read = {key: np.array(matrix) for key, matrix in archive}
    expected = kaldi_features("kaldi-fbank", noise(4000), num_mel_bins=40, window_type="hamming")
    assert_close(read["a"], expected)


def test_raw_standard_input():
    features("- --rate 8000 --frontend logfbank -o out.npz", input=noise(4000).tobytes())
    assert_close(saved()["stdin"], psf.logfbank(noise(4000), 8000))


def test_an_input_that_fails_leaves_the_others():
    arguments = "narrow.wav gone.wav a.wav --frontend mfcc --set highfreq=7000 -o out.npz"
    errors = features(arguments, status=1).stderr
    assert "narrow.wav: frontend.lowfreq and highfreq give 0 to 7000 Hz" in errors
    assert "gone.wav" in errors
    assert list(saved()) == ["a"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--set numceps=3 -o out.npz", 2, "did you mean 'numcep'"),
        ("--set cmvn=gone.ark -o out.npz", 1, "gone.ark: No such file"),
        ("--set cmvn=a.wav -o out.npz", 2, "a.wav: not Kaldi's CMVN statistics"),
        ("-o ark:a.wav", 2, "a.wav is an input"),
    ],
)
def test_wrong_calls_are_reported_once(arguments, status, message):
    result = features(f"a.wav narrow.wav --frontend mfcc {arguments}", status=status)
    assert result.stderr.count(message) == 1


def test_the_output_never_replaces_the_statistics():
    text = f"[\n{'0 ' * 13}9\n{'9 ' * 13}0 ]\n"
    Path("cmvn.ark").write_text(text)
    result = features("a.wav --frontend mfcc --set cmvn=cmvn.ark -o ark:cmvn.ark", status=2)
    assert "cmvn.ark is an input" in result.stderr
    assert Path("cmvn.ark").read_text() == text
