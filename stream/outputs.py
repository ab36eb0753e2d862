"""Files that the user asked for, which appear whole or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from voxloom.engine.storage import atomic_write, remove_partials


def is_special(path: Path) -> bool:
    """Whether it is a pipe, a device or the like, which must stay one."""
    return path.exists() and not path.is_file()


@contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """An atomic write, through any link, except to a special file."""
    try:
        with ExitStack() as stack:
            try:
                opened = path.open("wb") if is_special(path) else atomic_write(_real(path))
                file: BinaryIO = stack.enter_context(opened)
            except OSError as error:  # name the user's file, not the temporary one
                raise OSError(error.errno, f"cannot be written: {error.strerror}", path) from error
            yield file
    except OSError as error:
        if error.errno and not error.filename:  # such as a full disk
            error.filename = path
        raise


def clean_up(paths: Iterable[Path]) -> None:
    """Remove the temporary files of outputs whose writer was killed."""
    remove_partials(map(_real, paths))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
