"""Each model has its language."""

import shutil

import pytest

from support import tones
from voxloom.stream import ManifestError, Pipeline
from voxloom.stream.catalogue.locales import language_of


def language(model, **settings):
    return Pipeline.load(model, settings).stage_list[-1].manifest.language


@pytest.mark.parametrize(
    ("name", "tag"),
    {
        "vosk-model-small-de-0.15": "de",
        "vosk-model-en-us-0.22-lgraph": "en-US",
        "vosk-model-small-en-in-0.4.zip": "en-IN",
        "vosk-model-small-cn-0.22": "zh",
        "vosk-model-vn-0.4": "vi",
        "vosk-model-small-kz-0.15": "kk",
        "vosk-model-small-ua-0.3": "uk",
        "vosk-model-small-uk-v3-nano": "uk",
        "vosk-model-pt-fb-v0.1.1-20220516_2113": "pt",
        "vosk-model-tl-ph-generic-0.6": "tl-PH",
        "vosk-model-br-0.8": "br",
        "vosk-model-de-institute": "de",
        "vosk-model-spk-0.4": None,
        "vosk-model-my-own": None,
        "model": None,
    }.items(),
)
def test_published_names(name, tag, tmp_path):
    assert language_of([name], tmp_path / "README") == tag


@pytest.mark.parametrize(
    ("text", "tag"),
    [
        ("US English model for mobile Vosk applications\n\nCopyright", "en-US"),
        ("\nSmall German model\nBased on the English recipe", "de"),
        ("A model for English and German", None),
        ("Our model\nIt is no good for French", None),
    ],
)
def test_a_readme_counts_if_its_title_names_one_language(text, tag, tmp_path):
    (tmp_path / "README").write_text(text)
    assert language_of(["model"], tmp_path / "README") == tag


def test_it_is_inferred_set_and_saved_and_does_not_change_the_fingerprint(tmp_path):
    folder = tones.copy(tmp_path / "vosk-model-small-de-0.15")
    archive = shutil.make_archive(tmp_path / "download", "zip", tmp_path, folder.name)
    assert language(folder) == language(archive) == language(f"silero-vad+{folder}") == "de"
    swiss = Pipeline.load(folder, {"language": "de-CH"})
    swiss.save(tmp_path / "swiss.vlm")
    assert language(tmp_path / "swiss.vlm") == "de-CH"
    assert language(tmp_path / "swiss.vlm", language="gsw") == "gsw"
    assert tones.pipeline().stage_list[0].manifest.language is None
    assert swiss.stage_at(8000).fingerprint == tones.pipeline().stage_at(8000).fingerprint
    with pytest.raises(ManifestError, match="language: expected"):
        language(folder, language="in German")
