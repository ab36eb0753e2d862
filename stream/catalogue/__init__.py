"""Models known by name: the manifests in this folder."""

from collections.abc import Mapping
from pathlib import Path

from voxloom.engine.storage import expanded
from voxloom.stream import validation
from voxloom.stream.catalogue import dtln_aec, heads, sherpa, vosk, whisper
from voxloom.stream.errors import ManifestError
from voxloom.stream.stages import manifest, weights
from voxloom.stream.stages.names import anchored as anchored_path

__all__ = ["Entry", "entry", "names"]

_FOLDER = Path(__file__).parent
# These have no manifests. Vosk is last, since it takes any folder for its own.
_PUBLISHED = {"dtln-aec": dtln_aec, "whisper": whisper, "sherpa": sherpa, "vosk": vosk}


class Entry:
    def __init__(self, path: Path, read: manifest.Manifest | None = None) -> None:
        read = read or manifest.read(path)
        self.path, self.name = path, read.name
        self.description, self.licence = read.description, read.licence
        self.rates = tuple(read.recipes)
        self._files = read.files

    @property
    def cached(self) -> bool:
        """Whether all its files are in the cache, and sound."""
        return all(weights.is_cached(*file) for file in self._files.items())

    def fetch(self) -> list[Path]:
        """Fetch what the cache lacks, and return where the files are."""
        return [weights.fetch(*file, self._files) for file in self._files.items()]


def names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def entry(name: str) -> Entry:
    if name.partition(":")[0] not in names():
        raise ManifestError(
            f"the catalogue has no {name!r}: {validation.suggestion(name, names())}"
        )
    return Entry(_path(name), manifest_of(name))


def has(text: str) -> bool:
    """Say whether a model's text is the catalogue's: "name", "name:arguments" or "vosk:path"."""
    name, colon, _ = text.partition(":")
    return name in names() or (name in _PUBLISHED and bool(colon))


def prefix_of(path: Path) -> str | None:
    """Give the prefix that a published model's folder or archive may go without."""
    return next((kind.PREFIX for kind in _PUBLISHED.values() if kind.is_model(path)), None)


def exists(text: str) -> bool:
    """Say whether all that a text of the catalogue's names is there."""
    name, colon, listed = text.partition(":")
    if name in _PUBLISHED:
        return _PUBLISHED[name].found(listed, Path()) is not None
    return not colon or heads.exist(manifest.read(_path(text)), listed)


def anchored(text: str, folder: Path) -> str:
    """Rewrite a text of the catalogue's so that its paths start from `folder`."""
    name, _, listed = text.partition(":")
    if not listed:
        return text
    if name not in _PUBLISHED:
        return f"{name}:{heads.anchored(manifest.read(_path(text)), listed, folder)}"
    found, path = _PUBLISHED[name].found, str(folder / expanded(listed))
    if (place := found(listed, folder)) is None:
        return f"{name}:{anchored_path(listed, folder)}"
    return f"{name}:{path}" if place == found(path, folder) else text  # or else it is a name


def manifest_of(
    text: str, settings: Mapping[str, object] | None = None, folder: Path = Path()
) -> manifest.Manifest | None:
    """Give the manifest that a model's text stands for, or None if it is not the catalogue's.

    Paths among its arguments start from `folder`.
    """
    if not has(text):
        return None
    name, colon, listed = text.partition(":")
    if name in _PUBLISHED:
        return published(text, settings, folder)
    if colon:
        return heads.chosen(manifest.read(_path(text)), listed, settings, folder)
    return manifest.read(_path(text), settings)


def published(
    text: str, settings: Mapping[str, object] | None, folder: Path = Path()
) -> manifest.Manifest:
    name, _, place = text.partition(":")
    read: manifest.Manifest = _PUBLISHED[name].manifest_of(place, settings, folder)
    return read


def _path(text: str) -> Path:
    return _FOLDER / f"{text.partition(':')[0]}.toml"
