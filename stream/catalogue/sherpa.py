"""A streaming model as sherpa-onnx publishes it, as a manifest: a folder, archive or repository."""

import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from voxloom.engine import ModelError, storage
from voxloom.stream.catalogue import locales, sherpa_files, sherpa_types
from voxloom.stream.catalogue.sherpa_files import TOKENS, Choice, Name
from voxloom.stream.decoders.tokens import read_labels
from voxloom.stream.errors import ManifestError
from voxloom.stream.stages import archives, hugging_face, manifest, names

PREFIX = "sherpa:"

_SUFFIXES = *archives.TAR_SUFFIXES, ".zip"
_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.onnx))?", re.ASCII)
_DEPTH = 3  # of the folders that are searched, as in NAME/data/lang_bpe_500
_RELEASES = "https://github.com/k2-fsa/sherpa-onnx/releases"


class _Place(NamedTuple):
    top: Path | str  # a folder or an archive, or else a repository
    named: Name | None = None  # the network in it that was asked for


def is_model(path: Path) -> bool:
    """Say whether a path with no `sherpa:` before it is meant as such a model."""
    if path.is_dir():
        found = _listing(path)
    elif path.suffix.lower() == ".zip":
        found = list(map(Name, archives.zipped_names(path)))
    else:
        return path.is_file() and path.name.lower().endswith(archives.TAR_SUFFIXES)
    return any(x.suffix == ".onnx" for x in found) and all(x.name != "final.mdl" for x in found)


def found(text: str, folder: Path) -> _Place | None:
    """What is on the disk comes before a repository of the same name."""
    for own in text, *(text + suffix for suffix in _SUFFIXES if text):
        if names.is_path(own, folder):
            path = folder / storage.expanded(own)
            is_network = path.suffix == ".onnx" and not path.is_dir()
            return _Place(path.parent, Name(path.name)) if is_network else _Place(path)
    path = folder / storage.expanded(text)
    for top in path.parents if path.suffix == ".onnx" else ():
        for own in str(top), *(f"{top}{suffix}" for suffix in _SUFFIXES):
            if own.lower().endswith(_SUFFIXES) and names.is_path(own):
                return _Place(Path(own), Name(path.relative_to(top)))
    match = _REPOSITORY.fullmatch(text)
    is_local = names.is_path(text.split("/")[0], folder)
    if not match or match[1].endswith((".onnx", *_SUFFIXES)) or is_local:
        return None
    return _Place(match[1], Name(match[2]) if match[2] else None)


def manifest_of(
    text: str, settings: Mapping[str, object] | None, folder: Path
) -> manifest.Manifest:
    if (place := found(text, folder)) is None:
        raise ManifestError(_missing(text, folder))
    source, language = str(place.top), (settings or {}).get("language")
    try:
        root, choice = _chosen(place)
        paths = [root / name for name in choice.networks]
        sherpa_types.check_type(paths[0])
        if choice.tokens is None or choice.lack:
            raise ValueError(choice.lack)
        table = sherpa_types.tables(paths, read_labels(root / choice.tokens), language)
    except (ManifestError, ModelError):
        raise
    except ValueError as error:
        raise ManifestError(f"{source}: {error}") from None
    for network, name in zip(table["network"], choice.networks, strict=True):
        network["path"] = f"./{name}"
    table["decoder"].setdefault("labels", f"./{choice.tokens}")
    published = Path(place.top).resolve().name if isinstance(place.top, Path) else place.top
    published = next((published[: -len(x)] for x in _SUFFIXES if published.endswith(x)), published)
    if language := locales.named_language([*choice.networks[0].parts, *published.split("/")]):
        table["language"] = language
    return manifest.parse(table, root, source, PREFIX + published, settings)


def _chosen(place: _Place) -> tuple[Path, Choice]:
    """Give the folder that has the files, once they are fetched or unpacked, and their names."""
    top, named = place

    def choose(listed: list[Name]) -> Choice:
        # An archive's own folder may be left out of the name.
        inner = [name for name in listed if Name(*name.parts[1:]) == named not in listed]
        return sherpa_files.choose(listed, inner[0] if len(inner) == 1 else named, f"{PREFIX}{top}")

    def is_whole(listed: list[Name]) -> bool:
        return not choose(listed).lack

    if isinstance(top, str):
        root, listed = hugging_face.fetch(
            top, lambda listed: choose(listed).files(listed), is_whole
        )
    elif top.is_dir():
        root, listed = top, _listing(top)
        if all(name.name != TOKENS for name in listed):  # as when this is icefall's exp/
            near = *top.glob(f"../{TOKENS}"), *top.glob(f"../data/*/{TOKENS}")
            listed += (Name(path.relative_to(top)) for path in near)
    else:
        unpack = archives.unzipped if zipfile.is_zipfile(top) else archives.untarred_files
        root, members = unpack(top, lambda parts: sherpa_files.is_used(Name(*parts)))
        listed = [Name(*parts) for parts in members]
    return root, choose(listed)


def _listing(top: Path) -> list[Name]:
    listed = list[Name]()
    for folder, inner, files in os.walk(top, followlinks=True):
        own = Name(Path(folder).relative_to(top))
        inner[:] = (x for x in inner if len(own.parts) < _DEPTH and not x.startswith("."))
        listed += (own / name for name in files)
    return listed


def _missing(text: str, folder: Path) -> str:
    if not text:
        return f"give a model's folder, its archive or its OWNER/NAME, as in {PREFIX}path/to/model"
    told = f"{folder / storage.expanded(text)}: there is no such folder, archive or file"
    if re.fullmatch(r"sherpa-onnx-[\w.-]+", text) and not text.endswith(_SUFFIXES):
        release = "kws-models" if "-kws-" in text else "asr-models"
        return (
            f"{told}. To fetch it from Hugging Face, name its owner: {PREFIX}csukuangfj/{text}. "
            f"Or download {_RELEASES}/download/{release}/{text}.tar.bz2 to this folder"
        )
    return f"{told}: download a model from {_RELEASES}/tag/asr-models, or give {PREFIX}OWNER/NAME"
