"""DTLN-aec, by Nils L. Westhausen, as a manifest: a folder with its two TFLite networks."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voxloom.engine import Engine, Model, load, storage
from voxloom.stream.errors import ManifestError
from voxloom.stream.stages import manifest, names

PREFIX = "dtln-aec:"

_BLOCK, _HOP = 512, 128
_FIRST, _SECOND = "_1.tflite", "_2.tflite"
_SOURCE = "https://github.com/breizhn/DTLN-aec/tree/main/pretrained_models"


class _Ports(NamedTuple):
    microphone: str
    far_end: str
    output: str


def is_model(path: Path) -> bool:
    """Say whether a path with no `dtln-aec:` before it is meant as this model."""
    return path.is_dir() and any(path.glob(f"dtln_aec_*{_FIRST}"))


def found(text: str, folder: Path) -> Path | None:
    """The text names a folder, either file of a pair, or what both their names begin with."""
    exists = text and (names.is_path(text, folder) or names.is_path(text + _FIRST, folder))
    return folder / storage.expanded(text) if exists else None


def manifest_of(
    text: str, settings: Mapping[str, object] | None, folder: Path
) -> manifest.Manifest:
    if (place := found(text, folder)) is None:
        cause = f"{folder / storage.expanded(text)}: there is no such folder: " if text else ""
        raise ManifestError(
            f"{cause}download dtln_aec_128{_FIRST} and dtln_aec_128{_SECOND} from {_SOURCE}, "
            f"and give their folder, as in {PREFIX}path/to/folder"
        )
    stem = _stem(place)
    first, second = (stem.with_name(stem.name + ending) for ending in (_FIRST, _SECOND))
    for path in first, second:
        if not path.is_file():
            raise ManifestError(f"{path}: it is missing, and DTLN-aec needs both files of a pair")
    masker = _ports(first, load(first), _BLOCK // 2 + 1)
    cleaner = _ports(second, model := load(second), _BLOCK)
    if _is_swapped(model, cleaner):
        cleaner = _Ports(cleaner.far_end, cleaner.microphone, cleaner.output)
    table = {
        "description": "DTLN-aec, by Nils L. Westhausen: echo cancelling",
        "licence": "MIT",
        "rates": [16000],
        "frontend": {"type": "stft", "size": _BLOCK, "hop": _HOP, "window": "rectangular"},
        "network": [
            _network(first, masker, "features", "far_end", "mask"),
            _network(second, cleaner, "samples", "far_end_samples", "samples"),
        ],
        "decoder": {"type": "audio", "window": False},
    }
    return manifest.parse(table, stem.parent, str(place), PREFIX + stem.name, settings)


def _stem(place: Path) -> Path:
    """Give the path of a pair, without its endings. Of several, the smallest is the quickest."""
    if not place.is_dir():
        return Path(re.sub(r"_[12]\.tflite$", "", str(place)))
    stems = {_stem(path) for path in place.glob("[!.]*_[12].tflite") if path.is_file()}
    if not stems:
        raise ManifestError(
            f"{place}: it has no dtln_aec_*{_FIRST}: download a pair from {_SOURCE}"
        )

    def preference(stem: Path) -> tuple[bool, bool, list[int], str]:
        whole = all(Path(f"{stem}{ending}").is_file() for ending in (_FIRST, _SECOND))
        return not whole, "aec" not in stem.name, _numbers(stem.name), stem.name

    return min(stems, key=preference)


def _ports(path: Path, model: Model, size: int) -> _Ports:
    """Keras numbers the microphone's input before the far end's, and converters reorder them."""
    sizes = [[math.prod(shape) for shape in x.values()] for x in (model.inputs, model.outputs)]
    if sizes != [[size, size], [size]]:
        raise ManifestError(
            f"{path}: it is not DTLN-aec's, which takes two inputs of {size} values and gives "
            f"one such output: its inputs are {model.inputs}, and its outputs {model.outputs}"
        )
    return _Ports(*sorted(model.inputs, key=_numbers), *model.outputs)


def _is_swapped(model: Model, ports: _Ports) -> bool:
    """The second network only masks the microphone, so it makes silence of a silent one."""
    sound = np.sin(np.arange(_BLOCK) ** 2, dtype=np.float32)[None]
    frames = {ports.microphone: 0 * sound, ports.far_end: sound}
    swapped = dict(zip(frames, reversed(frames.values()), strict=True))
    engine = Engine(model, backend="reference")
    made = [abs(engine.run(each)[ports.output]).max() for each in (frames, swapped)]
    return bool(made[0] > made[1])


def _network(path: Path, ports: _Ports, near: str, far: str, gives: str) -> dict[str, Any]:
    takes = {ports.microphone: near, ports.far_end: far}
    return {"path": f"./{path.name}", "takes": takes, "gives": gives}


def _numbers(name: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]{1,9}", name)]
