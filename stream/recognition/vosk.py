"""A Vosk model's folder or zip file, as a manifest."""

import math
import mmap
import os
import shutil
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from voxloom.engine import ModelError, storage
from voxloom.engine.errors import blame
from voxloom.stream.build import manifest, weights
from voxloom.stream.errors import ManifestError, warn
from voxloom.stream.frontends import FRONT_ENDS
from voxloom.stream.recognition import locales, texts
from voxloom.stream.recognition.settings import ENDPOINTS, MAX_ACTIVE

PREFIX = "vosk:"
MAX_UNPACKED = 1 << 35  # bytes

# Where the new layout keeps each file. The old one has them side by side.
_FOLDERS = {
    "final.mdl": "am/",
    "global_cmvn.stats": "am/",
    **dict.fromkeys(["model.conf", "mfcc.conf", "fbank.conf", "pitch.conf"], "conf/"),
    **dict.fromkeys(["HCLG.fst", "HCLr.fst", "Gr.fst", "disambig_tid.int", "words.txt"], "graph/"),
    "word_boundary.int": "graph/phones/",
}
_UNUSED = "rescore", "rnnlm"
_OLD_OPTIONS = {  # what Vosk assumes with no model.conf
    "max_active": 7000,
    "beam": 13.0,
    "acoustic_scale": 1.0,
    "frame_subsampling_factor": 3,
    "endpoint.silence_phones": "1:2:3:4:5:6:7:8:9:10",
}
_RULE = {
    "must_contain_nonsilence": "speech",
    "min_trailing_silence": "silence",
    "max_relative_cost": "cost",
    "min_utterance_length": "length",
}
# Options that change no best path: those of lattices, of compiling and of resampling.
_IDLE = (
    *("lattice_beam", "prune_", "determinize", "hash_ratio", "delta", "max_mem", "minimize"),
    *("phone_determinize", "word_determinize", "debug_", "optimization."),
    *("computation.", "print_args", "verbose", "allow_", "max_feature_vectors"),
)


def is_model(path: Path) -> bool:
    """Whether a path with no `vosk:` before it is plainly meant as one."""
    return _root(path) is not None or (path.suffix.lower() == ".zip" and path.is_file())


def manifest_of(
    text: str, settings: Mapping[str, object] | None, folder: Path
) -> manifest.Manifest:
    path = _found(text, folder)
    top = path if path.is_dir() else _unpacked(path)
    if (root := _root(top)) is None:
        raise ManifestError(f"{path}: not a Vosk model: it has neither am/final.mdl nor final.mdl")
    if unused := [f"{name}/" for name in _UNUSED if (root / name).is_dir()]:
        warn(f"{path}: {' and '.join(unused)} will not be used, so Vosk may be more accurate")
    name = PREFIX + path.resolve().name.removesuffix(".zip")
    table = _table(root, path)
    if language := locales.language_of(
        [root.name, path.name, path.resolve().name], root / "README"
    ):
        table["language"] = language
    return manifest.parse(table, root, str(path), name, settings)


def _found(text: str, folder: Path) -> Path:
    """A bare name may also be that of a model that Vosk has downloaded."""
    if not text:
        raise ManifestError(f"give a model's folder or zip file, as in {PREFIX}path/to/model")
    places = [folder / storage.expanded(text), folder / storage.expanded(f"{text}.zip")]
    if text == Path(text).name:
        homes = os.environ.get("VOSK_MODEL_PATH"), "/usr/share/vosk", "~/.cache/vosk"
        places += (storage.expanded(home) / text for home in homes if home)
    for path in places:
        if path.exists():
            return path
    raise ManifestError(
        f"{places[0]}: there is no such folder or zip file: "
        "download a model from https://alphacephei.com/vosk/models"
    )


def _root(path: Path) -> Path | None:
    """Unpacking often leaves the model one folder down."""
    for depth in "", "*/":
        for name in "am/final.mdl", "final.mdl":
            if len(found := list(path.glob(depth + name)) if path.is_dir() else []) == 1:
                root = found[0].parents[name.count("/")]
                if not depth or any(root.glob("**/*.fst")):
                    return root
    return None


