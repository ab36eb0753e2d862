"""From a model's name, path or manifest to its stages."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from voxloom.engine import ModelError
from voxloom.engine.storage import expanded
from voxloom.stream import catalogue, validation
from voxloom.stream.errors import ManifestError
from voxloom.stream.stages import bundles, manifest, names
from voxloom.stream.stages.manifest import Manifest
from voxloom.stream.stages.stage import MAX_STAGES, Stage, When, linked, routed

Table = Mapping[str, object]
Loaded = tuple[str, tuple[Stage, ...]]  # a pipeline's name and its stages


class _StageTable(msgspec.Struct, forbid_unknown_fields=True):
    """A `[[stage]]`."""

    model: str
    name: Annotated[str, msgspec.Meta(pattern=r"^[^\x00-\x1f]{1,64}$")] | None = None
    when: When = "always"
    pre_roll_ms: Annotated[float, msgspec.Meta(ge=0, le=10_000)] | None = None
    settings: dict[str, Any] = {}


class _StageList(msgspec.Struct, forbid_unknown_fields=True):
    """A manifest of version 2."""

    version: Literal[2]
    stage: Annotated[list[_StageTable], msgspec.Meta(min_length=1, max_length=MAX_STAGES)]
    name: str | None = None
    description: str = ""
    licence: str = ""


def load(model: str | os.PathLike[str], settings: Table) -> Loaded:
    text, path = os.fspath(model), Path(model)
    if "+" in text and len(models := names.split(text, "+", _exists)) > 1:
        if not all(models):
            raise ManifestError(f"{text!r}: a stage is missing beside a '+'")
        return parse(
            {"version": 2, "stage": [{"model": x} for x in models]}, Path(), text, "", settings
        )
    if isinstance(model, str) and (known := catalogue.manifest_of(text, settings)):
        return _single(known)
    if prefix := catalogue.prefix_of(path):
        return _single(catalogue.published(prefix + text, settings))
    if not bundles.is_pipeline(_existing(text, path)):
        return parse(manifest.table_in(path), path.parent, text, path.stem, settings)
    if not bundles.is_list(path):
        return _single(bundles.read(path, settings))
    bundle = bundles.opened(path, path.read_bytes())

    def read(key: str, own: Table) -> Manifest:
        return bundles.read(path, own, bundle.files.get(key, b""))

    return _several(bundle.pipeline or {}, text, path.stem, settings, read)


def parse(table: Table, folder: Path, source: str, name: str, settings: Table) -> Loaded:
    """Make the stages of a manifest's content. Paths in it start from `folder`."""
    if "stage" not in table and table.get("version") != 2:
        return _single(manifest.parse(table, folder, source, name, settings))

    def read(model: str, own: Table) -> Manifest:
        if known := catalogue.manifest_of(model, own, folder):
            return known
        path = _existing(model, folder / expanded(model))
        if prefix := catalogue.prefix_of(path):
            return catalogue.published(prefix + model, own, folder)
        if bundles.is_pipeline(path):
            return bundles.read(path, own)
        return manifest.read(path, own)

    return _several(table, source, name, settings, read)


def _exists(model: str) -> bool:
    return catalogue.exists(model) if catalogue.has(model) else names.is_path(model)


def _single(source: Manifest) -> Loaded:
    return source.name, (Stage(source.name.partition(":")[0], source),)


def _several(
    table: Table,
    source: str,
    name: str,
    settings: Table,
    read: Callable[[str, Table], Manifest],
) -> Loaded:
    try:
        listed = validation.checked(validation.plain(table), _StageList)
        bare = [read(entry.model, {}) for entry in listed.stage]
        stages = list(map(Stage, _names(listed.stage, bare), bare))
        given = routed(stages, settings)
        for n, entry in enumerate(listed.stage):
            written = {
                f"{stages[n].name}.{key}": value for key, value in _flat(entry.settings).items()
            }
            if own := routed([stages[n]], written)[0] | given[n]:
                stages[n] = replace(stages[n], manifest=read(entry.model, own))
            stages[n] = replace(stages[n], when=entry.when, pre_roll_ms=entry.pre_roll_ms)
    except (ValueError, RecursionError) as error:
        if isinstance(error, ModelError):
            raise
        raise ManifestError(f"{source}: {error}") from None
    return listed.name or name or "+".join(each.name for each in bare), linked(stages, source)


def _names(entries: Sequence[_StageTable], manifests: Sequence[Manifest]) -> list[str]:
    """A stage is named after its model, with a number if that comes again."""
    given, seen = [], Counter[str]()
    for entry, own in zip(entries, manifests, strict=True):
        seen[name := entry.name or own.name.partition(":")[0]] += 1
        given.append(name if entry.name or seen[name] == 1 else f"{name}-{seen[name]}")
    return given


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML makes tables of dotted keys, and this undoes that."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= (
            _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def _existing(text: str, path: Path) -> Path:
    if not path.exists() and text == path.stem:
        fix = validation.suggestion(path.name, catalogue.names())
        raise ManifestError(f"{path.name!r} is neither a file nor in the catalogue: {fix}")
    network = path.suffix.lower() in (".onnx", ".xml", ".vlm", ".tflite")
    if network and path.exists() and not bundles.is_pipeline(path):
        raise ManifestError(f"{path} is a network: give a manifest that names it in [network]")
    return path
