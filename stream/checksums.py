"""Checksums of a model's files."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from voxloom.engine import cache, storage

T = TypeVar("T")


def digest(path: Path) -> str:
    return checksum(path, storage.file_digest)


def checksum(path: Path, compute: Callable[[Path], T]) -> T:
    """A large file's is remembered until the file is touched, as it would be most of a start."""
    status = path.stat()
    if status.st_size < cache.LARGE:
        return compute(path)
    identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return cache.kept((compute.__name__, str(path.resolve()), identity), lambda: compute(path))