def _unpacked(path: Path) -> Path:
    """In the cache. Parts that are not used stay as empty folders."""
    try:
        top = storage.home() / "unpacked" / f"zip-{weights.digest(path)[:32]}"
        if top.is_dir():
            return top
        partial = top.with_suffix(f".{os.urandom(8).hex()}.part")
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(each.file_size for each in archive.infolist()) > MAX_UNPACKED:
                    raise OSError(f"it holds more than {MAX_UNPACKED >> 30} GiB")
                partial.mkdir(parents=True)
                for each in archive.infolist():
                    each.filename = each.filename.replace("\\", "/")  # as PowerShell writes them
                    parts = Path(each.filename).parts
                    if unused := [n for n, part in enumerate(parts[:2]) if part in _UNUSED]:
                        each = zipfile.ZipInfo("/".join([*parts[: unused[0] + 1], ""]))
                    elif not ("ivector" in parts or (parts and parts[-1] in (*_FOLDERS, "README"))):
                        continue
                    archive.extract(each, partial)  # which keeps a name from leaving the folder
            partial.rename(top)
        except OSError:
            if not top.is_dir():  # or another process was first
                raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise ManifestError(f"{path}: cannot unpack it: {error}") from None
    return top


def _table(root: Path, source: Path) -> dict[str, Any]:
    new = (root / "am/final.mdl").exists()
    names = {name: folder * new + name for name, folder in _FOLDERS.items()}
    has = {name: own for name, own in names.items() if (root / own).is_file()}

    def need(*choices: str) -> str:
        for name in choices:
            if name in has:
                return name
        raise ManifestError(f"{source}: it has no {' or '.join(names[x] for x in choices)}")

    if "pitch.conf" in has:
        raise ManifestError(
            f"{source}: it needs pitch features ({has['pitch.conf']}), which Voxloom lacks"
        )
    features = need("mfcc.conf", "fbank.conf")
    with blame(root / has[features]):
        rate, frontend = _frontend(f"kaldi-{Path(features).stem}", root / has[features])

    model = has[need("final.mdl")]
    network: dict[str, Any] = {"path": model}
    decoder: dict[str, Any] = {"type": "kaldi", "transitions": model}
    with blame(path := root / names["model.conf"]):
        options = texts.options(root / has[need("model.conf")]) if new else dict(_OLD_OPTIONS)
        network["subsampling"] = options.pop("frame_subsampling_factor", 1)
        network["context"] = [options.pop("extra_left_context_initial", 0), 0]
        decoder |= _search(options)
        chunk = options.pop("frames_per_chunk", 24)  # Vosk makes an i-vector for each
        _warn_of(options, path)
    with blame(root / model):
        if _has_priors(root / model):
            network["counts"] = model

    decoder["graph"] = has[graph := need("HCLG.fst", "HCLr.fst")]
    if graph == "HCLr.fst":
        decoder["grammar"], decoder["disambiguation"] = (
            has[need("Gr.fst")],
            has[need("disambig_tid.int")],
        )
    others = {
        "words": "words.txt",
        "word_boundaries": "word_boundary.int",
        "online_cmvn": "global_cmvn.stats",
    }
    decoder |= {key: has[name] for key, name in others.items() if name in has}
    if (root / "ivector/final.ie").exists():
        decoder["ivector"] = {"folder": "ivector", "period": chunk}
    return {"rates": rate, "frontend": frontend, "network": network, "decoder": decoder}


def _frontend(kind: str, path: Path) -> tuple[object, dict[str, Any]]:
    options = texts.options(path)
    rate = options.pop("sample_frequency", 16000)
    table = {"type": kind, "dither": 1.0}
    table |= {key: options.pop(key) for key in FRONT_ENDS[kind].__struct_fields__ if key in options}
    _warn_of(options, path)
    return rate, table


def _search(options: dict[str, Any]) -> dict[str, Any]:
    """Takes what it knows out of the options."""
    keys = "beam", "beam_delta", "max_active", "min_active", "acoustic_scale"
    table = {"max_active": math.inf} | {key: options.pop(key) for key in keys if key in options}
    if isinstance(table["max_active"], int | float):
        table["max_active"] = min(table["max_active"], MAX_ACTIVE)
    if silence := options.pop("endpoint.silence_phones", None):
        table["silence_phones"] = texts.integers(str(silence), ":")
    rules = [msgspec.structs.asdict(rule) for rule in ENDPOINTS]
    for number, rule in enumerate(rules, 1):
        for theirs, ours in _RULE.items():
            rule[ours] = options.pop(f"endpoint.rule{number}.{theirs}", rule[ours])
    return table | {"endpoints": rules}


def _warn_of(options: Mapping[str, object], path: Path) -> None:
    if names := [f"--{x.replace('_', '-')}"[:60] for x in options if not x.startswith(_IDLE)]:
        warn(f"{path}: these options are not used: {', '.join(map(ascii, names[:20]))}")


def _has_priors(path: Path) -> bool:
    """They end the file. A chain model's list is empty."""
    if not path.stat().st_size:
        raise ModelError("the file is empty")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        at = data.rfind(b"<Priors> ")
        rest = data[at + 9 : at + 64].replace(b" ", b"") if at >= 0 else b"[]"
    return not rest.startswith((b"[]", b"FV\x04\0\0\0\0", b"DV\x04\0\0\0\0"))
