"""Finding and converting Whisper's checkpoints."""

import json
import pickle
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from support import data, whisper
from voxloom.engine import ModelError
from voxloom.stream import ManifestError, catalogue
from voxloom.stream.decoders.base import Layout

safetensors = data.package("safetensors.numpy")

TEXT_TOKENS = [*"abcdefgh", ""]
SPECIAL = "endoftext startoftranscript en de translate transcribe startoflm startofprev nospeech"


def checkpoint(folder, dtype=np.float32, shards=1):
    """Write one with the names of OpenAI's smallest, a few tokens, and 8 random values a row."""
    from huggingface_hub import constants

    whisper.manifest()
    # It was fetched by its commit, so the cache knows no branch by which to look it up.
    snapshots = Path(constants.HF_HUB_CACHE, "models--openai--whisper-tiny", "snapshots")
    path = next(snapshots.glob("*/model.safetensors"))
    special = [f"<|{name}|>" for name in [*SPECIAL.split(), "notimestamps"]]
    sizes = {384: 8, 1536: 16, 51865: len(TEXT_TOKENS) + len(special) + 1501}
    random, tensors = np.random.default_rng(0), {}
    with safetensors.safe_open(path, "numpy") as real:
        for name in real.keys():  # noqa: SIM118
            shape = [sizes.get(size, size) for size in real.get_slice(name).get_shape()]
            tensors[name] = (random.integers(-64, 64, shape) / 64).astype(dtype)
    folder.mkdir()
    for n in range(shards):
        name = f"model-{n + 1:05}-of-{shards:05}" if shards > 1 else "model"
        safetensors.save_file(dict([*tensors.items()][n::shards]), folder / f"{name}.safetensors")
    config = {f"{x}_layers": 4 for x in ("encoder", "decoder")} | {"model_type": "whisper"}
    config |= {f"{x}_attention_heads": 2 for x in ("encoder", "decoder")}
    files = {
        "config": config,
        "generation_config": {"alignment_heads": [[3, 1]], "suppress_tokens": [2, 5]},
        "vocab": {token: id for id, token in enumerate(TEXT_TOKENS)},
        "added_tokens": {token: id for id, token in enumerate(special, len(TEXT_TOKENS))},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "merges.txt").write_text("")
    return folder


def converted(folder):
    return catalogue.manifest_of(f"whisper:{folder}").folder


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    made = checkpoint(tmp_path / "model")
    monkeypatch.setenv("VOXLOOM_HOME", str(tmp_path / "home"))
    return made


@pytest.mark.parametrize(("dtype", "shards"), [(np.float16, 1), (ml_dtypes.bfloat16, 3)])
def test_shards_and_narrow_floats_give_the_same_model(folder, dtype, shards):
    both = converted(folder), converted(checkpoint(folder.parent / "other", dtype, shards))
    assert both[0] != both[1]
    assert len({(each / "model.bin").read_bytes() for each in both}) == 1


def pickled(folder, tensors):
    """Write tensors as `torch.save` does. Its pickle is spelled out, in protocol 0."""
    (folder / "model.safetensors").unlink(missing_ok=True)
    with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as archive:
        text = "ccollections\nOrderedDict\n(tR("
        for key, (name, tensor) in enumerate(tensors.items()):
            archive.writestr(f"archive/data/{key}", b"skip" + tensor.T.tobytes())
            steps = np.cumprod([1, *tensor.shape[:-1]])
            sizes = "".join(
                f"({''.join(f'I{x}' + chr(10) for x in y)}t" for y in (tensor.shape, steps)
            )
            storage = f"(Vstorage\nctorch\nFloatStorage\nV{key}\nVcpu\nI{tensor.size}\ntQ"
            text += f"V{name}\nctorch._utils\n_rebuild_tensor_v2\n({storage}I1\n{sizes}I00\ntR"
        archive.writestr("archive/data.pkl", text + "u.")


