"""What the cache holds, and whether a program that needs it is running.

VOXLOOM_HOME may be a folder with other files, so ours are known by the names that we give them.
The ledger of outputs and the user's key lie there too. They cannot be made again, so they stay.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from voxloom.engine import folders, storage

_RUNNING = "voxloom-running"  # It has a scratch folder for each process with a pipeline.
_NAMES: dict[folders.Kind, str] = {  # of files, below the folder of their kind
    "code": r"[0-9a-f]{40}",
    "mapped": r"[0-9a-f]{40}(\.lock)?",
    "unpacked": r"[0-9a-f]{64}|(tar|zip)-[0-9a-f]{32}(\.json|/.+)",
    "weights": r"(?P<digest>[0-9a-f]{16})/[^/]+|whisper-[0-9a-f]{32}(\.lock|/[^/]+)",
}


def files(kind: folders.Kind) -> Iterator[Path]:
    """Yield the files of one kind. A link is the user's, and so is a file of the wrong digest."""
    top = folders.folder(kind)
    for path in sorted(top.rglob("*")):
        if match := re.fullmatch(_NAMES[kind], path.relative_to(top).as_posix()):
            digest = match.groupdict().get("digest")
            with suppress(OSError):  # Another process may remove it.
                is_file = path.is_file() and not path.is_symlink()
                if is_file and (not digest or storage.file_digest(path).startswith(digest)):
                    yield path


def remove(kind: folders.Kind, path: Path) -> None:
    """Remove one of `files`, and the folders that this leaves empty."""
    path.unlink(missing_ok=True)
    top = folders.folder(kind)
    with suppress(OSError):
        for parent in path.relative_to(top).parents[:-1]:
            (top / parent).rmdir()


def mark_in_use() -> None:
    """Make `is_in_use` true until this process ends, as a pipeline reads some files late."""
    with suppress(OSError):  # A cache may be read-only.
        folders.lasting_scratch(storage.home().absolute() / _RUNNING)


def is_in_use() -> bool:
    folders.tidy(running := storage.home() / _RUNNING)
    return any(map(folders.is_held, running.glob(".*")))
