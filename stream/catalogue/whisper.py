"""A Whisper model as a manifest: one of OpenAI's sizes, a repository or a folder."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from voxloom.engine import ModelError, folders, storage
from voxloom.stream import checksums, validation
from voxloom.stream.errors import ManifestError
from voxloom.stream.stages import hugging_face, manifest, names, weights
from voxloom.stream.utterances import whisper_network

PREFIX = "whisper:"

_SMALLER = "tiny", "base", "small", "medium"
_SIZES = {  # by the names that OpenAI's own package gives them
    **{size: size for each in _SMALLER for size in (each, f"{each}.en")},
    **{size: size for size in ("large-v2", "large-v3", "large-v3-turbo")},
    **{"large-v1": "large", "large": "large-v3", "turbo": "large-v3-turbo"},
}
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_WEIGHTS = [  # from the most to the least preferred
    re.compile(rf"{stem}{shard}\.{suffix}")
    for stem, suffix in [("model", "safetensors"), ("pytorch_model", "bin")]
    for shard in ["", r"-\d+-of-\d+"]
]
_CONVERTED = "model.bin", "config.json", "tokenizer.json", "vocabulary.json"
_SLOW_TOKENIZER = "vocab.json", "merges.txt", "added_tokens.json"


def is_model(path: Path) -> bool:
    """Say whether a path with no `whisper:` before it is meant as such a model."""
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        config = json.loads((path / "config.json").read_bytes())
        return bool(config.get("model_type") == "whisper" or "lang_ids" in config)
    return False


def found(text: str, folder: Path) -> Path | str | None:
    """Give a folder or a repository. A size always means OpenAI's, so write ./base for a folder."""
    if text in _SIZES:
        return f"openai/whisper-{_SIZES[text]}"
    if names.is_path(text, folder):
        return folder / storage.expanded(text)
    is_local = names.is_path(text.split("/")[0], folder)
    return text if _REPOSITORY.fullmatch(text) and not is_local else None


def manifest_of(
    text: str, settings: Mapping[str, object] | None, folder: Path
) -> manifest.Manifest:
    if (place := found(text, folder)) is None:
        raise ManifestError(_missing(text, folder))
    whisper_network.import_runtime()  # A missing extra is told of before a long download.
    try:
        root = _runnable(place)
    except ValueError as error:
        raise ModelError(f"{place}: {error}") from None
    decoder = {"type": "whisper"}
    if not (root / "vocabulary.json").exists():
        decoder["vocabulary"] = "vocabulary.txt"
    name = PREFIX + (place.resolve().name if isinstance(place, Path) else text)
    # A plain `language` would only describe the model, as in any manifest.
    own = {("decoder." * (key == "language") + key): x for key, x in (settings or {}).items()}
    code = whisper_network.language_code(str(own.get("decoder.language", "auto")))
    if code and re.fullmatch("[a-z]{2,3}", code):  # A server tells its clients of it.
        own["language"] = whisper_network.language_tag(code)
    return manifest.parse({"decoder": decoder}, root, PREFIX + text, name, own)


def _missing(text: str, folder: Path) -> str:
    if "/" in text:
        return f"{folder / storage.expanded(text)}: there is no such folder"
    fix = validation.suggestion(text, _SIZES)
    return f"{PREFIX}{text} names no size of Whisper, no folder and no OWNER/NAME: {fix}"


def _runnable(place: Path | str) -> Path:
    """Give a folder that CTranslate2 can load, once it is fetched and converted."""

    def needed(listed: hugging_face.Names) -> hugging_face.Names:
        return list(map(PurePosixPath, _needed([*map(str, listed)])))

    def is_whole(listed: hugging_face.Names) -> bool:
        return bool(needed(listed))

    if isinstance(place, str):
        top, listed = hugging_face.fetch(place, needed, is_whole)
        files = {name: top / name for name in _needed([*map(str, listed)])}
    elif place.is_dir():
        top = place
        files = {name: top / name for name in _needed([x.name for x in top.iterdir()])}
    else:
        raise ValueError(f"it is a file: give a model's folder, or a size such as {PREFIX}base")
    return top if "model.bin" in files else _converted(files, str(place))


def _needed(listed: Collection[str]) -> list[str]:
    """Choose among a model's files. Raises ValueError if they cannot be used."""
    shards = next(filter(None, (sorted(filter(x.fullmatch, listed)) for x in _WEIGHTS)), None)
    if "model.bin" in listed:
        vocabulary = "vocabulary.txt" if "vocabulary.json" not in listed else "vocabulary.json"
        chosen = [*_CONVERTED[:3], vocabulary]
    elif shards:
        is_slow = "tokenizer.json" not in listed and "vocab.json" in listed
        chosen = [*shards, "config.json", *(_SLOW_TOKENIZER if is_slow else ["tokenizer.json"])]
        chosen += {"generation_config.json"} & {*listed}
    elif "adapter_config.json" in listed:
        raise ValueError("it holds only an adapter: merge that into its model, and give the result")
    else:
        raise ValueError(
            "not a Whisper model of Transformers' or CTranslate2's: "
            "it has no model.safetensors, pytorch_model.bin or model.bin"
        )
    if lacking := [name for name in chosen if name not in listed]:
        raise ValueError(f"it has no {lacking[0]}: copy that from the model that it was made from")
    return chosen


def _converted(files: Mapping[str, Path], source: str) -> Path:
    """The cached files are checked against their digests, and are made again if they differ."""
    import filelock  # These are slow to import.

    from voxloom.stream.catalogue import whisper_conversion

    key = whisper_conversion.VERSION, [(x, checksums.digest(files[x])) for x in sorted(files)]
    name = f"whisper-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}"
    top = folders.folder("weights") / name

    def digests(folder: Path) -> bytes:
        return json.dumps([checksums.digest(folder / name) for name in _CONVERTED]).encode()

    def is_sound() -> bool:
        with suppress(OSError):
            return (top / "digests.json").read_bytes() == digests(top)
        return False

    if is_sound():
        return top
    with weights.caching(f"the converted {source}"):
        top.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(top.with_suffix(".lock")), folders.scratch(top.parent) as drafts:
            if not is_sound():  # The process that we waited for has made it.
                weights.announce(f"converting {source}, once")
                whisper_conversion.convert(files, drafts)
                top.mkdir(exist_ok=True)
                for name in _CONVERTED:
                    (drafts / name).replace(top / name)
                with folders.writing(top / "digests.json", top.parent) as file:
                    file.write(digests(top))
    return top
