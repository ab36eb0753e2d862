"""This says where Voxloom keeps its files, and writes them safely."""

import hashlib
import io
import os
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

from voxloom.engine import system


def expanded(name: str) -> Path:
    """Expand "~" to a home folder. `Path.expanduser` would raise for an unknown user."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def home() -> Path:
    """Give the folder that caches weights, machine code and prepared models."""
    chosen = os.environ.get("VOXLOOM_HOME")
    return expanded(chosen) if chosen else system.default_cache()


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


class _NamedFile(io.FileIO):
    """Several files may be open at once, and a failed write has to name its own."""

    path: Path  # where it really lies

    def write(self, data: Any) -> int:
        with writing_to(self.name):
            return super().write(data)


def open_as(name: Path, path: Path, mode: str) -> BinaryIO:
    """Open `path` for writing. Errors speak of `name`, by which the user knows it."""
    try:
        raw = _NamedFile(path, mode)
    except OSError as error:
        raise OSError(error.errno, f"cannot be written: {error.strerror}", str(name)) from None
    raw.name, raw.path = str(name), path
    return io.BufferedWriter(raw)


def path_of(file: BinaryIO) -> Path:
    """Give the true path of a file from `open_as`, for a library that opens files for itself."""
    return cast(_NamedFile, cast("io.BufferedWriter[Any]", file).raw).path


def partial_of(path: Path) -> Path:
    """Make a hidden name beside a file for a draft of it, which `remove_partials` can find."""
    return path.with_name(f"{_prefix(path)}-{secrets.token_hex(8)}.part")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` when the block ends, whole or not at all."""
    partial = partial_of(path)
    file = open_as(path, partial, "x")
    try:
        with writing_to(path), file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        system.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def lock(file: IO[bytes], wait: bool = False) -> bool:
    """Lock a file until it is closed or its process ends. Says False if another holds it.

    It raises OSError where there are no locks, as on some network file systems.
    """
    import filelock  # slow to import

    return filelock.lock_descriptor(file.fileno(), blocking=wait)


def remove_partials(paths: Iterable[Path]) -> None:
    """Remove what killed writers of these files left. Nothing may be writing them now."""
    prefixes = defaultdict[Path, set[str]](set)
    for path in paths:
        prefixes[path.parent].add(_prefix(path))
    for folder, own in prefixes.items():
        with suppress(OSError):
            for partial in folder.glob(".*-*.part"):
                if partial.name.partition("-")[0] in own:
                    partial.unlink()


def _prefix(path: Path) -> str:
    return "." + hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
