"""Models known by name: the manifests in this folder."""

from pathlib import Path

from voxloom.stream.build import manifest, validation, weights
from voxloom.stream.errors import ManifestError

__all__ = ["Entry", "entry", "names"]

_FOLDER = Path(__file__).parent


class Entry:
    def __init__(self, path: Path) -> None:
        read = manifest.read(path)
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
        return [weights.fetch(*file) for file in self._files.items()]


def names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def entry(name: str) -> Entry:
    if name not in names():
        raise ManifestError(
            f"the catalogue has no {name!r}: {validation.suggestion(name, names())}"
        )
    return Entry(_FOLDER / f"{name}.toml")
