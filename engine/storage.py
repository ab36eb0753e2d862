"""Where Voxloom keeps things, and how it writes them."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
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
    partial = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with _create(partial, path) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _create(partial: Path, path: Path) -> BinaryIO:
    try:
        return partial.open("xb")
    except OSError as error:  # the user knows the file by its own name
        raise OSError(error.errno, error.strerror, str(path)) from None
