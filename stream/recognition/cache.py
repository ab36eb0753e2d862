"""What is derived from a model's files once, and then mapped by every process."""

import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np

from voxloom.engine import cache, folders
from voxloom.engine.storage import home
from voxloom.stream import checksums

T = TypeVar("T")


def kept(files: Mapping[str, Path], make: Callable[[], T]) -> T:
    """Cache what `make` derives from files, as tuples of arrays. Small files are read again."""
    if sum(path.stat().st_size for path in files.values()) < cache.LARGE:
        return read_only(make())
    key = _source(), {name: checksums.digest(path) for name, path in files.items()}

    def made() -> T:
        announce()
        return make()

    return read_only(cache.kept(key, made))


@functools.cache
def announce() -> None:
    """Say once that a wait has begun, since a first run would otherwise look hung."""
    try:
        with folders.scratch(folders.folder("code")):
            outlook = "later starts are quick"
    except OSError as error:
        outlook = f"so will every start, until {home()} can be written ({error.strerror})"
    if sys.stderr:
        note = f"voxloom: preparing the recogniser, which may take a minute; {outlook}"
        print(note, file=sys.stderr, flush=True)


def read_only(value: T) -> T:
    """Make arrays read-only, as mapped ones are, or Numba would compile each kernel twice."""
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    for part in value if isinstance(value, tuple) else ():
        read_only(part)
    return value


@functools.cache
def _source() -> str:
    return cache.digest([path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))])