def test_pickled_weights_give_the_same_model_and_can_name_no_code(folder):
    expected = (converted(folder) / "model.bin").read_bytes()
    pickled(folder, safetensors.load_file(folder / "model.safetensors"))
    assert (converted(folder) / "model.bin").read_bytes() == expected
    with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(print))
    with pytest.raises(ModelError, match=r"it holds a builtins\.print, which is no tensor"):
        converted(folder)


def test_a_checkpoints_heads_are_kept_unless_it_lacks_them(folder):
    config = json.loads((converted(folder) / "config.json").read_text())
    assert (config["alignment_heads"], config["suppress_ids"]) == ([[3, 1]], [2, 5])
    assert config["lang_ids"] == [11, 12]
    edit(folder / "generation_config.json", alignment_heads=[[3, 1], [20, 1]])
    config = json.loads((converted(folder) / "config.json").read_text())
    assert config["alignment_heads"] == [[2, 0], [2, 1], [3, 0], [3, 1]]


def test_it_is_converted_once_and_again_if_the_cache_is_damaged(folder, capsys):
    with ThreadPoolExecutor(3) as pool:
        [cached] = {*pool.map(converted, [folder] * 3)}
    assert capsys.readouterr().err.count("converting") == 1
    sound = (cached / "model.bin").read_bytes()
    (cached / "model.bin").write_bytes(sound[::-1])
    assert (converted(folder) / "model.bin").read_bytes() == sound


def test_a_converted_folder_is_used_where_it_lies_and_needs_no_prefix(folder):
    copy = shutil.copytree(converted(folder), folder.parent / "copy")
    assert converted(copy) == copy
    assert catalogue.prefix_of(copy) == catalogue.prefix_of(folder) == "whisper:"
    (copy / "model.bin").write_bytes(b"")
    read = catalogue.manifest_of(f"whisper:{copy}")
    with pytest.raises(ModelError, match="copy: cannot run it as Whisper"):
        read.recipes[16000].decoder.load(read.locate, 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda x: (x / "model.safetensors").write_bytes(b"\1" * 99),
            "cannot read model.safetensors",
        ),
        (lambda x: (x / "model.safetensors").rename(x / "pytorch_model.bin"), "not a zip"),
        (lambda x: (x / "model.safetensors").unlink(), "no model.safetensors, "),
        (lambda x: (x / "vocab.json").unlink(), "it has no tokenizer.json"),
        (lambda x: (x / "vocab.json").write_text("["), "cannot read its tokeniser"),
        (lambda x: edit(x / "vocab.json", z=9), "its tokeniser is not Whisper's"),
        (lambda x: edit(x / "config.json", model_type="bert"), "model_type .* is 'bert'"),
        (lambda x: edit(x / "config.json", decoder_layers=5), "lack decoder.layers.4"),
        (lambda x: edit(x / "config.json", encoder_layers=3), "more encoder layers"),
    ],
)
def test_what_cannot_be_converted_is_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(ModelError, match=f"{folder}: .*{message}"):
        converted(folder)


def test_a_mistyped_size_gets_a_suggestion():
    with pytest.raises(ManifestError, match="did you mean 'base'"):
        catalogue.manifest_of("whisper:bsae")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"language": "deu"}, "did you mean 'de'"),
        ({"language": "Klingon"}, "give 'auto', or one of the codes af, am, .* zh"),
        ({"beam": 6}, "cannot raise beam above 5"),
        ({"device": "cuda"}, "the same for all streams"),
        ({"folder": "/"}, "the same for all streams"),
    ],
)
def test_a_streams_settings_are_checked(keys, message):
    read = whisper.manifest()
    settings, layout = read.recipes[16000].decoder, Layout(16000, 1, 0, read.locate)
    assert settings.changed({"language": "pt_BR", "beam": 5}, layout).beam == 5
    with pytest.raises(ValueError, match=message):
        settings.changed(keys, layout)


def test_a_language_given_when_loading_reaches_the_decoder(folder):
    read = catalogue.manifest_of(f"whisper:{folder}", {"language": "de-DE"})
    assert read.recipes[16000].decoder.language == "de-DE"
    assert read.language == "de"
