"""Where Voxloom keeps things, and how it writes them."""

import hashlib
import os
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs


def home() -> Path:
    """The cache of weights and machine code."""
    chosen = os.environ.get("VOXLOOM_HOME")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("voxloom")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block ends, whole or not at all."""
    partial = path.with_name(f"{_mark(path)}-{secrets.token_hex(8)}.part")
    try:
        with _create(partial, path) as file:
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


def _create(partial: Path, path: Path) -> BinaryIO:
    try:
        return partial.open("xb")
    except OSError as error:  # the user knows the file by its own name
        raise OSError(error.errno, error.strerror, str(path)) from None
