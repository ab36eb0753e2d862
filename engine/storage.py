"""Where Voxloom keeps things, and how it writes them."""

import hashlib
import io
import os
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs


def expanded(name: str) -> Path:
    """With "~" made a home folder. `Path.expanduser` would raise for a user who is unknown."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def home() -> Path:
    """The cache of weights, machine code and prepared models."""
    chosen = os.environ.get("VOXLOOM_HOME")
    return expanded(chosen) if chosen else platformdirs.user_cache_path("voxloom")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def writing_to(name: object) -> Iterator[None]:
    """Give a name to errors that have none, such as a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = name
        raise


class _Named(io.FileIO):
    """Several files may be open at once, and a failed write has to name its own."""

    def write(self, data: Any) -> int:
        with writing_to(self.name):
            return super().write(data)


def open_as(name: Path, path: Path, mode: str) -> BinaryIO:
    """Open `path` for writing. Errors speak of `name`, by which the user knows it."""
    try:
        raw = _Named(path, mode)
    except OSError as error:
        raise OSError(error.errno, f"cannot be written: {error.strerror}", str(name)) from None
    raw.name = str(name)
    return io.BufferedWriter(raw)


def partial_of(path: Path) -> Path:
    """A new hidden name beside a file, by which `remove_partials` knows it."""
    return path.with_name(f"{_mark(path)}-{secrets.token_hex(8)}.part")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends, whole or not at all."""
    partial = partial_of(path)
    file = open_as(path, partial, "x")
    try:
        with writing_to(path), file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(paths: Iterable[Path]) -> None:
    """Remove what killed writers of these files left. Nothing may be writing them now."""
    marks = defaultdict[Path, set[str]](set)
    for path in paths:
        marks[path.parent].add(_mark(path))
    for folder, own in marks.items():
        with suppress(OSError):
            for partial in folder.glob(".*-*.part"):
                if partial.name.partition("-")[0] in own:
                    partial.unlink()


def _mark(path: Path) -> str:
    return "." + hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
