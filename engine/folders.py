"""This writes files into the cache's folders, and removes what killed processes left there.

A file is written in a scratch folder and then moved into place. Its writer holds a lock in that
folder, which ends with the process, so a scratch folder that nobody holds is garbage. Nothing is
synced to the disk, because whoever reads a cached file checks it.
"""

import atexit
import filecmp
import functools
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal, get_args

from voxloom.engine import system
from voxloom.engine.storage import home, lock, open_as

Kind = Literal["code", "mapped", "unpacked", "weights"]

_SCRATCH, _LOCK = ".voxloom-scratch", ".lock"


def folder(kind: Kind) -> Path:
    """Give the cache's folder for one kind of file. It need not exist yet."""
    return _tidied(home()) / kind


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """Make a new folder, which is removed after the block or else by a later process."""
    parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    tidy(parent)
    path, owner = parent.absolute() / f".{secrets.token_hex(6)}{_SCRATCH}", os.getpid()
    path.mkdir(system.SCRATCH_MODE)
    try:
        with (path / _LOCK).open("wb", buffering=0) as held:
            with suppress(OSError):  # Where there are no locks, nothing is tidied either.
                lock(held, wait=True)
                held.write(b"1")  # Only from now on does a free lock show that its owner has gone.
            yield path
    finally:
        if os.getpid() == owner:  # A forked child leaves its parent's blocks too, as it exits.
            shutil.rmtree(path, ignore_errors=True)


@functools.cache
def lasting_scratch(parent: Path) -> Path:
    """Make a scratch folder that lasts as long as this process."""
    stack = ExitStack()
    path = stack.enter_context(scratch(parent))
    atexit.register(stack.close)
    return path


def is_held(path: Path) -> bool:
    """Say whether the process that made a scratch folder may still be using it."""
    try:
        with (path / _LOCK).open("r+b") as file:
            return not lock(file)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


@contextmanager
def writing(path: Path, parent: Path) -> Iterator[BinaryIO]:
    """Open a file under `parent` that appears whole when the block ends, or not at all."""
    with scratch(parent) as drafts:
        with open_as(path, drafts / "draft", "x") as file:
            yield file
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            system.replace(drafts / "draft", path)
        except PermissionError:  # On Windows, a process that was quicker may be using its copy.
            if not (path.is_file() and filecmp.cmp(drafts / "draft", path, shallow=False)):
                raise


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
        tidy(root / kind)
    return root


def tidy(parent: Path) -> None:
    """Remove the scratch folders whose processes were killed."""
    with suppress(OSError):
        for path in parent.glob(f".*{_SCRATCH}"):
            with suppress(OSError):
                if (path / _LOCK).stat().st_size and not is_held(path):
                    shutil.rmtree(path)
