"""Pipelines that carry their own networks: quantised ones, and those kept in a `.vlm` file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from voxloom.engine import Model, ModelError, cache, vlm
from voxloom.stream import validation
from voxloom.stream.decoders.custom import Plugged
from voxloom.stream.errors import ManifestError
from voxloom.stream.stages import manifest, weights
from voxloom.stream.stages.loaded import LoadedStage
from voxloom.stream.stages.manifest import Embedded, Manifest
from voxloom.stream.utterances.function import Function


class _Stored(msgspec.Struct, forbid_unknown_fields=True):
    """A bundle's `pipeline`. The table and the settings are JSON in a string, which keeps `inf`."""

    name: str
    table: str
    settings: str
    networks: dict[str, list[int]]  # for each rate, places in the bundle's models


def is_list(path: Path) -> bool:
    with path.open("rb") as file:
        return b'{"pipeline":{"version":2,' in file.read(64)


def is_pipeline(path: Path) -> bool:
    return path.is_file() and vlm.has_pipeline(path)


def embedding(
    source: Manifest, stages: Sequence[LoadedStage], models: Mapping[int, Sequence[Model]]
) -> Manifest:
    """Give the manifest of these stages, with other networks for each rate."""
    files = {name: path for stage in stages for name, path in stage.files.items()}
    return replace(
        source, compiled=Embedded(models, files, _digest(_bundle(source, models, files)))
    )


def _digest(bundle: vlm.Bundle) -> str:
    """Give the checksum that its file would have. Large models take seconds, so theirs is kept."""
    if not any(cache.is_large(model.graph) for model in bundle.models):
        return vlm.checksum(bundle).hex()
    models = [(model.graph, model.ranges, model.quantization) for model in bundle.models]
    key = "checksum", models, bundle.pipeline, bundle.files, bundle.main
    return cache.kept(key, lambda: vlm.checksum(bundle).hex())


def encode(source: Manifest, stages: Sequence[LoadedStage]) -> bytes:
    if any(isinstance(recipe.decoder, Plugged | Function) for recipe in source.recipes.values()):
        raise ManifestError("a decoder written in Python cannot be saved: add it after loading")
    files = {name: file for stage in stages for name, file in stage.files.items()}
    return vlm.encode(_bundle(source, {stage.rate: stage.networks for stage in stages}, files))


def encode_list(table: dict[str, Any], stages: Mapping[str, bytes]) -> bytes:
    """Encode a manifest of version 2, whose models are `.vlm` files inside this one."""
    return vlm.encode(vlm.Bundle([], table, dict(stages), None))


def opened(path: Path, data: bytes) -> vlm.Bundle:
    try:
        return vlm.decode(data)
    except ValueError as error:
        raise ModelError(f"{path}: {error}") from None


def read(path: Path, settings: Mapping[str, object], data: bytes | None = None) -> Manifest:
    """Read one stage: the file, or `data` from inside it."""
    for key in settings:
        if {"network", "rates", "files"} & {*key.split(".")}:
            raise ManifestError(f"{path}: {key!r} was fixed when the pipeline was compiled")
    data = path.read_bytes() if data is None else data
    bundle = opened(path, data)
    if "stage" in (bundle.pipeline or ()):
        raise ManifestError(f"{path}: it is a list of stages, and cannot be one of them")
    try:
        stored = validation.checked(bundle.pipeline, _Stored, "pipeline")
        table, saved = (dict(json.loads(text)) for text in (stored.table, stored.settings))
        flat = [Model(cache.mapped(x.graph), x.ranges, x.quantization) for x in bundle.models]
        models = {int(rate): [flat[i] for i in own] for rate, own in stored.networks.items()}
    except (ValueError, TypeError, IndexError, RecursionError) as error:
        raise ModelError(f"{path}: {error}") from None
    # The file names no download: all that it needs is inside.
    table.pop("files", None)
    source = manifest.parse(table, path.parent, str(path), stored.name, {**saved, **settings})
    needed = {rate: len(recipe.networks) for rate, recipe in source.recipes.items()}
    if needed != {rate: len(own) for rate, own in models.items()}:
        raise ModelError(f"{path}: its networks are not those that its settings name")
    files = {name: weights.unpacked(content) for name, content in bundle.files.items()}
    return replace(source, compiled=Embedded(models, files, vlm.checksum(bundle, data).hex()))


def _bundle(
    source: Manifest, models: Mapping[int, Sequence[Model]], files: Mapping[str, Path]
) -> vlm.Bundle:
    flat = [model for rate in sorted(models, reverse=True) for model in models[rate]]
    places = {str(rate): [flat.index(model) for model in own] for rate, own in models.items()}
    stored = _Stored(source.name, json.dumps(source.table), json.dumps(source.settings), places)
    contents = {name: path.read_bytes() for name, path in files.items()}
    main = 0 if len(models[max(models)]) == 1 else None
    return vlm.Bundle(flat, msgspec.structs.asdict(stored), contents, main)
