"""Files that the user asked for, which appear whole or not at all, and times in them."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from voxloom.engine.storage import atomic_write, open_as, remove_partials


def is_special(path: Path) -> bool:
    """Whether it is a pipe, a device or the like, which must stay one."""
    return path.exists() and not path.is_file()


def open_output(path: Path) -> AbstractContextManager[BinaryIO]:
    """An atomic write, through any link, except to a special file."""
    return open_as(path, path, "w") if is_special(path) else atomic_write(_real(path))


def clean_up(paths: Iterable[Path]) -> None:
    """Remove the temporary files of outputs whose writer was killed."""
    remove_partials(map(_real, paths))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path)) if os.path.islink(path) else path  # noqa: PTH114 (Path may raise)


def cue_times(start: float, end: float, point: str = ",") -> str:
    """The line of times of a subtitle. SRT has a comma for the point."""

    def time(seconds: float) -> str:
        whole, part = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{part:03}"

    return f"{time(start)} --> {time(end)}"
