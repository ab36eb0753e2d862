"""A Vosk model's folder or zip file, as a manifest."""

import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from voxloom.engine import ModelError, storage
from voxloom.engine.errors import blame
from voxloom.stream.catalogue import locales, vosk_options
from voxloom.stream.errors import ManifestError, warn
from voxloom.stream.recognition import texts
from voxloom.stream.stages import archives, manifest, names

PREFIX = "vosk:"

# Where the new layout keeps each file. The old one has them side by side.
_FOLDERS = {
    "final.mdl": "am/",
    "global_cmvn.stats": "am/",
    **dict.fromkeys(["model.conf", "mfcc.conf", "fbank.conf", "pitch.conf"], "conf/"),
    **dict.fromkeys(["HCLG.fst", "HCLr.fst", "Gr.fst", "disambig_tid.int", "words.txt"], "graph/"),
    "word_boundary.int": "graph/phones/",
}
_UNUSED = "rescore", "rnnlm"


def is_model(path: Path) -> bool:
    """Say whether a path with no `vosk:` before it can only be meant as a Vosk model."""
    return path.is_dir() or (path.suffix.lower() == ".zip" and path.is_file())


def manifest_of(
    text: str, settings: Mapping[str, object] | None, folder: Path
) -> manifest.Manifest:
    if not text:
        raise ManifestError(f"give a model's folder or zip file, as in {PREFIX}path/to/model")
    if (path := found(text, folder)) is None:
        raise ManifestError(
            f"{folder / storage.expanded(text)}: there is no such folder or zip file: "
            "download a model from https://alphacephei.com/vosk/models"
        )
    top, members = (path, []) if path.is_dir() else archives.unzipped(path, _is_used)
    if (root := _root(top)) is None:
        raise ManifestError(f"{path}: not a Vosk model: it has neither am/final.mdl nor final.mdl")
    packed = {part for member in members for part in member[:2]}
    if unused := [f"{name}/" for name in _UNUSED if name in packed or (root / name).is_dir()]:
        warn(f"{path}: {' and '.join(unused)} will not be used, so Vosk may be more accurate")
    table, published = _table(root, path / root.relative_to(top)), path.resolve().name
    if language := locales.language_of([root.name, path.name, published], root / "README"):
        table["language"] = language
    return manifest.parse(table, root, str(path), PREFIX + published.removesuffix(".zip"), settings)


def found(text: str, folder: Path) -> Path | None:
    """A bare name may also be that of a model that Vosk has downloaded."""
    places = [(text, folder), (f"{text}.zip", folder)]
    if text == Path(text).name:
        homes = os.environ.get("VOSK_MODEL_PATH"), "/usr/share/vosk", "~/.cache/vosk"
        places += ((text, storage.expanded(home)) for home in homes if home)
    return next((top / storage.expanded(x) for x, top in places if names.is_path(x, top)), None)


def _is_used(member: archives.Name) -> bool:
    is_known = "ivector" in member[:-1] or Path(*member).name in (*_FOLDERS, "README")
    return is_known and not {*member[:2]} & {*_UNUSED}


def _root(path: Path) -> Path | None:
    """Unpacking often leaves the model one folder down."""
    for depth in "", "*/":
        for name in "am/final.mdl", "final.mdl":
            if len(found := list(path.glob(depth + name)) if path.is_dir() else []) == 1:
                root = found[0].parents[name.count("/")]
                if not depth or any(root.glob("**/*.fst")):
                    return root
    return None


def _table(root: Path, source: Path) -> dict[str, Any]:
    """Messages speak of `source`, which for a zip file is not where its files were unpacked."""
    new = (root / "am/final.mdl").exists()
    layout = {name: folder * new + name for name, folder in _FOLDERS.items()}
    has = {name: own for name, own in layout.items() if (root / own).is_file()}

    def need(*choices: str) -> str:
        for name in choices:
            if name in has:
                return name
        raise ManifestError(f"{source}: it has no {' or '.join(layout[x] for x in choices)}")

    if "pitch.conf" in has:
        raise ManifestError(
            f"{source}: it needs pitch features ({has['pitch.conf']}), which Voxloom lacks"
        )
    features = need("mfcc.conf", "fbank.conf")
    with blame(source / has[features]):
        options = texts.options(root / has[features])
        rate, frontend = vosk_options.frontend(f"kaldi-{Path(features).stem}", options)

    with blame(source / (model := has[need("final.mdl")])):
        has_priors = _has_priors(root / model)
    with blame(source / layout["model.conf"]):
        options = texts.options(root / has[need("model.conf")]) if new else vosk_options.OLD_LAYOUT
        network, decoder, period = vosk_options.decoding(options, is_chain=not has_priors)
    network |= {"path": model} | ({"counts": model} if has_priors else {})
    decoder |= {"type": "kaldi", "transitions": model}

    decoder["graph"] = has[graph := need("HCLG.fst", "HCLr.fst")]
    if graph == "HCLr.fst":
        decoder["grammar"] = has[need("Gr.fst")]
        decoder["disambiguation"] = has[need("disambig_tid.int")]
    if "word_boundary.int" in has or _has_lost(root / layout["word_boundary.int"]):
        decoder["word_boundaries"] = layout["word_boundary.int"]
    else:
        warn(f"{source}: it has no word_boundary.int, so words have rough times, as in Vosk")
    optional = {"words": "words.txt", "online_cmvn": "global_cmvn.stats"}
    decoder |= {key: has[name] for key, name in optional.items() if name in has}
    if (root / "ivector/final.ie").exists():
        decoder["ivector"] = {"folder": "ivector", "period": period}
    return {"rates": rate, "frontend": frontend, "network": network, "decoder": decoder}


def _has_lost(boundaries: Path) -> bool:
    """Some models never had the file. One that had it keeps its text form or its empty folder."""
    folder = boundaries.parent
    return boundaries.with_suffix(".txt").exists() or (
        folder.is_dir() and not any(folder.iterdir())
    )


def _has_priors(path: Path) -> bool:
    """Say whether a `.mdl` file ends with priors. A chain model's list of them is empty."""
    if not path.stat().st_size:
        raise ModelError("the file is empty")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        at = data.rfind(b"<Priors> ")
        rest = data[at + 9 : at + 64].replace(b" ", b"") if at >= 0 else b"[]"
    return not rest.startswith((b"[]", b"FV\x04\0\0\0\0", b"DV\x04\0\0\0\0"))
