"""This writes files into the cache's folders, and removes what killed processes left there.

A file is written in a scratch folder and then moved into place. Its writer holds a lock on that
folder, which ends with the process, so a scratch folder that nobody holds is garbage. Nothing is
synced to the disk, because whoever reads a cached file checks it.
"""

import fcntl
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal, get_args

from voxloom.engine.storage import home, open_as

Kind = Literal["code", "mapped", "unpacked", "weights"]

_SCRATCH = "voxloom-scratch-"


def folder(kind: Kind) -> Path:
    """Give the cache's folder for one kind of file. It need not exist yet."""
    return _tidied(home()) / kind


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """Make a new folder, which is removed after the block or else by a later process."""
    parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    _tidy(parent)
    with ExitStack() as stack:
        while True:  # Another process may tidy it away before we hold it.
            path = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=parent))
            stack.callback(shutil.rmtree, path, ignore_errors=True)
            with suppress(OSError):  # Where there are no locks, nothing is tidied either.
                stack.enter_context(_locked(path, fcntl.LOCK_SH))
            if path.exists():
                break
        yield path


@contextmanager
def writing(path: Path, parent: Path) -> Iterator[BinaryIO]:
    """Open a file under `parent` that appears whole when the block ends, or not at all."""
    with scratch(parent) as drafts:
        with open_as(path, drafts / "draft", "x") as file:
            yield file
        path.parent.mkdir(parents=True, exist_ok=True)
        (drafts / "draft").replace(path)


def read_code(key: str) -> bytes | None:
    """Give the machine code stored under this key, unless it is missing or damaged."""
    path = _code_path(key)
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == _checksum(path, entry[32:]):
            return entry[32:]
    return None


def write_code(key: str, code: bytes) -> None:
    """Store machine code. A failure is ignored, since it only slows the next start."""
    path = _code_path(key)
    with suppress(OSError), writing(path, path.parent) as file:
        file.write(_checksum(path, code) + code)


def _code_path(key: str) -> Path:
    return folder("code") / hashlib.sha256(key.encode()).hexdigest()[:40]


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


@functools.cache
def _tidied(root: Path) -> Path:
    for kind in get_args(Kind):
        _tidy(root / kind)
    return root


def _tidy(parent: Path) -> None:
    with suppress(OSError):
        for path in parent.glob(f"{_SCRATCH}*"):
            with suppress(OSError), _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(path)


@contextmanager
def _locked(path: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)
