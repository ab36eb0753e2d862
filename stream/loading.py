"""From a model's name, path or manifest to its stages."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from voxloom.engine import ModelError
from voxloom.engine.storage import expanded
from voxloom.stream import catalogue, housekeeping, validation
from voxloom.stream.errors import ManifestError
from voxloom.stream.stages import bundles, manifest, names
from voxloom.stream.stages.manifest import Manifest
from voxloom.stream.stages.stage import MAX_STAGES, Stage, When, linked, routed
from voxloom.stream.utterances import function
from voxloom.stream.utterances.base import UtteranceSettings

Table = Mapping[str, object]
Loaded = tuple[str, tuple[Stage, ...]]  # a pipeline's name and its stages
Read = Callable[[str, Table], Manifest]  # gives a model's manifest, with these settings

_DETECTOR = "silero-vad"  # It goes before an utterance stage that has none.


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
    housekeeping.mark_in_use()
    text, path = os.fspath(model), Path(model)
    if "+" in text and len(models := names.split(text, "+", _exists)) > 1:
        if not all(models):
            raise ManifestError(f"{text!r}: a stage is missing beside a '+'")
        return _several(_list_of(models), text, "", settings, _read_named)
    is_named = catalogue.has(text) or text.startswith(function.PREFIX)
    if (isinstance(model, str) and is_named) or catalogue.prefix_of(path):
        return _single(partial(_read_named, text), settings)
    if not bundles.is_pipeline(_existing(text, path)):
        return parse(manifest.table_in(path), path.parent, text, path.stem, settings)
    if not bundles.is_list(path):
        return _single(partial(bundles.read, path), settings)
    bundle = bundles.opened(path, path.read_bytes())

    def read(key: str, own: Table) -> Manifest:
        return bundles.read(path, own, bundle.files.get(key, b""))

    return _several(bundle.pipeline or {}, text, path.stem, settings, read)


def parse(table: Table, folder: Path, source: str, name: str, settings: Table) -> Loaded:
    """Make the stages of a manifest's content. Paths in it start from `folder`."""
    housekeeping.mark_in_use()
    if "stage" not in table and table.get("version") != 2:
        return _single(partial(manifest.parse, table, folder, source, name), settings)
    return _several(table, source, name, settings, partial(_read, folder=folder))


def anchored(text: str, folder: Path) -> str:
    """Rewrite a model's text so that the paths in it start from `folder`."""

    def rewritten(model: str) -> str:
        if catalogue.has(model):
            return catalogue.anchored(model, folder)
        if model.startswith(function.PREFIX):
            place, _, name = model.removeprefix(function.PREFIX).rpartition(":")
            is_file = place.endswith(".py")
            return f"{function.PREFIX}{folder / expanded(place)}:{name}" if is_file else model
        return names.anchored(model, folder)

    return "+".join(map(rewritten, names.split(text, "+", lambda x: _exists(rewritten(x)))))


def of_function(called: function.UtteranceFunction, name: str, settings: Table) -> Manifest:
    """Make the manifest of an utterance stage that is a user's function."""
    own = {key.removeprefix("decoder."): value for key, value in settings.items()}
    try:
        rate = validation.checked(own.pop("rates", 16000), manifest.Rate, "rates")
        decoder = validation.checked(own | {"function": called}, function.Function)
    except ValueError as error:
        raise ManifestError(f"{name}: {error}") from None
    recipes = {rate: manifest.utterance_recipe(rate, decoder)}
    return Manifest(name, name, Path(), "", "", None, {}, recipes, {}, settings)


def _read(model: str, settings: Table, folder: Path) -> Manifest:
    if known := catalogue.manifest_of(model, settings, folder):
        return known
    if model.startswith(function.PREFIX):
        raise ManifestError(f"{model}: a manifest cannot run Python: join it on with '+'")
    path = _existing(model, folder / expanded(model))
    if prefix := catalogue.prefix_of(path):
        return catalogue.published(prefix + model, settings, folder)
    if bundles.is_pipeline(path):
        return bundles.read(path, settings)
    return manifest.read(path, settings)


def _read_named(model: str, settings: Table) -> Manifest:
    """Read a model that the user has named, and not a file. Only such a one may be code."""
    if model.startswith(function.PREFIX):
        return of_function(function.imported(model), model.rpartition(":")[2], settings)
    return _read(model, settings, Path())


def _exists(model: str) -> bool:
    if model.startswith(function.PREFIX):
        place, _, name = model.removeprefix(function.PREFIX).rpartition(":")
        is_module = all(map(str.isidentifier, place.split(".")))
        return name.isidentifier() and (is_module or names.is_path(place))
    return catalogue.exists(model) if catalogue.has(model) else names.is_path(model)


def _list_of(models: Sequence[str]) -> Table:
    return {"version": 2, "stage": [{"model": model} for model in models]}


def _single(read: Callable[[Table], Manifest], settings: Table) -> Loaded:
    """An utterance stage makes a list with its detector, which may own some of the settings."""
    try:
        source = read(settings)
    except ManifestError:
        bare = None
        with suppress(ManifestError):
            bare = read({}) if settings else None
        if not (bare and _hears_utterances(bare)):
            raise
        source = bare
    if _hears_utterances(source):
        return _several(_list_of([""]), source.source, "", settings, lambda _, own: read(own))
    return source.name, (Stage(source.name.partition(":")[0], source),)


def _hears_utterances(source: Manifest) -> bool:
    return any(isinstance(x.decoder, UtteranceSettings) for x in source.recipes.values())


def _several(table: Table, source: str, name: str, settings: Table, read: Read) -> Loaded:
    try:
        listed = validation.checked(validation.plain(table), _StageList)
        bare = [read(entry.model, {}) for entry in listed.stage]
        name = listed.name or name or "+".join(each.name for each in bare)
        entries, reads = listed.stage, [read] * len(bare)
        if (n := _lacks_detector(entries, bare)) is not None:
            entries.insert(n, _StageTable(_DETECTOR))
            reads.insert(n, _read_named)
            bare.insert(n, _read_named(_DETECTOR, {}))
        stages = list(map(Stage, _names(entries, bare), bare))
        given = routed(stages, settings)
        for n, entry in enumerate(entries):
            written = {
                f"{stages[n].name}.{key}": value for key, value in _flat(entry.settings).items()
            }
            if own := routed([stages[n]], written)[0] | given[n]:
                stages[n] = replace(stages[n], manifest=reads[n](entry.model, own))
            stages[n] = replace(stages[n], when=entry.when, pre_roll_ms=entry.pre_roll_ms)
    except (ValueError, RecursionError) as error:
        if isinstance(error, ModelError):
            raise
        raise ManifestError(f"{source}: {error}") from None
    return name, linked(stages, source)


def _lacks_detector(entries: Sequence[_StageTable], manifests: Sequence[Manifest]) -> int | None:
    """Find an utterance stage that no stage before it finds speech for."""
    for number, (entry, own) in enumerate(zip(entries, manifests, strict=True)):
        if Stage("", own, entry.when).finds_speech:
            return None
        if _hears_utterances(own):
            return number
    return None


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
        if catalogue.has(f"{text}:"):
            example = "base" if text == "whisper" else "FOLDER"
            fix = f"name the model after a colon, as in {text}:{example}"
        raise ManifestError(f"{path.name!r} is neither a file nor in the catalogue: {fix}")
    network = path.suffix.lower() in (".onnx", ".xml", ".vlm", ".tflite")
    if network and path.exists() and not bundles.is_pipeline(path):
        raise ManifestError(f"{path} is a network: give a manifest that names it in [network]")
    return path
